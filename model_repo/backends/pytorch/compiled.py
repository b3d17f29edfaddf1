"""A `model.pt2` from AOTInductor, which is one native function and so never sees a cancel."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tercet.model_repo.backends import supplied
from tercet.model_repo.backends.pytorch.binding import Arguments, Slot
from tercet.model_repo.backends.pytorch.program import Program
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import config_error

# PyTorch's checks refuse a size of 1 in most dynamic dimensions, though the code could handle it.
_REFUSES_ONE = re.compile(r"too small at (\d+), expected it to be >= 2, but got: 1")
_REMEDY = 'compile it with inductor_configs={"aot_inductor.check_lowerbound": False}'


class Compiled(Program):
    def __init__(self, load: link.Load, path: Path) -> None:
        super().__init__()
        # Otherwise the code reads an input of any type or shape as if it were the expected one.
        os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
        package: Any = torch._C._aoti.AOTIModelPackageLoader
        self._loader = package(str(path), "model", False, 1, -1)  # -1 means the current GPU.
        built_for = self._loader.get_metadata()["AOTI_DEVICE_KEY"]
        config, kind = load.config, load.instance_kind
        if kind in ("CPU", "GPU") and (kind == "CPU") != (built_for == "cpu"):
            message = f"{path.name} was compiled for {built_for}, so it cannot run as KIND_{kind}"
            raise config_error(message, "instance_group", hint="leave `kind` out")
        self.device = torch.device(built_for)
        in_spec, self._out_spec = map(pytree.treespec_loads, self._loader.get_call_spec())
        self.arguments = Arguments(*_slots(in_spec))
        self.results = _slots(self._out_spec)
        is_flat = supplied.ragged_inputs(config) or config["batch_input"] or config["batch_output"]
        self._has_rows = bool(config["max_batch_size"]) and not is_flat
        self._repeats_one_row = False
        self.call = self._run

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        inputs = pytree.tree_leaves((args, kwargs))
        repeats = self._repeats_one_row and len(inputs[0]) == 1
        try:
            outputs = self._loader.boxed_run([torch.cat([x, x]) if repeats else x for x in inputs])
        except RuntimeError as error:
            if not (refusal := _REFUSES_ONE.search(str(error))):
                raise
            if refusal[1] != "0" or not self._has_rows or self._repeats_one_row:
                raise RuntimeError(f"{str(error).strip()}; {_REMEDY}") from None
            self._repeats_one_row = True
            return self._run(*args, **kwargs)
        return pytree.tree_unflatten([y[:1] if repeats else y for y in outputs], self._out_spec)


def _slots(spec: pytree.TreeSpec) -> Any:
    return pytree.tree_unflatten([Slot() for _ in range(spec.num_leaves)], spec)

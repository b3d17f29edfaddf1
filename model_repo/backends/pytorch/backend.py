"""Load a PyTorch model in any of its formats, bind the config's tensors, and run batches."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tercet.model_repo.backends import completion, supplied
from tercet.model_repo.backends.arrays import Arrays, batch_size
from tercet.model_repo.backends.joined import JoinedBackend, requested_outputs
from tercet.model_repo.backends.parameters import boolean_parameter, unused_parameters
from tercet.model_repo.backends.pytorch import binding, settings
from tercet.model_repo.backends.pytorch.archives import open_archive
from tercet.model_repo.backends.pytorch.binding import Leaf, Mismatch
from tercet.model_repo.backends.pytorch.eager import COMPILE, Eager
from tercet.model_repo.backends.pytorch.program import Program
from tercet.model_repo.backends.pytorch.tensors import datatype_of, to_numpy, to_torch
from tercet.model_repo.backends.pytorch.torchscript import TorchScript
from tercet.model_repo.backends.pytorch.training import refuse_mixed_rows
from tercet.model_repo.backends.stopping import enable_stopping, is_interruptible
from tercet.model_repo.host.backend import model_dims, model_file, when_all_cancelled
from tercet.model_repo.host.calls import ModelCall
from tercet.model_repo.host.interrupts import call_model
from tercet.model_repo.host.session import Session, Work
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import config_error
from tercet.scheduler.errors import Code, InferenceError


class PyTorchBackend(JoinedBackend):
    def describe(self) -> link.Described:
        config = self.config
        settings.apply(config)
        enable_stopping(config)
        self._interruptible = is_interruptible(config)
        given = settings.INFERENCE_MODE in config["parameters"]
        inference_mode = not given or boolean_parameter(config, settings.INFERENCE_MODE)
        self._no_gradients = torch.inference_mode if inference_mode else torch.no_grad
        self._cleans_cache = boolean_parameter(config, settings.CACHE_CLEANING)
        self._program = program = self._open()
        if "dynamic_batching" in config or "sequence_batching" in config:
            refuse_mixed_rows(program.notes)
        self._complete(list(program.arguments.leaves()))
        self._outputs = {y["name"]: y for y in [*supplied.state_outputs(config), *config["output"]]}
        on_gpu = program.device.type == "cuda"
        for group in config["instance_group"]:
            if group["kind"] == "KIND_AUTO":
                # An instance that was told to use the CPU does not show where the others run.
                told = self.load.instance_kind == "CPU"
                has_gpu = torch.cuda.is_available() if told else on_gpu
                group["kind"] = "KIND_GPU" if has_gpu else "KIND_CPU"
        known = settings.PARAMETERS | ({COMPILE} if isinstance(program, Eager) else set())
        remark = f"on {program.device}" if on_gpu else ""
        notes = [*unused_parameters(config, known), *program.notes]
        return link.Described(config, notes=notes, remark=remark)

    def serve(self, session: Session) -> None:
        settings.keep_freed_memory()
        super().serve(session)

    def compute(self, session: Session, works: list[Work], inputs: Arrays) -> Arrays:
        program, model = self._program, self.config["name"]
        if missing := [name for name in self._required if name not in inputs]:
            raise InferenceError(f"model '{model}' needs the input '{missing[0]}'")
        program.cancelled[0] = False
        if self._interruptible:
            when_all_cancelled(session, works, lambda: program.cancelled.__setitem__(0, True))
        try:
            with ModelCall(self, session, works):
                found = binding.bind("output", list(self._outputs), self._call(inputs))
            rows = [sum(map(batch_size, works))] if self.config["max_batch_size"] else []
            return {y: self._array(y, found[y].value, rows) for y in requested_outputs(works)}
        except InferenceError:
            raise
        except Mismatch as error:
            raise InferenceError(f"model '{model}': {error}", Code.INTERNAL) from None
        except Exception as error:
            reason = str(error).strip() or type(error).__name__
            if reason.startswith("The following operation failed in the TorchScript"):
                reason = reason.rpartition("\n")[2]  # The lines before show the model's source.
            raise InferenceError(f"PyTorch execute failure: {reason}", Code.INTERNAL) from None
        finally:
            if self._cleans_cache:
                torch.cuda.empty_cache()

    def _call(self, inputs: Arrays) -> list[Leaf]:
        program = self._program
        with self._no_gradients():
            values = {
                self._slots[x]: to_torch(array, program.device) for x, array in inputs.items()
            }
            args = binding.filled(program.arguments.args, values)
            kwargs = binding.filled(program.arguments.kwargs, values)
            return list(binding.leaves(call_model(partial(program.call, *args, **kwargs))))

    def _array(self, name: str, value: Any, rows: list[int]) -> NDArray[Any]:
        stated = self._outputs[name]["data_type"]
        if isinstance(value, int | float):
            value = torch.tensor(value)
        if binding.is_text(value):
            datatype = "STRING"
        else:
            is_tensor = isinstance(value, torch.Tensor)
            datatype = datatype_of(value.dtype) if is_tensor else type(value).__name__
        if stated != f"TYPE_{datatype}":
            message = f"configuration expects datatype {stated} for output '{name}', "
            raise InferenceError(f"{message}model provides TYPE_{datatype}", Code.INTERNAL)
        if datatype == "STRING":
            return np.array(value, object).reshape(rows + model_dims(self._outputs[name]))
        # The config of a scalar says [1], and may not trouble to reshape it.
        is_bare = not value.dim() and model_dims(self._outputs[name])
        return to_numpy(value.reshape(1) if is_bare else value)

    def _open(self) -> Program:
        load, path = self.load, model_file(self.load)
        device = settings.choose_device(load)
        with suppress(ImportError):  # It registers operators, such as nms, that Triton has too.
            import_module("torchvision")
        if path.suffix == ".py":
            return Eager(load, path, device, self._input_names())
        if path.suffix == ".pt2" or self.config["platform"] == "torch_aoti":
            return open_archive(load, path, device)
        return TorchScript(path, device, self._input_names())

    def _input_names(self) -> list[str]:
        names = [tensor["name"] for tensor in self.config["input"]]
        return names + sorted(supplied.supplied_inputs(self.config))

    def _complete(self, inputs: list[Leaf]) -> None:
        """Check the config against the model, and add the tensors that the file describes."""
        config, results = self.config, self._program.results
        outputs = [] if results is None else list(binding.leaves(results))
        typed = [leaf.value for leaf in inputs + outputs if leaf.value.datatype]
        if typed:
            can_batch = all(slot.shape[:1] == (-1,) for slot in typed)
            completion.complete_batching(self.load, can_batch=can_batch)
        elif not (config["input"] and config["output"]):
            hint = "list its `input` and `output` in config.pbtxt; only torch.export saves them"
            raise config_error(
                f"{model_file(self.load).name} does not give its tensors' types", hint=hint
            )
        bound = self._bind("input", self._input_names(), inputs)
        new_inputs = self._unlisted("input", inputs, bound)
        new_outputs: dict[str, Leaf] = {}
        if outputs:
            names = [y["name"] for y in [*config["output"], *supplied.state_outputs(config)]]
            listed = self._bind("output", list(dict.fromkeys(names)), outputs)
            new_outputs = {} if config["output"] else self._unlisted("output", outputs, listed)
        completion.add_entries(
            self.load,
            [self._entry(*item) for item in new_inputs.items()],
            [self._entry(*item) for item in new_outputs.items()],
        )
        bound |= new_inputs
        self._slots = {name: leaf.value for name, leaf in bound.items()}
        self._required = [name for name, leaf in bound.items() if binding.is_required(leaf)]
        states = config.get("sequence_batching", {}).get("state", ())
        self.text = [x["name"] for x in config["input"] if x["data_type"] == "TYPE_STRING"]
        self.text += [x["input_name"] for x in states if x["data_type"] == "TYPE_STRING"]

    def _bind(self, kind: str, names: Sequence[str], found: list[Leaf]) -> dict[str, Leaf]:
        tensors = self.config[kind]
        try:
            bound = binding.bind(kind, names, found)
        except Mismatch as error:
            at = [(kind, i) for i, tensor in enumerate(tensors) if tensor["name"] == error.name]
            raise config_error(error.message, *(at[0] if at else ()), hint=error.hint) from None
        for index, tensor in enumerate(tensors):
            name, is_text = tensor["name"], tensor["data_type"] == "TYPE_STRING"
            slot, stated = bound[name].value, binding.TEXT if is_text else binding.TENSOR
            is_named = name in (bound[name].label, bound[name].path)
            if slot in self._program.unordered and len(found) > 1 and not is_named:
                message = f"input '{name}' was exported as a keyword argument, which has no index"
                hint = f"use the names {', '.join(binding.best_names(kind, found))}"
                raise config_error(message, kind, index, hint=hint)
            if stated not in slot.takes:
                message = f"{kind} '{name}' is {stated} in the config, but not in the model"
                raise config_error(message, kind, index, "data_type")
            dims = model_dims(tensor) + [-1] * bool(self.config["max_batch_size"])
            if is_text and sum(dim != 1 for dim in dims) > 1:
                message = f"{kind} '{name}' is a list of strings, which has only one dimension"
                raise config_error(message, kind, index, "dims", hint="the batch counts as one")
            if slot.datatype:
                completion.check_entry(self.config, kind, index, self._entry(name, bound[name]))
        return bound

    def _unlisted(self, kind: str, found: list[Leaf], bound: dict[str, Leaf]) -> dict[str, Leaf]:
        """Name the tensors that the config leaves out, but that the model needs or gives."""
        slots = {leaf.value for leaf in bound.values()}
        unlisted = {}
        for name, leaf in zip(binding.best_names(kind, found), found, strict=True):
            if leaf.value in slots or not binding.is_required(leaf):
                continue
            if leaf.value.datatype:
                unlisted[name] = leaf
            elif kind == "input":
                raise config_error(f"the config lacks the model's input '{name}'", "input")
        return unlisted

    def _entry(self, name: str, leaf: Leaf) -> link.Config:
        if (datatype := leaf.value.datatype).startswith("torch."):
            raise config_error(f"tensor '{name}' has the unsupported type {datatype}")
        return completion.config_entry(self.config, name, datatype, leaf.value.shape)

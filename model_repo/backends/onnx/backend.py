"""ONNX models, on ONNX Runtime."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tercet.model_repo.backends import supplied
from tercet.model_repo.backends.arrays import join_inputs, split_outputs
from tercet.model_repo.backends.onnx import settings
from tercet.model_repo.backends.parameters import (
    DEFAULT_BATCH_SIZE,
    text_parameter,
    unused_parameters,
)
from tercet.model_repo.backends.splitting import split_failed
from tercet.model_repo.backends.stopping import is_interruptible
from tercet.model_repo.host.backend import Backend, model_dims, model_file, when_all_cancelled
from tercet.model_repo.host.session import Session, Work
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem, config_error
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.tensors import datatype_of, format_shape, shapes_agree, to_config_type

try:
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
except ModuleNotFoundError:
    _HINT = "in Tercet's checkout: pip install '.[onnx]'"
    raise LoadError(Problem("ONNX Runtime is not installed", _HINT)) from None

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_TRITON_BATCH_SIZE = 4


class OnnxBackend(Backend):
    def describe(self) -> link.Described:
        config = self.config
        available = onnxruntime.get_available_providers()
        wanted = settings.choose_providers(self.load, available)
        self._session = self._open(wanted)
        self._interruptible = is_interruptible(config)
        self._shrinkage = text_parameter(config, settings.SHRINKAGE)
        used = self._session.get_providers()
        settings.check_gpu(self.load, available, used)
        # An instance that was told to use the CPU has not tried CUDA.
        has_gpu = settings.CUDA in (available if self.load.instance_kind == "CPU" else used)
        for group in config["instance_group"]:
            if group["kind"] == "KIND_AUTO":
                group["kind"] = "KIND_GPU" if has_gpu else "KIND_CPU"
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        feeds = [*inputs, *self._session.get_overridable_initializers()]
        self._text = [node.name for node in feeds if node.type == "tensor(string)"]
        if self.load.auto_complete and not (config["input"] and config["output"]):
            self._complete_batching([*inputs, *outputs])
        self._check("input", feeds)
        self._check("output", outputs)
        from_server = supplied.supplied_inputs(config)
        listed = {tensor["name"] for tensor in config["input"]} | from_server
        unlisted = [self._entry(node) for node in inputs if node.name not in listed]
        if not self.load.auto_complete and (unlisted or not config["output"]):
            missing_part = f"the input '{unlisted[0]['name']}'" if unlisted else "an output"
            raise config_error(f"the config lacks {missing_part}, and auto-complete is disabled")
        config["input"] += unlisted
        states = {state["name"] for state in supplied.state_outputs(config)}
        if missing := (from_server | states) - {node.name for node in inputs + outputs}:
            raise config_error(f"the graph has no tensor '{min(missing)}', which the config names")
        if not config["output"]:
            config["output"] = [self._entry(node) for node in outputs if node.name not in states]
        notes = unused_parameters(config, settings.PARAMETERS)
        notes += settings.provider_notes(self.load, wanted, used)
        remark = f"on {used[0].removesuffix('ExecutionProvider')}" if used[1:] else ""
        return link.Described(config, notes=notes, remark=remark)

    def execute(self, session: Session, works: list[Work]) -> None:
        parts: Iterable[list[Work]] = ()
        try:
            self._run(session, works)
        except Exception as error:
            parts = split_failed(self, session, works, error)
        for part in parts:
            self.execute(session, part)

    def _run(self, session: Session, works: list[Work]) -> None:
        model, feed = self.config["name"], join_inputs(works, self.config, self._text)
        names = list(dict.fromkeys(name for work in works for name in work.request.outputs))
        options = onnxruntime.RunOptions()
        options.log_severity_level = 4  # A terminated run is no error; real ones are raised.
        if self._shrinkage:
            options.add_run_config_entry(settings.SHRINKAGE, self._shrinkage)
        if self._interruptible:
            when_all_cancelled(session, works, lambda: setattr(options, "terminate", True))
        try:
            arrays = self._session.run(names, feed, options)
        except Exception as error:
            code = Code.INVALID_ARG if isinstance(error, InvalidArgument) else Code.INTERNAL
            raise InferenceError(f"onnx runtime error in model '{model}': {error}", code) from None
        outputs = dict(zip(names, arrays, strict=True))
        for work, response in zip(works, split_outputs(works, outputs, self.config), strict=True):
            session.respond(work, response)

    def _complete_batching(self, nodes: Sequence[Any]) -> None:
        """Treat a free first dimension as the batch only if the config or a flag asks for that."""
        config, size = self.config, self.load.settings.get(DEFAULT_BATCH_SIZE)
        if not (config["input"] or config["max_batch_size"]):
            if size is None and "dynamic_batching" in config:
                config["max_batch_size"] = _TRITON_BATCH_SIZE
            elif size and all(n.shape and not isinstance(n.shape[0], int) for n in nodes):
                config["max_batch_size"] = size
        if config["max_batch_size"] > 1 and "sequence_batching" not in config:
            config.setdefault("dynamic_batching", {})

    def _open(self, wanted: settings.Providers) -> Any:
        path = model_file(self.load)
        if path.is_dir():  # Triton lays out a model with external weights like this.
            path /= "model.onnx"
        options = settings.session_options(onnxruntime, self.load)
        available = onnxruntime.get_available_providers()
        providers = [(name, given) for name, given in wanted.items() if name in available]
        onnxruntime.disable_telemetry_events()
        try:
            session = onnxruntime.InferenceSession(path, options, providers)
        except Exception as error:
            hint = "check that the file is whole, and not a Git LFS pointer"
            raise LoadError(Problem(str(error).strip(), hint, str(path))) from None
        session.disable_fallback()  # Otherwise one failed run moves the model to the CPU for good.
        return session

    def _check(self, kind: str, nodes: Sequence[Any]) -> None:
        """Compare the config's inputs or outputs with the graph's, and fill in what they lack."""
        by_name = {node.name: node for node in nodes}
        flat = supplied.ragged_inputs if kind == "input" else supplied.scattered_outputs
        for index, tensor in enumerate(self.config[kind]):
            name, at = tensor["name"], (kind, index)
            if name not in by_name:
                hint = f"the graph's {kind}s are {', '.join(by_name)}"
                raise config_error(f"unexpected inference {kind} '{name}'", *at, hint=hint)
            found = self._entry(by_name[name])
            if tensor["data_type"] == "TYPE_INVALID":
                tensor["data_type"] = found["data_type"]
            if (stated := tensor["data_type"]) != found["data_type"]:
                message = f"configuration expects datatype {stated} for {kind} '{name}', "
                message += f"model provides {found['data_type']}"
                raise config_error(message, *at, "data_type")
            if not tensor["dims"]:
                tensor.update(found)
            if name in flat(self.config):
                continue  # The graph sees it flat.
            # ONNX Runtime gives a scalar and a tensor of unknown rank the same empty shape.
            if by_name[name].shape and not shapes_agree(model_dims(tensor), model_dims(found)):
                raise config_error(
                    f"tensor '{name}': the model expects dims {format_shape(model_dims(found))} "
                    f"but the model configuration specifies {format_shape(model_dims(tensor))}",
                    *at,
                    "dims",
                    hint="with a max_batch_size above 0, dims leave out the batch dimension",
                )

    def _entry(self, node: Any) -> link.Config:
        element = node.type.removeprefix("tensor(").removesuffix(")")
        try:
            datatype = datatype_of(np.dtype(_NUMPY_NAMES.get(element, element)))
        except (TypeError, ValueError, SyntaxError):
            raise config_error(
                f"tensor '{node.name}' has the unsupported ONNX type {node.type}",
                hint="list only the graph's other outputs in config.pbtxt, or export it without",
            ) from None
        dims = [dim if isinstance(dim, int) else -1 for dim in node.shape]
        if self.config["max_batch_size"] and dims and dims.pop(0) != -1:
            raise config_error(
                f"the first dimension of '{node.name}' is fixed, so the model cannot batch",
                "max_batch_size",
                hint="set max_batch_size to 0, or export the graph with a free first dimension",
            )
        entry = {"name": node.name, "data_type": to_config_type(datatype), "dims": dims}
        return entry if dims else entry | {"dims": [1], "reshape": {"shape": []}}

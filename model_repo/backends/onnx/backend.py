"""ONNX models, on ONNX Runtime."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tercet.model_repo.backends import completion, supplied
from tercet.model_repo.backends.arrays import Arrays
from tercet.model_repo.backends.joined import JoinedBackend, requested_outputs
from tercet.model_repo.backends.onnx import settings
from tercet.model_repo.backends.parameters import text_parameter, unused_parameters
from tercet.model_repo.backends.stopping import is_interruptible
from tercet.model_repo.host.backend import model_file, when_all_cancelled
from tercet.model_repo.host.session import Session, Work
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem, config_error
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.tensors import datatype_of

try:
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
except ModuleNotFoundError:
    _HINT = "in Tercet's checkout: pip install '.[onnx]'"
    raise LoadError(Problem("ONNX Runtime is not installed", _HINT)) from None

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


class OnnxBackend(JoinedBackend):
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
        self.text = [node.name for node in feeds if node.type == "tensor(string)"]
        can_batch = all(n.shape and not isinstance(n.shape[0], int) for n in [*inputs, *outputs])
        completion.complete_batching(self.load, can_batch=can_batch)
        self._check("input", feeds)
        self._check("output", outputs)
        from_server = supplied.supplied_inputs(config)
        listed = {tensor["name"] for tensor in config["input"]} | from_server
        unlisted = [self._entry(node) for node in inputs if node.name not in listed]
        states = {state["name"] for state in supplied.state_outputs(config)}
        if missing := (from_server | states) - {node.name for node in inputs + outputs}:
            raise config_error(f"the graph has no tensor '{min(missing)}', which the config names")
        results = [] if config["output"] else [n for n in outputs if n.name not in states]
        completion.add_entries(self.load, unlisted, [*map(self._entry, results)])
        notes = unused_parameters(config, settings.PARAMETERS)
        notes += settings.provider_notes(self.load, wanted, used)
        remark = f"on {used[0].removesuffix('ExecutionProvider')}" if used[1:] else ""
        return link.Described(config, notes=notes, remark=remark)

    def compute(self, session: Session, works: list[Work], inputs: Arrays) -> Arrays:
        model, names = self.config["name"], requested_outputs(works)
        options = onnxruntime.RunOptions()
        options.log_severity_level = 4  # A terminated run is no error; real ones are raised.
        if self._shrinkage:
            options.add_run_config_entry(settings.SHRINKAGE, self._shrinkage)
        if self._interruptible:
            when_all_cancelled(session, works, lambda: setattr(options, "terminate", True))
        try:
            arrays = self._session.run(names, inputs, options)
        except Exception as error:
            code = Code.INVALID_ARG if isinstance(error, InvalidArgument) else Code.INTERNAL
            raise InferenceError(f"onnx runtime error in model '{model}': {error}", code) from None
        return dict(zip(names, arrays, strict=True))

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
        for index, tensor in enumerate(self.config[kind]):
            name, at = tensor["name"], (kind, index)
            if name not in by_name:
                hint = f"the graph's {kind}s are {', '.join(by_name)}"
                raise config_error(f"unexpected inference {kind} '{name}'", *at, hint=hint)
            # ONNX Runtime gives a scalar and a tensor of unknown rank the same empty shape.
            found, any_shape = self._entry(by_name[name]), not by_name[name].shape
            completion.check_entry(self.config, kind, index, found, any_shape=any_shape)

    def _entry(self, node: Any) -> link.Config:
        element = node.type.removeprefix("tensor(").removesuffix(")")
        try:
            datatype = datatype_of(np.dtype(_NUMPY_NAMES.get(element, element)))
        except (TypeError, ValueError, SyntaxError):
            raise config_error(
                f"tensor '{node.name}' has the unsupported ONNX type {node.type}",
                hint="list only the graph's other outputs in config.pbtxt, or export it without",
            ) from None
        shape = [dim if isinstance(dim, int) else -1 for dim in node.shape]
        return completion.config_entry(self.config, node.name, datatype, shape)

"""A sequence's control inputs, and the fillers that keep each sequence in its row of a batch."""

import numpy as np

from tercet.model_repo.ipc.link import Config
from tercet.scheduler.messages import Request
from tercet.scheduler.tensors import Tensor, dtype_of, from_config_type
from tercet.scheduler.zeros import zeros

_VALUES = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}


def control_type(control: Config) -> str:
    listed = (datatype for field, datatype in _VALUES.items() if control[field])
    return next(listed, from_config_type(control["data_type"]))


class Controls:
    def __init__(self, config: Config) -> None:
        inputs = config["sequence_batching"]["control_input"]
        self._controls = [(i["name"], control) for i in inputs for control in i["control"]]
        self._shape = (1, 1) if config["max_batch_size"] else (1,)

    def add_to(self, request: Request, *, ready: bool = True) -> None:
        """Add the control inputs that the request lacks. A warm-up sample may bring its own."""
        given, parameters = {tensor.name for tensor in request.inputs}, request.parameters
        flags = {
            "CONTROL_SEQUENCE_START": bool(parameters.get("sequence_start")),
            "CONTROL_SEQUENCE_END": bool(parameters.get("sequence_end")),
            "CONTROL_SEQUENCE_READY": ready,
        }
        for name, control in self._controls:
            if name not in given:
                datatype = control_type(control)
                if control["kind"] in flags:
                    false_true = next(filter(None, map(control.get, _VALUES)))
                    value = false_true[flags[control["kind"]]]
                else:
                    value = parameters.get("sequence_id", "" if datatype == "BYTES" else 0)
                array = np.full(self._shape, value, dtype_of(datatype))
                request.inputs.append(Tensor.from_numpy(name, array))

    def filler(self, like: Request) -> Request:
        """Make a request of zeros, in the shapes of that request's inputs."""
        controls = {name for name, _ in self._controls}
        inputs = [tensor for tensor in like.inputs if tensor.name not in controls]
        request = Request([zeros(t.name, t.datatype, t.shape) for t in inputs])
        self.add_to(request, ready=False)
        return request

"""The parameters of a request's tensors: shared memory in and out, and classification."""

from collections.abc import Mapping

import msgspec

from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.model import Model
from tercet.scheduler.tensors import Tensor
from tercet.server.extensions.classification import classify, labels_of
from tercet.server.extensions.shared_memory import Regions, Span
from tercet.server.net.memory import Claim
from tercet.server.net.offload import offload

REGION = "shared_memory_region"
# How many times quicker a copy is, and slower a sort, than what `offload` expects of a byte.
_COPYING = 16
_SORTING = 4

_Place = tuple[str, int, int]  # A region's name, an offset and a size.


class TensorOptions:
    """Made only for a request that has such parameters. Each method raises `InferenceError`."""

    def __init__(self) -> None:
        self.sources: dict[str, _Place] = {}
        self.targets: dict[str, _Place] = {}
        self.classes: dict[str, int] = {}
        self._spans: dict[str, Span] = {}

    def note_input(self, name: str, parameters: Mapping[str, object]) -> None:
        self.sources[name] = _place(name, parameters)

    def note_output(self, name: str, parameters: Mapping[str, object]) -> None:
        if count := _whole(name, parameters, "classification", 0):
            self.classes[name] = count
        if parameters.get(REGION) is not None:
            for other in ("classification", "binary_data"):
                if parameters.get(other):
                    raise InferenceError(f"Output can't set both '{REGION}' and '{other}'")
            self.targets[name] = _place(name, parameters)

    async def fetch(self, request: Request, regions: Regions, claim: Claim | None = None) -> None:
        """Read the inputs that are in shared memory, into `claim`, and find where outputs go."""
        self._spans = {name: regions.span(*place) for name, place in self.targets.items()}
        spans = {name: regions.span(*place) for name, place in self.sources.items()}
        size = sum(spans[tensor.name].size for tensor in request.inputs if tensor.name in spans)
        if size > regions.max_input:
            limit = f"{regions.max_input} bytes (--max-request-bytes)"
            raise InferenceError(f"the inputs in shared memory are over the limit of {limit}")
        if claim is not None:
            claim.resize(claim.size + size)

        def read(tensor: Tensor) -> Tensor:
            span = spans.get(tensor.name)
            return tensor if span is None else msgspec.structs.replace(tensor, data=span.read())

        request.inputs = await offload(size // _COPYING, list, map(read, request.inputs))

    async def deliver(self, model: Model, response: Response) -> Response:
        """An output that goes to shared memory is left with no data."""
        if response.error is not None or not response.outputs:
            return response

        def convert(tensor: Tensor) -> Tensor:
            if count := self.classes.get(tensor.name):
                labels = labels_of(model, tensor.name)
                return classify(tensor, count, labels, batched=model.spec.max_batch_size > 0)
            if (span := self._spans.get(tensor.name)) is not None:
                span.write(tensor.name, tensor.data)
                return msgspec.structs.replace(tensor, data=b"")
            return tensor

        size = response.size * _SORTING if self.classes else response.size // _COPYING
        outputs: list[Tensor] = await offload(size, list, map(convert, response.outputs))
        return msgspec.structs.replace(response, outputs=outputs)


def _place(tensor: str, parameters: Mapping[str, object]) -> _Place:
    if not isinstance(region := parameters[REGION], str):
        raise InferenceError(f"'{REGION}' of tensor '{tensor}' must be a string")
    offset = _whole(tensor, parameters, "shared_memory_offset", 0)
    return region, offset, _whole(tensor, parameters, "shared_memory_byte_size", None)


def _whole(tensor: str, parameters: Mapping[str, object], key: str, default: int | None) -> int:
    value = parameters.get(key)
    value = default if value is None else value
    if type(value) is not int or value < 0:
        raise InferenceError(f"'{key}' of tensor '{tensor}' must be an integer, zero or more")
    return value

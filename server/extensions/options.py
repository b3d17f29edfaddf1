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
# A copy is this many times quicker, and a sort slower, than `offload` expects of a byte.
_COPYING = 16
_SORTING = 4

_Location = tuple[str, int, int]  # It is a region's name, an offset and a size.


class TensorOptions:
    """Only a request with such parameters has one. Each method raises `InferenceError`."""

    def __init__(self) -> None:
        self.sources: dict[str, _Location] = {}
        self.targets: dict[str, _Location] = {}
        self.classes: dict[str, int] = {}
        self._spans: dict[str, Span] = {}

    def note_input(self, name: str, parameters: Mapping[str, object]) -> None:
        self.sources[name] = _location(name, parameters)

    def note_output(self, name: str, parameters: Mapping[str, object]) -> None:
        if count := _count(name, parameters, "classification", 0):
            self.classes[name] = count
        if parameters.get(REGION) is not None:
            for other in ("classification", "binary_data"):
                if parameters.get(other):
                    raise InferenceError(f"Output can't set both '{REGION}' and '{other}'")
            self.targets[name] = _location(name, parameters)

    async def fetch(self, request: Request, regions: Regions, claim: Claim | None = None) -> None:
        """Read the inputs that are in shared memory, into `claim`, and find where outputs go."""
        self._spans = {name: regions.span(*location) for name, location in self.targets.items()}
        spans = {name: regions.span(*location) for name, location in self.sources.items()}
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
        """Classify outputs, or write them to shared memory, which leaves them with no data."""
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


def _location(tensor: str, parameters: Mapping[str, object]) -> _Location:
    if not isinstance(region := parameters[REGION], str):
        raise InferenceError(f"'{REGION}' of tensor '{tensor}' must be a string")
    offset = _count(tensor, parameters, "shared_memory_offset", 0)
    return region, offset, _count(tensor, parameters, "shared_memory_byte_size", None)


def _count(tensor: str, parameters: Mapping[str, object], key: str, default: int | None) -> int:
    value = parameters.get(key)
    value = default if value is None else value
    if type(value) is not int or value < 0:
        raise InferenceError(f"'{key}' of tensor '{tensor}' must be an integer, zero or more")
    return value

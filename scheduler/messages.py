"""What callers and models say to each other. These travel over the link as they are."""

import math

import msgspec

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.tensors import Tensor, data_of

Parameters = dict[str, bool | int | float | str]
SequenceId = int | str

_PARAMETER_BYTES = 128  # What Python takes for a key, a value and their place in a dict.


class Request(msgspec.Struct, array_like=True, gc=False):
    inputs: list[Tensor]
    outputs: tuple[str, ...] = ()  # A caller leaves this empty to ask for all.
    id: str = ""
    parameters: Parameters = {}
    named_outputs: bool = False  # The caller listed `outputs`. Validation sets this.
    trace: dict[str, str] | None = None  # W3C trace context: the caller's, and then its own span's.

    @property
    def size(self) -> int:
        return sum(map(len, map(data_of, self.inputs)))

    @property
    def footprint(self) -> int:
        """The bytes that it counts for in its model's budget: inputs, id and parameters."""
        size = self.size
        if not (self.id or self.parameters):
            return size
        size += 2 * _text_size(self.id)  # Its response will hold it too.
        for name, value in self.parameters.items():
            size += _PARAMETER_BYTES + _text_size(name)
            size += _text_size(value) if type(value) is str else 0
        return size


class Response(msgspec.Struct, array_like=True, gc=False):
    """One of a request's responses. A stream may end with one that is `empty`."""

    outputs: list[Tensor] | None = None
    final: bool = True
    parameters: Parameters = {}
    error: str | None = None
    code: Code = Code.INTERNAL

    @classmethod
    def failure(cls, message: str, code: Code = Code.INTERNAL, *, final: bool = True) -> "Response":
        # An exception's text may hold lone surrogates, which no protocol can carry.
        message = message.encode(errors="backslashreplace").decode()
        return cls(final=final, error=message, code=code)

    @property
    def empty(self) -> bool:
        return self.outputs is None and self.error is None

    @property
    def size(self) -> int:
        """The bytes that it counts for in a stream's window."""
        size = sum(map(len, map(data_of, self.outputs or ())))
        if self.parameters:
            size += len(str(self.parameters))
        return size if self.error is None else size + len(self.error)

    def raise_error(self) -> None:
        if self.error is not None:
            raise InferenceError(self.error, self.code)


class Job(msgspec.Struct, array_like=True, gc=False):
    """A request as an instance gets it. Job ids rise in the order of submission."""

    job_id: int
    request: Request
    # These two are what is left of its `Window`.
    credit: int = 0
    credit_bytes: int = 0
    timeout: float = math.inf  # Seconds until its deadline.
    slot: int | None = None  # The row of the batch that its sequence owns, if it owns one.


def _text_size(text: str) -> int:
    """Text is held twice: as a string, and encoded for the model or for the response.

    One wide character makes Python keep up to four bytes for each.
    """
    return (2 if text.isascii() else 8) * len(text)

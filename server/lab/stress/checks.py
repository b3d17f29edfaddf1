"""Decides whether a response or an error is a fault. It does no I/O."""

import math
import re
from enum import StrEnum

import numpy as np

from tercet.scheduler.spec import TensorSpec
from tercet.scheduler.tensors import ITEM_SIZES, Tensor, dtype_of, format_shape, unpack_strings
from tercet.server.client.answers import Answer, Output, Refused
from tercet.server.http import json_values
from tercet.server.lab.stress.client import Target
from tercet.server.lab.stress.scenario import Behavior, Caller
from tercet.server.lab.values import Array

# A 503 alone may mean that a model has died, so it must say that the server is only busy.
_OVERLOAD = re.compile(
    r"maximum queue size|request timeout expired|queue is full|overloaded|too many "
    r"(?:requests|connections)|: try again",
    re.IGNORECASE,
)


class Outcome(StrEnum):
    """How a request may end on a healthy server."""

    VERIFIED = "verified"
    EMPTY = "empty"  # The stream had no response.
    REJECTED = "rejected"
    OVERLOADED = "overloaded"
    EXPIRED = "expired"
    LEFT = "hung up"


class Kind(StrEnum):
    SERVER_ERROR = "server error"
    CONNECTION = "connection lost"
    CRASH = "crash"
    HANG = "hang"
    MALFORMED = "malformed response"
    METADATA = "response contradicts the metadata"
    WRONG_ID = "wrong id"
    WRONG_ANSWER = "wrong answer"
    LEFT_ALIVE = "left alive"


class Fault(Exception):
    def __init__(self, kind: Kind, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind
        self.detail = detail


def classify_refusal(refusal: Refused, caller: Caller, *, begun: bool) -> Outcome:
    """Classify an error, or raise `Fault`. `begun` says that a response came before it."""
    status = refusal.status
    if caller.behavior is Behavior.DEADLINE and (
        status in (499, 504) or (status is None and "deadline" in refusal.message.lower())
    ):
        return Outcome.EXPIRED
    stated = refusal.retry or _OVERLOAD.search(refusal.message)
    if status == 429 or (status in (503, None) and stated):
        return Outcome.OVERLOADED
    # An error in a stream may have no status. It counts as a refusal if no response came first.
    if (status is None and not begun) or (status is not None and 400 <= status < 499):
        return Outcome.REJECTED
    raise Fault(Kind.SERVER_ERROR, str(refusal))


def check_answer(target: Target, caller: Caller, request_id: str, answer: Answer) -> None:
    """Raise `Fault` if a response is malformed, or contradicts its request or the metadata."""
    if answer.id != request_id:
        raise Fault(Kind.WRONG_ID, f"request {request_id!r} was answered as {answer.id!r}")
    if answer.model != target.model:
        raise Fault(Kind.WRONG_ID, f"the answer is from model {answer.model!r}")
    specs = {spec.name: spec for spec in target.interface.outputs}
    names = [output.name for output in answer.outputs]
    for output in answer.outputs:
        if names.count(output.name) > 1:
            raise Fault(Kind.MALFORMED, f"output {output.name!r} comes twice")
        if specs and output.name not in specs:
            raise Fault(Kind.METADATA, f"the model has no output {output.name!r}")
        if specs:
            _check_spec(target, caller, specs[output.name], output)
        try:
            _check_data(output, output.datatype or specs[output.name].datatype)
        except ValueError as error:
            raise Fault(Kind.MALFORMED, f"output {output.name!r}: {error}") from None
    if not target.decoupled:  # A stream may send its outputs one at a time.
        fields = target.interface.schema.outputs if target.interface.schema else {}
        for name in caller.outputs or specs:
            if name not in names and not (name in fields and fields[name].optional):
                raise Fault(Kind.METADATA, f"output {name!r} is missing")


def array_of(target: Target, output: Output) -> Array:
    """Decode an output that `check_answer` has passed."""
    specs = (spec for spec in target.interface.outputs if spec.name == output.name)
    datatype, data = output.datatype or next(specs).datatype, output.data
    shape = (-1,) if output.shape is None else output.shape
    if isinstance(data, bytes):
        return Tensor(output.name, datatype, output.shape or (), data).to_numpy()
    if datatype == "BYTES":
        data = [e.encode(errors="surrogatepass") if isinstance(e, str) else e for e in data]
    elif "FP" in datatype or datatype == "BF16":
        with np.errstate(all="ignore"):  # NumPy reads null as NaN, and huge numbers from text.
            numbers = np.array([str(e) if type(e) is int else e for e in data], np.float64)
            return numbers.astype(dtype_of(datatype)).reshape(shape)
    return np.array(data, dtype_of(datatype)).reshape(shape)


def _check_spec(target: Target, caller: Caller, spec: TensorSpec, output: Output) -> None:
    def contradiction(got: str, expected: str) -> Fault:
        return Fault(Kind.METADATA, f"output {output.name!r} has {got}; expected {expected}")

    if output.datatype not in (None, spec.datatype):
        raise contradiction(f"type {output.datatype}", spec.datatype)
    expected, shape = spec.published_shape, output.shape
    batch = (-1,) if target.interface.max_batch_size else ()
    if shape is None:
        fixed, count = abs(math.prod(expected)), len(output.data)
        if count != fixed and (-1 not in expected or (fixed and count % fixed)):
            raise contradiction(f"{count} elements", f"shape {format_shape(expected)}")
        return
    if target.is_tercet and expected == (*batch, -1):
        # That is also how Tercet publishes an output whose model promises no shape.
        expected = (-1,) * max(len(shape), len(batch))
    if batch and caller.inputs and not target.decoupled:
        expected = (*caller.inputs[0].shape[:1], *expected[1:])
    if min(shape, default=0) < 0 or not TensorSpec("", "", expected).allows(shape):
        raise contradiction(f"shape {format_shape(shape)}", format_shape(expected))


def _check_data(output: Output, datatype: str) -> None:
    if datatype != "BYTES" and datatype not in ITEM_SIZES:
        raise ValueError(f"unknown data type {datatype!r}")
    data, count = output.data, float(len(output.data))
    if isinstance(data, bytes):
        is_text = datatype == "BYTES"
        count = sum(1 for _ in unpack_strings(data)) if is_text else count / ITEM_SIZES[datatype]
    elif "INT" in datatype or datatype == "BOOL":
        json_values.pack(data, datatype)
    else:
        # Strict JSON has only null for NaN.
        allowed = {str, bytes} if datatype == "BYTES" else {int, float, type(None)}
        if wrong := set(map(type, data)) - allowed:
            raise ValueError(f"an element of {datatype} is a {wrong.pop().__name__}")
    if output.shape is not None and count != math.prod(output.shape):
        raise ValueError(f"{count:.15g} elements do not fill shape {format_shape(output.shape)}")

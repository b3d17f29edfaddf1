"""What an explored model answers, and so what each caller is owed.

A response names its inputs, its model and its place in the stream. One that reaches the wrong
caller, skips a step or comes out of order therefore has the wrong text.
"""

from collections.abc import Iterable, Mapping
from functools import cache

from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.tensors import Tensor

Texts = dict[str, str]  # The text of each tensor, by its name.


class UnequalStreamsError(Exception):
    pass


def tensors(texts: Texts) -> list[Tensor]:
    encoded = {name: text.encode() for name, text in texts.items()}
    return [Tensor(name, "UINT8", (1, len(data)), data) for name, data in encoded.items()]


def texts_of(given: Iterable[Tensor]) -> Texts:
    return {tensor.name: bytes(tensor.data).decode() for tensor in given}


def answer(spec: ModelSpec, inputs: Texts, number: int) -> str:
    joined = "&".join(text for _, text in sorted(inputs.items()))
    return f"{joined}>{spec.name}{number if spec.decoupled else ''}"


def owed_answers(
    specs: Mapping[str, ModelSpec], lengths: Mapping[str, int | None], name: str, text: str
) -> list[Texts]:
    """Return the responses to a request whose inputs all hold this text."""

    def respond(spec: ModelSpec, inputs: Texts) -> list[Texts]:
        if not spec.steps:
            numbers = range(lengths[spec.name] or 1)
            return [dict.fromkeys(spec.outputs, answer(spec, inputs, n)) for n in numbers]

        @cache
        def values(tensor: str) -> tuple[list[str], bool]:
            """Return a tensor's values, and whether they are a stream."""
            for step in spec.steps:
                for output, target in step.outputs.items():
                    if target == tensor:
                        model, (rows, is_stream) = specs[step.model], join(step.inputs)
                        found = [each[output] for row in rows for each in respond(model, row)]
                        return found, is_stream or model.decoupled
            return [inputs.get(tensor, "")], False

        def join(sources: Mapping[str, str]) -> tuple[list[Texts], bool]:
            columns = {key: values(tensor) for key, tensor in sources.items()}
            streams = {len(column) for column, is_stream in columns.values() if is_stream}
            if len(streams) > 1:
                raise UnequalStreamsError
            rows = range(max(streams, default=1))
            joined = [{k: c[n if s else 0] for k, (c, s) in columns.items()} for n in rows]
            return joined, bool(streams)

        return join({output: output for output in spec.outputs})[0]

    return respond(specs[name], dict.fromkeys(specs[name].inputs, text))

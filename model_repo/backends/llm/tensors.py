"""The model's inputs and outputs, under the names that Triton's language model backends use."""

from typing import Any

import msgspec
import numpy as np

from tercet.model_repo.backends.llm.detokenizer import Detokenizer
from tercet.model_repo.backends.llm.prompts import Prompts
from tercet.model_repo.backends.llm.request import REQUEST_INPUT, GenerationRequest, Options
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import config_error
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Request
from tercet.scheduler.tensors import Tensor

_TENSORS = {
    "input": {
        "text_input": ("STRING", 1),
        "input_ids": ("INT32", -1),
        "chat": ("BOOL", 1),
        "max_tokens": ("INT32", 1),
        "temperature": ("FP32", 1),
        "top_p": ("FP32", 1),
        "top_k": ("INT32", 1),
        "min_p": ("FP32", 1),
        "min_tokens": ("INT32", 1),
        "presence_penalty": ("FP32", 1),
        "frequency_penalty": ("FP32", 1),
        "repetition_penalty": ("FP32", 1),
        "seed": ("INT64", 1),
        "stop": ("STRING", -1),
        "ignore_eos": ("BOOL", 1),
        "stream": ("BOOL", 1),
    },
    "output": {
        "text_output": ("STRING", 1),
        "output_ids": ("INT32", -1),
        "finish_reason": ("STRING", 1),
    },
}
# Those backends take these parameters, and this one does not. Any other unknown parameter is
# ignored, since it may be meant for another step of an ensemble.
_REFUSED = (
    *("bad_words", "stop_words", "beam_width", "n", "min_length", "logprobs"),
    "sampling_parameters",
)


class _Given(msgspec.Struct):
    text_input: str | None = None
    input_ids: list[int] | None = None
    chat: bool = False


def complete(config: link.Config) -> None:
    """Check the tensors that a config lists, and fill in the rest. Raises `LoadError`."""
    if "dynamic_batching" in config:
        raise config_error("this backend batches by itself", "dynamic_batching", hint="remove it")
    for kind, tensors in _TENSORS.items():
        for index, tensor in enumerate(config[kind]):
            name = tensor["name"]
            if name not in tensors:
                hint = f"its {kind}s are {', '.join(tensors)}; a config need not list them"
                raise config_error(f"the model has no {kind} '{name}'", kind, index, hint=hint)
            if tensor["data_type"] != (expected := f"TYPE_{tensors[name][0]}"):
                raise config_error(f"{kind} '{name}' is {expected}", kind, index, "data_type")
        optional = {"optional": True} if kind == "input" else {}
        config[kind] = [
            {"name": name, "data_type": f"TYPE_{datatype}", "dims": [size], **optional}
            for name, (datatype, size) in tensors.items()
        ]
    config["model_transaction_policy"] = {"decoupled": True}


def read_request(request: Request, prompts: Prompts) -> GenerationRequest:
    """Read a prompt and its options, each an input or a parameter. Raises `InferenceError`."""
    if request.inputs and request.inputs[0].name == REQUEST_INPUT:
        return msgspec.msgpack.decode(request.inputs[0].data, type=GenerationRequest)
    fields: dict[str, Any] = dict(request.parameters)
    for name in _REFUSED:
        if name in fields:
            raise InferenceError(f"parameter '{name}' is not supported")
    fields |= {tensor.name: _value(tensor) for tensor in request.inputs}
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    try:
        given, options = msgspec.convert(fields, _Given), msgspec.convert(fields, Options)
    except msgspec.ValidationError as error:
        raise InferenceError(str(error)) from None
    if given.input_ids is not None and given.text_input is None and not given.chat:
        return GenerationRequest(given.input_ids, options)
    if given.input_ids is not None or given.text_input is None:
        raise InferenceError("give either 'text_input' or 'input_ids'; 'chat' needs the first")
    if given.chat:
        messages = [{"role": "user", "content": given.text_input}]
        return GenerationRequest(prompts.of_chat(messages), options)
    return GenerationRequest(prompts.of_text(given.text_input), options)


def outputs_of(
    detokenizer: Detokenizer, reason: str, request: Request, *, batched: bool
) -> list[Tensor]:
    text, tokens = detokenizer.take()
    arrays = {
        "text_output": np.array([text], object),
        "output_ids": np.array(tokens, np.int32),
        "finish_reason": np.array([reason], object),
    }
    return [
        Tensor.from_numpy(name, arrays[name][None] if batched else arrays[name])
        for name in request.outputs
    ]


def _value(tensor: Tensor) -> Any:
    if len(tensor.shape) > 1 and tensor.shape[0] != 1:
        raise InferenceError(f"input '{tensor.name}' holds a batch: send one prompt a request")
    values = tensor.to_numpy().ravel().tolist()
    if tensor.datatype == "BYTES":
        try:
            values = [value.decode() for value in values]
        except UnicodeDecodeError as error:
            raise InferenceError(f"input '{tensor.name}' is not UTF-8 text: {error}") from None
    return values if _TENSORS["input"][tensor.name][1] == -1 else values[0]

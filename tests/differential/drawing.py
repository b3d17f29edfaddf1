"""Models that echo their inputs, and requests to them that are right, or wrong in a way or two."""

import json
import math
from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from tritonclient.grpc.service_pb2 import ModelInferRequest

from tercet.scheduler.tensors import Tensor, dtype_of, to_config_type
from tests.support.repos import tensor, write_model

ECHO = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        outputs = [pb_utils.Tensor(t.name().upper(), t.as_numpy()) for t in request.inputs()]
        seen = [sorted(request.requested_output_names()), request.request_id(), request.flags()]
        seen += [sorted(__import__("json").loads(request.parameters()).items())]
        seen += [sorted((t.name(), t.as_numpy().shape) for t in request.inputs())]
        shape = (*request.inputs()[0].as_numpy().shape[:BATCHED], 1)
        outputs.append(pb_utils.Tensor("SEEN", np.full(shape, ascii(seen), object)))
        return pb_utils.InferenceResponse(outputs)
"""
# Each model's max_batch_size, and its inputs' types, dims and other fields.
MODELS = {
    "whole": (0, {"a": ("INT8", [2]), "b": ("UINT64", [-1]), "c": ("INT32", [-1, 2])}),
    "real": (4, {"a": ("FP32", [-1]), "b": ("FP64", [1, 2])}),
    "other": (2, {"a": ("BYTES", [-1]), "b": ("BOOL", [2]), "c": ("FP16", [1], "optional: true")}),
    "shaped": (3, {"a": ("INT64", [4], "reshape { shape: [2, 2] }")}),
}
MODELS["chain"] = MODELS["real"]


def write_repository(root):
    for name, (batch, inputs) in MODELS.items():
        config = f"max_batch_size: {batch}\n" + tensor("output", "SEEN", "STRING", "1")
        for key, (datatype, dims, *extra) in inputs.items():
            kind, dims = to_config_type(datatype).removeprefix("TYPE_"), str(dims)[1:-1]
            config += tensor("input", key, kind, dims, *extra)
            kept = [text for text in extra if "reshape" in text]
            config += tensor(
                "output", key.upper(), kind, dims, *kept, *['label_filename: "l"'][len(kept) :]
            )
        if name == "chain":
            maps = [f'input_map {{ key: "{n}" value: "{n}" }}' for n in "ab"]
            maps += [f'output_map {{ key: "{n}" value: "{n}" }}' for n in ("A", "B", "SEEN")]
            step = f'step {{ model_name: "real" model_version: -1 {" ".join(maps)} }}'
            config += f'platform: "ensemble" ensemble_scheduling {{ {step} }}'
        else:
            config += 'backend: "python"'
        folder = write_model(root, name, config, ECHO + f"BATCHED = {min(batch, 1)}")
        (folder.parent / "l").write_text("zero\none\n")


@dataclass
class Given:
    name: str
    datatype: str
    shape: list
    array: np.ndarray

    @property
    def raw(self):
        return Tensor.from_numpy("", self.array).data


@dataclass
class DrawnRequest:
    model: str
    inputs: list
    outputs: dict = field(default_factory=dict)  # Each one's parameters.
    version: str = ""
    id: str = ""
    parameters: dict = field(default_factory=dict)

    def as_http(self, *, binary):
        entries = [{"name": x.name, "datatype": x.datatype, "shape": x.shape} for x in self.inputs]
        for entry, x in zip(entries, self.inputs, strict=True):
            raw = {"parameters": {"binary_data_size": len(x.raw)}}
            entry |= raw if binary else {"data": x.array.ravel().tolist()}
        body = {"inputs": entries, "parameters": self.parameters | {"binary_data_output": binary}}
        body |= {"id": self.id} if self.id else {}
        if self.outputs:
            asked = {name: more | {"binary_data": binary} for name, more in self.outputs.items()}
            body["outputs"] = [{"name": name, "parameters": more} for name, more in asked.items()]
        text = json.dumps(body, default=bytes.decode).encode()
        path = f"/v2/models/{self.model}{self.version and '/versions/'}{self.version}/infer"
        if not binary:
            return path, text, {}
        headers = {"Inference-Header-Content-Length": str(len(text))}
        return path, b"".join([text, *(x.raw for x in self.inputs)]), headers

    def as_grpc(self):
        def typed(parameters):
            kinds = {bool: "bool", int: "int64", float: "double", str: "string"}
            return {key: {f"{kinds[type(v)]}_param": v} for key, v in parameters.items()}

        return ModelInferRequest(
            model_name=self.model,
            model_version=self.version,
            id=self.id,
            parameters=typed(self.parameters),
            inputs=[
                {"name": x.name, "datatype": x.datatype, "shape": x.shape} for x in self.inputs
            ],
            outputs=[{"name": n, "parameters": typed(more)} for n, more in self.outputs.items()],
            raw_input_contents=[x.raw for x in self.inputs],
        )


_TEXT = st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=4)
_PARAMETERS = st.dictionaries(
    st.sampled_from(["style", "é", "priority", "timeout", "triton_mine", "sequence_start"]),
    st.sampled_from([0, 10**9, -1, True, "text", 0.5]),
    max_size=2,
)


def _array(draw, datatype, shape):
    if datatype == "BYTES":
        return draw(npst.arrays(object, shape, elements=_TEXT.map(str.encode)))
    if not datatype.startswith("FP"):
        return draw(npst.arrays(dtype_of(datatype), shape))
    eighths = st.integers(-2000, 2000).map(lambda n: n / 8)
    return draw(npst.arrays(dtype_of(datatype), shape, elements=eighths))


@st.composite
def asks(draw):
    model = draw(st.sampled_from(list(MODELS)))
    batch, declared = MODELS[model]
    rows = [draw(st.integers(1, batch))] if batch else []
    drawn = DrawnRequest(model, [], id=draw(_TEXT), version=draw(st.sampled_from(["", "1"])))
    for name, (datatype, dims, *extra) in declared.items():
        if "optional: true" not in extra or draw(st.booleans()):
            shape = rows + [draw(st.integers(0, 3)) if dim == -1 else dim for dim in dims]
            drawn.inputs.append(Given(name, datatype, shape, _array(draw, datatype, tuple(shape))))
    for x in draw(st.lists(st.sampled_from(drawn.inputs), max_size=2)):
        # Triton 2.51 crashes on the classes of strings, and its order of equal scores varies.
        ranked = x.datatype != "BYTES" and 0 < len(set(x.array.ravel().tolist())) == x.array.size
        count = draw(st.sampled_from([0, 1, 9])) if ranked else 0
        drawn.outputs[x.name.upper()] = {"classification": count} if count else {}
    for _ in range(draw(st.sampled_from([0, 0, 1, 1, 2]))):
        _spoil(draw, drawn)
    return drawn


def _spoil(draw, drawn):
    x = draw(st.sampled_from(drawn.inputs))
    match draw(st.integers(0, 10)):
        case 0:
            drawn.model = "absent"
        case 1:
            drawn.version = "2"
        case 2:
            x.name = "unknown"
        case 3:
            x.datatype = draw(st.sampled_from(["FP32", "INT32", "BYTES", "BOOL"]))
            x.array = _array(draw, x.datatype, x.array.shape)
        case 4:
            x.shape = draw(st.lists(st.integers(0, 5), max_size=3))
            x.array = _array(draw, x.datatype, math.prod(x.shape))
        case 5:
            x.array = _array(draw, x.datatype, x.array.size + 1)
        case 6 if len(drawn.inputs) > 1:
            drawn.inputs = [other for other in drawn.inputs if other is not x]
        case 7:
            drawn.inputs.append(x)
        case 8:
            drawn.outputs["unknown"] = {}
        case _:
            drawn.parameters = draw(_PARAMETERS)

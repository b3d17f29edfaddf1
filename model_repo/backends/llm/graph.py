"""Build the ONNX graph of one pass through a Llama-family network.

A pass takes the tokens of several sequences as one flat list of N rows. Only attention sees them
as B sequences, padded to T positions each, which it gathers from the pool of blocks. Each KV head
gets S queries: those of all the query heads that share it, for each row of the sequence.

| Input | Shape | |
|---|---|---|
| hidden | [1, N, hidden] | The tokens' embeddings, from `Embeddings` |
| cos, sin | [N, 1, head/2] | Their rotations |
| pool | [slabs, 32, head] | Every block, as one slab for each layer, key or value, and KV head |
| slabs | [B, KV heads, T/32] | Each sequence's slabs of the first layer's keys |
| scatter | [N, KV heads, 1, 3] | Where among those gathered each new key and value goes |
| padded | [B, KV heads, S] | Which of the N x heads queries is at each place in the padded batch |
| unpadded | [N, heads] | The place in that batch of each query |
| mask | [B, 1, S, T] | Zero where a query may attend, and minus infinity elsewhere |
| last | [L] | The rows that need logits: one or more at the end of each sequence |

The outputs are `logits` [1, L, vocabulary] and the new rows' `kv` [N, layers x 2 x KV heads, 1,
head]. In int8, the linear layers multiply integers, and `pool` and `kv` are in fp16.
"""

from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tercet.model_repo.backends.llm.quantization import LEVELS, Quantized, quantize, rotation
from tercet.model_repo.backends.llm.weights import Weights

_FLOAT_INPUTS = ("hidden", "cos", "sin", "mask")
_INDEX_INPUTS = ("slabs", "scatter", "padded", "unpadded", "last")
_CONTRIB = "com.microsoft"


class Embeddings(NamedTuple):
    values: NDArray[Any]
    scales: NDArray[np.float32]

    def of(self, tokens: list[int]) -> NDArray[np.float32]:
        return np.asarray(self.values[tokens] * self.scales[tokens, None], np.float32)


class Graph:
    def __init__(self, checkpoint: Checkpoint, folder: Path) -> None:
        """`folder` takes the graph's files, which are needed until a session has loaded them."""
        # These are the fp32 weights. The graph only refers to them, as a protobuf holds only 2 GB.
        self.arrays: dict[str, NDArray[np.float32]] = {}
        self._shape = checkpoint.architecture
        self._is_int8 = self._shape.is_int8
        self._weights = Weights(checkpoint)
        self._folder = folder
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._shared: dict[bytes, str] = {}
        self._new_kv: list[str] = []

    def embeddings(self) -> Embeddings:
        height, width = self._shape.vocab_size, self._shape.hidden_size
        if self._is_int8:
            return Embeddings(*self._quantized(width, {"model.embed_tokens": height}))
        table = self._weights.read("model.embed_tokens.weight", height, width)
        return Embeddings(table, np.ones(height, np.float32))

    def build(self) -> Path:
        shape, x = self._shape, "hidden"
        if self._is_int8:  # The embeddings are stored rotated.
            x = self._hadamard(x, shape.hidden_size)
        for layer in range(shape.num_hidden_layers):
            name = f"model.layers.{layer}"
            normed = self._norm(x, f"{name}.input_layernorm", shape.hidden_size)
            x = self._op("Add", x, self._attention(normed, f"{name}.self_attn", layer))
            if layer == shape.num_hidden_layers - 1:  # Most rows need no logits.
                x = self._op("Gather", x, "last", axis=1)
            normed = self._norm(x, f"{name}.post_attention_layernorm", shape.hidden_size)
            x = self._op("Add", x, self._mlp(normed, f"{name}.mlp"))
        is_tied = shape.tie_word_embeddings
        head = {"model.embed_tokens" if is_tied else "lm_head": shape.vocab_size}
        normed = self._norm(x, "model.norm", shape.hidden_size)
        logits = self._linear(normed, shape.hidden_size, head)
        self._nodes.append(helper.make_node("Identity", [logits], ["logits"]))
        self._nodes.append(helper.make_node("Concat", self._new_kv, ["kv"], axis=1))

        def values(names: tuple[str, ...], kind: int) -> list[Any]:
            return [helper.make_tensor_value_info(name, kind, None) for name in names]

        inputs = values(_FLOAT_INPUTS, TensorProto.FLOAT) + values(_INDEX_INPUTS, TensorProto.INT64)
        kv_type = helper.np_dtype_to_tensor_dtype(shape.kv_type)
        inputs += values(("pool",), kv_type)
        outputs = values(("logits",), TensorProto.FLOAT) + values(("kv",), kv_type)
        graph = helper.make_graph(self._nodes, "llama", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid(_CONTRIB, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
        path = self._folder / "model.onnx"
        path.write_bytes(model.SerializeToString())
        return path

    def _attention(self, x: str, name: str, layer: int) -> str:
        shape = self._shape
        heads, kv_heads, size = shape.num_attention_heads, shape.kv_heads, shape.head_size
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        widths = {f"{name}.{kind}_proj": count * size for kind, count in counts.items()}
        joined = self._linear(x, shape.hidden_size, widths)
        joined = self._reshape(joined, -1, sum(counts.values()), 1, size)
        q, k, v = self._split(joined, 1, *counts.values())
        q, k = self._rotated(q, f"{name}.q_norm"), self._rotated(k, f"{name}.k_norm")
        keys, values = self._with_past(k, 2 * layer), self._with_past(v, 2 * layer + 1)
        q = self._op("Gather", self._reshape(q, -1, size), "padded")
        mixed = self._op("Attention", q, keys, values, "mask")
        rows = self._op("Gather", self._reshape(mixed, -1, size), "unpadded")
        rows = self._reshape(rows, 1, -1, heads * size)
        return self._linear(rows, heads * size, {f"{name}.o_proj": shape.hidden_size})

    def _rotated(self, x: str, norm: str) -> str:
        if f"{norm}.weight" in self._weights:
            x = self._norm(x, norm, self._shape.head_size)
        return self._op("RotaryEmbedding", x, "cos", "sin")

    def _with_past(self, new: str, number: int) -> str:
        if self._is_int8:
            new = self._op("Cast", new, to=TensorProto.FLOAT16)
        self._new_kv.append(new)
        slabs = self._op("Add", "slabs", self._integers(number * self._shape.kv_heads))
        past = self._reshape(self._op("Gather", "pool", slabs), 0, 0, -1, self._shape.head_size)
        whole = self._op("ScatterND", past, "scatter", new)
        return self._op("Cast", whole, to=TensorProto.FLOAT) if self._is_int8 else whole

    def _mlp(self, x: str, name: str) -> str:
        outer, inner = self._shape.hidden_size, self._shape.intermediate_size
        both = self._linear(x, outer, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner})
        gate, up = self._split(both, 2, inner, inner)
        silu = self._op("QuickGelu", gate, alpha=1.0, domain=_CONTRIB)  # x * sigmoid(alpha * x)
        return self._linear(self._op("Mul", silu, up), inner, {f"{name}.down_proj": outer})

    def _linear(self, x: str, width: int, parts: dict[str, int]) -> str:
        """Apply several linear layers to `x` in one product. `parts` gives each one's width."""
        read = self._weights.read
        if self._is_int8:
            x = self._integer_product(self._hadamard(x, width), self._quantized(width, parts))
        else:
            matrix = np.concatenate([read(f"{n}.weight", out, width) for n, out in parts.items()])
            x = self._op("FusedMatMul", x, self._array(matrix), transB=1, domain=_CONTRIB)
        if any(f"{name}.bias" in self._weights for name in parts):
            bias = np.concatenate([read(f"{name}.bias", out) for name, out in parts.items()])
            x = self._op("Add", x, self._array(bias))
        return x

    def _quantized(self, width: int, parts: dict[str, int]) -> Quantized:
        slices = (self._weights.slices(f"{n}.weight", out, width) for n, out in parts.items())
        return quantize(chain.from_iterable(slices), sum(parts.values()), width)

    def _hadamard(self, x: str, width: int) -> str:
        matrix = rotation(width)
        blocks = self._op("MatMul", self._reshape(x, -1, len(matrix)), self._constant(matrix))
        return self._reshape(blocks, 1, -1, width)

    def _integer_product(self, x: str, matrix: Quantized) -> str:
        """Give each row of `x` a scale of its own, so that no request affects another's answer."""
        largest = self._op("ReduceMax", self._op("Abs", x), self._integers(-1))
        step, zero = self._constant(np.float32(1 / LEVELS)), self._constant(np.uint8(128))
        # ONNX Runtime 1.23 has no kernel for the standard operator at this opset.
        x = self._op("QuantizeLinear", self._op("Div", x, largest), step, zero, domain=_CONTRIB)
        values = self._file(matrix.values.T)
        scales = self._array(np.divide(matrix.scales, LEVELS, dtype=np.float32))
        return self._op("MatMulIntegerToFloat", x, values, largest, scales, zero, domain=_CONTRIB)

    def _norm(self, x: str, name: str, width: int) -> str:
        scale = self._array(self._weights.read(f"{name}.weight", width))
        return self._op("RMSNormalization", x, scale, epsilon=self._shape.rms_norm_eps)

    def _reshape(self, x: str, *shape: int) -> str:
        return self._op("Reshape", x, self._integers(*shape))

    def _split(self, x: str, axis: int, *sizes: int) -> list[str]:
        names = [f"n{len(self._nodes)}_{number}" for number in range(len(sizes))]
        self._nodes.append(helper.make_node("Split", [x, self._integers(*sizes)], names, axis=axis))
        return names

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"n{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def _integers(self, *values: int) -> str:
        return self._constant(np.array(values, np.int64))

    def _constant(self, value: NDArray[Any] | np.generic) -> str:
        tensor = numpy_helper.from_array(np.asarray(value))
        if (key := tensor.SerializeToString()) not in self._shared:
            tensor.name = self._shared[key] = f"c{len(self._constants)}"
            self._constants.append(tensor)
        return self._shared[key]

    def _array(self, array: NDArray[np.float32]) -> str:
        name = self._external(array)
        self.arrays[name] = array
        return name

    def _file(self, array: NDArray[np.int8]) -> str:
        """A session maps and repacks such files in turn, so it never holds the weights twice."""
        name = self._external(array)
        (self._folder / name).write_bytes(array.tobytes())
        return name

    def _external(self, array: NDArray[Any]) -> str:
        name, kind = f"c{len(self._constants)}", helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=kind, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=name)
        self._constants.append(tensor)
        return name

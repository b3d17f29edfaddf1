"""Build the ONNX graph of one pass through a Llama-family network, in fp32.

A pass takes the tokens of several sequences as one flat list of N rows. Only attention sees them
as B sequences, padded to S rows and T positions each, which it gathers from the pool of blocks.

| Input | Shape | |
|---|---|---|
| hidden | [1, N, hidden] | The tokens' embeddings |
| cos, sin | [1, N, head/2] | Their rotations |
| pool | [slabs, 32, head] | Every block, as one slab for each layer, key or value, and KV head |
| slabs | [B, KV heads, T/32] | Each sequence's slabs of the first layer's keys |
| scatter | [N, KV heads, 3] | Where among those gathered each new key and value goes |
| padded | [B, S] | The row for each position in the padded batch |
| unpadded | [1, N] | The position in that batch for each row |
| mask | [B, 1, S, T] | Zero where a row may attend, and minus infinity elsewhere |
| last | [L] | The rows that need logits: one or more at the end of each sequence |

The outputs are `logits` [1, L, vocabulary] and the new rows' `kv` [N, layers x 2 x KV heads, head].
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from tercet.model_repo.backends.llm.checkpoint import Architecture
from tercet.model_repo.backends.llm.weights import Weights

_FLOAT_INPUTS = ("hidden", "cos", "sin", "pool", "mask")
_INDEX_INPUTS = ("slabs", "scatter", "padded", "unpadded", "last")
_CONTRIB = "com.microsoft"


class Graph:
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        # These are the weights. The graph only refers to them, as a protobuf holds at most 2 GB.
        self.arrays: dict[str, NDArray[np.float32]] = {}
        self._shape = architecture
        self._weights = weights
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._new_kv: list[str] = []

    def build(self) -> bytes:
        shape, x = self._shape, "hidden"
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
        outputs = values(("logits", "kv"), TensorProto.FLOAT)
        graph = helper.make_graph(self._nodes, "llama", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid(_CONTRIB, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString()

    def _attention(self, x: str, name: str, layer: int) -> str:
        shape = self._shape
        heads, kv_heads, size = shape.num_attention_heads, shape.kv_heads, shape.head_size
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        widths = {f"{name}.{kind}_proj": count * size for kind, count in counts.items()}
        joined = self._linear(x, shape.hidden_size, widths)
        joined = self._reshape(joined, -1, sum(counts.values()), size)
        q, k, v = self._split(joined, 1, *counts.values())
        q = self._rotated(q, f"{name}.q_norm", heads)
        k = self._rotated(k, f"{name}.k_norm", kv_heads)
        self._new_kv += [k, v]
        keys, values = self._with_past(k, 2 * layer), self._with_past(v, 2 * layer + 1)
        q = self._op("Transpose", self._op("Gather", q, "padded"), perm=[0, 2, 1, 3])
        mixed = self._op("Attention", q, keys, values, "mask")
        mixed = self._op("Transpose", mixed, perm=[0, 2, 1, 3])
        rows = self._op("Gather", self._reshape(mixed, -1, heads * size), "unpadded")
        return self._linear(rows, heads * size, {f"{name}.o_proj": shape.hidden_size})

    def _rotated(self, x: str, norm: str, heads: int) -> str:
        size = self._shape.head_size
        if f"{norm}.weight" in self._weights:
            x = self._norm(x, norm, size)
        x = self._reshape(x, 1, -1, heads * size)
        x = self._op("RotaryEmbedding", x, "cos", "sin", num_heads=heads)
        return self._reshape(x, -1, heads, size)

    def _with_past(self, new: str, number: int) -> str:
        slabs = self._op("Add", "slabs", self._integers(number * self._shape.kv_heads))
        past = self._reshape(self._op("Gather", "pool", slabs), 0, 0, -1, self._shape.head_size)
        return self._op("ScatterND", past, "scatter", new)

    def _mlp(self, x: str, name: str) -> str:
        outer, inner = self._shape.hidden_size, self._shape.intermediate_size
        both = self._linear(x, outer, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner})
        gate, up = self._split(both, 2, inner, inner)
        silu = self._op("QuickGelu", gate, alpha=1.0, domain=_CONTRIB)  # x * sigmoid(alpha * x)
        return self._linear(self._op("Mul", silu, up), inner, {f"{name}.down_proj": outer})

    def _linear(self, x: str, width: int, parts: dict[str, int]) -> str:
        """Apply several linear layers to `x` in one product. `parts` gives each one's width."""
        read = self._weights.read
        matrix = np.concatenate([read(f"{n}.weight", out, width) for n, out in parts.items()])
        x = self._op("FusedMatMul", x, self._array(matrix), transB=1, domain=_CONTRIB)
        if any(f"{name}.bias" in self._weights for name in parts):
            bias = np.concatenate([read(f"{name}.bias", out) for name, out in parts.items()])
            x = self._op("Add", x, self._array(bias))
        return x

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
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name

    def _array(self, array: NDArray[np.float32]) -> str:
        name = f"c{len(self._constants)}"
        tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="memory")
        self._constants.append(tensor)
        self.arrays[name] = array
        return name

"""The int8 network against the fp32 one, and against itself in other batches."""

from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from tercet.model_repo.backends.llm.blocks import blocks_for
from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tercet.model_repo.backends.llm.model_runner import ModelRunner
from tercet.model_repo.backends.llm.quantization import quantize, rotation
from tercet.model_repo.backends.llm.scheduler import Chunk, Sequence
from tests.support import tiny_llm

BLOCKS = 20  # Each sequence has this many.


def load(folder, quantization="int8", threads=1):
    return ModelRunner(Checkpoint(str(folder), quantization=quantization), 3 * BLOCKS, threads)


async def logits_of(runner, prompts, step=1000):
    """Run the prompts together, `step` tokens of each at a time. Return the first one's logits."""
    rows = [[] for _ in prompts]
    recorders = [SimpleNamespace(read=lambda new, _, own=own: own.extend(new)) for own in rows]
    sequences = [Sequence(p, len(p), r, bool) for p, r in zip(prompts, recorders, strict=True)]
    for start in range(0, len(prompts[0]), step):
        chunks = []
        for number, sequence in enumerate(sequences):
            if tokens := sequence.tokens[start : start + step]:
                blocks = [number * BLOCKS + n for n in range(blocks_for(start + len(tokens)))]
                chunks.append(Chunk(sequence, start, tokens, blocks, len(tokens)))
        await runner.step(chunks)
    return np.array(rows[0])


async def assert_close_to_fp32(folder):
    prompts = [tiny_llm.prompt_of(70)]
    exact, rounded = [await logits_of(load(folder, kind), prompts, 30) for kind in ("none", "int8")]
    assert 0 < np.linalg.norm(rounded - exact) < 0.08 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", tiny_llm.FAMILY)
async def test_logits_are_close_to_fp32(tmp_path, name):
    await assert_close_to_fp32(tiny_llm.write_tiny(tmp_path, **tiny_llm.FAMILY[name]))


async def test_widths_may_be_odd(tmp_path):
    await assert_close_to_fp32(tiny_llm.write_tiny(tmp_path, hidden_size=33, intermediate_size=50))


async def test_zeros_stay_finite(tmp_path):
    """A padding token's embedding is often zero, and a pruned layer's weights are."""
    arrays = tiny_llm.weights(tiny_llm.CONFIG, 0)
    arrays["model.embed_tokens.weight"][tiny_llm.prompt_of(1)] = 0
    arrays["model.layers.0.mlp.up_proj.weight"][:] = 0
    save_file(arrays, tiny_llm.write_tiny(tmp_path) / "model.safetensors")
    await assert_close_to_fp32(tmp_path)


@pytest.mark.parametrize("kv_heads", [2, 4])
async def test_other_requests_and_the_size_of_a_step_change_nothing(tmp_path, kv_heads):
    runner = load(tiny_llm.write_tiny(tmp_path, num_key_value_heads=kv_heads, head_dim=64))
    prompts = [tiny_llm.prompt_of(length, length) for length in (300, 7, 330)]
    alone = await logits_of(runner, prompts[:1])
    for step in 1, 45, 1000:
        np.testing.assert_array_equal(await logits_of(runner, prompts, step), alone)


def test_an_outlier_leaves_the_rest_of_its_row_enough_levels():
    rows = np.random.RandomState(0).normal(size=(50, 128)).astype(np.float32)
    rows[:, 5] = 300  # Without the rotation, most other values would round to zero.
    values, scales = quantize([rows[:20], rows[20:]], *rows.shape)
    restored = (values * scales[:, None]).reshape(-1, 64) @ rotation(128)
    assert (restored.reshape(rows.shape) - rows).std() < 0.2


def test_two_neighbours_cannot_saturate_a_16_bit_sum():
    rows = np.random.RandomState(0).normal(size=(2000, 64)).astype(np.float32)
    values = quantize([rows], *rows.shape).values.astype(int)
    assert 255 * np.abs(values[:, ::2] + values[:, 1::2]).max() < 2**15

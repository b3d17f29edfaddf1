"""Runs forward passes on ONNX Runtime, and owns the memory of the KV blocks."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import trio
from numpy.typing import NDArray

from tercet.model_repo.backends.llm.blocks import BLOCK_TOKENS, blocks_for
from tercet.model_repo.backends.llm.checkpoint import Architecture, Checkpoint
from tercet.model_repo.backends.llm.graph import Embeddings, Graph
from tercet.model_repo.backends.llm.huge_pages import use_huge_pages
from tercet.model_repo.backends.llm.scheduler import Chunk, Sequence
from tercet.model_repo.ipc.malloc import trim_malloc
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.model_repo.ipc.scratch import Scratch

Floats = NDArray[np.float32]

# These are rough costs, where one row's attention to one position costs 1.
_GATHER_COST = 12  # This is the cost of fetching a position from the cache.
_PASS_COST = 50_000  # This is the cost of reading the weights once more.


class _Pass(NamedTuple):
    sequences: set[Sequence]
    options: Any  # Another thread can stop the pass through these `RunOptions`.


class ModelRunner:
    def __init__(self, checkpoint: Checkpoint, blocks: int, threads: int) -> None:
        """Load the weights and allocate the blocks. Raises `LoadError`."""
        self._shape = shape = checkpoint.architecture
        self._session, self._embeddings = _load(checkpoint, threads)
        trim_malloc()
        use_huge_pages()
        self._frequencies = _frequencies(shape)
        self._slabs = shape.num_hidden_layers * 2 * shape.kv_heads
        self._pool = np.zeros((blocks, self._slabs, BLOCK_TOKENS, shape.head_size), shape.kv_type)
        self._wanted: set[Sequence] = set()
        self._pass: _Pass | None = None  # The step's thread is running this pass.

    async def step(self, chunks: list[Chunk]) -> list[tuple[Chunk, int | None]]:
        """Compute the chunks that are not dropped. A sequence's last chunk gets its next token."""
        self._wanted = {chunk.sequence for chunk in chunks}
        try:
            return await trio.to_thread.run_sync(list, self._compute(chunks))
        finally:
            self._wanted, self._pass = set(), None

    def drop(self, sequence: Sequence) -> None:
        """Stop computing a sequence. A pass with no sequence left stops at its next operator."""
        self._wanted.discard(sequence)
        if (current := self._pass) and self._wanted.isdisjoint(current.sequences):
            current.options.terminate = True

    def read(self, block: int, tokens: int) -> bytes:
        return self._pool[block, :, :tokens].tobytes()

    def write(self, block: int, data: memoryview) -> None:
        rows = np.frombuffer(data, self._pool.dtype).reshape(self._slabs, -1, self._shape.head_size)
        self._pool[block, :, : rows.shape[1]] = rows
        self._pool[block, :, rows.shape[1] :] = 0

    def _compute(self, chunks: list[Chunk]) -> Iterator[tuple[Chunk, int | None]]:
        for group in _groups(chunks):
            options = onnxruntime.RunOptions()
            options.log_severity_level = 4  # A terminated run is no error; real ones are raised.
            self._pass = _Pass({chunk.sequence for chunk in group}, options)
            if not (group := [chunk for chunk in group if chunk.sequence in self._wanted]):
                continue
            for chunk in group:  # A mask does not hide a NaN that a block's last owner left.
                for block in chunk.blocks[blocks_for(chunk.start) :]:
                    self._pool[block] = 0
            try:
                [logits], kv = self._session.run(None, self._feed(group), options)
            except Exception:
                if options.terminate:
                    continue
                raise
            for chunk in group:
                numbers, offsets = np.divmod(np.arange(chunk.start, chunk.end), BLOCK_TOKENS)
                self._pool[np.array(chunk.blocks)[numbers], :, offsets] = kv[: len(offsets), :, 0]
                kv = kv[len(offsets) :]
                rows, logits = logits[: chunk.logit_rows], logits[chunk.logit_rows :]
                yield chunk, chunk.sequence.sampler.read(rows, chunk.end)

    def _feed(self, chunks: list[Chunk]) -> dict[str, NDArray[Any]]:
        """Build the inputs of one pass. The docstring of `graph` has their shapes and meanings."""
        lengths = np.array([len(chunk.tokens) for chunk in chunks])
        ends = lengths.cumsum()
        starts = ends - lengths
        owners = np.repeat(np.arange(len(chunks)), lengths)
        positions = np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks])
        widest = max(len(chunk.blocks) for chunk in chunks)
        blocks = np.array([c.blocks + c.blocks[:1] * (widest - len(c.blocks)) for c in chunks])
        heads = np.arange(self._shape.kv_heads)
        sharing = self._shape.num_attention_heads // len(heads)
        # A product with one row has a kernel of its own, whose last bits differ from the others'.
        queries = max(lengths.max() * sharing, 2)
        offsets, members = np.divmod(np.arange(queries), sharing)
        rows = np.minimum(starts[:, None] + offsets, ends[:, None] - 1)
        padded = (rows[:, None] * len(heads) + heads[:, None]) * sharing + members
        firsts = (np.arange(ends[-1]) - starts[owners]) * sharing
        places = (owners[:, None] * len(heads) + heads) * queries + firsts[:, None]
        behind = positions[rows][:, None, :, None] - np.arange(widest * BLOCK_TOKENS)
        visible = (behind >= 0) & (behind < (self._shape.window or math.inf))
        angles = positions.astype(np.float32)[:, None, None] * self._frequencies
        scatter = np.broadcast_arrays(owners[:, None], heads, positions[:, None])
        last = [np.arange(end - c.logit_rows, end) for c, end in zip(chunks, ends, strict=True)]
        return {
            "hidden": self._embeddings.of([t for chunk in chunks for t in chunk.tokens])[None],
            "cos": np.cos(angles),
            "sin": np.sin(angles),
            "pool": self._pool.reshape(-1, BLOCK_TOKENS, self._shape.head_size),
            "slabs": blocks[:, None] * self._slabs + heads[:, None],
            "scatter": np.stack(scatter, -1)[:, :, None],
            "padded": padded,
            "unpadded": (places[:, :, None] + np.arange(sharing)).reshape(len(places), -1),
            "mask": np.where(visible, np.float32(0), np.float32(-np.inf)),
            "last": np.concatenate(last),
        }


def _load(checkpoint: Checkpoint, threads: int) -> tuple[Any, Embeddings]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    onnxruntime.disable_telemetry_events()
    scratch = Scratch("weights")
    try:
        graph = Graph(checkpoint, scratch.path)
        model = graph.build()
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(a) for a in graph.arrays.values()]
        options.add_external_initializers(list(graph.arrays), values)
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except OSError as error:
        message = f"cannot write to {scratch.path.parent}: {error.strerror}"
        raise LoadError(
            Problem(message, "set TMPDIR to a folder with room for the model")
        ) from None
    finally:
        scratch.remove()
    return session, graph.embeddings()


def _groups(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    """Group chunks into passes, while padding a group costs less than another pass would."""
    group: list[Chunk] = []
    rows = positions = useful = 0
    for chunk in sorted(chunks, key=lambda chunk: (len(chunk.tokens), chunk.end)):
        own = (len(chunk.tokens) + _GATHER_COST) * chunk.end
        rows, positions = len(chunk.tokens), max(positions, chunk.end)
        if (len(group) + 1) * (rows + _GATHER_COST) * positions > useful + own + _PASS_COST:
            yield group
            group, positions, useful = [], chunk.end, 0
        group.append(chunk)
        useful += own
    yield group


def _frequencies(shape: Architecture) -> Floats:
    rope, size = shape.rope, shape.head_size
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    plain = (1 / np.float32(rope.rope_theta or shape.rope_theta) ** exponents).astype(np.float32)
    if rope.kind == "default":
        return plain
    kept: Floats | float = 0
    if rope.kind == "llama3":  # Slow rotations are stretched, fast ones kept, and the rest blended.
        turns = plain * (rope.original_max_position_embeddings / (2 * math.pi))
        span = rope.high_freq_factor - rope.low_freq_factor
        kept = np.clip((turns - rope.low_freq_factor) / span, 0, 1)
    return plain * (kept + (1 - kept) / rope.factor)

"""Score every row of the matrix, then keep the best k of each chunk until one chunk is left."""

from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tercet
from tercet import cuda

from . import corpus

# As in model.cu.
THREADS, QUERIES, ROWS_AT_ONCE, CHUNK = 256, 8, 32, 2048


def padded(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Rows of whole float4s."""
    extra = -vectors.shape[1] % 4
    return np.pad(vectors, [(0, 0), (0, extra)]) if extra else vectors


vectors = corpus.load()
COUNT, WIDTH = vectors.shape
matrix = cuda.resident(padded(vectors))
del vectors
# A block takes enough rows to pay for its look at the flags, if that leaves a large GPU busy.
SPAN = ROWS_AT_ONCE * ceil(COUNT / ROWS_AT_ONCE / 2048)


async def infer(query: NDArray[np.float32], context: tercet.Context) -> dict[str, NDArray[Any]]:
    k = corpus.checked_k(query, context, COUNT, WIDTH)
    rows, quads = len(query), matrix.shape[1] // 4
    queries = await cuda.upload(padded(query))
    keys = cuda.empty((rows, COUNT), np.uint64)
    await cuda.launch(
        "score",
        *(matrix, queries, keys, COUNT, rows, quads, SPAN, cuda.CANCEL),
        grid=(ceil(rows / QUERIES), ceil(COUNT / SPAN)),
        block=THREADS,
        shared_bytes=QUERIES * quads * 16,
    )
    while (chunks := ceil(keys.shape[1] / CHUNK)) > 1:
        kept = cuda.empty((rows, chunks * k), np.uint64)
        arguments = (keys, keys.shape[1], k, kept, None, None, cuda.CANCEL)
        await cuda.launch("keep_best", *arguments, grid=(chunks, rows), block=THREADS)
        keys = kept
    scores, indices = cuda.empty((rows, k), np.float32), cuda.empty((rows, k), np.int32)
    last = (keys, keys.shape[1], k, None, scores, indices, cuda.CANCEL)
    await cuda.launch("keep_best", *last, grid=(1, rows), block=THREADS)
    return dict(zip(("scores", "indices"), await cuda.download(scores, indices), strict=True))

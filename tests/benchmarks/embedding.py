"""The embedding pipeline for 32 callers, beside the same batches run directly in one process.

python -m tests.benchmarks.embedding
"""

import argparse
import time
from statistics import median

import numpy as np
import onnxruntime

from tercet.model_repo.backends.tokenizer import parse_tokenizer
from tercet.model_repo.repository.embedding import embedding_repository
from tests.benchmarks import loads
from tests.benchmarks.harness import TERCET, running
from tests.support.http import Client, given

TEXT = "When a caller leaves, its work stops everywhere, and the memory that it held is given back."


def served(root, seconds):
    """Sentences a second, and how many batches there were of each size."""
    script = loads.json_script({"inputs": [given("text", [TEXT], "BYTES")]})
    with running(TERCET, root) as server:
        for length in (1, seconds):
            rate = loads.http_rate(server.http_port, "/v2/models/embed/infer", script, 32, length)
        [stats] = Client(server.http_port).get("/v2/models/embed_minilm/stats").json["model_stats"]
    return rate, {b["batch_size"]: b["compute_infer"]["count"] for b in stats["batch_stats"]}


def direct(root, batches):
    tokenizer = parse_tokenizer((root / "embed_tokenize/1/tokenizer.json").read_text())
    session = onnxruntime.InferenceSession(root / "embed_minilm/1/model.onnx")

    def embed(count):
        ids = np.array([row.ids for row in tokenizer.encode_batch([TEXT] * count)])
        ids = np.pad(ids, [(0, 0), (0, -ids.shape[1] % 8)])
        mask = np.sign(ids)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
        sums = np.einsum("std,st->sd", session.run(None, feed)[0], mask.astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    embed(max(batches))
    start = time.perf_counter()
    done = sum(len(embed(size)) for size, count in batches.items() for _ in range(count))
    return done / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=4)
    options, rounds = parser.parse_args(), []
    with embedding_repository() as root:
        for _ in range(options.rounds):
            rate, batches = served(root, options.seconds)
            rounds.append((rate, direct(root, batches)))
            print(f"served {rate:.0f}/s, direct {rounds[-1][1]:.0f}/s, batches {batches}")
    ours, theirs = map(median, zip(*rounds, strict=True))
    print(f"medians: {ours:.0f}, {theirs:.0f}, ratio {median(a / b for a, b in rounds):.2f}")


if __name__ == "__main__":
    main()

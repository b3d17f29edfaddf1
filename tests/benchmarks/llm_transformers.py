"""What needs PyTorch, which Tercet does not install. Run it in a virtualenv of its own:

    pip install torch transformers ml-dtypes
    python -m tests.benchmarks.llm_transformers reference \\
        > tests/model_repo/backends/llm/tiny-greedy.json

`tests.benchmarks.llm` runs its other command.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny_llm


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).eval()


def greedy(model, prompts, count):
    model.generation_config.eos_token_id = None
    ids = torch.tensor(prompts)
    options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    with torch.inference_mode():
        made = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return made[:, ids.shape[1] :].tolist()


def reference():
    """Sixteen greedy tokens of each tiny model, for prompts of several lengths."""
    lines = []
    for name, changes in tiny_llm.FAMILY.items():
        with tempfile.TemporaryDirectory() as folder:
            model = load(tiny_llm.write_tiny(Path(folder), **changes), attn_implementation="eager")
            tokens = {n: greedy(model, [tiny_llm.prompt_of(n)], 16)[0] for n in (1, 5, 32, 70, 200)}
        lines.append(f'"{name}": {json.dumps(tokens)}')
    print("{\n" + ",\n".join(lines) + "\n}")


def serve(folder):
    """For each line of prompts and a count, print the tokens and how long they took."""
    model = load(folder)
    for line in sys.stdin:
        start = time.perf_counter()
        tokens = greedy(model, *json.loads(line))
        print(json.dumps([tokens, time.perf_counter() - start]), flush=True)


if __name__ == "__main__":
    {"reference": reference, "serve": serve}[sys.argv[1]](*sys.argv[2:])

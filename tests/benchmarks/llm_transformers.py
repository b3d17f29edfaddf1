"""What needs PyTorch, which Tercet does not install. Run it in a virtualenv of its own:

    pip install torch transformers ml-dtypes gguf
    python -m tests.benchmarks.llm_transformers reference \\
        > tests/model_repo/backends/llm/tiny-greedy.json

`tests.benchmarks.llm` runs its other commands.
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


def convert(folder, file):
    """Write SmolLM2 for llama.cpp, in fp32."""
    import gguf

    model = load(folder)
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tokenizer = json.loads(Path(folder, "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]])
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, where transformers pairs the two halves of a head.
            halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    {"reference": reference, "serve": serve, "convert": convert}[sys.argv[1]](*sys.argv[2:])

"""Tiny models with seeded random weights. One token is one byte, so characters are often split."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

SPECIAL = ["<s>", "</s>", "<turn>"]
END = 257
TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
{% if message.role == 'system' and not loop.first %}
{{ raise_exception('a system message must come first') }}
{% endif %}
<turn>{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}<turn>assistant: {{ opening }}{% endif %}"""
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 256 + len(SPECIAL),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,  # So a prompt's KV can outgrow a socket's buffers.
    "max_position_embeddings": 200_000,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": END,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILY = {
    "llama": {},
    "llama-tied-linear": {
        "tie_word_embeddings": True,
        "rope_scaling": {"type": "linear", "factor": 4.0},
    },
    "llama-3": {
        "attention_bias": True,
        "rope_parameters": _LLAMA3 | {"rope_theta": 500.0, "original_max_position_embeddings": 64},
    },
    "mistral": {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "sliding_window": 20,
    },
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "sliding_window": 20},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "rope_theta": 1e6},
}


def prompt_of(length, seed=0):
    return np.random.RandomState(seed).randint(0, 256, length).tolist()


def write_tiny(folder, seed=0, **changes):
    config = CONFIG | changes
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights(config, seed), folder / "model.safetensors")
    tokens = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE}
    for name, value in {
        "config": config,
        "tokenizer": tokenizer(),
        "tokenizer_config": tokens,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(value, indent=1))
    return folder


def weights(config, seed):
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    wide, narrow = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm.weight": [hidden],
        "post_attention_layernorm.weight": [hidden],
        "self_attn.q_proj.weight": [wide, hidden],
        "self_attn.k_proj.weight": [narrow, hidden],
        "self_attn.v_proj.weight": [narrow, hidden],
        "self_attn.o_proj.weight": [hidden, wide],
        "mlp.gate_proj.weight": [inner, hidden],
        "mlp.up_proj.weight": [inner, hidden],
        "mlp.down_proj.weight": [hidden, inner],
    }
    biased = "qkvo" if config.get("attention_bias") else "qkv" * (config["model_type"] == "qwen2")
    for kind in biased:
        layer[f"self_attn.{kind}_proj.bias"] = layer[f"self_attn.{kind}_proj.weight"][:1]
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm.weight": [head], "self_attn.k_norm.weight": [head]}
    shapes = {"model.embed_tokens.weight": [config["vocab_size"], hidden]}
    shapes["model.norm.weight"] = [hidden]
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = [config["vocab_size"], hidden]
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    random = np.random.RandomState(seed)  # Unlike a Generator's, its numbers are fixed for good.
    return {
        name: (("norm" in name) + random.normal(0, 1.5 / shape[-1] ** 0.5, shape)).astype(
            ml_dtypes.bfloat16
        )
        for name, shape in shapes.items()
    }


def tokenizer():
    """Byte-level BPE with no merges, in which a byte's id is its value."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    vocab = {chr(b if b in shown else 256 + hidden.index(b)): b for b in range(256)}
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    return _tokenizer(vocab, pre_tokenizer=level, decoder=level)


def piece_tokenizer():
    """As Llama 2's: a mark for a space, which is dropped at the start, and tokens for raw bytes."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    vocab |= {piece: 256 + number for number, piece in enumerate(["▁", "a", "b", "▁a", "ab"])}
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return _tokenizer(
        vocab,
        {"merges": [["▁", "a"], ["a", "b"]], "byte_fallback": True},
        normalizer={
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, space],
        },
        decoder={"type": "Sequence", "decoders": decoders},
    )


def _tokenizer(vocab, model=(), **parts):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": len(vocab) + number, "content": text, "special": True, **flags}
        for number, text in enumerate(SPECIAL)
    ]
    model = {"type": "BPE", "vocab": vocab, "merges": [], **dict(model)}
    return {"version": "1.0", "added_tokens": added, "model": model, **parts}

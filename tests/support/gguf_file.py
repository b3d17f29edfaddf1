"""Converts a Llama checkpoint with a byte-level BPE tokenizer to llama.cpp's format."""

import json

import gguf
import ml_dtypes  # noqa: F401  # It teaches NumPy bfloat16.
import numpy as np
from safetensors.numpy import load_file


def write_gguf(folder, file, matrices=gguf.GGMLQuantizationType.F32):
    """Write the matrices in the given type, and all else in fp32."""
    config, tokenizer, extras = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    head = config.get("head_dim", config["hidden_size"] // heads)
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_theta", 10_000))

    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds[token in added] for token in tokens])
    writer.add_token_merges(merges or ["<s> <s>"])  # llama.cpp needs one, and this never applies.
    writer.add_bos_token_id(config.get("bos_token_id", min(added.values())))
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(extras["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weight in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp's RoPE rotates neighbouring rows.
            weight = weight.reshape(-1, 2, head // 2, weight.shape[1]).swapaxes(1, 2)
            weight = weight.reshape(-1, weight.shape[-1])
        kind = matrices if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weight.astype(np.float32), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file

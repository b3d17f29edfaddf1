"""Real models, called as their own documentation calls them. None of this code looks for a cancel.

Each function loads a model, and returns it with a function that runs it on `size` units of work.
"""

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt = torch.arange(100, 116)[None]

    def run(tokens):
        return model.generate(
            prompt, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=50256
        )

    return model, run


def whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    features = torch.zeros(1, 80, 3000)  # This is 30 seconds of sound.

    def run(tokens):
        return model.generate(features, language="en", min_new_tokens=tokens, max_new_tokens=tokens)

    return model, run


def resnet():
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")

    @torch.inference_mode()
    def run(images):
        return model(torch.ones(images, 3, 224, 224)).logits

    return model, run


def minilm():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options)

    def run(texts):
        ones = np.ones((texts, 128), np.int64)
        feed = {"input_ids": 1000 * ones, "attention_mask": ones, "token_type_ids": 0 * ones}
        return session.run(None, feed)

    return session, run

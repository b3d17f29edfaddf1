"""Work for tests of stopping, which ends only if it is stopped or the test lets it go.

It is copied beside a model that runs scripts, which import it.
"""

import sys
import time
from collections import Counter

from journal import is_open, note

counts = Counter()  # This many modules have run for each request.


def layers(count=3):
    import torch

    class Layer(torch.nn.Linear):
        def forward(self, x, name):
            counts[name] += 1
            return super().forward(x).tanh()

    torch.manual_seed(0)
    return [Layer(4, 4) for _ in range(count)]


def forward(name, net=None):
    import torch

    x = torch.ones(4)
    for layer in net or layers():
        x = layer(x, name)
    return x.tolist()


def spin(name, step=None):
    """Run modules, or `step`, until let go. It survives any `Exception`, as much real code does."""
    net = None if step else layers()
    note("start", name)
    try:
        while not is_open(name):
            try:
                step() if step else forward(name, net)
            except Exception as error:
                note("swallowed", name, error=repr(error))
            time.sleep(0.001)
        note("finished", name)
    finally:
        note("finally", name, error=type(sys.exception()).__name__)


def onnx_session():
    """A graph that counts to its input `n`, with one operator for each step."""
    import onnxruntime
    from onnx import parser

    graph = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        count (int64 n) => (int64 total) <int64 zero = {0}, bool go = {1}> {
            total = Loop (n, go, zero) <body = step (int64 i, bool c, int64 a) => (bool d, int64 b)
                <int64 one = {1}> { d = Identity(c)  b = Add(a, one) }>
        }""")
    return onnxruntime.InferenceSession(graph.SerializeToString())


def count_to(n, name, *options, method="run", **named):
    import numpy as np
    from onnxruntime import OrtValue

    session, value = onnx_session(), OrtValue.ortvalue_from_numpy(np.array(n))
    note("start", name)
    try:
        if method == "run_with_iobinding":
            binding = session.io_binding()
            binding.bind_ortvalue_input("n", value)
            binding.bind_output("total")
            session.run_with_iobinding(binding)
            return int(binding.copy_outputs_to_cpu()[0])
        if method == "run_with_ort_values":
            return int(session.run_with_ort_values(None, {"n": value})[0].numpy())
        return int(session.run(None, {"n": np.array(n)}, *options, **named)[0])
    finally:
        note("finally", name, error=type(sys.exception()).__name__)


def gpt2():
    """A tiny GPT-2 with a context of 4096 tokens, and a tokenizer for its streamer."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    class Tokenizer:
        def decode(self, ids, **options):
            return "".join(f"{each} " for each in ids)

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 4096, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    return GPT2LMHeadModel(config).eval(), Tokenizer()

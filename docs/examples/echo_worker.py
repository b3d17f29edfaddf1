"""Echoes tensors and parameters. Run it as `python echo_worker.py HOST:PORT`."""

import sys

import trio
from tritonclient.grpc.model_config_pb2 import ModelConfig

import tercet

config = ModelConfig(name="echo", platform="custom")
config.input.add(name="input", data_type="TYPE_STRING", dims=[-1])
config.input.add(name="optional_input", data_type="TYPE_INT32", dims=[-1], optional=True)
config.output.add(name="dummy_output", data_type="TYPE_STRING", dims=[-1])
config.model_transaction_policy.decoupled = True


async def generate(request, context):
    tensors, parameters = request["tensors"], request["parameters"]
    # Three faults, to show what a caller gets for each.
    if parameters.get("raise_exception"):
        raise ValueError("the echo worker was asked to fail")
    if parameters.get("malformed_response"):
        tensors = {"broken": {"shape": [1], "values": [1]}}
    if parameters.get("data_mismatch"):
        tensors = {"short": {"data_type": "INT32", "shape": [16], "values": [1, 2, 3]}}
    yield {"tensors": tensors, "parameters": parameters | {"processed": True}}


if __name__ == "__main__":
    worker = tercet.Worker(connect=sys.argv[1:])
    worker.register(generate, model="echo", endpoint="tensor.echo.generate", config=config)
    trio.run(worker.serve)  # Or asyncio.run(worker.serve()).

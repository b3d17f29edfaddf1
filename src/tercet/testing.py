"""Test your own models on their own, or behind the real engine."""

from tercet.server.lab.strategies import inputs
from tercet.server.testing.cancellation import check_cancellation
from tercet.server.testing.model import Model, load_model
from tercet.server.testing.server import Server, serve, server_fixture

__all__ = [
    "Model",
    "Server",
    "check_cancellation",
    "inputs",
    "load_model",
    "serve",
    "server_fixture",
]

"""Test your own models with pytest-trio and Hypothesis, behind the real engine."""

from tercet.server.tools.testing.server import Server, serve, server_fixture
from tercet.server.tools.testing.strategies import inputs

__all__ = ["Server", "inputs", "serve", "server_fixture"]

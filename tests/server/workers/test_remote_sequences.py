"""Every test of `test_sequences` that has a server, with the models on a worker."""

from tests.server import test_sequences
from tests.server.workers.support import remote_twin

globals().update(remote_twin(test_sequences))

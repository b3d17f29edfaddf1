"""Every test of `test_sequences` that has a server, with the models on a worker."""

from tests.e2e import test_sequences
from tests.workers.support import remote_twin

globals().update(remote_twin(test_sequences))

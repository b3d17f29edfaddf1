"""Every test of `test_calling_models` that has a server, with the models on a worker."""

from tests.e2e import test_calling_models
from tests.workers.support import remote_twin

globals().update(remote_twin(test_calling_models))

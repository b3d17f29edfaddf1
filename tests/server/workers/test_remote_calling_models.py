"""Every test of `test_calling_models` that has a server, with the models on a worker."""

from tests.model_repo.instances import test_calling_models
from tests.server.workers.support import remote_twin

globals().update(remote_twin(test_calling_models))

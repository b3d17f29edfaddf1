from tercet.model_repo.host.triton_python_backend_utils import *  # noqa: F403

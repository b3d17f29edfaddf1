from tercet.model_repo.backends.triton.pb_utils import *  # noqa: F403

import sys

from tercet.model_repo.backends.triton import pb_utils

sys.modules[__name__] = pb_utils

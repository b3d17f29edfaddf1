import sys

from tercet.model_repo.host import triton_python_backend_utils

sys.modules[__name__] = triton_python_backend_utils

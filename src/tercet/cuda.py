"""Launch a CUDA model's kernels from its `launch.py`."""

from tercet.model_repo.backends.cuda.api import download, empty, launch, resident, upload, zeros
from tercet.model_repo.backends.cuda.lease import CANCEL, Array

__all__ = ["CANCEL", "Array", "download", "empty", "launch", "resident", "upload", "zeros"]

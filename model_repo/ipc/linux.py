"""Linux features that a Python built with old headers, such as conda-forge's, does not have."""

import ctypes
import os

TCP_NOTSENT_LOWAT = 25
_MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor

"""Linux features that a Python built with old headers, such as conda-forge's, does not have."""

import ctypes
import os

TCP_NOTSENT_LOWAT = 25
F_ADD_SEALS, F_SEAL_SHRINK = 1033, 2
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2


def memfd_create(name: str, *, sealable: bool = False) -> int:
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING * sealable
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), flags)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor

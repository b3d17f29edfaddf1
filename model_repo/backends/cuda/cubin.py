"""Reads from a cubin the offset at which a kernel expects each of its parameters.

PTX gives only sizes and alignments. Those do not settle the offsets: on sm_90 the parameters begin
at an address that is a multiple of just 16, and a struct that needs more is aligned by address.
"""

import io
import struct
from collections.abc import Iterator

from tercet.model_repo.backends.cuda.missing import Unusable

_SECTION = ".nv.info."  # The kernel's name follows.
_HAS_PAYLOAD = 4  # EIFMT_SVAL. A record of any other format is only its header.
_PARAMETER = (0x17, 0x45)  # EIATTR_KPARAM_INFO, and its V2 for parameters of over 4 KiB.


def read_offsets(cubin: bytes) -> dict[str, list[int]]:
    """Return each kernel's offsets, in the order of its parameters. Raises `Unusable`."""
    try:
        from elftools.elf.elffile import ELFFile
    except ModuleNotFoundError:
        hint = "in Tercet's checkout: pip install '.[cuda]'"
        raise Unusable("pyelftools is not installed", hint) from None
    return {
        section.name.removeprefix(_SECTION): [at for _, at in sorted(_parameters(section.data()))]
        for section in ELFFile(io.BytesIO(cubin)).iter_sections()
        if section.name.startswith(_SECTION)
    }


def _parameters(records: bytes) -> Iterator[tuple[int, int]]:
    """Yield the ordinal and the offset of each parameter."""
    file = io.BytesIO(records)
    while header := file.read(4):
        form, attribute, size = struct.unpack("<BBH", header)
        payload = file.read(size if form == _HAS_PAYLOAD else 0)
        if attribute in _PARAMETER:
            yield struct.unpack_from("<4xHH", payload)

"""What the server and a fork server must agree on. `host/forks.py` describes the exchange."""

import struct
from enum import IntEnum

MAX_TITLE = 128
MAX_DESCRIPTORS = 32
TRIO_AND_ITS_NEEDS = ("trio", "attr", "attrs", "idna", "outcome", "sniffio", "sortedcontainers")
STATUS = struct.Struct("bi")


class Status(IntEnum):
    """The number that follows is a process id, an exit status or an error number."""

    STARTED = 0
    EXITED = 1
    FAILED = 2

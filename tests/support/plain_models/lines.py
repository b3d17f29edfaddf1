import threading
import time
from collections.abc import Iterator
from pathlib import Path


def infer(file: bytes, forever: str = "") -> Iterator[str]:
    thread = threading.get_ident()
    try:
        for line in file.decode().splitlines():
            assert threading.get_ident() == thread != threading.main_thread().ident
            yield line
        while forever:
            time.sleep(0.01)
            yield "more"
    finally:
        if forever:
            Path(forever).touch()

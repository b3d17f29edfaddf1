"""y = x + the number in a file, which changes at each reload."""

from pathlib import Path

EDITION = int(Path(__file__).with_name("edition").read_text())


async def infer(x):
    return x + EDITION

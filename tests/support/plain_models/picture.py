from typing import Annotated


def infer(image: bytes) -> Annotated[bytes, "image/png"]:
    return image

from typing import TypedDict


class Seen(TypedDict):
    size: int
    tail: bytes
    others: list[int]
    label: str


def infer(image: bytes, others: list[bytes] | None = None, label: str = "", last: int = 3) -> Seen:
    sizes = [len(other) for other in others or ()]
    return {"size": len(image), "tail": image[-last:], "others": sizes, "label": label}

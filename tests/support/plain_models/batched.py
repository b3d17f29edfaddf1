from dataclasses import dataclass
from typing import TypedDict

import tercet


@dataclass
class Request:
    numbers: list[int]


class Result(TypedDict):
    mean: float
    batch: int


@tercet.batch(4, delay_ms=600_000)
def infer(requests: list[Request]) -> list[Result | Exception]:
    return [
        {"mean": sum(r.numbers) / len(r.numbers), "batch": len(requests)}
        if r.numbers
        else tercet.InferenceError("no numbers")
        for r in requests
    ]

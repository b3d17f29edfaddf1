from dataclasses import dataclass, field
from typing import Annotated

import msgspec
import numpy as np


@dataclass
class Document:
    id: int
    text: str
    children: list["Document"] = field(default_factory=list)


@dataclass
class Query:
    query: str
    documents: list[Document]
    top: Annotated[int, msgspec.Meta(ge=1, le=50)] = 2


class Ranked(msgspec.Struct):
    best: list[Document]
    scores: list[float]
    note: str | None = None


async def infer(request: Query) -> Ranked:
    best = sorted(request.documents, key=lambda d: -d.text.count(request.query))[: request.top]
    return Ranked(best, np.float32([document.text.count(request.query) for document in best]))

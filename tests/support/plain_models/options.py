from typing import Any, TypedDict


class Result(TypedDict):
    given: dict[str, Any]
    file: bytes


def infer(
    language: str | None = "en",
    stop: str | list[str] = "",
    seed: int = None,  # noqa: RUF013
    ids: list[int] | None = None,
    rows: list[list[float]] | None = None,
    text: str = "",
    file: bytes = b"",
) -> Result:
    given = {"language": language, "stop": stop, "seed": seed, "ids": ids, "rows": rows}
    return {"given": given | {"text": text}, "file": file}

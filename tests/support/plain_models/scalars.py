from typing import Literal


def infer(
    text: str,
    count: int = 2,
    scale: float = 1.0,
    loud: bool = False,
    tags: list[str] = ["none"],  # noqa: B006
    mode: Literal["fast", "slow"] = "fast",
    limit: int | None = None,
):
    """Repeats a text. <b>This is not bold.</b>"""
    text = (text.upper() if loud else text) * min(count, 9)
    return {"text": text, "scale": scale, "tags": tags, "mode": mode, "limit": limit}

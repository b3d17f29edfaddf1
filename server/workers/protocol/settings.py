"""The token that both ends of a link must hold, and the error for a worker that cannot serve."""

import logging
import os

log = logging.getLogger("tercet")

TOKEN_VARIABLE = "TERCET_WORKER_TOKEN"
_SHORT_TOKEN = 16


class WorkerError(Exception):
    """A worker cannot serve, and waiting would not help. The message says what to change."""


def read_token(given: str | None = None) -> bytes:
    """Return the token without surrounding space. Raises `WorkerError` if there is none."""
    token = (os.environ.get(TOKEN_VARIABLE, "") if given is None else given).strip()
    if not token:
        raise WorkerError(
            f"{TOKEN_VARIABLE} is not set, and both ends of a link must prove that they hold it\n"
            "hint: give front ends and workers the same secret, such as from `openssl rand -hex 32`"
        )
    if len(token) < _SHORT_TOKEN:
        log.warning("%s has under %d characters, and can be guessed", TOKEN_VARIABLE, _SHORT_TOKEN)
    return os.fsencode(token)

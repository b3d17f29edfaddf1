"""Triton's logging extension, by which clients read and change the log's settings."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tercet.model_repo.logging import logs
from tercet.scheduler.errors import Code, InferenceError


def update_logging(changes: Mapping[str, object]) -> dict[str, Any]:
    """Return the settings. As in Triton, unknown names are passed over. Raises `InferenceError`."""
    if "log_file" in changes:
        message = "log file location can not be updated through network protocol"
        raise InferenceError(message, Code.UNSUPPORTED)
    if changes:
        try:
            wanted = msgspec.structs.asdict(logs.current) | dict(changes)
            logs.change_logging(msgspec.convert(wanted, logs.LogSettings))
        except msgspec.ValidationError as error:
            raise InferenceError(f"invalid log setting: {error}") from None
    return msgspec.structs.asdict(logs.current)

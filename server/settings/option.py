"""Declares a setting: a dataclass field that also says how its flag is parsed and described."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Group(StrEnum):
    """A heading in `--help` and in the reference. A command may take a whole group's flags."""

    MODELS = "models"
    CONFIGS = "model configs"
    PROCESS = "logs and stopping"
    PORTS = "ports"
    EXTENSIONS = "Triton's extensions"
    WORKERS = "remote workers, which need TERCET_WORKER_TOKEN"
    LIMITS = "limits"


@dataclass(frozen=True, slots=True)
class Option:
    group: Group
    help: str
    metavar: str | None = None  # The field's type gives one if this is None.
    min: float = 0
    max: float = 2**40
    parse: Callable[[str], object] | None = None  # The field's type gives one if this is None.
    aliases: tuple[str, ...] = ()
    default_text: str = ""  # It describes a default whose value alone would mislead.


def option(
    default: object, group: Group, text: str, metavar: str | None = None, **more: Any
) -> Any:
    """Declare a field of `Settings`. The keywords are those of `Option`."""
    return field(default=default, metadata={"option": Option(group, text, metavar, **more)})

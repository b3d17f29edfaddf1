"""The flags that change how every model is loaded."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tercet.model_repo.backends.parameters import DEFAULT_BATCH_SIZE
from tercet.model_repo.backends.table import BACKENDS
from tercet.model_repo.config.backend import added_backends
from tercet.model_repo.ipc.problems import LoadError, Problem


@dataclass(frozen=True, slots=True)
class LoadOptions:
    auto_complete: bool = True
    config_name: str = ""
    backend_directory: Path | None = None
    backend_settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # "" is for all.
    notes: tuple[Problem, ...] = ()

    @classmethod
    def from_flags(cls, flags: Any) -> Self:
        """Read the flags from attributes, which are false where a flag was not given."""
        given = dict(_split(text) for text in flags.backend_config or ())
        settings: dict[str, dict[str, Any]] = {"": _take(given, "", [DEFAULT_BATCH_SIZE])}
        for backend in added_backends(flags.backend_directory):  # Each reads its own, as text.
            names = [name for prefix, name in given if prefix == backend]
            settings[backend] = {name: given.pop((backend, name)) for name in names}
        for backend, row in BACKENDS.items():
            if backend in settings:
                continue
            own = {name: text for (prefix, name), text in given.items() if prefix == backend}
            settings[backend] = _take(given, backend, row.used_settings(own), row.switches)
        unused = (",".join(filter(None, key)) for key in given)
        return cls(
            auto_complete=not (flags.disable_auto_complete_config or flags.strict_model_config),
            config_name=flags.model_config_name or "",
            backend_directory=flags.backend_directory and flags.backend_directory.absolute(),
            backend_settings=settings,
            notes=tuple(Problem(f"--backend-config={name} has no effect") for name in unused),
        )


DEFAULT_OPTIONS = LoadOptions()


def _split(text: str) -> tuple[tuple[str, str], str]:
    name, equals, value = text.partition("=")
    backend, _, setting = name.rpartition(",")
    if not (equals and setting and value):
        raise LoadError(Problem(f"--backend-config takes [BACKEND,]SETTING=VALUE; got {text!r}"))
    return (backend, setting), value


def _take(
    given: dict[tuple[str, str], str],
    backend: str,
    names: Iterable[str],
    switches: Container[str] = (),
) -> dict[str, int]:
    """Remove a backend's settings from `given`, and return them. A switch is 1."""
    taken = {name: given.pop((backend, name)) for name in names if (backend, name) in given}
    for name, text in taken.items():
        if name not in switches and not (text.isdecimal() and len(text) < 10):
            message = f"--backend-config: {name} must be a whole number; got {text!r}"
            raise LoadError(Problem(message))
    return {name: 1 if name in switches else int(text) for name, text in taken.items()}

"""The flags that change how every model is loaded."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tercet.model_repo.ipc.problems import LoadError, Problem

_ONNX = "onnxruntime"
_DEFAULT_BATCH = "default-max-batch-size"
_SHARED_POOL = "enable-global-threadpool"
_THREADS = ("intra_op_thread_count", "inter_op_thread_count")


@dataclass(frozen=True, slots=True)
class LoadOptions:
    auto_complete: bool = True
    config_name: str = ""
    backend_directory: Path | None = None
    default_batch_size: int | None = None  # For an ONNX graph that can batch.
    onnx_threads: dict[str, int] = field(default_factory=dict)  # These beat a model's own.
    notes: tuple[Problem, ...] = ()

    @classmethod
    def from_flags(cls, flags: Any) -> Self:
        """`flags` has an attribute for each, which is false if it was not given.

        Raises `LoadError`.
        """
        given = dict(_split(text) for text in flags.backend_config or ())
        batch_sizes = [_take(given, backend, _DEFAULT_BATCH) for backend in (_ONNX, "")]
        threads = {}
        if given.get((_ONNX, _SHARED_POOL), "").lower() in ("1", "true", "on"):
            del given[_ONNX, _SHARED_POOL]
            threads = {name: _take(given, _ONNX, name) or 0 for name in _THREADS}
        unused = (",".join(filter(None, key)) for key in given)
        return cls(
            auto_complete=not (flags.disable_auto_complete_config or flags.strict_model_config),
            config_name=flags.model_config_name or "",
            backend_directory=flags.backend_directory and flags.backend_directory.absolute(),
            default_batch_size=next((size for size in batch_sizes if size is not None), None),
            onnx_threads=threads,
            notes=tuple(Problem(f"--backend-config={name} has no effect") for name in unused),
        )


DEFAULT_OPTIONS = LoadOptions()


def _split(text: str) -> tuple[tuple[str, str], str]:
    name, equals, value = text.partition("=")
    backend, _, setting = name.rpartition(",")
    if not (equals and setting and value):
        raise LoadError(Problem(f"--backend-config takes [BACKEND,]SETTING=VALUE; got {text!r}"))
    return (backend, setting), value


def _take(given: dict[tuple[str, str], str], backend: str, setting: str) -> int | None:
    if (text := given.pop((backend, setting), None)) is None:
        return None
    if not (text.isdecimal() and len(text) < 10):
        message = f"--backend-config: {setting} must be a whole number; got {text!r}"
        raise LoadError(Problem(message))
    return int(text)

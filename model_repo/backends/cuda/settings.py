"""The parameters that every CUDA model has, and what a machine may lack to run one."""

import shlex
from dataclasses import dataclass

from tercet.model_repo.link import Config
from tercet.model_repo.parameters import whole_parameter
from tercet.model_repo.problems import config_error

MIB = 1 << 20
PARAMETERS = ("max_concurrency", "device_memory_mb", "pinned_memory_mb", "nvcc_flags")


class Missing(Exception):
    """This machine cannot run kernels. It is no fault of the model's."""

    def __init__(self, what: str, hint: str) -> None:
        super().__init__(what)
        self.what = what
        self.hint = hint


@dataclass(frozen=True, slots=True)
class Settings:
    streams: int
    device_bytes: int  # For each stream, as is the next.
    pinned_bytes: int
    max_rows: int
    flags: tuple[str, ...] = ()

    @classmethod
    def read(cls, config: Config) -> "Settings":
        try:
            flags = shlex.split(text_parameter(config, "nvcc_flags"))
        except ValueError as error:
            message = f"cannot read parameter 'nvcc_flags': {error}"
            raise config_error(message, "parameters", "nvcc_flags") from None
        return cls(
            # One stream uploads, one computes and one downloads.
            streams=whole_parameter(config, "max_concurrency", 3, least=1),
            device_bytes=whole_parameter(config, "device_memory_mb", 64, least=1) * MIB,
            pinned_bytes=whole_parameter(config, "pinned_memory_mb", 16, least=1) * MIB,
            max_rows=max(0, config["max_batch_size"]),
            flags=tuple(flags),
        )


def text_parameter(config: Config, name: str) -> str:
    return str(config["parameters"].get(name, {}).get("string_value", "")).strip()

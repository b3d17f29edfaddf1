"""The parameters that every CUDA model has."""

import re
from dataclasses import dataclass

from tercet.model_repo.backends.parameters import text_parameter, whole_parameter
from tercet.model_repo.ipc.link import Config
from tercet.model_repo.ipc.problems import config_error

MIB = 1 << 20
PARAMETERS = ("max_concurrency", "device_memory_mb", "pinned_memory_mb", "nvcc_flags")
_MAX_STREAMS = 128  # No GPU runs more kernels at once.
# A client can send a config, nvcc runs its steps through a shell, and some flags name programs.
_FLAG = re.compile(
    r"""-D\w+(=[\w.+-]*)? | -I[\w./+-]+ | -O\d | -G | --?std=c\+\+\d\d | --?maxrregcount=\d+
    | --?(fmad|ftz|prec-div|prec-sqrt)=(true|false) | --?Werror=all-warnings
    | --?(use_fast_math|lineinfo|restrict|expt-relaxed-constexpr)""",
    re.ASCII | re.VERBOSE,
)
_FLAG_HINT = (
    "use -DNAME=VALUE, -IFOLDER, -O3, -G, -std=, -maxrregcount=, -fmad=, -ftz=, -prec-div=, "
    "-prec-sqrt=, -Werror=all-warnings, -use_fast_math, -lineinfo, -restrict or "
    "-expt-relaxed-constexpr; the architecture is the GPU's own"
)


@dataclass(frozen=True, slots=True)
class Settings:
    streams: int
    device_bytes: int  # Each stream has this much, and this much pinned memory.
    pinned_bytes: int
    max_rows: int
    flags: tuple[str, ...] = ()

    @classmethod
    def read(cls, config: Config) -> "Settings":
        # By default there are three streams, so that one can upload, one compute and one download.
        streams = whole_parameter(config, "max_concurrency", 3, least=1)
        if streams > _MAX_STREAMS:
            message = f"parameter 'max_concurrency' must be {_MAX_STREAMS} or less; got {streams}"
            raise config_error(message, "parameters", "max_concurrency")
        flags = text_parameter(config, "nvcc_flags").split()
        for flag in flags:
            if not _FLAG.fullmatch(flag):
                message = f"parameter 'nvcc_flags' cannot have {flag!r}"
                raise config_error(message, "parameters", "nvcc_flags", hint=_FLAG_HINT)
        return cls(
            streams=streams,
            device_bytes=whole_parameter(config, "device_memory_mb", 64, least=1) * MIB,
            pinned_bytes=whole_parameter(config, "pinned_memory_mb", 16, least=1) * MIB,
            max_rows=max(0, config["max_batch_size"]),
            flags=tuple(flags),
        )

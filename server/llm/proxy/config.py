"""Reads the config of a disaggregated deployment, which is TensorRT-LLM's YAML."""

import difflib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

import msgspec
import yaml
from msgspec import Meta

from tercet.model_repo.backends.llm.request import Sizes
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.server.net.addresses import normal_url

S = TypeVar("S", bound=msgspec.Struct)
_Count = Annotated[int, Meta(ge=1, le=999_999_999)]
_Whole = Annotated[int, Meta(ge=0, le=999_999_999)]
_THIS_MACHINE = {"localhost", "127.0.0.1", "0.0.0.0", "::1", "::"}


class RouterConfig(msgspec.Struct, frozen=True):
    type: Literal["round_robin", "load_balancing", "kv_cache_aware"] = "round_robin"
    use_tokens: bool = False


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Each field but the first is the flag of `tercet llm` that has its name."""

    model: str | None = None
    served_model_name: str | None = None
    max_batch_size: _Count | None = None
    max_num_tokens: _Count | None = None
    kv_cache_tokens: _Count | None = None
    kv_lease_timeout_secs: Annotated[float, Meta(ge=0.01)] | None = None
    threads: _Whole | None = None


class PhaseConfig(ServerConfig, frozen=True):
    urls: Annotated[list[str], Meta(min_length=1)]
    num_instances: int | None = None
    router: RouterConfig = RouterConfig()

    @property
    def batch_size(self) -> int:
        return self.max_batch_size or Sizes().max_batch_size

    @property
    def server(self) -> dict[str, Any]:
        """The settings that the phase gives to each of its servers."""
        values = {name: getattr(self, name) for name in ServerConfig.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}


class _Conditional(msgspec.Struct):
    max_local_prefill_length: _Whole = 0


class _Top(msgspec.Struct):
    context_servers: dict[str, Any]
    generation_servers: dict[str, Any]
    hostname: str = "localhost"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    max_retries: _Whole = 1
    conditional_disagg_config: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Config:
    hostname: str
    port: int
    max_retries: int
    max_local_prefill_length: int | None  # None turns conditional disaggregation off.
    context: PhaseConfig
    generation: PhaseConfig
    unused: list[str]  # These keys have no effect.

    def check_apart(self, host: str, port: int) -> None:
        """Raise `LoadError` if the proxy is one of its own servers, and would call itself."""
        for url in (*self.context.urls, *self.generation.urls):
            parts = urlsplit(url)
            hosts = {parts.hostname, host.lower()}
            if parts.port == port and (len(hosts) == 1 or hosts <= _THIS_MACHINE):
                hint = "give the proxy another 'port', or the server another --http-port"
                raise LoadError(Problem(f"server {url} has the proxy's own address", hint))


def read_config(file: Path) -> Config:
    """Read and check the file. Raises `LoadError`."""
    line = None
    try:
        return _Reader().read(yaml.safe_load(file.read_bytes()))
    except OSError as error:
        message = f"cannot read the file: {error.strerror}"
    except yaml.MarkedYAMLError as error:
        message = str(error.problem)
        line = error.problem_mark.line + 1 if error.problem_mark else None
    except (yaml.YAMLError, ValueError) as error:
        message = str(error)
    raise LoadError(Problem(message, file=str(file), line=line))


class _Reader:
    def __init__(self) -> None:
        self._unused: dict[str, str] = {}

    def read(self, given: object) -> Config:
        if not isinstance(given, dict):
            raise ValueError("expected keys such as 'context_servers' and 'generation_servers'")
        if given.get("disagg_cluster"):
            raise ValueError("'disagg_cluster' is not supported: list each phase's 'urls'")
        top = _convert(given, _Top, "")
        shared = {key: value for key, value in given.items() if key not in _Top.__struct_fields__}
        context = self._phase("context_servers", top.context_servers, shared)
        generation = self._phase("generation_servers", top.generation_servers, shared)
        most = None
        if conditional := top.conditional_disagg_config:
            self._note_unused(conditional, _Conditional, "conditional_disagg_config.")
            read = _convert(conditional, _Conditional, ".conditional_disagg_config")
            most = read.max_local_prefill_length
        unused = list(self._unused.values())
        return Config(top.hostname, top.port, top.max_retries, most, context, generation, unused)

    def _phase(self, name: str, own: dict[str, Any], shared: dict[str, Any]) -> PhaseConfig:
        for key, value in shared.items():
            if own.get(key, value) != value:
                problem = f"'{key}' is {value!r} at the top level, but {own[key]!r} in {name}"
                raise ValueError(problem)
        given = shared | own
        phase = _convert(given, PhaseConfig, f".{name}")
        self._note_unused(given, PhaseConfig)
        self._note_unused(given.get("router", {}), RouterConfig, "router.")
        try:
            urls = [normal_url(url) for url in phase.urls]
        except ValueError as error:
            raise ValueError(f"in {name}.urls, {error}") from None
        if len(set(urls)) < len(urls):
            raise ValueError(f"{name}.urls lists a server twice")
        if phase.num_instances not in (None, len(urls)):
            count = phase.num_instances
            raise ValueError(f"{name}.num_instances is {count}, but its 'urls' list {len(urls)}")
        return msgspec.structs.replace(phase, urls=urls)

    def _note_unused(self, given: dict[str, Any], kind: type[S], prefix: str = "") -> None:
        for key in given:
            if key not in kind.__struct_fields__:
                known = {*kind.__struct_fields__, *_Top.__struct_fields__} - {key}
                close = difflib.get_close_matches(key, known, 1, 0.85)
                guess = f" (did you mean {close[0]}?)" if close else ""
                self._unused[prefix + key] = prefix + key + guess


def _convert(given: dict[str, Any], kind: type[S], where: str) -> S:
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        message, _, rest = str(error).partition(" - at `$")
        path = (where + rest.removesuffix("`")).removeprefix(".")
        raise ValueError(f"{path}: {message}" if path else message) from None

"""Reads the config of a disaggregated deployment, which is TensorRT-LLM's YAML."""

import difflib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args
from urllib.parse import urlsplit

import msgspec
import yaml
from msgspec import Meta

from tercet.model_repo.backends.llm.quantization import Quantization
from tercet.model_repo.backends.llm.request import Sizes
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.server.net.addresses import normal_url
from tercet.server.openai.api_key import clean_key

S = TypeVar("S", bound=msgspec.Struct)
Engine = Literal["tercet", "tensorrt-llm", "vllm", "llama.cpp"]
RouterType = Literal["round_robin", "load_balancing", "kv_cache_aware"]
SERVER_KEY_VARIABLE = "TERCET_SERVER_API_KEY"

_Count = Annotated[int, Meta(ge=1, le=999_999_999)]
_Whole = Annotated[int, Meta(ge=0, le=999_999_999)]
_CHOICES = {".engine": Engine, ".router.type": RouterType, ".quantization": Quantization}
_THIS_MACHINE = {"localhost", "127.0.0.1", "0.0.0.0", "::1", "::"}
_KEYS_OF_ONE_ENGINE = {"internal_request_auth_key": "tensorrt-llm", "slot_save_path": "llama.cpp"}


class RouterConfig(msgspec.Struct, frozen=True):
    type: RouterType = "round_robin"
    use_tokens: bool = False


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Each field but the first is the flag of `tercet llm` that has its name."""

    model: str | None = None
    served_model_name: str | None = None
    quantization: Quantization | None = None
    max_batch_size: _Count | None = None
    max_num_tokens: _Count | None = None
    kv_cache_tokens: _Count | None = None
    kv_lease_timeout_secs: Annotated[float, Meta(ge=0.01)] | None = None
    threads: _Whole | None = None


class PhaseConfig(ServerConfig, frozen=True):
    urls: Annotated[list[str], Meta(min_length=1)]
    num_instances: int | None = None
    router: RouterConfig = RouterConfig()
    engine: Engine = "tercet"
    server_api_key: str | None = None
    internal_request_auth_key: str | None = None
    slot_save_path: str | None = None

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

    def server_keys(self) -> dict[str, str | None]:
        """Return each server's API key, by its URL."""
        phases = self.context, self.generation
        return {url: phase.server_api_key for phase in phases for url in phase.urls}

    def check_apart(self, host: str, port: int) -> None:
        """Raise `LoadError` if the proxy is one of its own servers, and would call itself."""
        for url in (*self.context.urls, *self.generation.urls):
            parts = urlsplit(url)
            hosts = {parts.hostname, host.lower()}
            if parts.port == port and (len(hosts) == 1 or hosts <= _THIS_MACHINE):
                hint = "give the proxy another 'port', or the server another --http-port"
                raise LoadError(Problem(f"server {url} has the proxy's own address", hint))


def read_config(file: Path, proxy_key: str | None = None) -> Config:
    """Read and check the file. Raises `LoadError`.

    Servers for which neither the file nor the environment gives a key are sent `proxy_key`.
    """
    line = None
    try:
        return _Reader(proxy_key).read(yaml.load(file.read_bytes(), _Loader))
    except OSError as error:
        message = f"cannot read the file: {error.strerror}"
    except yaml.MarkedYAMLError as error:
        message = str(error.problem)
        line = error.problem_mark.line + 1 if error.problem_mark else None
    except (yaml.YAMLError, ValueError) as error:
        message = str(error)
    raise LoadError(Problem(message, file=str(file), line=line))


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, as YAML's specification does. PyYAML would keep the last value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


class _Reader:
    def __init__(self, proxy_key: str | None) -> None:
        self._proxy_key = proxy_key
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
        _check_engine(context, generation)
        most = None
        if conditional := top.conditional_disagg_config:
            self._note_unused(conditional, _Conditional, "conditional_disagg_config.")
            read = _convert(conditional, _Conditional, ".conditional_disagg_config")
            most = read.max_local_prefill_length
        if context.engine != "tercet":  # Only Tercet's servers tell what they know of a prompt.
            self._note_unprobed(context.router, generation.router, is_conditional=most is not None)
        unused = list(self._unused.values())
        return Config(top.hostname, top.port, top.max_retries, most, context, generation, unused)

    def _phase(self, name: str, own: dict[str, Any], shared: dict[str, Any]) -> PhaseConfig:
        for key, value in shared.items():
            if own.get(key, value) != value:
                if str(key).endswith("_key"):
                    raise ValueError(f"'{key}' differs between the top level and {name}")
                problem = f"'{key}' is {value!r} at the top level, but {own[key]!r} in {name}"
                raise ValueError(problem)
        given = shared | own
        phase = _convert(given, PhaseConfig, f".{name}")
        self._note_unused(given, PhaseConfig)
        self._note_unused(given.get("router", {}), RouterConfig, "router.")
        for key, engine in _KEYS_OF_ONE_ENGINE.items():
            if key in given and phase.engine != engine:
                self._unused[key] = f"{key} (it is for 'engine: {engine}')"
        try:
            urls = [normal_url(url) for url in phase.urls]
        except ValueError as error:
            raise ValueError(f"in {name}.urls, {error}") from None
        if len(set(urls)) < len(urls):
            raise ValueError(f"{name}.urls lists a server twice")
        if phase.num_instances not in (None, len(urls)):
            count = phase.num_instances
            raise ValueError(f"{name}.num_instances is {count}, but its 'urls' list {len(urls)}")
        return msgspec.structs.replace(phase, urls=urls, server_api_key=self._server_key(phase))

    def _server_key(self, phase: PhaseConfig) -> str | None:
        if phase.server_api_key is not None:
            return clean_key(phase.server_api_key, "'server_api_key'")
        if SERVER_KEY_VARIABLE in os.environ:
            return clean_key(os.environ[SERVER_KEY_VARIABLE], SERVER_KEY_VARIABLE)
        return self._proxy_key

    def _note_unprobed(self, *routers: RouterConfig, is_conditional: bool) -> None:
        for key, is_set in {
            "conditional_disagg_config": is_conditional,
            "router.use_tokens": any(router.use_tokens for router in routers),
            "kv_cache_aware": any(router.type == "kv_cache_aware" for router in routers),
        }.items():
            if is_set:
                self._unused[key] = f"{key} (it is for 'engine: tercet')"

    def _note_unused(self, given: dict[str, Any], kind: type[S], prefix: str = "") -> None:
        for key in given:
            if key not in kind.__struct_fields__:
                known = {*kind.__struct_fields__, *_Top.__struct_fields__} - {key}
                close = difflib.get_close_matches(key, known, 1, 0.85)
                guess = f" (did you mean {close[0]}?)" if close else ""
                self._unused[prefix + key] = prefix + key + guess


def _check_engine(context: PhaseConfig, generation: PhaseConfig) -> None:
    if context.engine != generation.engine:
        raise ValueError("KV cannot pass between engines: set 'engine' once, at the top level")
    if context.engine == "llama.cpp":
        if (folder := context.slot_save_path) is None:
            raise ValueError("llama.cpp needs 'slot_save_path', the servers' --slot-save-path")
        if not (os.access(folder, os.W_OK | os.X_OK) and Path(folder).is_dir()):
            raise ValueError(f"slot_save_path: {folder!r} is not a folder that the proxy can write")


def _convert(given: dict[str, Any], kind: type[S], where: str) -> S:
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        message, _, rest = str(error).partition(" - at `$")
        if message.startswith("Invalid enum value"):
            choices = get_args(_CHOICES[rest.removesuffix("`")])
            message += f"; expected one of {', '.join(choices)}"
        path = (where + rest.removesuffix("`")).removeprefix(".")
        raise ValueError(f"{path}: {message}" if path else message) from None

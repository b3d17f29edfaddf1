"""Every setting of the server, each declared once.

A field gives the flag of the same name, the keyword of `open_server`, and a row in
docs/reference/flags.md, which `python -m tests.docs.flags` rewrites. The field's type says how its
flag is parsed, and a `Sequence` may be repeated. Flags that Triton also has keep Triton's names.
"""
# ruff: noqa: RUF009  # `option` returns a field, and not a shared default.

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tercet.model_repo.repository.urls import Root, parse_root
from tercet.server.net.addresses import Address
from tercet.server.net.etcd_url import Cluster
from tercet.server.settings import values
from tercet.server.settings.option import Group, option
from tercet.server.settings.policies import (
    ORDERS,
    POLICIES,
    Order,
    Policy,
    as_flag,
    find_order,
    find_policy,
)
from tercet.server.settings.restricted_apis import Rule
from tercet.server.system.machine import usable_memory

MODELS, CONFIGS, PROCESS, PORTS, EXTENSIONS, WORKERS, LIMITS = Group

_MEMORY = usable_memory()


def _port(default: int | None, text: str, group: Group = PORTS) -> Any:
    return option(default, group, f"{text}; 0 takes any free port", "PORT", max=65535)


def _memory_limit(mib: int, divisor: int, text: str) -> Any:
    rule = f"{mib} MiB, or 1/{divisor} of memory if that is less"
    default = min(mib << 20, _MEMORY // divisor)
    return option(default, LIMITS, text, "BYTES", min=1, default_text=rule)


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    model_repository: Sequence[Root] = option(
        (),
        MODELS,
        "a folder of models, which may be in cloud storage, or one model's file",
        "PATH",
        parse=parse_root,
        aliases=("--model-store",),
        default_text="the bundled examples",
    )
    reload: bool = option(
        False, MODELS, "load a model again as soon as it is edited, and do not exit if it fails"
    )
    with_embeddings: bool = option(
        False, MODELS, "also serve `embed`, a sentence embedding pipeline; downloads 90 MB once"
    )
    exit_on_error: bool = option(True, MODELS, "exit if any model fails to load")
    strict_readiness: bool = option(True, MODELS, "be ready only while every model is")
    model_control_mode: Literal["none", "explicit", "poll"] = option(
        "none", MODELS, "load once, or when a client asks, or whenever files change"
    )
    load_model: Sequence[str] = option((), MODELS, "in explicit mode, a model to load, or '*'")
    repository_poll_secs: float = option(15, MODELS, "in poll mode, how often to look for changes")
    allow_model_upload: bool = option(False, MODELS, "let a load request bring a model's files")
    cancel_policy: Policy = option(
        POLICIES["structured"],
        MODELS,
        f"when to stop work whose caller has left: {', '.join(POLICIES)} or FILE.py:CLASS",
        "NAME",
        parse=as_flag(find_policy),
        default_text="structured",
    )
    queue_order: Order = option(
        ORDERS["fifo"],
        MODELS,
        "fifo, adaptive (the newest request first while a queue stands) or FILE.py:CLASS",
        "NAME",
        parse=as_flag(find_order),
        default_text="fifo",
    )
    routing: Literal["least_loaded", "round_robin", "random", "power_of_two"] = option(
        "least_loaded", MODELS, "which free instance or worker gets the next batch"
    )
    rate_limit: Literal["off", "execution_count"] = option(
        "off", MODELS, "run an instance only while it holds its `rate_limiter` resources"
    )
    rate_limit_resource: Sequence[tuple[str, int, int | None]] = option(
        (), MODELS, "the copies of a resource", "NAME:COUNT[:DEVICE]", parse=values.resource
    )

    disable_auto_complete_config: bool = option(False, CONFIGS, "take each config as it is written")
    strict_model_config: bool = option(False, CONFIGS, "an older name for the flag above")
    model_config_name: str | None = option(None, CONFIGS, "prefer a model's configs/NAME.pbtxt")
    backend_directory: Path | None = option(
        None, CONFIGS, "a folder of Python-based backends, as DIR/NAME/model.py", "DIR"
    )
    backend_config: Sequence[str] = option(
        (), CONFIGS, "a backend's setting, such as default-max-batch-size=8", "[BACKEND,]KEY=VALUE"
    )

    exit_timeout_secs: float = option(30, PROCESS, "how long a stop waits for accepted requests")
    log_verbose: int = option(0, PROCESS, "above 0, log each request", parse=values.verbosity)
    log_format: Literal["default", "ISO8601", "json"] = option(
        "default", PROCESS, "the format of each line of the log"
    )
    log_file: Path | None = option(None, PROCESS, "append the log here, and not to standard error")
    log_info: bool = option(True, PROCESS, "log informational messages")
    log_warning: bool = option(True, PROCESS, "log warnings")
    log_error: bool = option(True, PROCESS, "log errors")
    event_log: Path | None = option(
        None, PROCESS, "record each request's events for `tercet trace`"
    )

    allow_http: bool = option(True, PORTS, "serve HTTP")
    http_address: str = option("127.0.0.1", PORTS, "the address for HTTP", "HOST")
    http_port: int = _port(8000, "the port for HTTP")
    allow_grpc: bool = option(True, PORTS, "serve gRPC")
    grpc_address: str = option("127.0.0.1", PORTS, "the address for gRPC", "HOST")
    grpc_port: int = _port(8001, "the port for gRPC")
    allow_metrics: bool = option(True, PORTS, "serve metrics, and the console with request ids")
    metrics_address: str = option("127.0.0.1", PORTS, "the address for metrics", "HOST")
    metrics_port: int = _port(8002, "the port for metrics")
    tls_cert: Path | None = option(None, PORTS, "serve over TLS, with this PEM certificate")
    tls_key: Path | None = option(None, PORTS, "the PEM key of --tls-cert")
    http_fast_lane: bool = option(True, PORTS, "answer plain inferences without Hypercorn")
    cors_origin: Sequence[str] = option(
        (),
        PORTS,
        "let web pages of this origin call the HTTP ports, such as http://localhost:3000, or '*'",
        "ORIGIN",
        parse=values.origin,
    )

    id: str = option("tercet", EXTENSIONS, "the server's name in its metadata")
    allow_client_shm: bool = option(False, EXTENSIONS, "let clients pass tensors in /dev/shm")
    allow_cpu_metrics: bool = option(True, EXTENSIONS, "report the machine's CPU and memory")
    response_cache_byte_size: int = option(
        0, EXTENSIONS, "the size of the response cache", "BYTES", max=2**50
    )
    trace_config: Sequence[str] = option(
        (), EXTENSIONS, "a trace setting, such as level=TIMESTAMPS", "SETTING=VALUE"
    )
    metrics_config: Sequence[str] = option(
        (), EXTENSIONS, "a metrics setting, such as summary_latencies=true", "SETTING=VALUE"
    )
    http_header_forward_pattern: re.Pattern[str] | None = option(
        None, EXTENSIONS, "give matching headers to models", "REGEX", parse=values.pattern
    )
    grpc_header_forward_pattern: re.Pattern[str] | None = option(
        None, EXTENSIONS, "give matching metadata to models", "REGEX", parse=values.pattern
    )
    http_restricted_api: Sequence[Rule] = option(
        (), EXTENSIONS, "require a header for these APIs", "APIS:HEADER=VALUE", parse=Rule.parse
    )
    grpc_restricted_protocol: Sequence[Rule] = option(
        (), EXTENSIONS, "require metadata for these APIs", "APIS:HEADER=VALUE", parse=Rule.parse
    )
    reuse_http_port: bool = option(False, EXTENSIONS, "share the HTTP port with other servers")
    reuse_grpc_port: bool = option(False, EXTENSIONS, "share the gRPC port with other servers")
    grpc_use_ssl: bool = option(False, EXTENSIONS, "serve gRPC over TLS, with --grpc-server-cert")
    grpc_server_cert: Path | None = option(None, EXTENSIONS, "the PEM certificate for gRPC")
    grpc_server_key: Path | None = option(None, EXTENSIONS, "the PEM key of --grpc-server-cert")
    grpc_use_ssl_mutual: bool = option(
        False, EXTENSIONS, "use TLS, and require clients' certificates"
    )
    grpc_root_cert: Path | None = option(None, EXTENSIONS, "the PEM authority that signs those")

    worker_port: int | None = _port(None, "let workers join on this port", WORKERS)
    worker_address: str = option("127.0.0.1", WORKERS, "the address for workers", "HOST")
    worker_tls_cert: Path | None = option(None, WORKERS, "use TLS there, with this PEM certificate")
    worker_tls_key: Path | None = option(None, WORKERS, "the PEM key of --worker-tls-cert")
    worker_timeout_secs: float = option(
        5, WORKERS, "drop a worker that is silent this long", min=0.1
    )
    worker_max_message_size: int = option(
        1 << 30,
        WORKERS,
        "a worker's largest batch or response",
        "BYTES",
        min=1 << 20,
        max=2**32 - 1,
    )
    discovery: str | None = option(
        None,
        WORKERS,
        "list the worker port at etcd[s]://HOST[:PORT][,...][/GROUP]",
        "URL",
        parse=values.checked(Cluster.parse),
    )
    worker_advertise: str | None = option(
        None,
        WORKERS,
        "list this address in etcd, and not the port's own",
        "HOST[:PORT]",
        parse=values.checked(lambda text: Address.parse(text, default_port=1)),
    )

    http_max_input_size: int = _memory_limit(512, 16, "the largest body, also once decompressed")
    grpc_max_message_size: int = _memory_limit(
        512, 16, "the largest message, also once decompressed"
    )
    # Parsed JSON takes up to twenty times the memory of its text.
    http_max_json_size: int = _memory_limit(128, 128, "the most JSON in a body")
    max_connections: int = option(16384, LIMITS, "open connections on each port", min=1)
    max_requests: int = option(16384, LIMITS, "requests waiting or running, for each model", min=1)
    max_request_bytes: int = _memory_limit(2048, 8, "the total size of those requests' inputs")
    slow_reader_timeout_secs: float = option(
        30, LIMITS, "how long a response may stay unread", min=0.01
    )

    notes: Sequence[str] = ()  # These warnings about the other flags have no flag of their own.

"""What `tercet serve` can be told. Each field is the flag of the same name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tercet.server.extensions.access import Rule
from tercet.server.system.machine import usable_memory

_MEMORY = usable_memory()


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    model_repository: Sequence[Path] = ()
    with_embeddings: bool = False
    exit_on_error: bool = True
    exit_timeout_secs: float = 30
    strict_readiness: bool = True
    log_verbose: int = 0
    log_info: bool = True
    log_warning: bool = True
    log_error: bool = True
    log_format: Literal["default", "ISO8601", "json"] = "default"
    log_file: Path | None = None
    event_log: Path | None = None
    queue_order: str = "fifo"
    routing: str = "least_loaded"
    rate_limit: str = "off"
    rate_limit_resource: Sequence[tuple[str, int, int | None]] = ()  # Name, count and device.
    model_control_mode: str = "none"
    load_model: Sequence[str] = ()
    repository_poll_secs: float = 15
    allow_model_upload: bool = False
    disable_auto_complete_config: bool = False
    strict_model_config: bool = False
    model_config_name: str | None = None
    backend_directory: Path | None = None
    backend_config: Sequence[str] = ()

    allow_http: bool = True
    http_address: str = "127.0.0.1"
    http_port: int = 8000
    http_fast_lane: bool = True
    allow_grpc: bool = True
    grpc_address: str = "127.0.0.1"
    grpc_port: int = 8001
    allow_metrics: bool = True
    metrics_address: str = "127.0.0.1"
    metrics_port: int = 8002
    cors_origin: Sequence[str] = ()
    tls_cert: Path | None = None
    tls_key: Path | None = None
    reuse_http_port: bool = False
    reuse_grpc_port: bool = False
    grpc_use_ssl: bool = False
    grpc_use_ssl_mutual: bool = False
    grpc_server_cert: Path | None = None
    grpc_server_key: Path | None = None
    grpc_root_cert: Path | None = None

    id: str = "tercet"
    allow_client_shm: bool = False
    allow_cpu_metrics: bool = True
    response_cache_byte_size: int = 0
    trace_config: Sequence[str] = ()
    http_header_forward_pattern: re.Pattern[str] | None = None
    grpc_header_forward_pattern: re.Pattern[str] | None = None
    http_restricted_api: Sequence[Rule] = ()
    grpc_restricted_protocol: Sequence[Rule] = ()
    notes: Sequence[str] = ()  # No flag: what the log should say about the others.

    worker_port: int | None = None
    worker_address: str = "127.0.0.1"
    worker_tls_cert: Path | None = None
    worker_tls_key: Path | None = None
    worker_timeout_secs: float = 5
    worker_max_message_size: int = 1 << 30
    discovery: str | None = None
    worker_advertise: str | None = None

    http_max_input_size: int = min(512 << 20, _MEMORY // 16)
    grpc_max_message_size: int = min(512 << 20, _MEMORY // 16)
    http_max_json_size: int = min(128 << 20, _MEMORY // 128)  # Parsed, it takes twenty times more.
    max_connections: int = 16384
    max_requests: int = 16384
    max_request_bytes: int = min(2 << 30, _MEMORY // 8)
    slow_reader_timeout_secs: float = 30

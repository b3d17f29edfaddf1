"""What `tercet serve` can be told. Each field is the flag of the same name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    model_repository: Sequence[Path] = ()
    with_embeddings: bool = False
    exit_on_error: bool = True
    exit_timeout_secs: float = 30
    strict_readiness: bool = True
    log_verbose: int = 0
    event_log: Path | None = None
    queue_order: str = "fifo"
    routing: str = "least_loaded"
    model_control_mode: str = "none"
    load_model: Sequence[str] = ()
    repository_poll_secs: float = 15
    allow_model_upload: bool = False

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
    tls_cert: Path | None = None
    tls_key: Path | None = None

    worker_port: int | None = None
    worker_address: str = "127.0.0.1"
    worker_tls_cert: Path | None = None
    worker_tls_key: Path | None = None
    worker_timeout_secs: float = 5
    worker_max_message_size: int = 1 << 30
    discovery: str | None = None
    worker_advertise: str | None = None

    http_max_input_size: int = 512 << 20
    grpc_max_message_size: int = 512 << 20
    http_max_json_size: int = 128 << 20
    max_connections: int = 16384
    max_requests: int = 16384
    max_request_bytes: int = 2 << 30
    slow_reader_timeout_secs: float = 30

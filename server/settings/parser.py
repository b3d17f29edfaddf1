"""The flags of `tercet serve`, in groups that other commands share. Each is a field of `Settings`.

Flags that Triton also has are spelt as it spells them.
"""

import argparse
from pathlib import Path
from typing import Any

from tercet.server.extensions.access import Rule
from tercet.server.settings import triton
from tercet.server.settings.checks import check_flags
from tercet.server.settings.values import (
    boolean,
    flag,
    number,
    origin,
    parsed,
    repeated,
    resource,
    verbosity,
)
from tercet.server.workers.protocol.settings import Address, Cluster

__all__ = ["boolean", "check_flags", "flag", "number", "parsed"]  # And the groups below.


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    """All of them. They are also the keywords of `tercet.open_server`."""
    add_model_flags(parser)
    add_life_flags(parser)
    add_port_flags(parser)
    add_extension_flags(parser)
    add_worker_flags(parser)
    add_limit_flags(parser)
    triton.add_triton_flags(parser)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    models = parser.add_argument_group("models")
    models.add_argument(
        "--model-repository",
        "--model-store",
        action="append",
        type=Path,
        metavar="DIR",
        help="a folder of models; may be repeated (default: the bundled examples)",
    )
    models.add_argument(
        "--with-embeddings",
        action="store_true",
        help="also serve `embed`, a sentence embedding pipeline; downloads 90 MB once",
    )
    flag(models, "exit-on-error", boolean, "BOOL", "exit if any model fails to load")
    flag(models, "strict-readiness", boolean, "BOOL", "be ready only while every model is")
    models.add_argument(
        "--model-control-mode",
        type=str.lower,
        choices=("none", "explicit", "poll"),
        help="load once, or when a client asks, or whenever files change (default: none)",
    )
    repeated(models, "load-model", str, "NAME", "in explicit mode, load this at the start, or '*'")
    flag(models, "repository-poll-secs", number(float, 0), "N", "in poll mode, how often to look")
    flag(models, "allow-model-upload", boolean, "BOOL", "let a load request bring a model's files")
    models.add_argument(
        "--queue-order",
        choices=("fifo", "adaptive"),
        help="adaptive serves the newest request first while a queue stands (default: fifo)",
    )
    models.add_argument(
        "--routing",
        type=lambda text: text.replace("-", "_"),
        choices=("least_loaded", "round_robin", "random", "power_of_two"),
        help="which free instance or worker gets the next batch (default: least_loaded)",
    )
    models.add_argument(
        "--rate-limit",
        type=str.lower,
        choices=("off", "execution_count"),
        help="run an instance only while it holds its `rate_limiter` resources (default: off)",
    )
    repeated(models, "rate-limit-resource", resource, "NAME:COUNT[:DEVICE]", "a resource's copies")
    add_load_flags(models)


def add_load_flags(group: Any) -> None:
    """For every command that loads models. `LoadOptions.from_flags` reads them."""
    flag(group, "disable-auto-complete-config", boolean, "BOOL", "take each config as it is")
    flag(group, "strict-model-config", boolean, "BOOL", "an older name for the same")
    flag(group, "model-config-name", str, "NAME", "prefer a model's configs/NAME.pbtxt")
    flag(group, "backend-directory", Path, "DIR", "Python-based backends, as DIR/NAME/model.py")
    text = "a backend's setting, such as default-max-batch-size=8"
    repeated(group, "backend-config", str, "[BACKEND,]KEY=VALUE", text)


def add_life_flags(parser: argparse.ArgumentParser) -> None:
    life = parser.add_argument_group("logs and stopping")
    add_process_flags(life)
    for level in ("info", "warning", "error"):
        flag(life, f"log-{level}", boolean, "BOOL", "log messages of this level")
    flag(life, "event-log", Path, "FILE", "write what happens to each request, for `tercet trace`")


def add_process_flags(group: Any) -> None:
    """Those that a worker has too."""
    flag(group, "exit-timeout-secs", number(float, 0), "N", "how long a stop waits for requests")
    flag(group, "log-verbose", verbosity, "N", "above 0, log each request")
    group.add_argument("--log-format", choices=("default", "ISO8601", "json"), help="of each line")
    flag(group, "log-file", Path, "FILE", "append the log to this, and not to standard error")


def add_port_flags(parser: argparse.ArgumentParser) -> None:
    ports = parser.add_argument_group("ports")
    for name, title in (("http", "HTTP"), ("grpc", "gRPC"), ("metrics", "metrics")):
        flag(ports, f"allow-{name}", boolean, "BOOL", f"serve {title}")
        flag(ports, f"{name}-address", str, "HOST", f"the address for {title}")
        flag(ports, f"{name}-port", number(int, 0, 65535), "PORT", "0 takes any free port")
    flag(ports, "tls-cert", Path, "FILE", "serve inference over TLS, with this PEM certificate")
    flag(ports, "tls-key", Path, "FILE", "the certificate's PEM key")
    flag(ports, "http-fast-lane", boolean, "BOOL", "answer plain inferences without Hypercorn")
    add_origin_flag(ports)


def add_origin_flag(group: Any) -> None:
    text = "let web pages of this origin call the HTTP ports, such as http://localhost:3000, or '*'"
    repeated(group, "cors-origin", parsed(origin), "ORIGIN", text)


def add_extension_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Triton's extensions")

    def pattern(text: str) -> object:
        from tercet.server.extensions.headers import compile_pattern  # It needs NumPy.

        return compile_pattern(text)

    flag(group, "id", str, "NAME", "the server's name in its metadata")
    flag(group, "allow-client-shm", boolean, "BOOL", "let clients pass tensors in /dev/shm")
    flag(group, "allow-cpu-metrics", boolean, "BOOL", "report the machine's CPU and memory")
    flag(group, "response-cache-byte-size", number(int, 0, 2**50), "BYTES", "the response cache")
    repeated(group, "cache-config", str, "local,size=BYTES", "the same, in Triton's newer spelling")
    repeated(group, "trace-config", str, "SETTING=VALUE", "such as mode=opentelemetry")
    for name, rule in (("http", "api"), ("grpc", "protocol")):
        text = "pass matching headers to models as parameters"
        flag(group, f"{name}-header-forward-pattern", parsed(pattern), "REGEX", text)
        text = "require a header for those APIs"
        repeated(group, f"{name}-restricted-{rule}", parsed(Rule.parse), "APIS:HEADER=VALUE", text)
        flag(group, f"reuse-{name}-port", boolean, "BOOL", "share the port with other servers")
    flag(group, "grpc-use-ssl", boolean, "BOOL", "TLS on gRPC, with the next certificate and key")
    flag(group, "grpc-server-cert", Path, "FILE", "a PEM certificate")
    flag(group, "grpc-server-key", Path, "FILE", "its PEM key")
    flag(group, "grpc-use-ssl-mutual", boolean, "BOOL", "the same, and clients need certificates")
    flag(group, "grpc-root-cert", Path, "FILE", "the PEM authority that signs those")


def add_worker_flags(parser: argparse.ArgumentParser) -> None:
    def url(text: str) -> str:
        Cluster.parse(text)
        return text

    def place(text: str) -> str:
        Address.parse(text, 1)
        return text

    group = parser.add_argument_group("remote workers, which need TERCET_WORKER_TOKEN")
    flag(group, "worker-port", number(int, 0, 65535), "PORT", "let workers join on this port")
    flag(group, "worker-address", str, "HOST", "the address for workers")
    flag(group, "worker-tls-cert", Path, "FILE", "speak TLS to them, with this PEM certificate")
    flag(group, "worker-tls-key", Path, "FILE", "the certificate's PEM key")
    flag(group, "worker-timeout-secs", number(float, 0.1), "N", "silence that ends a link")
    size = number(int, 1 << 20, 2**32 - 1)
    flag(group, "worker-max-message-size", size, "BYTES", "a batch or a response on a link")
    flag(
        group,
        "discovery",
        parsed(url),
        "URL",
        "list the port at etcd[s]://HOST[:PORT][,...][/GROUP]",
    )
    flag(group, "worker-advertise", parsed(place), "HOST[:PORT]", "list this address instead")


def add_limit_flags(parser: argparse.ArgumentParser) -> None:
    limits = parser.add_argument_group("limits")
    count = number(int, 1)
    flag(limits, "http-max-input-size", count, "BYTES", "a body, also after decompression")
    flag(limits, "grpc-max-message-size", count, "BYTES", "a request, also after decompression")
    flag(limits, "http-max-json-size", count, "BYTES", "the JSON in a body")
    flag(limits, "max-connections", count, "N", "open connections on each port")
    flag(limits, "max-requests", count, "N", "requests waiting or running, for each model")
    flag(limits, "max-request-bytes", count, "BYTES", "the inputs of those requests")
    flag(limits, "slow-reader-timeout-secs", number(float, 0.01), "N", "a response left unread")

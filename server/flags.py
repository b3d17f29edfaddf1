"""The flags of `tercet serve`, in groups that other commands share. Each is a field of `Settings`.

Flags that Triton also has are spelt as it spells them.
"""

import argparse
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from tercet.server import triton_flags
from tercet.server.extensions.access import Rule
from tercet.server.settings import Settings
from tercet.server.workers.settings import Address, Cluster

_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def flag(group: Any, name: str, kind: Callable[[str], object], metavar: str, text: str) -> None:
    default = getattr(Settings(), name.replace("-", "_"))
    if default is not None:
        text += f" (default: {str(default).lower()})"
    bare = {"nargs": "?", "const": True} if kind is boolean else {}
    group.add_argument(f"--{name}", type=kind, metavar=metavar, help=text, **bare)


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    """All of them. They are also the keywords of `tercet.open_server`."""
    add_model_flags(parser)
    add_life_flags(parser)
    add_port_flags(parser)
    add_extension_flags(parser)
    add_worker_flags(parser)
    add_limit_flags(parser)
    triton_flags.add_triton_flags(parser)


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
    models.add_argument(
        "--load-model",
        action="append",
        metavar="NAME",
        help="in explicit mode, load this at the start; may be repeated, or '*' for all",
    )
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
    add_load_flags(models)


def add_load_flags(group: Any) -> None:
    """For every command that loads models. `LoadOptions.from_flags` reads them."""
    flag(group, "disable-auto-complete-config", boolean, "BOOL", "take each config as it is")
    flag(group, "strict-model-config", boolean, "BOOL", "an older name for the same")
    flag(group, "model-config-name", str, "NAME", "prefer a model's configs/NAME.pbtxt")
    flag(group, "backend-directory", Path, "DIR", "Python-based backends, as DIR/NAME/model.py")
    group.add_argument(
        "--backend-config",
        action="append",
        metavar="[BACKEND,]KEY=VALUE",
        help="a backend's setting, such as default-max-batch-size=8; may be repeated",
    )


def add_life_flags(parser: argparse.ArgumentParser) -> None:
    life = parser.add_argument_group("logs and stopping")
    flag(life, "exit-timeout-secs", number(float, 0), "N", "how long a stop waits for requests")
    flag(life, "log-verbose", number(int, 0), "N", "above 0, log each request")
    for level in ("info", "warning", "error"):
        flag(life, f"log-{level}", boolean, "BOOL", "log messages of this level")
    life.add_argument("--log-format", choices=("default", "ISO8601", "json"), help="of each line")
    flag(life, "log-file", Path, "FILE", "append the log to this, and not to standard error")
    flag(life, "event-log", Path, "FILE", "write what happens to each request, for `tercet trace`")


def add_port_flags(parser: argparse.ArgumentParser) -> None:
    ports = parser.add_argument_group("ports")
    for name, title in (("http", "HTTP"), ("grpc", "gRPC"), ("metrics", "metrics")):
        flag(ports, f"allow-{name}", boolean, "BOOL", f"serve {title}")
        flag(ports, f"{name}-address", str, "HOST", f"the address for {title}")
        flag(ports, f"{name}-port", number(int, 0, 65535), "PORT", "0 takes any free port")
    flag(ports, "tls-cert", Path, "FILE", "serve inference over TLS, with this PEM certificate")
    flag(ports, "tls-key", Path, "FILE", "the certificate's PEM key")
    flag(ports, "http-fast-lane", boolean, "BOOL", "answer plain inferences without Hypercorn")


def add_extension_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Triton's extensions")

    def repeated(name: str, kind: Callable[[str], object], metavar: str, text: str) -> None:
        group.add_argument(f"--{name}", action="append", type=kind, metavar=metavar, help=text)

    def pattern(text: str) -> object:
        from tercet.server.extensions.headers import compile_pattern  # It needs NumPy.

        return compile_pattern(text)

    flag(group, "id", str, "NAME", "the server's name in its metadata")
    flag(group, "allow-client-shm", boolean, "BOOL", "let clients pass tensors in /dev/shm")
    flag(group, "allow-cpu-metrics", boolean, "BOOL", "report the machine's CPU and memory")
    flag(group, "response-cache-byte-size", number(int, 0, 2**50), "BYTES", "the response cache")
    repeated("cache-config", str, "local,size=BYTES", "the same, in Triton's newer spelling")
    repeated("trace-config", str, "SETTING=VALUE", "such as mode=opentelemetry; may be repeated")
    for name, rule in (("http", "api"), ("grpc", "protocol")):
        text = "pass matching headers to models as parameters"
        flag(group, f"{name}-header-forward-pattern", parsed(pattern), "REGEX", text)
        text = "require a header for those APIs; may be repeated"
        repeated(f"{name}-restricted-{rule}", parsed(Rule.parse), "APIS:HEADER=VALUE", text)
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
        group, "discovery", parsed(url), "URL", "list the port at etcd://HOST[:PORT][,...][/GROUP]"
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


def check_flags(parser: argparse.ArgumentParser, options: dict[str, Any]) -> None:
    """Exit with a usage error if flags contradict each other. What is left is `Settings`."""
    triton_flags.translate(parser, options)
    _check_extensions(parser, options)
    if (options.get("tls_cert") is None) != (options.get("tls_key") is None):
        parser.error("--tls-cert and --tls-key go together")
    if (options.get("worker_tls_cert") is None) != (options.get("worker_tls_key") is None):
        parser.error("--worker-tls-cert and --worker-tls-key go together")
    for name in options if "worker_port" not in options else ():
        if name == "discovery" or name.startswith("worker_"):
            parser.error(f"--{name.replace('_', '-')} needs --worker-port")
    if "worker_advertise" in options and "discovery" not in options:
        parser.error("--worker-advertise needs --discovery")
    for name in ("load_model", "allow_model_upload"):
        if options.get(name) and options.get("model_control_mode") != "explicit":
            parser.error(f"--{name.replace('_', '-')} needs --model-control-mode=explicit")
    if "*" in (names := options.get("load_model", ())) and len(names) > 1:
        parser.error("--load-model=* must be the only --load-model")


def _check_extensions(parser: argparse.ArgumentParser, options: dict[str, Any]) -> None:
    for name in ("http_restricted_api", "grpc_restricted_protocol"):
        apis = [api for rule in options.get(name, ()) for api in set(rule.apis)]
        if twice := [api for api in apis if apis.count(api) > 1]:
            parser.error(f"--{name.replace('_', '-')}: '{twice[0]}' is in more than one group")
    pair = ("grpc_server_cert", "grpc_server_key")
    for switch, files in {
        "grpc_use_ssl": pair,
        "grpc_use_ssl_mutual": (*pair, "grpc_root_cert"),
    }.items():
        if options.get(switch) and (absent := [name for name in files if name not in options]):
            parser.error(f"--{switch} needs --{absent[0]}".replace("_", "-"))
    if "trace_config" in options:
        from tercet.server.extensions.trace_settings import TraceConfig

        try:
            if TraceConfig.parse(options["trace_config"]).opentelemetry:
                import_module("tercet.server.extensions.spans")
        except ValueError as error:
            parser.error(f"--trace-config: {error}")
        except ModuleNotFoundError:
            parser.error(
                "OpenTelemetry is not installed; in Tercet's checkout: pip install '.[otel]'"
            )


def parsed(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Show the message of a `ValueError`, which argparse would hide."""

    def parsed(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return _BOOLEANS[text.lower()]


def number(
    kind: type[int] | type[float], least: float, most: float = 2**40
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(
                f"expected a number from {least} to {most}, got {text}"
            )
        return value

    return number

"""Refuses flags that contradict each other, or that lack another which they need."""

import argparse
from importlib import import_module
from typing import Any

from tercet.server.settings.metrics_config import MetricsConfig
from tercet.server.settings.trace_config import TraceConfig


def check_flags(parser: argparse.ArgumentParser, options: dict[str, Any]) -> None:
    """Exit with a usage error if the settings that were given cannot be used together."""
    _check_extensions(parser, options)
    for cert, key in (("tls_cert", "tls_key"), ("worker_tls_cert", "worker_tls_key")):
        if (options.get(cert) is None) != (options.get(key) is None):
            parser.error(f"{flag_name(cert)} and {flag_name(key)} go together")
    for name in options:
        if (name == "discovery" or name.startswith("worker_")) and "worker_port" not in options:
            parser.error(f"{flag_name(name)} needs --worker-port")
    if "worker_advertise" in options and "discovery" not in options:
        parser.error("--worker-advertise needs --discovery")
    if options.get("reload") and options["model_control_mode"] != "poll":
        parser.error("--reload is a quick poll mode, so it takes no other --model-control-mode")
    for name in ("load_model", "allow_model_upload"):
        if options.get(name) and options.get("model_control_mode") != "explicit":
            parser.error(f"{flag_name(name)} needs --model-control-mode=explicit")
    if "*" in (names := options.get("load_model", ())) and len(names) > 1:
        parser.error("--load-model=* must be the only --load-model")


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _check_extensions(parser: argparse.ArgumentParser, options: dict[str, Any]) -> None:
    for name in ("http_restricted_api", "grpc_restricted_protocol"):
        apis = [api for rule in options.get(name, ()) for api in set(rule.apis)]
        if twice := [api for api in apis if apis.count(api) > 1]:
            parser.error(f"{flag_name(name)}: '{twice[0]}' is in more than one group")
    pair = ("grpc_server_cert", "grpc_server_key")
    needs = {"grpc_use_ssl": pair, "grpc_use_ssl_mutual": (*pair, "grpc_root_cert")}
    for switch, files in needs.items():
        if options.get(switch) and (absent := [name for name in files if name not in options]):
            parser.error(f"{flag_name(switch)} needs {flag_name(absent[0])}")
    try:
        MetricsConfig.parse(options.get("metrics_config", ()))
    except ValueError as error:
        parser.error(f"--metrics-config: {error}")
    if "trace_config" in options:
        try:
            if TraceConfig.parse(options["trace_config"]).opentelemetry:
                import_module("opentelemetry.exporter.otlp.proto.http.trace_exporter")
        except ValueError as error:
            parser.error(f"--trace-config: {error}")
        except ModuleNotFoundError:
            parser.error(
                "OpenTelemetry is not installed; in Tercet's checkout: pip install '.[otel]'"
            )

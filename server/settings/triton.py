"""The rest of `tritonserver`'s flags: older spellings, those without effect, and those refused.

A flag is refused if ignoring it would change results, close a port, or weaken access.
"""

import argparse
import re
from typing import Any

WITHOUT_EFFECT = """
    model-load-thread-count model-load-retry-count model-load-gpu-limit enable-peer-access
    http-thread-count grpc-infer-thread-count grpc-infer-allocation-pool-size
    grpc-max-response-pool-size grpc-infer-response-compression-level grpc-keepalive-time
    grpc-keepalive-timeout grpc-keepalive-permit-without-calls grpc-http2-max-pings-without-data
    grpc-http2-min-recv-ping-interval-without-data grpc-http2-max-ping-strikes
    grpc-max-connection-age grpc-max-connection-age-grace
    sagemaker-port sagemaker-safe-port-range sagemaker-thread-count
    vertex-ai-port vertex-ai-thread-count vertex-ai-default-model
    allow-gpu-metrics metrics-interval-ms
    cache-directory repoagent-directory host-policy
    pinned-memory-pool-byte-size cuda-memory-pool-byte-size cuda-virtual-address-size
    min-supported-compute-capability buffer-manager-thread-count
""".split()  # noqa: SIM905
REFUSED = {
    "model-namespacing": "each model needs a name of its own, across repositories",
    "allow-sagemaker": "SageMaker's routes are not served",
    "allow-vertex-ai": "Vertex AI's routes are not served",
}
OLD_TRACE = ("level", "rate", "count", "file", "log-frequency")
_OFF = ("0", "false", "off")
_CACHE = re.compile(r"local,size=([0-9]{1,15})")


def add_triton_flags(parser: argparse.ArgumentParser) -> None:
    for name in (*WITHOUT_EFFECT, *REFUSED, *(f"trace-{name}" for name in OLD_TRACE)):
        parser.add_argument(f"--{name}", nargs="?", const="true", help=argparse.SUPPRESS)
    text = "Triton's newer spelling of --response-cache-byte-size"
    parser.add_argument("--cache-config", action="append", metavar="local,size=BYTES", help=text)


def translate(parser: argparse.ArgumentParser, options: dict[str, Any]) -> list[str]:
    """Replace those flags in `options` by the settings that they mean. Return warnings to log."""
    notes = [
        f"--{name} has no effect here"
        for name in WITHOUT_EFFECT
        if options.pop(name.replace("-", "_"), None) is not None
    ]
    for name, why in REFUSED.items():
        if (
            value := options.pop(name.replace("-", "_"), None)
        ) is not None and value.lower() not in _OFF:
            parser.error(f"--{name} is not supported: {why}")
    for name in OLD_TRACE:
        if (value := options.pop(f"trace_{name.replace('-', '_')}", None)) is not None:
            mode = "triton," if name in ("file", "log-frequency") else ""
            options["trace_config"] = [f"{mode}{name}={value}", *options.get("trace_config", ())]
    for entry in options.pop("cache_config", None) or ():
        if not (found := _CACHE.fullmatch(entry)):
            name = entry.partition("=")[0]  # The value may be a password.
            parser.error(f"--cache-config takes only local,size=BYTES; got {name!r}")
        options["response_cache_byte_size"] = int(found[1])
    return notes

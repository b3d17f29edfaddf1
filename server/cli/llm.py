"""`tercet llm` runs the server on a repository of one language model, with OpenAI's routes."""

import argparse
import re
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tercet.model_repo.backends.llm.quantization import QUANTIZATIONS
from tercet.model_repo.backends.llm.request import INDEX_FILE, Sizes
from tercet.server.cli.common import new_parser, run_server
from tercet.server.net.addresses import normal_url
from tercet.server.openai.api_key import add_api_key_flag, requiring_key, take_api_key
from tercet.server.settings.fields import LIMITS, PORTS, PROCESS, Settings
from tercet.server.settings.parser import add_settings, take_settings
from tercet.server.settings.values import choice, number, parsed

_LEASE_TIMEOUT = 10
# These open only when named, since a proxy's YAML usually gives 8001 and 8002 to its servers.
_SIDE_PORTS = ("grpc", "metrics")


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    for name in _SIDE_PORTS:
        is_named = f"{name}_port" in options or f"{name}_address" in options
        options.setdefault(f"allow_{name}", is_named)
    settings = requiring_key(take_settings(parser, options), take_api_key(parser, options))
    if not (settings.allow_http or settings.allow_grpc):
        parser.error("--allow-http=false needs --grpc-port, or no port would take requests")
    with tempfile.TemporaryDirectory(prefix="tercet-") as root:
        return run_server(settings, lambda: _run(settings, options, Path(root)))


def _run(settings: Settings, options: dict[str, Any], root: Path) -> int:
    from tercet.model_repo.backends.llm import require

    require()
    import trio

    from tercet.model_repo.backends.llm.checkpoint import Checkpoint
    from tercet.server.llm.completions import Served, serve_model

    model = options.pop("model")
    shown = options.pop("served_model_name", model)
    sizes = Sizes(**{key: options.pop(key) for key in Sizes.__match_args__ if key in options})
    quantization = options.pop("quantization", "none")
    checkpoint = Checkpoint(model, quantization=quantization)
    folder = root / _model_name(shown)
    _write_model(folder, checkpoint.folder, quantization=quantization, **asdict(sizes))
    timeout = options.pop("kv_lease_timeout_secs", _LEASE_TIMEOUT)
    served = Served(shown, folder, checkpoint, timeout, options.pop("advertise_url", None))
    return trio.run(serve_model, served, settings)


def _model_name(shown: str) -> str:
    """Return the last part of the name, made safe for a folder and for Triton's routes."""
    return re.sub(r"[^\w.-]", "_", Path(shown).name, flags=re.ASCII).strip(".")[:99] or "llm"


def _write_model(folder: Path, files: Path, **values: object) -> None:
    folder.mkdir()
    (folder / "1").symlink_to(files)
    (folder / INDEX_FILE).touch()
    parameters = [
        f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}\n'
        for name, value in values.items()
    ]
    (folder / "config.pbtxt").write_text("".join(['backend: "llm"\n', *parameters]))


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "llm",
        "Serve a language model on OpenAI's routes. It can do either phase, or both.",
        "HuggingFaceTB/SmolLM2-135M-Instruct --http-port=9000",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on Hugging Face")
    add_api_key_flag(parser)
    add = parser.add_argument_group("the model").add_argument
    add("--served-model-name", metavar="NAME", help="what clients call it (default: MODEL)")
    add(
        "--quantization",
        type=choice(QUANTIZATIONS),
        choices=QUANTIZATIONS,
        help="int8 is faster and smaller than fp32, but not exact (default: none)",
    )
    sizes = Sizes()
    for name, least, text in (
        ("max-batch-size", 1, f"requests in one step (default: {sizes.max_batch_size})"),
        ("max-num-tokens", 1, f"input tokens in one step (default: {sizes.max_num_tokens})"),
        ("kv-cache-tokens", 1, "tokens in the pool of KV blocks (default: as many as fit 1 GiB)"),
        ("threads", 0, "threads that compute (default: one for each core)"),
    ):
        add(f"--{name}", type=number(int, least, 999_999_999), metavar="N", help=text)
    add = parser.add_argument_group("as a context server").add_argument
    add(
        "--kv-lease-timeout-secs",
        type=number(float, 0.01),
        metavar="N",
        help=f"how long a prompt's KV waits to be fetched (default: {_LEASE_TIMEOUT})",
    )
    add(
        "--advertise-url",
        type=parsed(normal_url),
        metavar="URL",
        help="where generation servers reach it (default: the address that the proxy reached)",
    )
    flags = add_settings(parser, PROCESS, PORTS, LIMITS)
    for name in _SIDE_PORTS:
        allow = flags[f"allow_{name}"]
        allow.help = str(allow.help).replace("true", f"only with --{name}-port")
    return parser

"""The flags of `tercet stress`. This imports little, so that `--help` answers at once."""

import argparse
import secrets
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult

from tercet.server.net.addresses import parse_url
from tercet.server.settings.values import number, parsed

Range = tuple[float, float]

MAX_CALLERS = 256
_TIMEOUT = 10
_TOLERANCE = 0.01
_SHRINK_TIME, _SHRINK_TIME_WITH_RESTARTS = 20, 120
_LONGEST = 10**7  # Seconds.


@dataclass(frozen=True, slots=True)
class Options:
    url: SplitResult
    model: str
    duration: float
    seed: int
    range: list[tuple[str | None, Range]]
    sizes: tuple[int, int]
    ragged: bool
    callers: int
    timeout: float
    shrink_time: float
    metrics_url: SplitResult | None
    save_dir: Path
    replay: Path | None
    tolerance: float
    server_command: list[str] | None

    def target_flags(self) -> list[str]:
        """Return the flags that say what is tested, and how it is judged."""
        flags = [f"--url={self.url.geturl()}", f"--model={self.model}"]
        if self.metrics_url:
            flags.append(f"--metrics-url={self.metrics_url.geturl()}")
        if self.server_command:
            flags.append(f"--server-command={shlex.join(self.server_command)}")
        if self.tolerance != _TOLERANCE:
            flags.append(f"--tolerance={self.tolerance:g}")
        return flags + [f"--timeout={self.timeout:g}"] * (self.timeout != _TIMEOUT)

    def search_flags(self, ranges: Mapping[str | None, Range]) -> list[str]:
        """Return the flags that draw the same scenarios again."""
        return [
            f"--duration={self.duration:g}",
            f"--seed={self.seed}",
            f"--callers={self.callers}",
            f"--sizes={self.sizes[0]}:{self.sizes[1]}",
            *["--ragged"] * self.ragged,
            *(f"--range={f'{n}=' if n else ''}{low}:{high}" for n, (low, high) in ranges.items()),
        ]


def parse(arguments: Sequence[str]) -> Options:
    parser = argparse.ArgumentParser(
        prog="tercet stress",
        description="Send a KServe v2 server generated requests, from callers who wait, hang up, "
        "set deadlines or read slowly. Exits with 0 if it passes, 1 on a fault, and 2 if there is "
        "no verdict. It may crash a faulty server, so aim it at one that is meant for tests.",
        epilog="example: tercet stress --url http://localhost:8000 --model add_sub --duration 10",
        allow_abbrev=False,
    )

    def flag(
        name: str, kind: Callable[[str], object], metavar: str, text: str, default: object
    ) -> None:
        text += "" if default is None else " (default: %(default)s)"
        parser.add_argument(name, type=kind, metavar=metavar, help=text, default=default)

    add, seconds = parser.add_argument, number(float, 0.1, _LONGEST)
    url = parsed(lambda text: parse_url(text, ("http", "https", "grpc", "grpcs")))
    add("--url", type=url, required=True, help="http://, https://, grpc:// or grpcs://HOST:PORT")
    add("--model", type=_name, required=True, metavar="NAME", help="the model to call")
    flag("--duration", seconds, "SECONDS", "how long to look for a fault", 30)
    flag("--seed", number(int, 0, 2**64), "N", "draw the same scenarios again", None)
    add(
        "--range",
        type=_range,
        action="append",
        default=[],
        metavar="[INPUT=]LOW:HIGH",
        help="the numbers for one input, or all; may be repeated; a negative one needs the "
        "form --range=-5:5 (default: as wide as is cheap to answer, up to -1024:1024)",
    )
    flag("--sizes", _sizes, "LOW:HIGH", "the size of each free dimension", "1:8")
    add("--ragged", action="store_true", help="let inputs differ in their free dimensions")
    flag("--callers", number(int, 1, MAX_CALLERS), "N", "the most callers at once", 4)
    flag("--timeout", seconds, "SECONDS", "silence for this long is a hang", _TIMEOUT)
    text = "how far floats may be from a lone request's, as a share of their output's largest"
    flag("--tolerance", number(float, 0, 1), "SHARE", text, _TOLERANCE)
    text = "start the server with this command, and restart it to shrink a fault"
    flag("--server-command", parsed(_command), "COMMAND", text, None)
    text = f"extra time to shrink a fault (default: {_SHRINK_TIME}, or "
    text += f"{_SHRINK_TIME_WITH_RESTARTS} with --server-command)"
    flag("--shrink-time", number(float, 0, _LONGEST), "SECONDS", text, None)
    text = "Tercet's metrics port (default: the HTTP port plus 2, or the gRPC port plus 1)"
    flag("--metrics-url", parsed(parse_url), "URL", text, None)
    flag("--save-dir", Path, "DIR", "where to save a scenario that shows a fault", ".")
    flag("--replay", Path, "FILE", "play a saved scenario and its history, and draw nothing", None)
    given = parser.parse_args(arguments)
    if given.seed is None:
        given.seed = secrets.randbelow(10**9)
    if given.shrink_time is None:
        given.shrink_time = _SHRINK_TIME_WITH_RESTARTS if given.server_command else _SHRINK_TIME
    return Options(**vars(given))


def _name(text: str) -> str:
    if not text or not text.isprintable():
        raise argparse.ArgumentTypeError(f"expected a model's name, got {text!r}")
    return text


def _command(text: str) -> list[str]:
    if not (words := shlex.split(text)):
        raise ValueError("expected a command")
    return words


def _range(text: str) -> tuple[str | None, Range]:
    name, _, bounds = text.rpartition("=")
    try:
        # A large integer would lose digits as a float.
        low, high = (int(n) if n.lstrip("-").isdecimal() else float(n) for n in bounds.split(":"))
        if low <= high:
            return name or None, (low, high)
    except ValueError:
        pass
    message = f"expected two numbers, the lower first, as in 0:9; got {text!r}"
    raise argparse.ArgumentTypeError(message)


def _sizes(text: str) -> tuple[int, int]:
    name, (low, high) = _range(text)
    if name or not (isinstance(low, int) and isinstance(high, int) and low >= 0 and high <= 2**24):
        raise argparse.ArgumentTypeError(f"expected whole numbers from 0 to {2**24}; got {text!r}")
    return low, high

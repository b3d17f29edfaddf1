"""`tercet init` writes a working model, with a test."""

import argparse
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from tercet.server.cli.common import new_parser
from tercet.server.cli.init import templates
from tercet.server.system.terminal import printable

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")


def main(arguments: Sequence[str]) -> int:
    given = _parser().parse_args(arguments)
    name, root = given.name, given.model_repository
    files = {
        "config.pbtxt": templates.CONFIG,
        "1/model.py": templates.TRITON if given.triton else templates.NATIVE,
        f"test_{re.sub(r'[.-]', '_', name)}.py": templates.TEST,
    }
    try:
        _write(root / name, files)
    except OSError as error:
        message = f"error: cannot create {error.filename or root / name}: {error.strerror}"
        print(printable(message), file=sys.stderr)
        return 1
    tests = root.absolute() if str(root).startswith("-") else root  # pytest would see a flag.
    steps = {
        "test it": ["pytest", f"{tests}/{name}"],
        "serve it": ["tercet", "serve", f"--model-repository={root}"],
        "call it": ["tercet", "infer", name, "x=1,3"],
    }
    lines = [f"wrote {root / name / file}" for file in files]
    lines += ["", *(f"{step + ':':10}{shlex.join(words)}" for step, words in steps.items())]
    if find_spec("pytest") is None:
        lines += ["", "The test needs pytest: pip install pytest"]
    print(printable("\n".join(lines)))
    return 0


def _write(folder: Path, files: dict[str, str]) -> None:
    """Write all of the files or none of them, in a folder that must not exist yet."""
    folder.mkdir(parents=True)
    try:
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
    except BaseException:
        shutil.rmtree(folder)
        raise


def _parser() -> argparse.ArgumentParser:
    description = "Write a working Python model, its config and a test, in a new folder."
    parser = new_parser("init", description, "hello")
    parser.add_argument("name", metavar="NAME", type=_name, help="the model's name")
    parser.add_argument(
        "--model-repository",
        type=Path,
        default="models",
        metavar="DIR",
        help="where to put its folder (default: models)",
    )
    parser.add_argument(
        "--triton",
        action="store_true",
        help="write a TritonPythonModel, which Triton can serve too, and not an `async def infer`",
    )
    return parser


def _name(text: str) -> str:
    if "/" in text:
        problem = "give just the name, and its place with --model-repository"
    elif not _NAME.fullmatch(text):
        problem = "use up to 128 ASCII letters, digits, '_', '-' and '.', a letter or digit first"
    elif text == "stats":
        problem = "/v2/models/stats is the route of the statistics"
    else:
        return text
    raise argparse.ArgumentTypeError(f"{text!r}: {problem}")

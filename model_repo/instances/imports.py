"""Find the modules beside a Python file that it imports, without running it."""

import ast
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path


def local_imports(file: Path) -> set[Path]:
    """Return the file, and each module in its folder that it imports, directly or through others.

    The folder is never listed, so its size does not matter.
    """
    found, unread = {file}, [file]
    while unread:
        module = unread.pop()
        try:
            imports = _imports_in(module, module.stat().st_ctime_ns)
        except OSError:
            continue
        for level, name in imports:
            base = module.parents[min(level, len(module.parents)) - 1] if level else file.parent
            new = set(_files_of(base, name)) - found if base.is_relative_to(file.parent) else set()
            found |= new
            unread += new
    return found


@lru_cache(4096)
def _imports_in(file: Path, changed_at: int) -> set[tuple[int, str]]:
    """Return the number of leading dots and the name, for all that the file may import."""
    try:
        tree = ast.parse(file.read_bytes() if file.suffix == ".py" else "")
    except (SyntaxError, ValueError, RecursionError):  # The load reports it.
        return set()
    imports = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports |= {(0, alias.name) for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            package = f"{node.module}." if node.module else ""
            imports |= {(node.level, package + alias.name) for alias in node.names}
    return imports


def _files_of(folder: Path, name: str) -> Iterator[Path]:
    for part in name.split("."):
        files = (folder / part / "__init__.py", folder / f"{part}.py")
        yield from filter(os.path.isfile, files)
        folder /= part

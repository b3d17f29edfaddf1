"""Tell whether a model's files have changed, by their sizes and times."""

import os
from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path

from tercet.model_repo.instances.imports import local_imports

# The size and two times of each file, by its path in the model's folder. A folder has no numbers.
Stamp = dict[Path, tuple[int, ...]]

IGNORED_PREFIXES = (".", "__pycache__", "__MACOSX")
_EDITOR_SUFFIXES = ("~", "#", ".swp")


def stamp_model(path: Path, imported: Iterable[Path] = ()) -> Stamp:
    """Stamp all of a model's folder. For a model that is one file, stamp its code and config.

    `imported` adds modules that it has imported in a way that its text does not show.
    """
    if path.is_file():
        folder = path.parent
        configs = [folder / "config.pbtxt", *folder.glob("configs/*.pbtxt")]
        files = [file.relative_to(folder) for file in (*local_imports(path), *configs)]
        return stamp_files(folder, [*files, *imported])
    stamp: Stamp = {}
    _stamp_folder(path, path, stamp, ())
    return stamp


def stamp_files(folder: Path, files: Iterable[Path]) -> Stamp:
    stamp: Stamp = {}
    for file in files:
        with suppress(OSError):  # There is no such file.
            stamp[file] = _marks((folder / file).stat())
    return stamp


def without(stamp: Stamp, paths: Set[Path]) -> Stamp:
    """Leave those files out of the stamp, along with whatever is in those folders."""
    if not paths:
        return stamp
    return {p: marks for p, marks in stamp.items() if paths.isdisjoint([p, *p.parents])}


def stamp_of_version(stamp: Stamp, version: int) -> Stamp:
    """Leave the other versions' folders out of the stamp."""
    return {
        path: marks
        for path, marks in stamp.items()
        if not (path.parts and path.parts[0].isdecimal() and path.parts[0] != str(version))
    }


def is_ignored(name: str) -> bool:
    return name.startswith(IGNORED_PREFIXES) or name.endswith(_EDITOR_SUFFIXES)


def is_config(path: Path) -> bool:
    return path.suffix == ".pbtxt" and path.parent in (Path(), Path("configs"))


def without_configs(stamp: Stamp) -> Stamp:
    return {path: marks for path, marks in stamp.items() if not is_config(path)}


def _stamp_folder(root: Path, folder: Path, stamp: Stamp, above: tuple[object, ...]) -> None:
    try:
        found = folder.stat()
        if (real := (found.st_dev, found.st_ino)) in above:
            return
        entries = list(folder.iterdir())
    except OSError:
        return
    for path in entries:
        if is_ignored(path.name):
            continue
        try:
            found = path.stat()
        except OSError:  # It has just gone, or is a broken link.
            continue
        if path.is_dir():
            stamp[path.relative_to(root)] = ()
            _stamp_folder(root, path, stamp, (*above, real))
        else:
            stamp[path.relative_to(root)] = _marks(found)


def _marks(found: os.stat_result) -> tuple[int, ...]:
    """A copy can keep the time of modification, but not the time of change."""
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns

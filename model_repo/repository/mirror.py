"""A local copy of a repository in cloud storage. A model's files are fetched when it is loaded.

A file is replaced by a rename, so the version that is being served keeps the files of its own load.
"""

import logging
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import trio

from tercet.model_repo.instances.stamps import Stamp, is_ignored
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.model_repo.ipc.scratch import Scratch, remove_leftovers
from tercet.model_repo.repository.urls import StorageUrl
from tercet.scheduler.exception_groups import unwrap_group

if TYPE_CHECKING:
    from tercet.model_repo.repository.stores import Store

log = logging.getLogger("tercet")

_MOUNTS = {"s3": "AWS", "gs": "GCS", "as": "AZURE"}
_AT_ONCE = 8  # This many files of a repository are fetched side by side.
_PROGRESS_INTERVAL = 5


class DownloadError(LoadError):
    """The same files may well load at another attempt."""


class Object(NamedTuple):
    size: int
    tag: str  # This changes whenever the content does.


Listing = dict[Path, Object | None]  # The paths are within a model's folder. None is a folder.


@dataclass(slots=True)
class _Progress:
    total: int
    done: int = 0


class Mirror:
    def __init__(self, url: StorageUrl) -> None:
        self.url = url
        self._scratch: Scratch | None = None
        self._store: Store | None = None
        self._hint = ""
        self._copies: dict[str, Listing] = {}
        self._downloads = trio.CapacityLimiter(_AT_ONCE)

    def list_folders(self) -> dict[Path, Listing]:
        """List each folder, under the path of its copy. This blocks, and may raise `LoadError`."""
        if find_spec("obstore") is None:
            hint = "in Tercet's checkout: pip install '.[cloud]'"
            raise LoadError(Problem("cloud storage needs obstore", hint, str(self.url)))
        from tercet.model_repo.repository import stores

        with self._translating("cannot read the model repository"):
            settings = stores.store_settings(self.url)  # Keys may have been renewed.
            is_public = "skip_signature" in settings
            self._hint = is_public * f"unless it is public, {stores.PUBLIC_HINTS[self.url.scheme]}"
            self._store = stores.open_store(self.url, settings)
            objects = self._store.list().collect()
            root = self._root()
        folders: dict[Path, Listing] = {}
        for found in objects:
            name, *parts = found["path"].split("/")
            if parts and not {name, *parts} & {"", ".", ".."} and not is_ignored(name):
                tag = found["e_tag"] or found["last_modified"].isoformat()
                _add(folders.setdefault(root / name, {}), Path(*parts), Object(found["size"], tag))
        return folders

    async def fetch(self, name: str, listing: Listing, versions: Collection[int]) -> None:
        """Update a model's copy, leaving its other versions empty, or raise `DownloadError`."""
        folder, copy = self._root() / name, self._copies.setdefault(name, {})
        wanted = {
            path: found
            for path, found in listing.items()
            if found and (_version_of(path) is None or _version_of(path) in versions)
        }
        with self._translating(f"cannot store model '{name}'"):
            await trio.to_thread.run_sync(_arrange, folder, copy, listing)
        if not (new := {path: found for path, found in wanted.items() if copy.get(path) != found}):
            return
        progress = _Progress(sum(found.size for found in new.values()))
        log.info("downloading model %r from %s: %.1f MB", name, self.url, progress.total / 1e6)

        async def download(path: Path, found: Object) -> None:
            run = partial(self._download, Path(name, path), found.size, progress)
            copy[path] = Object(-1, "")  # A cancel would leave it unknown.
            await trio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=self._downloads)
            copy[path] = found

        try:
            async with trio.open_nursery() as reporter:
                reporter.start_soon(_log_progress, name, progress)
                async with trio.open_nursery() as downloads:
                    for path, found in new.items():
                        downloads.start_soon(download, path, found)
                reporter.cancel_scope.cancel()
        except ExceptionGroup as errors:
            raise unwrap_group(errors, first=True) from None

    def close(self) -> None:
        if self._scratch is not None:
            self._scratch.remove()

    def _root(self) -> Path:
        if self._scratch is None:
            mount = os.environ.get(f"TRITON_{_MOUNTS[self.url.scheme]}_MOUNT_DIRECTORY")
            remove_leftovers(parent := Path(mount) if mount else None)
            self._scratch = Scratch(self.url.scheme, parent)
        return self._scratch.path.resolve()

    def _download(self, path: Path, size: int, progress: _Progress) -> None:
        assert self._store is not None
        unfinished = self._root() / f".{uuid.uuid4()}"
        with self._translating(f"cannot download {path}"), ExitStack() as cleanup:
            cleanup.callback(unfinished.unlink, missing_ok=True)
            with unfinished.open("wb") as file:
                for chunk in self._store.get(str(path)).stream(1 << 20) if size else ():
                    trio.from_thread.check_cancelled()
                    progress.done += file.write(chunk)
            trio.from_thread.check_cancelled()
            unfinished.chmod(0o755)  # Storage keeps no modes, and a model may run its own script.
            unfinished.rename(self._root() / path)

    @contextmanager
    def _translating(self, failure: str) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            reason = " ".join(str(error).partition("\n\nDebug source")[0].split())
            problem = Problem(f"{failure}: {reason}", self._hint, str(self.url))
            raise DownloadError(problem) from None


def stamp_listing(listing: Listing) -> Stamp:
    return {
        path: (found.size, hash(found.tag)) if found else ()
        for path, found in listing.items()
        if not any(map(is_ignored, path.parts))
    }


def versions_in(listing: Listing) -> list[int]:
    return sorted({number for path in listing if (number := _version_of(path)) is not None})


def _version_of(path: Path) -> int | None:
    return int(path.parts[0]) if path.parts[0].isdecimal() else None


def _add(listing: Listing, path: Path, found: Object) -> None:
    """Add an object and its folders. Some tools store an empty object to stand for a folder."""
    listing.setdefault(path, None if not found.size and str(path).isdecimal() else found)
    listing.update(dict.fromkeys(path.parents[:-1]))


def _arrange(folder: Path, copy: Listing, listing: Listing) -> None:
    """Remove what has gone from the listing, and make its folders."""
    for path, had in list(copy.items()):
        if path not in listing or (had is None) != (listing[path] is None):
            with suppress(FileNotFoundError, NotADirectoryError):
                (Path.unlink if had else shutil.rmtree)(folder / path)
            del copy[path]
    folder.mkdir(exist_ok=True)
    for path in (path for path, found in listing.items() if found is None):
        (folder / path).mkdir(parents=True, exist_ok=True)
        copy[path] = None


async def _log_progress(name: str, progress: _Progress) -> None:
    while True:
        await trio.sleep(_PROGRESS_INTERVAL)
        done, total = progress.done / 1e6, progress.total / 1e6
        log.info("still downloading model %r: %.0f of %.0f MB", name, done, total)

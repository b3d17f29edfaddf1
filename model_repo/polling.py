"""Follow the repositories' folders, and load a change once it has come to rest."""

import logging
from typing import NoReturn

import trio

from tercet.model_repo.catalog import Catalog, Stamp, find_models
from tercet.model_repo.problems import LoadError
from tercet.model_repo.repository import Repository

log = logging.getLogger("tercet")

_QUIET = 1  # Seconds for which a model's files must not change.


async def poll(repository: Repository, period: float) -> NoReturn:
    seen: dict[str, tuple[Stamp, trio.CancelScope]] = {}
    async with trio.open_nursery() as nursery:
        while True:
            await trio.sleep(period)
            try:
                catalog = await trio.to_thread.run_sync(find_models, repository.roots)
            except LoadError as error:
                log.error("cannot poll, so every model stays as it is: %s", error)
                continue
            for name in sorted({*catalog.paths, *repository.entries}):
                stamp = await trio.to_thread.run_sync(catalog.stamp, name)
                if name in seen:
                    if seen[name][0] == stamp:
                        continue
                    seen[name][1].cancel()  # That load is of files that have changed since.
                seen[name] = stamp, trio.CancelScope()
                nursery.start_soon(_follow, repository, name, catalog, *seen[name])
    raise AssertionError


async def _follow(
    repository: Repository, name: str, catalog: Catalog, stamp: Stamp, scope: trio.CancelScope
) -> None:
    entry = repository.entries.get(name)
    before = (entry and entry.stamp) or {}
    if stamp == before:
        return
    changed = [path for path in stamp if stamp[path] != before.get(path)]
    with scope:
        writing = None
        while True:
            await trio.sleep(_QUIET)
            try:
                catalog = await trio.to_thread.run_sync(find_models, repository.roots)
            except LoadError:
                continue
            if await trio.to_thread.run_sync(catalog.stamp, name) != stamp:
                continue  # The next poll starts afresh.
            file = await trio.to_thread.run_sync(catalog.file_being_written, name, changed)
            if file is None:
                break
            if writing != (writing := file):
                log.info("model %r has changed; waiting until %r is closed", name, str(file))
        if stamp:
            await repository.refresh(name, catalog)
            repository.control.log_outcome(name)
        else:
            log.info("unloading model %r, whose folder has gone", name)
            repository.unload(name)

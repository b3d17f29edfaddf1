"""Poll the repositories' folders, and load a changed model once its files have stopped changing."""

import logging
from functools import partial
from typing import NoReturn

import trio

from tercet.model_repo.instances.stamps import Stamp
from tercet.model_repo.ipc.problems import LoadError
from tercet.model_repo.repository.catalog import Catalog
from tercet.model_repo.repository.manager import Repository
from tercet.model_repo.repository.outputs import may_be_output

log = logging.getLogger("tercet")

QUIET = 1  # By default, a model's files must not change for this many seconds.


async def poll(repository: Repository, period: float, quiet: float = QUIET) -> NoReturn:
    seen: dict[str, tuple[Stamp, trio.CancelScope]] = {}  # These changes are being applied.
    repository.settle = partial(_settle_step, repository, quiet)
    last_error = ""

    async def apply(name: str, stamp: Stamp, scope: trio.CancelScope) -> None:
        await _apply_change(repository, quiet, name, stamp, scope)
        if name in seen and seen[name][1] is scope:
            del seen[name]

    async with trio.open_nursery() as nursery:
        while True:
            await trio.sleep(period)
            try:
                catalog = await repository.scan()
            except LoadError as error:
                if last_error != (last_error := str(error)):
                    log.error("cannot poll, so every model stays as it is: %s", error)
                continue
            last_error = ""
            for name in sorted({*catalog.paths, *repository.entries}):
                stamp = await _stamp(repository, catalog, name)
                if name in seen:
                    if _sources(repository, name, seen[name][0]) == stamp:
                        continue
                    seen.pop(name)[1].cancel()  # That load is of files that have changed since.
                if stamp != _loaded(repository, name):
                    seen[name] = stamp, trio.CancelScope()
                    nursery.start_soon(apply, name, *seen[name])
    raise AssertionError


async def _apply_change(
    repository: Repository, quiet: float, name: str, stamp: Stamp, scope: trio.CancelScope
) -> None:
    with scope:
        now = None
        # If the files have changed, the next poll starts afresh.
        while now != (stamp := _sources(repository, name, stamp)):
            catalog, now = await _wait_until_quiet(repository, quiet, name, stamp)
        if stamp == (before := _loaded(repository, name)):
            return
        if stamp:
            if before:
                changes = [p for p in stamp | before if stamp.get(p) != before.get(p)]
                # An edit of a file's imports also adds or drops other files, so name the edit.
                changed = min([p for p in changes if p in stamp and p in before] or changes)
                log.info("model %r has a change in %r", name, str(changed))
            try:
                await repository.refresh(name, catalog)
            finally:
                with trio.CancelScope(shield=True):
                    _note_changes(repository, name, stamp, await _stamp(repository, catalog, name))
            repository.control.log_outcome(name)
        else:
            log.info("unloading model %r, whose folder has gone", name)
            repository.unload(name)


def _note_changes(repository: Repository, name: str, before: Stamp, after: Stamp) -> None:
    """Stop watching a data file that changes during two loads in a row, as the model writes it.

    A host cannot report what compiled code or another program writes and closes.
    """
    entry = repository.entries[name]
    changed = {
        path for path, marks in after.items() if marks != before.get(path) and may_be_output(path)
    }
    for path in sorted(changed & entry.changed_by_load):
        log.warning("model %r writes %r at each load, so it is no longer watched", name, str(path))
        entry.written.add(path)
    entry.changed_by_load = changed


async def _settle_step(repository: Repository, quiet: float, name: str, catalog: Catalog) -> None:
    """Wait for a step's files, which may take longer to copy than the ensemble's small ones."""
    earlier, stamp = None, await _stamp(repository, catalog, name)
    while stamp not in (earlier, _loaded(repository, name)):
        earlier = stamp
        _, stamp = await _wait_until_quiet(repository, quiet, name, stamp)


async def _wait_until_quiet(
    repository: Repository, quiet: float, name: str, stamp: Stamp
) -> tuple[Catalog, Stamp]:
    """Wait until the files are still and closed, or have changed. Return what is there then."""
    before, writing = _loaded(repository, name), None
    changed = [path for path in stamp if stamp[path] != before.get(path)]
    while True:
        await trio.sleep(quiet)
        try:
            catalog = await repository.scan()
        except LoadError:
            continue
        if (now := await _stamp(repository, catalog, name)) != stamp:
            return catalog, now
        file = await trio.to_thread.run_sync(catalog.file_being_written, name, changed)
        if file is None:
            return catalog, stamp
        if file != writing:
            writing = file
            log.info("model %r has changed; waiting until %r is closed", name, str(file))


async def _stamp(repository: Repository, catalog: Catalog, name: str) -> Stamp:
    if (entry := repository.entries.get(name)) is None:
        return await trio.to_thread.run_sync(catalog.stamp, name)
    bytes_before = entry.bytes_written()
    stamp = await trio.to_thread.run_sync(catalog.stamp, name, [*entry.imported])
    if name not in catalog.remote:
        entry.find_outputs(stamp, bytes_before)
    return entry.sources(stamp)


def _loaded(repository: Repository, name: str) -> Stamp:
    """Return the stamp of the model's last load."""
    entry = repository.entries.get(name)
    return entry.sources(entry.stamp or {}) if entry else {}


def _sources(repository: Repository, name: str, stamp: Stamp) -> Stamp:
    entry = repository.entries.get(name)
    return entry.sources(stamp) if entry else stamp

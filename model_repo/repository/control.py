"""Triton's model control: the index, load and unload, for clients and for models alike."""

from __future__ import annotations

import logging
from collections.abc import Container, Mapping, Sequence
from contextlib import nullcontext
from enum import StrEnum
from typing import TYPE_CHECKING

import trio

from tercet.model_repo.ipc.problems import LoadError
from tercet.model_repo.repository.catalog import Catalog
from tercet.model_repo.repository.overrides import Override, upload
from tercet.scheduler.call import Call
from tercet.scheduler.errors import Code, InferenceError

if TYPE_CHECKING:
    from tercet.model_repo.repository.manager import Repository

log = logging.getLogger("tercet")

_FILE = "file:"
_MAX_CONFIG = 4 << 20
_MAX_CONFIG_VALUES = 8192  # A config is checked value by value, partly on the event loop.
_MAX_FILES = 4096


class Mode(StrEnum):
    NONE = "none"
    EXPLICIT = "explicit"
    POLL = "poll"


class Control:
    """Each method checks its request, and reports any failure as an `InferenceError`."""

    def __init__(self, repository: Repository, mode: Mode, *, allow_upload: bool) -> None:
        self.mode = mode
        self.engine = repository.engine
        self._repository = repository
        self._allow_upload = allow_upload

    async def index(self, *, ready: bool = False) -> list[dict[str, str]]:
        names = {*(await self._catalog()).paths, *self._repository.entries, *self.engine.names}
        rows = [row for name in sorted(names) if name.isprintable() for row in self._rows(name)]
        return [row for row in rows if not ready or row.get("state") == "READY"]

    def known_rows(self) -> list[dict[str, str]]:
        """The index's rows for the models that were ever asked for. This reads no files."""
        names = {*self._repository.entries, *self.engine.names}
        return [row for name in sorted(names) if name.isprintable() for row in self._rows(name)]

    async def load(self, name: str, parameters: Mapping[str, object], waiter: str = "") -> None:
        """Load a model, and return once it is served. The load goes on if this is cancelled.

        `waiter` is the model whose own load is waiting for this one.
        """
        self._check_mode()
        parameters = dict(parameters)
        if not isinstance(force := parameters.pop("force", False), bool):
            raise InferenceError("parameter 'force' must be true or false")
        override = await self._override(name, parameters)
        catalog, repository = await self._catalog(), self._repository
        if name not in catalog.paths and not (override and override.files):
            message = f"failed to load '{name}', failed to poll from model repository"
            raise InferenceError(f"{message}: no repository holds such a model", Code.INVALID_ARG)
        try:
            with repository.waiting(waiter, name) if waiter else nullcontext():
                failures = await repository.load_by_name(name, catalog, override, force=force)
        except LoadError as error:
            raise InferenceError(f"failed to load '{name}': {error}", Code.INTERNAL) from None
        if failures is None:
            raise InferenceError(f"failed to load '{name}': it was unloaded", Code.CANCELLED)
        if failures:
            raise InferenceError("; ".join(failures))

    def unload(self, name: str, parameters: Mapping[str, object], by: Sequence[Call] = ()) -> None:
        self._check_mode()
        dependents = parameters.get("unload_dependents", False)
        if not isinstance(dependents, bool):
            raise InferenceError("parameter 'unload_dependents' must be true or false")
        if name in self._repository.entries:
            log.info("unloading model %r", name)
            self._repository.unload(name, dependents=dependents, by=by)

    async def wait_for_load(self, name: str, waiter: str) -> None:
        """Wait until a model has loaded, because `waiter` calls it during its own load."""
        entry = self._repository.entries.get(name)
        if entry is not None and entry.loads and not self.engine.versions(name):
            try:
                with self._repository.waiting(waiter, name):
                    async with entry.lock:
                        pass
            except LoadError as error:
                raise InferenceError(str(error), Code.INTERNAL) from None

    def log_failures(self, name: str, catalog: Catalog) -> list[str]:
        """Log and return what went wrong in the last load of the model, and of its steps."""
        return [
            f"load failed for model '{model}': {problem}"
            for model in (*self._failed_steps(name, catalog), name)
            if (problem := self.log_outcome(model))
        ]

    def log_outcome(self, name: str) -> str:
        """Log how the model's last load ended, and return what went wrong, if anything did."""
        states = self._repository.states_of(name)
        problem = "; ".join(dict.fromkeys(str(state.problem) for state in states if state.problem))
        if not problem:
            log.info("loaded model %r", name)
            entries = self._repository.entries
            models = [name, *self._steps(name, entries)]
            for note in dict.fromkeys(note for model in models for note in entries[model].notes):
                log.warning("note: %s", note)
        elif self.engine.versions(name):
            log.error("failed to load model %r, and kept what was served: %s", name, problem)
        else:
            log.error("failed to load model %r: %s", name, problem)
        return problem

    def _failed_steps(self, name: str, catalog: Catalog) -> list[str]:
        """Find the failed steps at any depth. Older versions of them may still be served."""
        entries, steps = self._repository.entries, self._steps(name, catalog.paths)
        return [step for step in steps if step in entries and entries[step].problems]

    def _steps(self, name: str, known: Container[str]) -> list[str]:
        names = [name]
        for outer in names:
            if (ensemble := self._repository.ensembles.entries.get(outer)) is not None:
                steps = dict.fromkeys(step.model for step in ensemble.newest.specs[0].steps)
                names += [step for step in steps if step in known and step not in names]
        return names[1:]

    def _check_mode(self) -> None:
        if self.mode is not Mode.EXPLICIT:
            raise InferenceError(
                "explicit model load / unload is not allowed if polling is enabled, or with no "
                "model control: start the server with --model-control-mode=explicit",
                Code.UNAVAILABLE,
            )

    async def _catalog(self) -> Catalog:
        try:
            return await self._repository.scan()
        except LoadError as error:
            raise InferenceError(str(error), Code.INTERNAL) from None

    async def _override(self, name: str, parameters: Mapping[str, object]) -> Override | None:
        config, files = parameters.get("config", ""), {}
        if not isinstance(config, str) or len(config) > _MAX_CONFIG:
            raise InferenceError(
                f"parameter 'config' must be JSON text of {_MAX_CONFIG} bytes at most"
            )
        if _count_values(config) > _MAX_CONFIG_VALUES:
            raise InferenceError(f"parameter 'config' has over {_MAX_CONFIG_VALUES} values")
        if len(parameters) - ("config" in parameters) > _MAX_FILES:
            raise InferenceError(f"a load may bring at most {_MAX_FILES} files")
        for key, value in parameters.items():
            if key.startswith(_FILE) and isinstance(value, bytes | memoryview):
                files[key.removeprefix(_FILE)] = value
            elif key.startswith(_FILE):
                raise InferenceError(f"parameter {key!r} must hold the file's bytes")
            elif key != "config":
                raise InferenceError(f"a load takes 'config', 'force' and 'file:PATH'; got {key!r}")
        if not files:
            return Override(config) if config else None
        if not self._allow_upload:
            raise InferenceError(
                "uploading a model's files runs its sender's code, so it is off: start the server "
                "with --allow-model-upload"
            )
        if not config:
            raise InferenceError("a load that brings files must bring the parameter 'config' too")
        return await trio.to_thread.run_sync(upload, name, config, files)

    def _rows(self, name: str) -> list[dict[str, str]]:
        entry = self._repository.entries.get(name)
        states = self._repository.states_of(name) if entry else []
        failures = {
            state.version: str(state.problem or f"waiting {state.remark}")
            for state in states
            if state.problem or state.waiting
        }
        rows: dict[int | None, tuple[str, str]] = {}  # Each version has a state and a reason.
        if entry is not None:
            gone = ("UNLOADING", "") if entry.supervisors else ("UNAVAILABLE", "unloaded")
            rows = dict.fromkeys(entry.unloaded, gone)
            rows |= {version: ("UNAVAILABLE", reason) for version, reason in failures.items()}
            if entry.loads and not self.engine.versions(name):
                rows = dict.fromkeys(rows or [None], ("LOADING", ""))
        for version in self.engine.versions(name):
            if not self.engine.model(name, version).ready:
                rows[version] = ("UNAVAILABLE", "it has no instance, or its is_ready says so")
            elif reason := failures.get(version) or failures.get(None):
                reason = f"the last load failed, so the one before is served: {reason}"
                rows[version] = ("READY", reason)
            else:
                rows[version] = ("READY", "")
            rows.pop(None, None)
        if not rows:
            return [{"name": name}]
        return [_row(name, n, *rows[n]) for n in sorted(rows, key=lambda n: n or 0)]


def _count_values(text: str) -> int:
    """Count the values in JSON roughly, without parsing it, and stop soon after the limit."""
    plain = text.replace("\\\\", "").replace('\\"', "")
    parts = plain.split('"', 4 * _MAX_CONFIG_VALUES + 2)  # Every second one is a string.
    return sum(part.count(mark) for part in parts[::2] for mark in ",[{")


def _row(name: str, version: int | None, state: str, reason: str) -> dict[str, str]:
    number = "" if version is None else str(version)
    fields = {"name": name, "version": number, "state": state, "reason": reason}
    return {key: text for key, text in fields.items() if text}

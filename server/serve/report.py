"""What a person is shown when a repository has been loaded."""

import logging

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tercet.model_repo.ipc.problems import Problem
from tercet.model_repo.logging import logs
from tercet.model_repo.repository.control import Mode
from tercet.model_repo.repository.manager import LoadState, Repository
from tercet.server.system.terminal import printable

log = logging.getLogger("tercet")


def print_report(repository: Repository, *, stderr: bool) -> None:
    wants_models = repository.control.mode is not Mode.EXPLICIT
    print_states(repository.states, repository.notes, stderr=stderr, wants_models=wants_models)


def print_states(
    states: list[LoadState], notes: list[Problem], *, stderr: bool, wants_models: bool = True
) -> None:
    if stderr and (logs.current.log_format == "json" or logs.current.log_file):
        _log_states(states, notes)
        return
    # Names and messages are users' text, so none of it is read as markup.
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 4096  # In a log, a reason stays on one line for `grep`.
    table = Table("Model", "Version", "Status", box=box.SQUARE)
    for column in table.columns:
        column.overflow = "fold"
    for state in states:
        if state.waiting:
            status = Text.assemble(("WAITING", "yellow"), f" {printable(state.remark)}")
        elif state.problem is None:
            remark = state.remark and f" ({printable(state.remark)})"
            status = Text.assemble(("READY", "green"), remark)
        else:
            status = Text.assemble(("UNAVAILABLE", "red"), f": {printable(state.problem)}")
        version = "-" if state.version is None else str(state.version)
        table.add_row(Text(printable(state.name)), version, status)
    console.print(table)
    for note in notes:
        console.print(f"note: {printable(note)}", soft_wrap=True)
    if wants_models and not states:
        console.print("note: no models were found; each needs a folder such as NAME/1/model.py")


def _log_states(states: list[LoadState], notes: list[Problem]) -> None:
    for state in states:
        level = logging.ERROR if state.problem else logging.INFO
        status = "UNAVAILABLE" if state.problem else "WAITING" if state.waiting else "READY"
        text = f"{status} {printable(state.problem or state.remark)}".strip()
        log.log(level, "model %r, version %s: %s", state.name, state.version, text)
    for note in notes:
        log.warning("%s", printable(note))

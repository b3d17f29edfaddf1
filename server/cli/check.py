"""`tercet check`: load a repository just as `serve` would, and open no port."""

from collections.abc import Sequence
from pathlib import Path

from tercet.model_repo.config.options import DEFAULT_OPTIONS, LoadOptions
from tercet.model_repo.repository.manager import open_repository
from tercet.scheduler.engine import open_engine
from tercet.server.serve.report import print_report


async def check(roots: Sequence[Path], options: LoadOptions = DEFAULT_OPTIONS) -> int:
    """Return the exit status. Raises `LoadError`, perhaps in a group."""
    async with open_engine() as engine, open_repository(engine, options=options) as repository:
        await repository.load(roots)
        print_report(repository, stderr=False)
    return int(not repository.states or any(state.problem for state in repository.states))

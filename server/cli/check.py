"""`tercet check` loads a repository just as `serve` would, and opens no port."""

import trio

from tercet.model_repo.repository.urls import Root, parse_root
from tercet.server.cli.common import new_parser, run_server
from tercet.server.settings.fields import CONFIGS, Settings
from tercet.server.settings.parser import add_settings, parse_with_paths, take_settings
from tercet.server.settings.values import parsed


def main(arguments: list[str]) -> int:
    description = "Load every model as `serve` would, running its code, and report any problem."
    parser = new_parser("check", description, "models")
    text = "a folder of models, or one model's file"
    parser.add_argument("roots", metavar="PATH", nargs="+", type=parsed(parse_root), help=text)
    add_settings(parser, CONFIGS)
    options = parse_with_paths(parser, arguments)
    settings = take_settings(parser, options)
    return run_server(settings, lambda: trio.run(_check, options["roots"], settings))


async def _check(roots: list[Root], settings: Settings) -> int:
    from tercet.model_repo.config.options import LoadOptions
    from tercet.model_repo.repository.manager import open_repository
    from tercet.scheduler.engine import open_engine
    from tercet.server.serve.report import print_report

    options = LoadOptions.from_flags(settings)
    async with open_engine() as engine, open_repository(engine, options=options) as repository:
        await repository.load(roots)
        print_report(repository, stderr=False)
    return int(not repository.states or any(state.problem for state in repository.states))

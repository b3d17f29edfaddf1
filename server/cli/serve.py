"""`tercet serve` serves model repositories until it gets a signal."""

from contextlib import ExitStack

from tercet.server.cli.common import new_parser, run_server
from tercet.server.settings.fields import Settings
from tercet.server.settings.parser import add_serve_flags, take_settings


def main(arguments: list[str]) -> int:
    settings = parse(arguments)
    return run_server(settings, lambda: _run(settings))


def parse(arguments: list[str]) -> Settings:
    description = "Serve model repositories, or the bundled examples."
    parser = new_parser("serve", description, "--model-repository=models --http-port=9000")
    add_serve_flags(parser)
    return take_settings(parser, vars(parser.parse_args(arguments)))


def _run(settings: Settings) -> int:
    import trio

    from tercet.model_repo.repository.embedding import embedding_repository
    from tercet.server.serve.lifecycle import repositories_of, serve

    roots = repositories_of(settings)
    with ExitStack() as stack:
        if settings.with_embeddings:
            roots.append(stack.enter_context(embedding_repository()))
        return trio.run(serve, settings, roots)

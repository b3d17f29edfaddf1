"""`tercet serve` serves model repositories until it gets a signal."""

from contextlib import ExitStack

from tercet.model_repo.repository.urls import parse_root
from tercet.server.cli.common import new_parser, run_server
from tercet.server.openai.api_key import add_api_key_flag, requiring_key, take_api_key
from tercet.server.settings.fields import Settings
from tercet.server.settings.parser import add_serve_flags, parse_with_paths, take_settings
from tercet.server.settings.values import parsed


def main(arguments: list[str]) -> int:
    settings = parse(arguments)
    return run_server(settings, lambda: _run(settings))


def parse(arguments: list[str]) -> Settings:
    description = "Serve model repositories or single files, or else the bundled examples."
    parser = new_parser("serve", description, "model.py --reload --http-port=9000")
    text = "a folder of models, or one model's file, as for --model-repository"
    parser.add_argument("paths", metavar="PATH", nargs="*", type=parsed(parse_root), help=text)
    add_api_key_flag(parser)
    add_serve_flags(parser)
    options = parse_with_paths(parser, arguments)
    if paths := options.pop("paths"):
        options["model_repository"] = [*paths, *options.get("model_repository", ())]
    return requiring_key(take_settings(parser, options), take_api_key(parser, options))


def _run(settings: Settings) -> int:
    import trio

    from tercet.model_repo.repository.embedding import embedding_repository
    from tercet.server.serve.lifecycle import repositories_of, serve

    roots = repositories_of(settings)
    with ExitStack() as stack:
        if settings.with_embeddings:
            roots.append(stack.enter_context(embedding_repository()))
        return trio.run(serve, settings, roots)

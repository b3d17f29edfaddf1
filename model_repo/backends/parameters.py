"""Read a config's `parameters`, which are all text, as the types that backends need."""

from collections.abc import Container, Sequence

from tercet.model_repo.ipc.link import Config
from tercet.model_repo.ipc.problems import Problem, config_error

DEFAULT_BATCH_SIZE = "default-max-batch-size"  # This setting may be given for all backends at once.
_FOR_ANY_BACKEND = ("cancel_grace_ms", "interruptible", "safe_to_retry")


def unused_parameters(config: Config, known: Container[str]) -> list[Problem]:
    """Return a note on each unknown parameter, for a backend whose models cannot read their own."""
    return [
        Problem(f"parameter '{name}' has no effect", field=("parameters", name))
        for name in config["parameters"]
        if name not in known and name not in _FOR_ANY_BACKEND
    ]


def text_parameter(config: Config, name: str) -> str:
    return str(config["parameters"].get(name, {}).get("string_value", "")).strip()


def choice_parameter(config: Config, name: str, choices: Sequence[str]) -> str:
    """Return one of the choices, which are in lower case. The first is the default."""
    text = text_parameter(config, name) if name in config["parameters"] else choices[0]
    if text.lower() not in choices:
        message = f"parameter '{name}' must be {' or '.join(choices)}; got {text!r}"
        raise config_error(message, "parameters", name)
    return text.lower()


def whole_parameter(config: Config, name: str, default: int = 0, *, least: int = 0) -> int:
    if name not in config["parameters"]:
        return default
    text = text_parameter(config, name)
    if not (text.isdecimal() and len(text) < 10 and int(text) >= least):
        message = f"parameter '{name}' must be a whole number from {least} to 999999999"
        raise config_error(f"{message}; got {text!r}", "parameters", name)
    return int(text)


def max_concurrency(config: Config, default: int) -> int:
    return whole_parameter(config, "max_concurrency", default, least=1)


def boolean_parameter(config: Config, name: str) -> bool:
    text = config["parameters"].get(name, {"string_value": "false"})["string_value"].strip()
    if text.lower() not in ("true", "false", "1", "0"):
        message = f"parameter '{name}' must be true or false; got {text!r}"
        raise config_error(message, "parameters", name)
    return text.lower() in ("true", "1")

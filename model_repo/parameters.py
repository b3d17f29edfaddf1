"""A config's `parameters`, which are all text, read as numbers and booleans."""

from tercet.model_repo.link import Config
from tercet.model_repo.problems import config_error


def whole_parameter(config: Config, name: str, default: int = 0, *, least: int = 0) -> int:
    if name not in config["parameters"]:
        return default
    text = config["parameters"][name]["string_value"].strip()
    if not (text.isdecimal() and len(text) < 10 and int(text) >= least):
        message = f"parameter '{name}' must be a whole number from {least} to 999999999"
        raise config_error(f"{message}; got {text!r}", "parameters", name)
    return int(text)


def boolean_parameter(config: Config, name: str) -> bool:
    text = config["parameters"].get(name, {"string_value": "false"})["string_value"].strip()
    if text.lower() not in ("true", "false", "1", "0"):
        message = f"parameter '{name}' must be true or false; got {text!r}"
        raise config_error(message, "parameters", name)
    return text.lower() in ("true", "1")

"""Converts between a model's spec and a worker's `Offer`, and compares two workers' offers."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tercet.model_repo.config.source import to_json
from tercet.model_repo.config.spec import build_spec
from tercet.model_repo.ipc.problems import config_error
from tercet.scheduler.spec import ModelSpec
from tercet.server.workers.protocol.messages import Offer

# These say how a machine runs a model, and not what the model is.
_LOCAL_FIELDS = ("instance_group", "version_policy", "model_warmup")
_MAX_DIFFERENCES = 8


def offer_of(spec: ModelSpec) -> Offer:
    config: Any = spec.config
    any_shape = [
        (kind, name)
        for kind, tensors in (("input", spec.inputs), ("output", spec.outputs))
        for name, tensor in tensors.items()
        if tensor.shape is None
    ]
    offer = Offer(config.SerializeToString(), spec.version, spec.concurrency, any_shape)
    offer.calls_models = spec.calls_models
    offer.states = dict(spec.sequencing.states) if spec.sequencing else {}
    offer.labels = {name: output.labels for name, output in spec.outputs.items() if output.labels}
    return offer


def read_config(data: bytes) -> Any:
    """Parse a serialized `ModelConfig`. Raises `LoadError`."""
    try:
        return ModelConfig.FromString(data)
    except DecodeError:
        raise config_error("the config is not a serialized ModelConfig") from None


def spec_of(offer: Offer) -> ModelSpec:
    """Check an offer and build its spec. Raises `LoadError`."""
    config = read_config(offer.config)
    if not config.name or not config.name.isprintable() or "/" in config.name:
        raise config_error(f"{config.name!r} cannot be a model's name", "name")
    if offer.version < 0 or offer.concurrency < 1:
        raise config_error("the version must be zero or more, and the concurrency one or more")
    is_program = offer.endpoint is not None
    if is_program and (config.HasField("ensemble_scheduling") or config.platform == "ensemble"):
        raise config_error("a Python program cannot be an ensemble", "ensemble_scheduling")
    for state in config.sequence_batching.state if offer.states else ():
        for initial in state.initial_state:
            initial.zero_data = True  # Its file is on the worker.
    spec = build_spec(
        config, offer.version, offer.concurrency, offer.any_shape, open_ended=is_program
    )
    sequencing = spec.sequencing
    if sequencing is not None and offer.states:
        sequencing = replace(sequencing, states=offer.states)
    return replace(
        spec,
        config=read_config(offer.config),  # Clients see the config as it was offered.
        outputs={n: replace(o, labels=offer.labels.get(n, ())) for n, o in spec.outputs.items()},
        sequencing=sequencing,
        instances=1,
        # A program owns its process, so it is never killed.
        cancel_grace=None if is_program else spec.cancel_grace,
        calls_models=offer.calls_models,
        remote=True,
    )


def differences(registered: ModelSpec, offered: ModelSpec) -> str:
    """Describe how two specs differ. The text is empty if a caller could not tell them apart."""
    found = list(_compare("", _comparable(registered), _comparable(offered)))
    more = [f"and {len(found) - _MAX_DIFFERENCES} more"] if found[_MAX_DIFFERENCES:] else []
    return "; ".join(found[:_MAX_DIFFERENCES] + more)


def _comparable(spec: ModelSpec) -> dict[str, Any]:
    config = {key: v for key, v in to_json(spec.config).items() if key not in _LOCAL_FIELDS}
    for kind, name in offer_of(spec).any_shape:
        next(tensor for tensor in config[kind] if tensor["name"] == name)["dims"] = "any"
    labels = {name: "\n".join(output.labels).encode() for name, output in spec.outputs.items()}
    config["labels_crc32"] = {name: zlib.crc32(text) for name, text in labels.items() if text}
    if spec.sequencing is not None:
        firsts = spec.sequencing.states.items()
        config["initial_state_crc32"] = {name: zlib.crc32(first.data) for name, first in firsts}
    return config | {"worker": "a Python program" if spec.open_ended else "a repository"}


def _compare(path: str, registered: object, offered: object) -> Iterator[str]:
    if isinstance(registered, dict) and isinstance(offered, dict):
        for key in registered | offered:
            yield from _compare(f"{path}.{key}", registered.get(key), offered.get(key))
    elif (
        isinstance(registered, list)
        and isinstance(offered, list)
        and len(registered) == len(offered)
        and all(isinstance(item, dict) for item in registered)
    ):
        for index, pair in enumerate(zip(registered, offered, strict=True)):
            yield from _compare(f"{path}[{index}]", *pair)
    elif registered != offered:
        yield f"{path[1:]} is {_shown(offered)}, not {_shown(registered)}"


def _shown(value: object) -> str:
    if isinstance(value, list):  # A list of tensors is shown by their names.
        value = [item.get("name", item) if isinstance(item, dict) else item for item in value]
    return "absent" if value is None else repr(value)

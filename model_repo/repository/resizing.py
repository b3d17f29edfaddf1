"""Recognize a new config that changes only how many instances a model has."""

from copy import deepcopy
from dataclasses import replace
from itertools import islice
from typing import Any

from tercet.model_repo.config.folder import ModelFolder, instance_devices
from tercet.scheduler.spec import ModelSpec, RateLimit


def only_counts_differ(old: ModelFolder, new: ModelFolder) -> bool:
    groups = new.config.instance_group
    if old.path != new.path or len({group.name for group in groups}) < len(groups):
        return False  # An instance is known by its group's name.
    return bool(old.config != new.config and _with_counts(old.config, new.config) == new.config)


def resized(spec: ModelSpec, folder: ModelFolder) -> ModelSpec:
    """Give a spec, with all that the model has added to it, the folder's counts."""
    before: Any = spec.config
    config, limits = _with_counts(before, folder.config), iter(spec.rate_limits)
    rate_limits: list[RateLimit] = []
    for old, new in zip(before.instance_group, config.instance_group, strict=True):
        of_group = list(islice(limits, len(instance_devices(old))))
        rate_limits += of_group[: len(of_group) // old.count] * new.count
    instances = sum(len(instance_devices(group)) for group in config.instance_group)
    return replace(spec, config=config, instances=instances, rate_limits=tuple(rate_limits))


def _with_counts(config: Any, source: Any) -> Any:
    config = deepcopy(config)
    for group, wanted in zip(config.instance_group, source.instance_group, strict=False):
        group.count = wanted.count
    return config

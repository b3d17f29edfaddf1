"""Bring a new host from started to ready: describe, check, initialize, warm up."""

import itertools
import sys
from dataclasses import dataclass, replace
from typing import TypeVar

from google.protobuf import json_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tercet.model_repo.backends.table import backend_of
from tercet.model_repo.config.folder import ModelFolder, instance_devices
from tercet.model_repo.config.source import to_json
from tercet.model_repo.config.spec import build_spec
from tercet.model_repo.config.warmup import Warmup, read_warmups
from tercet.model_repo.instances.process import HostGone, HostProcess
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem, config_error
from tercet.scheduler.messages import Job
from tercet.scheduler.spec import ModelSpec

R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Loaded:
    spec: ModelSpec
    notes: list[Problem]
    remark: str


def plan_instances(folder: ModelFolder, version: int) -> list[link.Load]:
    """Return the `Load` for each instance of a version, in the order of their indices."""
    config, settings = folder.config, folder.options.backend_settings
    instances = [
        (group, number, device)
        for group in config.instance_group
        for number, device in enumerate(instance_devices(group))
    ]
    as_json = to_json(config)
    return [
        link.Load(
            factory=backend_of(config).factory,
            config=as_json,
            folder=str(folder.path),
            version=version,
            instance_name=f"{group.name}_{number}",
            instance_kind=group.Kind.Name(group.kind).removeprefix("KIND_"),
            instance_index=index,
            device=device,
            backend_file=str(folder.backend_file or ""),
            auto_complete=folder.options.auto_complete,
            settings=settings.get("", {}) | settings.get(config.backend, {}),
        )
        for index, (group, number, device) in enumerate(instances)
    ]


async def load_host(host: HostProcess, folder: ModelFolder, load: link.Load) -> Loaded:
    """Load the model in a new host. A failure raises `LoadError`, with its file and line."""
    try:
        with folder.source.locating():
            return await _load(host, folder, load)
    except HostGone as error:
        raise LoadError(Problem(f"while loading, {error}", file=str(folder.path))) from None


def described_spec(folder: ModelFolder, version: int, described: link.Described) -> ModelSpec:
    """Check the config that a backend has completed, and build the model's spec from it."""
    try:
        config = json_format.ParseDict(described.config, ModelConfig())
    except json_format.ParseError as error:
        raise config_error(f"the model completes its config wrongly: {error}") from None
    spec = build_spec(config, version, described.concurrency, described.any_shape, folder.path)
    return replace(spec, calls_models=described.calls_models, details=described.details)


async def _load(host: HostProcess, folder: ModelFolder, load: link.Load) -> Loaded:
    host.commands.send(load)
    described = await _expect(host, link.Described)
    spec = described_spec(folder, load.version, described)
    warmups = read_warmups(spec.config, spec, folder.path)
    host.concurrency = described.concurrency
    host.commands.send(link.Initialize(to_json(spec.config)))
    await _expect(host, link.Ready)
    await _warm_up(host, warmups)
    return Loaded(spec, [folder.source.locate(note) for note in described.notes], described.remark)


async def _expect(host: HostProcess, kind: type[R]) -> R:
    report = await host.receive_while_loading()
    if isinstance(report, link.LoadFailed):
        raise LoadError(report.problem)
    assert isinstance(report, kind)
    return report


async def _warm_up(host: HostProcess, warmups: list[Warmup]) -> None:
    job_ids = itertools.count(-sys.maxsize)  # They rise, and stay below the scheduler's.
    for warmup in warmups:
        for _ in range(warmup.count):
            host.submit([Job(next(job_ids), r, sys.maxsize, sys.maxsize) for r in warmup.batch])
            awaited = len(warmup.batch) + 1  # Each request is released, and the batch finishes.
            while awaited:
                report = await host.receive_while_loading()
                if isinstance(report, link.Responded) and report.response.error is not None:
                    message = (
                        f"failed to run warmup sample '{warmup.name}': {report.response.error}"
                    )
                    raise config_error(message, *warmup.field)
                awaited -= isinstance(report, link.Released | link.Finished)

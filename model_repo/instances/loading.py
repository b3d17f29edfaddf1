"""Bring a new host from started to ready: describe, check, initialize, warm up."""

import itertools
import sys
from dataclasses import dataclass, replace
from typing import TypeVar

from google.protobuf import json_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tercet.model_repo.config.folder import ModelFolder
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
    config, path = to_json(folder.config), str(folder.path)
    places = [
        (group, number, device)
        for group in config["instance_group"]
        for number, device in enumerate((group["gpus"] or [0]) * group["count"])
    ]
    return [
        link.Load(
            config=config,
            folder=path,
            version=version,
            instance_name=f"{group['name']}_{number}",
            instance_kind=group["kind"].removeprefix("KIND_"),
            instance_index=index,
            device=device,
            backend_file=str(folder.backend_file or ""),
            auto_complete=folder.options.auto_complete,
            default_batch_size=folder.options.default_batch_size,
            onnx_threads=folder.options.onnx_threads,
        )
        for index, (group, number, device) in enumerate(places)
    ]


async def load_host(host: HostProcess, folder: ModelFolder, load: link.Load) -> Loaded:
    """Raises `LoadError`, with file and line."""
    try:
        with folder.source.locating():
            return await _load(host, folder, load)
    except HostGone as error:
        raise LoadError(Problem(f"while loading, {error}", file=str(folder.path))) from None


async def _load(host: HostProcess, folder: ModelFolder, load: link.Load) -> Loaded:
    host.orders.post(load)
    described = await _expect(host, link.Described)
    try:
        config = json_format.ParseDict(described.config, ModelConfig())
    except json_format.ParseError as error:
        raise config_error(f"the model completes its config wrongly: {error}") from None
    spec = build_spec(config, load.version, described.concurrency, described.any_shape, folder.path)
    spec = replace(spec, calls_models=described.calls_models)
    warmups = read_warmups(config, spec, folder.path)
    host.concurrency = described.concurrency
    host.orders.post(link.Initialize(to_json(config)))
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
            awaited = len(warmup.batch) + 1  # A release for each request, and the batch's end.
            while awaited:
                report = await host.receive_while_loading()
                if isinstance(report, link.Responded) and report.response.error is not None:
                    message = (
                        f"failed to run warmup sample '{warmup.name}': {report.response.error}"
                    )
                    raise config_error(message, *warmup.field)
                awaited -= isinstance(report, link.Released | link.Finished)

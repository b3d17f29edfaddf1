"""A CUDA model is a native model whose every call holds a stream."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import trio

from tercet.model_repo.backends.arrays import batch_size
from tercet.model_repo.backends.cuda import api
from tercet.model_repo.backends.cuda.driver import Device
from tercet.model_repo.backends.cuda.lease import DeviceFault, Pool
from tercet.model_repo.backends.native.backend import NativeBackend
from tercet.model_repo.backends.native.signature import Signature
from tercet.model_repo.host.backend import log
from tercet.model_repo.host.session import Session, Work
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import Problem


class Model(NamedTuple):
    infer: Callable[..., Any]
    file: Path
    notes: list[Problem]
    module: object = None


class InferBackend(NativeBackend):
    """Serves the `infer` of a reference.py. `CudaBackend` adds a device to it."""

    def __init__(self, load: link.Load, model: Model, remark: str) -> None:
        # This is first, so that an error names this file.
        signature = Signature(model.infer, str(model.file))
        super().__init__(load, model.infer)
        self.find_hook(model.module)
        self._signature = signature
        self._remark = remark
        self._notes = model.notes

    def describe(self) -> link.Described:
        described = super().describe()
        described.remark = self._remark
        described.notes = [*described.notes, *self._notes]
        return described


class CudaBackend(InferBackend):
    def __init__(self, load: link.Load, model: Model, device: Device) -> None:
        super().__init__(load, model, f"on {device.title}")
        self._device = device
        self._pool = Pool(device.streams, device.kernels)
        self._on_device: set[Work] = set()

    def describe(self) -> link.Described:
        described = super().describe()
        described.concurrency = self.concurrency = len(self._device.streams)
        return described

    def serve(self, session: Session) -> None:
        description = "Device memory that the model holds for its streams and resident arrays"
        session.enqueue(
            link.Measured("tercet_cuda_memory_bytes", description, self._device.reserved_bytes)
        )
        super().serve(session)

    async def _answer(self, works: list[Work]) -> None:
        async with self._leased(works):
            await super()._answer(works)

    async def _produce(self, work: Work, credit: trio.lowlevel.ParkingLot) -> None:
        async with self._leased([work]):
            await super()._produce(work, credit)

    @asynccontextmanager
    async def _leased(self, works: list[Work]) -> AsyncIterator[None]:
        rows = [batch_size(work) if self.config["max_batch_size"] else 0 for work in works]
        self._on_device.update(works)
        try:
            async with self._pool.lease(rows) as lease:
                for member, work in enumerate(works):
                    work.on_cancel = partial(lease.cancel_request, member)
                    if work.cancelled:
                        lease.cancel_request(member)
                with api.using(lease):
                    yield
        except DeviceFault as fault:
            self._exit_on_fault(fault)
        finally:
            self._on_device.difference_update(works)

    def _exit_on_fault(self, fault: DeviceFault) -> NoReturn:
        """Exit before anything else starts. The server queues again whatever has not started."""
        # The driver does not say whose kernel it was.
        message = f"a kernel of model '{self.config['name']}' faulted on the device: {fault}"
        log.error("%s", message)
        self._session.fail(list(self._on_device), message)
        self._session.flush()
        os._exit(1)

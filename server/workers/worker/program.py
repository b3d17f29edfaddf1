"""A Python program as a worker: `tercet.Worker`."""

import inspect
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import trio
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tercet.model_repo.host.backend import STREAM_CONCURRENCY
from tercet.model_repo.ipc.problems import LoadError
from tercet.scheduler.spec import ModelSpec
from tercet.server.net.addresses import Address
from tercet.server.net.etcd_url import Cluster
from tercet.server.workers.protocol.messages import Offer
from tercet.server.workers.protocol.offers import read_config, spec_of
from tercet.server.workers.protocol.settings import WorkerError
from tercet.server.workers.worker.catalog import Catalog, OfferedModel
from tercet.server.workers.worker.dialer import Dialer
from tercet.server.workers.worker.handler import Handler, HandlerInstance, SequenceHook
from tercet.server.workers.worker.loops import TrioLoop, run_trio


class Worker:
    """Serves async generators as models of one or more front ends, from Trio or asyncio.

    The arguments are the flags of `tercet worker`. `token` stands in for `TERCET_WORKER_TOKEN`.
    Raises `ValueError` for a bad argument, and `WorkerError` for a missing token or certificate.
    """

    def __init__(
        self,
        connect: str | Iterable[str] = (),
        *,
        discovery: str | None = None,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        exit_timeout_secs: float = 30,
    ) -> None:
        if not (isinstance(exit_timeout_secs, int | float) and exit_timeout_secs >= 0):
            raise ValueError(f"`exit_timeout_secs` is zero or more; got {exit_timeout_secs!r}")
        self._dialer = Dialer(
            map(Address.parse, [connect] if isinstance(connect, str) else connect),
            None if discovery is None else Cluster.parse(discovery),
            token,
            None if tls_ca is None else Path(tls_ca),
            exit_timeout_secs,
        )
        self._models: dict[str, tuple[Handler, SequenceHook | None, ModelSpec, Offer]] = {}
        self._has_served = False
        self._stopped = False
        self._trio_token: trio.lowlevel.TrioToken | None = None

    def register(
        self,
        handler: Handler,
        *,
        model: str,
        endpoint: str = "generate",
        config: Any = None,
        concurrency: int = STREAM_CONCURRENCY,
        sequence_ended: SequenceHook | None = None,
    ) -> None:
        """Offer `handler(request, context)` as a model, for `concurrency` requests at once.

        `config` is a Triton `ModelConfig` or its bytes. Without one the model is decoupled.
        `sequence_ended(id, why)` is called when a sequence ends without its last request.
        """
        if self._has_served:
            raise RuntimeError("register models before `serve`")
        is_other = inspect.iscoroutinefunction(handler) or inspect.isgeneratorfunction(handler)
        if is_other or not callable(handler):
            raise TypeError("a handler is an async generator: `async def`, with `yield`")
        if inspect.iscoroutinefunction(sequence_ended):
            raise TypeError("`sequence_ended` is a plain function, with no `async`")
        if not (isinstance(concurrency, int) and 0 < concurrency < 2**31):
            raise ValueError(f"`concurrency` is a whole number, one or more; got {concurrency!r}")
        if model in self._models:
            raise ValueError(f"model '{model}' is already registered")
        if not (endpoint and endpoint.isprintable()):
            raise ValueError(f"{endpoint!r} cannot be an endpoint's name")
        try:
            offer = Offer(_config_bytes(config, model), 1, concurrency, endpoint=endpoint)
            self._models[model] = handler, sequence_ended, spec_of(offer), offer
        except LoadError as error:
            raise ValueError(f"cannot register model {model!r}: {error}") from None

    async def serve(self, *, handle_sigterm: bool = True) -> None:
        """Serve until `stop` or SIGTERM has drained the worker. To cancel this cancels its work.

        Raises `WorkerError` if every front end refuses the worker before any has accepted it.
        """
        if self._has_served or not self._models:
            raise RuntimeError("`serve` is called once, after `register`")
        self._has_served = True
        with self._stopping_on_sigterm() if handle_sigterm else nullcontext():
            in_trio = trio.lowlevel.in_trio_task()
            if error := await (self._serve(TrioLoop()) if in_trio else run_trio(self._serve)):
                raise error

    def stop(self) -> None:
        """Unregister and drain; a second call cancels what is left. Any thread may call this."""
        self._stopped = True
        if self._trio_token is not None:
            with suppress(trio.RunFinishedError):
                self._trio_token.run_sync_soon(self._dialer.stop)

    async def _serve(self, loop: TrioLoop) -> WorkerError | None:
        """Serve, and return any error instead of raising it, which would wrap it in a group."""
        self._trio_token = trio.lowlevel.current_trio_token()
        if self._stopped:
            return None
        error = None
        async with trio.open_nursery() as nursery:
            catalog = Catalog(nursery)
            for handler, hook, spec, offer in self._models.values():
                instance = HandlerInstance(handler, hook, spec, str(offer.endpoint), loop)
                nursery.start_soon(_run, instance, catalog.add(spec, offer))
            catalog.open(complete=True)
            try:
                await self._dialer.run(catalog)
            except WorkerError as refusal:
                error = refusal
            nursery.cancel_scope.cancel()
        return error

    @contextmanager
    def _stopping_on_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, lambda number, frame: self.stop())
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)


async def _run(instance: HandlerInstance, model: OfferedModel) -> None:
    with model.attach(instance) as relay:
        await instance.serve(relay)


def _config_bytes(given: Any, model: str) -> bytes:
    """Serialize a registered model's config. Raises `LoadError` if its bytes do not parse."""
    if given is None:
        config = ModelConfig(platform="custom", model_transaction_policy={"decoupled": True})
    elif isinstance(given, bytes | ModelConfig):
        config = read_config(given if isinstance(given, bytes) else given.SerializeToString())
    else:
        raise TypeError(f"`config` is a ModelConfig or its bytes, not a {type(given).__name__}")
    if config.name not in ("", model):
        raise ValueError(f"the config is for model '{config.name}', not '{model}'")
    config.name = model
    data: bytes = config.SerializeToString()
    return data

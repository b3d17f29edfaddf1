"""Triton Python models: a `TritonPythonModel` with `initialize`, `execute` and `finalize`."""

import inspect
import json
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tercet.model_repo.backends.parameters import max_concurrency
from tercet.model_repo.backends.triton import pb_utils
from tercet.model_repo.backends.triton.binding import TritonModelException
from tercet.model_repo.backends.triton.readiness import Readiness
from tercet.model_repo.backends.triton.request import InferenceRequest
from tercet.model_repo.backends.triton.response_sender import InferenceResponseSender, Senders
from tercet.model_repo.host.backend import STREAM_CONCURRENCY, Backend, log, model_file, undecorated
from tercet.model_repo.host.calls import ModelCall
from tercet.model_repo.host.inspection import follow_model
from tercet.model_repo.host.interrupts import await_model, call_model
from tercet.model_repo.host.session import Session, Work
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.scheduler.messages import SequenceId

if TYPE_CHECKING:
    from tercet.model_repo.backends.triton.asyncio_loop import Loop


class TritonBackend(Backend):
    def __init__(self, load: link.Load, model_class: Any) -> None:
        super().__init__(load)
        self._class = model_class
        if not hasattr(model_class, "execute"):
            message = "TritonPythonModel does not implement `execute`"
            raise LoadError(Problem(message, file=str(model_file(load))))
        self._is_async = inspect.iscoroutinefunction(model_class.execute)
        # A rescheduled request keeps its sender, which the model may have kept too.
        self._rescheduled: dict[object, InferenceResponseSender] = {}
        self._readiness: Readiness | None = None
        self._loop: Loop | None = None

    def describe(self) -> link.Described:
        config = self.config
        if self.load.auto_complete and hasattr(self._class, "auto_complete_config"):
            completed = self._class.auto_complete_config(pb_utils.ModelConfig(json.dumps(config)))
            if not isinstance(completed, pb_utils.ModelConfig):
                raise TypeError("auto_complete_config must return the ModelConfig that it is given")
            config = json.loads(str(completed))
        self._decoupled = pb_utils.using_decoupled_model_transaction_policy(config)
        # As in Triton, only a decoupled model's coroutines overlap.
        if self._decoupled and _wraps_async(self._class.execute):
            self.concurrency = max_concurrency(self.config, STREAM_CONCURRENCY)
        folder = model_file(self.load).parent if self.load.backend_file else Path(self.load.folder)
        calls = any(b"InferenceRequest(" in code for code in _sources(folder))
        return link.Described(config, self.concurrency, calls_models=calls)

    def initialize(self, config: link.Config) -> None:
        super().initialize(config)
        self._loop = _new_loop() if _wraps_async(self._class.execute) else None
        self._model = self._class()
        follow_model(self._model)
        self._iterates = config.get("sequence_batching", {}).get("iterative_sequence")
        self.find_hook(self._model)
        if hasattr(self._model, "initialize"):
            returned = self._model.initialize(
                {
                    "model_config": json.dumps(config),
                    "model_instance_kind": self.load.instance_kind,
                    "model_instance_name": self.load.instance_name,
                    "model_instance_device_id": str(self.load.device),
                    "model_repository": self.load.folder,
                    "model_version": str(self.load.version),
                    "model_name": config["name"],
                }
                | (_backend_config(self.load) if self.load.backend_file else {})
            )
            self._complete(returned)

    def watch_readiness(self, session: Session) -> None:
        if not callable(is_ready := getattr(self._model, "is_ready", None)):
            return
        loop = self._loop if self._is_async else None
        own = cache(_new_loop)  # It is made on the thread that runs it.

        def check() -> object:
            if not isinstance(answer := is_ready(), Coroutine):
                return answer
            return loop.call_from_thread(answer) if loop else own().run(answer)

        self._readiness = Readiness(session, check)
        if loop:
            loop.run_during(self._readiness.known.wait)
        else:
            self._readiness.known.wait()

    def serve(self, session: Session) -> None:
        self._senders = Senders(session, self.config["name"], decoupled=self._decoupled)
        begun = None
        # Behind a decorator, only what `execute` returns shows whether it is async.
        if self._is_async or (begun := self.run_batches(session, self._execute)):
            self._loop = self._loop or _new_loop()
            self._loop.serve(session, self._execute, self.fail, self.concurrency, begun)

    def end_sequence(self, sequence: SequenceId, why: str) -> None:
        self._rescheduled.pop(sequence, None)
        super().end_sequence(sequence, why)

    def finalize(self) -> None:
        if self._readiness is not None:
            self._readiness.stopped.set()
        if hasattr(self._model, "finalize"):
            try:
                self._complete(self._model.finalize())
            except Exception:
                log.exception("finalize failed")
        if self._loop is not None:
            self._loop.close()

    def _complete(self, returned: object) -> None:
        if isinstance(returned, Coroutine):
            self._loop = self._loop or _new_loop()
            self._loop.run(returned)

    def _execute(self, works: list[Work]) -> Awaitable[None] | None:
        """Call `execute`. If it gives a coroutine, return what is left to await."""
        requests = [InferenceRequest._serving(work, self._sender(work)) for work in works]
        call = ModelCall(self, self._senders.session, works)
        with call:
            returned = call_model(self._model.execute, list(requests))
        if type(returned) is not list and isinstance(returned, Coroutine):
            return self._answer_later(requests, call, returned)
        self._answer(requests, returned)
        return None

    async def _answer_later(
        self, requests: list[InferenceRequest], call: ModelCall, rest: Awaitable[object]
    ) -> None:
        assert self._loop is not None
        self._loop.attach(call)
        with call:
            returned = await await_model(rest)
        self._answer(requests, returned)

    def _sender(self, work: Work) -> InferenceResponseSender:
        if self._rescheduled and (kept := self._rescheduled.pop(_sequence(work), None)):
            kept._work = work
            return kept
        return InferenceResponseSender(self._senders, work)

    def _keep_sender(self, request: InferenceRequest, work: Work) -> None:
        if not self._iterates:
            raise TritonModelException(
                "Request is released with TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, while the model "
                "is not configured to handle such a flag: it needs iterative_sequence"
            )
        self._rescheduled[_sequence(work)] = request.get_response_sender()

    def _answer(self, requests: list[InferenceRequest], returned: object) -> None:
        if returned is not None:  # Otherwise the model uses its senders.
            self._send_returned(requests, returned)
        for request in requests:
            if (work := request._work) and work.rescheduled and not work.closed:
                self._keep_sender(request, work)

    def _send_returned(self, requests: list[InferenceRequest], returned: object) -> None:
        if self._decoupled:
            raise TritonModelException(
                f"Python model '{self.load.instance_name}' is using the decoupled mode and the "
                "execute function must return None."
            )
        if not isinstance(returned, list):
            raise TritonModelException(
                f"Expected a list in the execute return, found type '{type(returned)}'."
            )
        if len(returned) != len(requests):
            raise TritonModelException(
                "Number of InferenceResponse objects do not match the number of InferenceRequest "
                f"objects. InferenceRequest(s) size is:{len(requests)}, and InferenceResponse(s) "
                f"size is:{len(returned)}"
            )
        for request, response in zip(requests, returned, strict=True):
            if response is not None:
                request.get_response_sender()._return(response)


def _wraps_async(function: Callable[..., object]) -> bool:
    """Whether a function is async. A decorator that lacks `wraps` has it in its closure."""
    function = undecorated(function)
    held = [function]
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The cell is empty.
            held.append(cell.cell_contents)
    return any(map(inspect.iscoroutinefunction, held))


def _new_loop() -> "Loop":
    # Most hosts never need asyncio.
    from tercet.model_repo.backends.triton.asyncio_loop import Loop

    return Loop()


def _sources(folder: Path) -> Iterator[bytes]:
    for parent, folders, files in os.walk(folder):
        if "pyvenv.cfg" in files or "conda-meta" in folders:  # This is a Python environment.
            folders.clear()
            continue
        paths = (Path(parent, name) for name in files if name.endswith(".py"))
        yield from (path.read_bytes() for path in paths if path.is_file())


def _sequence(work: Work) -> object:
    return work.request.parameters.get("sequence_id")


def _backend_config(load: link.Load) -> dict[str, str]:
    """Return a Python-based backend's settings, in the form that Triton gives a compiled one."""
    settings = {name: str(value) for name, value in load.settings.items()}
    return {"backend_config": json.dumps({"cmdline": settings})}

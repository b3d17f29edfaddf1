"""Triton Python models: a `TritonPythonModel` with `initialize`, `execute` and `finalize`."""

import inspect
import json
from typing import Any

from tercet.model_repo import link
from tercet.model_repo.backends.base import STREAM_CONCURRENCY, Backend, log, model_file
from tercet.model_repo.host import triton_python_backend_utils as pb_utils
from tercet.model_repo.host.interrupts import await_model, call_model
from tercet.model_repo.host.sender import InferenceResponseSender, Senders
from tercet.model_repo.host.session import Session, Work
from tercet.model_repo.problems import LoadError, Problem


class TritonBackend(Backend):
    def __init__(self, load: link.Load, model_class: Any) -> None:
        super().__init__(load)
        self._class = model_class
        if not hasattr(model_class, "execute"):
            message = "TritonPythonModel does not implement `execute`"
            raise LoadError(Problem(message, file=str(model_file(load))))
        self._is_async = inspect.iscoroutinefunction(model_class.execute)

    def describe(self) -> link.Described:
        config = self.config
        if hasattr(self._class, "auto_complete_config"):
            completed = self._class.auto_complete_config(pb_utils.ModelConfig(json.dumps(config)))
            if not isinstance(completed, pb_utils.ModelConfig):
                raise TypeError("auto_complete_config must return the ModelConfig that it is given")
            config = json.loads(str(completed))
        self._decoupled = pb_utils.using_decoupled_model_transaction_policy(config)
        # As in Triton, only a decoupled model's coroutines overlap.
        if self._is_async and self._decoupled:
            self.allow_concurrency(default=STREAM_CONCURRENCY)
        return link.Described(config, self.concurrency)

    def initialize(self, config: link.Config) -> None:
        super().initialize(config)
        self._model = self._class()
        if hasattr(self._model, "initialize"):
            self._model.initialize(
                {
                    "model_config": json.dumps(config),
                    "model_instance_kind": self.load.instance_kind,
                    "model_instance_name": self.load.instance_name,
                    "model_instance_device_id": "0",
                    "model_repository": self.load.folder,
                    "model_version": str(self.load.version),
                    "model_name": config["name"],
                }
            )

    def serve(self, session: Session) -> None:
        self._senders = Senders(session, self.config["name"], decoupled=self._decoupled)
        if self._is_async:
            from tercet.model_repo.backends.asyncio_loop import serve_on_asyncio

            serve_on_asyncio(session, self._execute_async, self.fail, self.concurrency)
        else:
            super().serve(session)

    def execute(self, session: Session, works: list[Work]) -> None:
        requests = self._requests(works)
        self._answer(requests, call_model(self._model.execute, list(requests)))

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            try:
                self._model.finalize()
            except Exception:
                log.exception("finalize failed")

    async def _execute_async(self, works: list[Work]) -> None:
        requests = self._requests(works)
        self._answer(requests, await await_model(self._model.execute(list(requests))))

    def _requests(self, works: list[Work]) -> list[pb_utils.InferenceRequest]:
        return [
            pb_utils.InferenceRequest._serving(work, InferenceResponseSender(self._senders, work))
            for work in works
        ]

    def _answer(self, requests: list[pb_utils.InferenceRequest], returned: object) -> None:
        if returned is None:  # The model uses its senders.
            return
        if self._decoupled:
            raise pb_utils.TritonModelException(
                f"Python model '{self.load.instance_name}' is using the decoupled mode and the "
                "execute function must return None."
            )
        if not isinstance(returned, list):
            raise pb_utils.TritonModelException(
                f"Expected a list in the execute return, found type '{type(returned)}'."
            )
        if len(returned) != len(requests):
            raise pb_utils.TritonModelException(
                "Number of InferenceResponse objects do not match the number of InferenceRequest "
                f"objects. InferenceRequest(s) size is:{len(requests)}, and InferenceResponse(s) "
                f"size is:{len(returned)}"
            )
        for request, response in zip(requests, returned, strict=True):
            if response is not None:
                request.get_response_sender()._return(response)

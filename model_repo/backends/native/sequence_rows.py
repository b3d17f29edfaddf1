"""Learn whether a native sequence model that takes a `Context` keeps its state by row or by id.

Such a model is called for one sequence at a time. One that keeps state by row needs each sequence
in its own row. One that keeps it by id needs the request's row alone, or it would read a row of
zeros. Only the second kind must look up `sequence_id` in every call, so its first answer tells.
"""

from collections.abc import Callable, Iterator
from typing import Any

from tercet.model_repo.host.session import Work
from tercet.model_repo.ipc.link import Config
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Parameters


class SequenceRows:
    def __init__(self, config: Config) -> None:
        inputs = config.get("sequence_batching", {}).get("control_input", ())
        kinds = {control["kind"] for entry in inputs for control in entry["control"]}
        self.by_id = self._has_looked_up = False
        # A model that asks for the READY control expects rows that have no request.
        self._is_known = "CONTROL_SEQUENCE_READY" in kinds

    def watch(self, parameters: Parameters, works: list[Work]) -> Parameters:
        """Return the parameters for a call, wrapped so that a look-up of `sequence_id` is seen."""
        if self._is_known or works[-1].row is None:
            return parameters

        def on_lookup() -> None:
            self._has_looked_up = True
            if works[0].filler and not self._is_known:  # The first row has had no answer yet.
                self.by_id = self._is_known = True
                message = "the model keeps its state by sequence_id; send this request again"
                raise InferenceError(message, Code.UNAVAILABLE)

        self._has_looked_up = False
        return _Watched(parameters, on_lookup)

    def note_answered(self, works: list[Work]) -> None:
        if not self._is_known and works[-1].row is not None:
            self.by_id, self._is_known = self._has_looked_up, True


class _Watched(dict[str, Any]):
    def __init__(self, parameters: Parameters, on_lookup: Callable[[], None]) -> None:
        super().__init__(parameters)
        self._on_lookup = on_lookup

    def __getitem__(self, key: str) -> Any:
        if key == "sequence_id":
            self._on_lookup()
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        """Defining this makes Python copy the dict by looking up each key, which is then seen."""
        return super().__iter__()

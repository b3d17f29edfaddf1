"""The base of backends that run a whole batch in one call, on arrays of joined rows."""

from collections.abc import Collection, Iterable

from tercet.model_repo.backends.arrays import Arrays, join_inputs, split_outputs
from tercet.model_repo.backends.splitting import split_failed
from tercet.model_repo.host.backend import Backend
from tercet.model_repo.host.session import Session, Work


class JoinedBackend(Backend):
    text: Collection[str] = ()  # The model gets these inputs as `str`, not as `bytes`.

    def compute(self, session: Session, works: list[Work], inputs: Arrays) -> Arrays:
        """Return the batch's outputs. Stop early once all of `works` are cancelled."""
        raise NotImplementedError

    def execute(self, session: Session, works: list[Work]) -> None:
        parts: Iterable[list[Work]] = ()
        try:
            self._answer(session, works)
        except BaseException as error:  # Stopping one part must not fail the parts after it.
            parts = split_failed(self, session, works, error)
        for part in parts:
            self.execute(session, part)

    def _answer(self, session: Session, works: list[Work]) -> None:
        outputs = self.compute(session, works, join_inputs(works, self.config, self.text))
        for work, response in zip(works, split_outputs(works, outputs, self.config), strict=True):
            session.respond(work, response)


def requested_outputs(works: list[Work]) -> list[str]:
    return list(dict.fromkeys(name for work in works for name in work.request.outputs))

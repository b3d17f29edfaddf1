"""The name under which `python.py` imports `follow_threads`."""

from tercet.model_repo.host import threads


def follow_threads(session: object) -> None:
    threads.follow_threads()

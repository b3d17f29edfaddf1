"""Listing a repository for many callers."""

import threading

import trio
import trio.testing

from tercet.model_repo.repository import catalog
from tests.support.repos import write_identity


async def test_callers_share_a_listing_but_never_one_that_began_before_them(tmp_path, monkeypatch):
    listed, may_return, listings, seen = threading.Event(), threading.Event(), [], []

    def held(roots, find=catalog.find_models):
        listings.append(find(roots))
        listed.set()
        may_return.wait()
        return listings[-1]

    async def ask():
        seen.append(list((await scanner.scan()).paths))

    monkeypatch.setattr(catalog, "find_models", held)
    scanner = catalog.Scanner([tmp_path])
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask)
        await trio.to_thread.run_sync(listed.wait)
        write_identity(tmp_path, "late")
        for _ in range(5):
            nursery.start_soon(ask)
        await trio.testing.wait_all_tasks_blocked()
        may_return.set()
    assert seen == [[], *[["late"]] * 5]
    assert len(listings) == 2

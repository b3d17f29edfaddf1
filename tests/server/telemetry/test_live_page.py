import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import repos
from tests.support.http import Client, probe_body
from tests.support.server import serve, wait_for

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>&amp;"


@pytest.fixture
def server(tmp_path):
    repos.write_probe(tmp_path, "probe")
    repos.write_chain(tmp_path, "inner", "probe")
    repos.write_chain(tmp_path, "outer", "inner")
    with serve(tmp_path) as server:
        yield server


def test_the_tree_follows_a_request_to_its_release(server):
    def tree():
        return Client(server.ports["metrics"]).get("/debug/tree").json

    running = server.http.start("outer", probe_body("r", probe="ignore", deadline_ms=600_000))
    server.wait_event("start", "r")
    queued = server.http.start("probe", probe_body("q"))
    server.wait_live(4)
    outer, waiting = tree()["requests"]
    [inner] = outer["steps"]
    [probe] = inner["steps"]
    assert [(r["id"], r["model"], r["state"], r["tokens"]) for r in (outer, probe, waiting)] == [
        ("r", "outer", "running", 2),
        ("r", "probe", "running", 1),
        ("q", "probe", "queued", 1),
    ]
    assert outer["age"] + outer["deadline"] == pytest.approx(600, abs=0.1)
    assert {"model": "probe", "version": 1, "waiting": 1, "live": 2} in tree()["queues"]

    running.hang_up()
    queued.hang_up()
    server.wait_live(3)
    assert wait_for(lambda: tree()["requests"][0]["state"] == "stopping")
    server.let_go("r")
    server.wait_live(0)
    assert tree()["requests"] == []
    cancels = {cancel["id"]: cancel for cancel in tree()["recent_cancels"]}
    assert cancels["r"]["cause"] == "client_left"
    assert cancels["r"]["released_after"] > 0


def test_the_page_draws_it_live_and_keeps_ids_as_text(server):
    if (chromium := shutil.which("chromium")) is None:
        assert not os.environ.get("TERCET_TEST_NO_SKIPS"), "chromium is not on PATH"
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, fetched = browser.new_page(), []
        page.on("request", lambda request: fetched.append(request.url))
        origin = f"http://127.0.0.1:{server.ports['metrics']}/"
        page.goto(origin)
        expect(page.locator("#status")).to_have_text("0 live, counting steps")

        pending = server.http.start("outer", probe_body(MARKUP, probe="hold"))
        expect(page.locator("#requests tr")).to_contain_text([MARKUP, "└─ inner", "└─ probe"])
        pending.hang_up()
        expect(page.locator("#cancels tr")).to_contain_text([f"outer{MARKUP}client_left"])
        expect(page.locator("#requests tr")).to_have_count(0)
        assert (page.locator("img, b").count(), page.title()) == (0, "Tercet: live requests")
        assert all(url.startswith(origin) for url in fetched)

        server.process.terminate()
        expect(page.locator("#status")).to_contain_text("not answering")
        browser.close()

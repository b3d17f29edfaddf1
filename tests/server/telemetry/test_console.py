"""The console in a real browser, and the JSON that it draws."""

import re
import signal
import uuid
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.support import repos
from tests.support.browser import open_browser
from tests.support.http import Client, probe_body
from tests.support.server import PATIENCE, serve, wait_for

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>&amp;"
PHONE = {"width": 375, "height": 667}
MOODY = """
import os
from pathlib import Path

class TritonPythonModel:
    def initialize(self, args):
        assert not Path({dead!r}).exists(), "the disk has gone"

    def is_ready(self):
        if Path({dead!r}).exists():
            os._exit(1)
        return not Path({sick!r}).exists()

    def execute(self, requests):
        raise NotImplementedError
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("console")
    repos.write_probe(root, "probe")
    repos.write_chain(root, "inner", "probe")
    repos.write_chain(root, "outer", "inner")
    return root


@pytest.fixture(scope="module")
def shared_server(root):
    with serve(root) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.wait_live(0)
    return shared_server


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1280, "height": 720}), []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def address(server, port="metrics"):
    return f"http://127.0.0.1:{server.ports[port]}/"


def model_row(page, name):
    return page.locator("#models tr.model").filter(has=page.get_by_text(name, exact=True))


def is_whole(cell):
    return cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")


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


def test_the_log_and_the_http_port_lead_to_it(server, page):
    assert f"the console is at {address(server)}\n" in server.output
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(address(server, "http"), wait_until="commit")
    expect(page).to_have_url(address(server))
    expect(page.locator("#status")).to_have_text("Ready")
    assert all(url.startswith((address(server), address(server, "http"))) for url in fetched)


def test_the_http_port_serves_it_without_ids_if_the_other_cannot_be_reached(server, page):
    page.route(address(server), lambda route: route.abort())
    pending = server.http.start("outer", probe_body("private", probe="hold"))
    page.goto(address(server, "http"))
    expect(page.locator("#requests .name")).to_contain_text(["outer", "inner", "probe"])
    expect(page.locator("#remark")).to_contain_text(f":{server.ports['metrics']}")
    assert b"private" not in server.http.get("/debug/console").body
    pending.hang_up()
    server.wait_live(0)
    assert b"private" not in server.http.get("/debug/console").body
    assert page.url == address(server, "http")


def test_it_draws_requests_and_their_figures_in_plain_words(server, page):
    page.goto(address(server))
    assert server.http.infer("outer", probe_body()).status == 200
    row = model_row(page, "outer")
    expect(row.locator(".tail")).to_have_text(re.compile(r"[\d.]+ m?s"))
    for layer in ("succeeded", "p99"):
        expect(row.locator(f"path.{layer}")).to_have_attribute("d", re.compile("^M"))

    pending = server.http.start("outer", probe_body(MARKUP, probe="hold"))
    expect(page.locator("#requests tr")).to_contain_text([MARKUP, "└ inner", "└ probe"])
    pending.hang_up()
    page.get_by_role("tab", name="Recent cancels").click()
    expect(page.locator("#cancels tr").first).to_contain_text(f"outer{MARKUP}Client left")
    expect(row.locator("td.cancelled")).not_to_have_text("0")
    expect(page.locator("#requests tr")).to_have_count(0)
    assert (page.locator("img, b").count(), page.title()) == (0, "Ready · Tercet")
    words = page.locator("header, section").all_text_contents()
    assert not re.search("token|admit|release|client_left", "".join(words), re.IGNORECASE)


@pytest.mark.parametrize("odd", ["a\nb\r\nc\u2028d", "long " * 99], ids=["lines", "long"])
def test_an_id_takes_one_line_and_is_read_whole_and_copied(server, page, odd):
    page.context.grant_permissions(["clipboard-read"])
    page.goto(address(server))
    pending = [server.http.start("probe", probe_body("plain", probe="hold"))]
    server.wait_live(1)
    pending.append(server.http.start("probe", probe_body(odd)))
    expect(ids := page.locator("#requests .id")).to_have_count(2)
    assert len({round(each.bounding_box()["height"]) for each in ids.all()}) == 1
    ids.last.click()
    expect(page.locator("#whole")).to_be_visible()
    assert page.locator("#whole").text_content() == odd
    page.get_by_role("button", name="Copy", exact=True).click()
    expect(page.locator("#detail-note")).to_have_text("Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == odd
    for each in reversed(pending):
        each.hang_up()


def test_500_requests_leave_the_summary_in_view_on_a_desk_and_on_a_phone(server, page):
    with ExitStack() as stack:
        for _ in range(510):
            body = probe_body(str(uuid.uuid4()), probe="hold")
            stack.callback(server.http.start("probe", body).hang_up)
        server.wait_live(510)
        page.goto(address(server))
        expect(rows := page.locator("#requests tr")).to_have_count(500)
        expect(page.locator("#remark")).to_contain_text("the oldest of 510")
        expect(model_row(page, "probe").locator(".waiting")).to_have_text("509")
        for size in (page.viewport_size, PHONE):
            page.set_viewport_size(size)
            rows.nth(498).scroll_into_view_if_needed()
            states = page.locator("#status, #models .badge").all()
            cells = [rows.nth(498).locator(f".{name}") for name in ("name", "state", "age")]
            assert (len(states), all(map(is_whole, cells))) == (4, True)
            for part in states + cells:
                expect(part).to_be_in_viewport(ratio=0.95)
            assert page.evaluate("document.documentElement.scrollWidth") == size["width"]
        page.locator("#filter").fill(rows.nth(7).locator(".id").text_content()[:18])
        expect(rows).to_have_count(1)


def test_each_state_of_a_model_and_of_the_server_shows(page, tmp_path):
    root, sick, dead = (tmp_path / name for name in ("models", "sick", "dead"))
    repos.write_model(root, "broken", code="raise ValueError('<b>no weights</b>')")
    repos.write_model(root, "moody", repos.X_TO_Y, MOODY.format(sick=str(sick), dead=str(dead)))
    repos.write_chain(root, "chain", "moody")
    repos.write_probe(root, "leaving")
    flags = "--exit-on-error=false", "--model-control-mode=explicit", "--load-model=*"
    with serve(root, *flags, "--exit-timeout-secs=600") as server:
        status, body = page.locator("#status"), page.locator("body")

        def shows(*states):
            expect(page.locator("#models .badge")).to_have_text(list(states))
            names = page.locator("#models .name span").all_text_contents()
            assert names == ["broken", "chain", "leaving", "moody"]

        page.goto(address(server))
        shows("Failed to load", "Ready", "Ready", "Ready")
        expect(status).to_have_text("Not ready")
        sick.touch()
        held = server.http.start("leaving", probe_body("held", leaving="hold"))
        server.wait_event("start", "held")
        server.http.send("POST", "/v2/repository/models/leaving/unload").answer()
        shows("Failed to load", "Not ready", "Unloading", "Not ready")
        reasons = ["<b>no weights</b>", "It needs 'moody'", "is_ready"]
        expect(page.locator("#models .why")).to_contain_text(reasons)
        dead.touch()
        expect(page.locator("#models .why").last).to_contain_text("the disk has gone")
        shows("Failed to load", "Not ready", "Unloading", "Not ready")

        server.process.send_signal(signal.SIGSTOP)  # It accepts connections, and never answers.
        expect(status).to_have_text("Not answering")
        expect(page.locator("#notice")).to_contain_text(re.compile("is .* old"))
        expect(page.locator("#summary")).to_have_css("filter", "grayscale(1)")
        server.process.send_signal(signal.SIGCONT)
        expect(body).not_to_have_attribute("data-stale", "")
        page.get_by_role("button", name="Pause").click()
        expect(body).to_have_attribute("data-stale", "")
        page.get_by_role("button", name="Resume").click()

        server.process.terminate()
        expect(status).to_have_text("Stopping")
        held.hang_up()
        expect(status).to_have_text("Not answering")
        expect(body).to_have_attribute("data-stale", "")


def test_a_refusal_shows_and_the_header_unlocks_it(page, tmp_path):
    repos.write_model(tmp_path, "broken", code="raise ValueError('no weights')")
    rules = "statistics:key=secret", "model-repository:admin=other"
    flags = [f"--http-restricted-api={rule}" for rule in rules]
    with serve(tmp_path, *flags, "--exit-on-error=false", "--allow-metrics=false") as server:

        def unlock(prompt, value):
            expect(page.locator("#needed")).to_contain_text(prompt)
            page.locator("#secret").fill(value)
            page.keyboard.press("Enter")

        assert f"the console is at {address(server, 'http')}\n" in server.output
        page.goto(address(server, "http"))
        expect(page.locator("#status")).to_have_text("Access refused")
        unlock("header key", "wrong")
        unlock("was refused", "secret")
        expect(page.locator("#models .badge")).to_have_text("Failed to load")
        assert b"no weights" not in server.http.get("/debug/console", {"key": "secret"}).body
        unlock("header admin", "other")
        expect(page.locator("#models .why")).to_contain_text("no weights")

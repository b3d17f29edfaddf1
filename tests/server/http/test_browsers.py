"""Web pages cannot drive a server, unless `--cors-origin` names them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import repos
from tests.support.browser import open_browser
from tests.support.http import Client, probe_body
from tests.support.server import serve

INFER = "/v2/models/probe/infer"
FETCH = """async ([url, options]) => {
  try {
    const response = await fetch(url, options);
    const length = response.headers.get("Inference-Header-Content-Length");
    return [response.status, await response.text(), length];
  } catch (error) { return [error.name]; }
}"""
CHROME = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0"


class Blank(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def pages():
    """The port of a site, whose name is `localhost` as a friend and `127.0.0.1` as a stranger."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site.server_port
        site.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, pages):
    repos.write_probe(root := tmp_path_factory.mktemp("browsers"), "probe")
    origins = f"--cors-origin=http://LOCALHOST:{pages}/", "--cors-origin=https://app.example:443"
    with serve(root, "--model-control-mode=explicit", "--load-model=*", *origins) as server:
        server.url = f"http://127.0.0.1:{server.http.port}"
        yield server


@pytest.fixture(scope="module")
def page():
    with open_browser("--host-resolver-rules=MAP foreign.test 127.0.0.1") as browser:
        yield browser.new_page()


@pytest.mark.parametrize("host", ["127.0.0.1", "foreign.test"])
def test_another_origin_can_do_nothing(server, page, pages, name, host):
    page.goto(f"http://{host}:{pages}/")
    for path, body in (
        (INFER, probe_body(name)),
        ("/v2/logging", {"log_info": False}),
        ("/v2/repository/models/probe/unload", {}),
    ):
        options = {"method": "POST", "mode": "no-cors", "body": json.dumps(body)}
        with page.expect_response(server.url + path) as seen:
            page.evaluate(FETCH, [server.url + path, options])
        assert seen.value.status == 403
    assert server.http.infer("probe", probe_body()).status == 200
    assert not server.events("start", name)
    assert server.http.get("/v2/logging").json["log_info"] is True


@pytest.mark.parametrize(
    ("port", "path"), [("http", "/v2/models/probe/config"), ("metrics", "/debug/tree")]
)
def test_a_foreign_name_for_this_machine_reads_nothing(server, page, port, path):
    assert page.goto(f"http://foreign.test:{server.ports[port]}/v2/health/live").status == 403
    status, text, _ = page.evaluate(FETCH, [path, {}])
    assert (status, "--cors-origin" in text) == (403, True)
    assert page.goto(f"http://localhost:{server.ports[port]}{path}").status == 200


def test_an_admitted_page_passes_its_preflight(server, page, pages):
    page.goto(f"http://localhost:{pages}/")
    headers = {"Content-Type": "application/json", "Authorization": "Bearer none"}
    body = json.dumps(probe_body(binary_data_output=True))
    options = {"method": "POST", "headers": headers, "body": body}
    status, text, length = page.evaluate(FETCH, [server.url + INFER, options])
    assert (status, json.loads(text[: int(length)])["model_name"]) == (200, "probe")
    assert page.evaluate(FETCH, [f"{server.url}/v2/models/absent/infer", options])[0] == 404


def test_the_servers_own_page_may_post(server, page):
    page.goto(f"{server.url}/v2")
    options = {"method": "POST", "body": json.dumps(probe_body())}
    assert page.evaluate(FETCH, [INFER, options])[0] == 200


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (200, {"Host": "models.example", "X-Forwarded-For": "192.0.2.1"}),
        (200, {"Host": "models.example", "Sec-Fetch-Mode": "cors", "User-Agent": "node"}),
        (200, {"Host": "models.example", "User-Agent": "Mozilla/5.0 WindowsPowerShell/5.1"}),
        (200, {"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}),
        (200, {"Host": "app.example", "User-Agent": CHROME}),
        (200, {"Host": "[::1]:8000", "User-Agent": CHROME}),
        (200, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}),
        (403, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}),
        (403, {"Sec-Fetch-Site": "same-site"}),
        (403, {"Host": "localhost.example", "User-Agent": CHROME}),
        (403, {"Origin": "null"}),
        (403, {"Origin": "http://app.example"}),
    ],
)
def test_who_is_refused(server, status, headers):
    assert server.http.get("/v2/health/live", headers).status == status
    assert Client(server.ports["metrics"]).get("/metrics", headers).status == status

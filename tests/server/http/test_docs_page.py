"""Each model's entry in `/openapi.json`, and `/docs` in a real browser."""

import io
import json
import shutil

import matplotlib.image
import pytest
from openapi_schema_validator import OAS31Validator
from openapi_spec_validator import validate
from playwright.sync_api import expect

from tests.support import repos
from tests.support.browser import open_browser
from tests.support.plain import DOCUMENTS, MODELS, write_plain
from tests.support.server import serve, wait_for

BODIES = {
    "scalars": {"text": "a", "limit": None},
    "rank": {"query": "a", "documents": DOCUMENTS},
    "r%C3%A4nk%202": {"query": "a", "documents": DOCUMENTS},
    "pipeline": {"q": "a", "docs": DOCUMENTS},
    "files": {"image": "YWJj"},
    "mixed": {"points": [[1, 2]]},
    "numbers": {"INPUT0": [[1, 2]]},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = write_plain(tmp_path_factory.mktemp("docs"))
    for unused in ("batched", "caller"):
        shutil.rmtree(root / unused)
    repos.write_identity(root, "numbers", "INT32", "-1, 2")
    repos.write_model(root, "ränk 2", code=(MODELS / "rank.py").read_text())
    with serve(root, "--model-control-mode=explicit", "--load-model=*") as server:
        yield server


@pytest.fixture(scope="module")
def page(server):
    with open_browser() as browser:
        page, errors, urls = browser.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.goto(f"{(own := f'http://127.0.0.1:{server.http.port}')}/docs")
        yield page
    assert errors == []
    assert [url for url in urls if not url.startswith(own)] == []


def test_each_models_entry_describes_its_own_bodies(server):
    validate(document := server.http.get("/openapi.json").json)

    def fits(content, value):
        schema = content["content"]["application/json"]["schema"]
        return OAS31Validator(schema | {"components": document["components"]}).is_valid(value)

    for model, body in BODIES.items():
        operation = document["paths"][f"/v2/models/{model}/generate"]["post"]
        result = server.http.infer(model, body, route="generate").json
        assert fits(operation["requestBody"], body), model
        assert fits(operation["responses"]["200"], result), model
        assert not fits(operation["requestBody"], dict.fromkeys(body, [{}])), model  # noqa: RUF024
    stream = document["paths"]["/v2/models/lines/generate_stream"]["post"]
    assert "multipart/form-data" in stream["requestBody"]["content"]
    assert stream["responses"]["200"]["content"]["text/event-stream"]["schema"]["type"] == "string"


def test_the_types_last_through_a_load_with_the_published_config(server):
    before = server.http.get("/openapi.json").json
    config = server.http.get("/v2/models/mixed/config").body.decode()
    control = "/v2/repository/models/mixed"
    assert server.http.send("POST", f"{control}/unload").answer().status == 200
    assert "/v2/models/mixed/generate" not in server.http.get("/openapi.json").json["paths"]
    loaded = server.http.send("POST", f"{control}/load", {"parameters": {"config": config}})
    assert loaded.answer().status == 200
    assert server.http.get("/openapi.json").json == before


def opened(page, model):
    card = page.locator(f"#model-{model}")
    card.evaluate("card => card.open = true")
    return card


def send(card, status=200):
    card.get_by_role("button", name="Send").click()
    expect(card.get_by_role("status")).to_contain_text(f"{status} in")
    return card.locator(".output").text_content()


def upload(data):
    return {"name": "it's.bin", "mimeType": "application/octet-stream", "buffer": data}


def test_fields_and_errors(page):
    card = opened(page, "scalars")
    expect(card).to_contain_text("<b>This is not bold.</b>")
    card.locator("[name=text]").fill('<i>"')
    card.locator("[name=loud]").select_option("true")
    card.locator("[name=limit]").fill(str(2**63 - 1))
    result = json.loads(send(card))
    assert (result["text"], result["limit"]) == ('<I>"<I>"', 2**63 - 1)
    card.locator("[name=count]").fill("1.5")
    assert "invalid field 'count'" in send(card, 400)


@pytest.mark.parametrize("model", ["rank", "pipeline", "mixed", "numbers"])
def test_the_example_that_is_filled_in_is_valid(page, model):
    assert json.loads(send(opened(page, model)))


def test_an_upload_and_a_picture(page):
    card = opened(page, "files")
    card.locator("[name=image]").set_input_files(upload(b"abcd"))
    card.locator("[name=others]").set_input_files([upload(b"a"), upload(b"bc")])
    card.locator("[name=label]").fill("cat")
    assert json.loads(send(card)) == {"size": 4, "tail": "YmNk", "others": [1, 2], "label": "cat"}
    matplotlib.image.imsave(png := io.BytesIO(), [[0, 1, 2]], format="png")
    card = opened(page, "picture")
    card.locator("[name=image]").set_input_files(upload(png.getvalue()))
    send(card)
    expect(card.locator("img")).to_have_js_property("naturalWidth", 3)


def test_a_stream_shows_as_it_comes_and_stop_cancels_it(page, tmp_path):
    card = opened(page, "lines")
    card.locator("[name=file]").set_input_files(upload(b"one\ntwo"))
    card.locator("[name=forever]").fill(str(tmp_path / "closed"))
    card.get_by_role("button", name="Send").click()
    expect(card.locator(".output")).to_contain_text('"one" "two" "more"')
    card.get_by_role("button", name="Stop").click()
    expect(card.get_by_role("status")).to_have_text("Stopped")
    wait_for((tmp_path / "closed").exists)

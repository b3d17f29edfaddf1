"""Models with plain types, as each kind of caller sees them."""

import base64
import gzip
import json
import random
import subprocess

import numpy as np
import pytest
import tritonclient.grpc

import tercet
from tercet.server.cli.infer import command
from tests.server.workers.support import is_ready, program, serve_remotely
from tests.support import grpc, repos
from tests.support.http import given
from tests.support.plain import DOCUMENTS, form, write_plain
from tests.support.server import TERCET, serve, wait_for

JPEG = b"\xff\xd8\r\n--\x00\xfe\xff\r\n"
TAIL = base64.b64encode(JPEG[-3:]).decode()
BEST = [DOCUMENTS[1] | {"children": []}, DOCUMENTS[0] | {"children": []}]
JSON_LIMIT = 1 << 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = write_plain(tmp_path_factory.mktemp("plain"))
    repos.write_identity(root, "strings", "STRING")
    limits = f"--http-max-json-size={JSON_LIMIT}", f"--http-max-input-size={8 << 20}"
    with serve(root, *limits) as server:
        server.url = f"http://127.0.0.1:{server.http.port}"
        yield server


def generate(server, model, body, headers=None, suffix=""):
    return server.http.infer(model, body, headers, f"generate{suffix}")


def test_the_body_is_the_arguments_and_the_answer_is_the_result(server):
    expected = {"text": "éé", "scale": 1.0, "tags": ["none"], "mode": "fast", "limit": None}
    assert generate(server, "scalars", {"text": "é"}).json == expected
    body = {"text": "a", "count": 1, "scale": 3, "loud": True, "tags": [], "mode": "slow"}
    answer = generate(server, "scalars", body | {"limit": None, "id": "x", "deadline_ms": 1e6})
    assert answer.json == {"text": "A", "scale": 3.0, "tags": [], "mode": "slow", "limit": None}


@pytest.mark.parametrize("one", [1.0, "1"])
def test_a_whole_number_is_an_integer_however_it_is_written(server, one):
    assert generate(server, "scalars", {"text": "a", "count": one}).json["text"] == "a"
    body = {"query": "a", "documents": [{"id": one, "text": "a"}]}
    assert b'"id":1,' in generate(server, "rank", body).body


def test_a_single_records_fields_are_the_inputs(server):
    answer = generate(server, "rank", {"query": "cat", "documents": DOCUMENTS})
    assert answer.json == {"best": BEST, "scores": [2.0, 1.0], "note": None}
    assert generate(server, "rank", {"query": "a", "documents": []}).json["scores"] == []


@pytest.mark.parametrize("rows", [1, 20_000])
def test_arrays_beside_plain_types_keep_their_shape(server, rows):
    answer = generate(server, "mixed", {"points": [[1, 2]] * rows})
    assert answer.json == {"points": [[2.0, 4.0]] * rows, "count": rows}


@pytest.mark.parametrize(
    ("model", "body", "words"),
    [
        ("scalars", {}, "missing the field 'text'"),
        ("scalars", b"", "missing the field 'text'"),
        ("scalars", {"text": 1}, "invalid field 'text': Expected `str`, got `int`"),
        ("scalars", {"text": None}, "invalid field 'text'"),
        ("scalars", {"text": "\ud800"}, "invalid field 'text'"),
        ("scalars", {"text": "", "count": 1.5}, "invalid field 'count'"),
        ("scalars", {"text": "", "count": 2**70}, "invalid field 'count'"),
        ("scalars", {"text": "", "loud": 2}, "invalid field 'loud'"),
        ("scalars", {"text": "", "tags": "a"}, "invalid field 'tags'"),
        ("scalars", {"text": "", "mode": "medium"}, "`$.mode`"),
        ("scalars", {"text": "", "cuont": 1}, "unknown field 'cuont'"),
        ("scalars", b'{"text": "a", "text": "b"}', "'text' is given twice"),
        ("options", {"language": 5}, "invalid field 'language'"),
        ("options", {"language": {"a": 1}}, "invalid field 'language'"),
        ("rank", {"query": "", "documents": [{"id": 1}]}, "`text` - at `$.documents[0]`"),
        ("rank", {"query": "", "documents": [], "top": 0}, ">= 1 - at `$.top`"),
        ("rank", b'{"query": "", "documents": %b}' % (b"[" * 9999), "nesting depth"),
        ("files", {"image": "not base64!"}, "invalid field 'image': expected base64"),
        ("files", JPEG, "send a file in a form, or with its Content-Type"),
        ("pipeline", {"q": "", "docs": [{"id": "x", "text": ""}]}, "`$.documents[0].id`"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_field_is_named(server, model, body, words):
    answer = generate(server, model, body)
    assert (answer.status, words in answer.error) == (400, True), answer.error


@pytest.mark.parametrize(
    ("body", "headers", "query"),
    [
        (*form([("image", JPEG)], label="é 1"), ""),
        (*form([("image", JPEG)]), "?label=%C3%A9+1"),
        (JPEG, {"Content-Type": "image/jpeg"}, "?label=%C3%A9+1"),
        (JPEG, {"Content-Type": "Text/Plain; charset=utf-8"}, "?label=%C3%A9+1"),
        (
            gzip.compress(JPEG),
            {"Content-Type": "a/b", "Content-Encoding": "gzip"},
            "?label=%C3%A9+1",
        ),
        ({"image": base64.b64encode(JPEG).decode(), "label": "é 1"}, None, ""),
        (
            {"image": f"data:a/b;base64,{base64.encodebytes(JPEG).decode()}"},
            None,
            "?label=%C3%A9+1",
        ),
    ],
    ids=["form", "form and query", "bare", "text", "gzip", "base64", "data URL"],
)
def test_each_way_to_send_a_file(server, body, headers, query):
    answer = generate(server, "files", body, headers, query)
    assert answer.json == {"size": len(JPEG), "tail": TAIL, "others": [], "label": "é 1"}


def test_a_form_with_several_files_and_an_empty_one(server):
    answer = generate(server, "files", *form([("others", b"ab"), ("image", b""), ("others", b"c")]))
    assert answer.json == {"size": 0, "tail": "", "others": [2, 1], "label": ""}


def test_a_forms_fields_are_converted(server):
    text = [("text", b"\xef\xbb\xbfa")]
    answer = generate(server, "scalars", *form(text, count=3, loud="true", tags="7", scale="2"))
    assert answer.json == {"text": "AAA", "scale": 2, "tags": ["7"], "mode": "fast", "limit": None}
    saved = [("documents", b"\xef\xbb\xbf" + json.dumps(DOCUMENTS).encode())]
    assert generate(server, "rank", *form(saved, query="cat")).json["best"] == BEST


def test_a_form_may_have_a_checkbox_and_empty_boxes(server):
    answer = generate(server, "scalars", *form(text="a", count="", limit="", loud="on"))
    assert (answer.json["text"], answer.json["limit"]) == ("AA", None)


@pytest.mark.parametrize("number", ["NaN", "-Infinity"])
def test_a_float_need_not_be_finite(server, number):
    assert generate(server, "scalars", {"text": "", "scale": float(number)}).json["scale"] is None
    body = {"rows": [[1, float(number)]], "language": number, "stop": number}
    given = generate(server, "options", body).json["given"]
    assert (given["rows"], given["language"], given["stop"]) == ([[1, None]], number, number)
    refused = generate(server, "options", {"ids": [1, float(number)]})
    assert (refused.status, "Expected `int`, got `float`" in refused.error) == (400, True)


def test_a_default_of_none_allows_null(server):
    assert generate(server, "options", {"seed": None}).json["given"]["seed"] is None


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"text=%C3%A9+1&seed=1.0&language=fr", {"text": "é 1", "seed": 1, "language": "fr"}),
        (b"ids=1&ids=2", {"ids": [1, 2]}),
        (b"ids=[1,2]&rows=[[1],[2,3]]", {"ids": [1, 2], "rows": [[1], [2, 3]]}),
        (b'{"text": "a=b&c"}', {"text": "a=b&c"}),
    ],
)
def test_curls_default_type_is_a_form_or_json(server, body, expected):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    given = generate(server, "options", body, headers).json["given"]
    assert {name: given[name] for name in expected} == expected


def test_a_form_reaches_a_model_with_no_plain_types(server):
    assert generate(server, "strings", *form([("INPUT0", b"abc")])).json["OUTPUT0"] == "abc"
    as_before = generate(server, "strings", {"INPUT0": "a"}, {"Content-Type": "text/plain"}, "?x=1")
    assert as_before.json == {"model_name": "strings", "model_version": "1", "OUTPUT0": "a"}


WHOLE, FORM = form([("image", JPEG)])


@pytest.mark.parametrize(
    ("model", "body", "headers", "status", "words"),
    [
        ("files", WHOLE[:-20], FORM, 400, "cut short"),
        ("files", b"", FORM, 400, "cut short"),
        ("files", WHOLE, {"Content-Type": "multipart/form-data"}, 400, "no boundary"),
        ("files", *form([("imgae", JPEG)]), 400, "'imgae': the inputs are image, others"),
        ("files", *form([("image", JPEG)] * 2), 400, "'image': it is given 2 times"),
        ("files", *form([("image", JPEG)], last="x"), 400, "invalid field 'last'"),
        ("files", *form([("image", JPEG), ("label", JPEG)]), 400, "invalid field 'label'"),
        ("files", *form([("others", b"")] * 1001), 413, "1000 parts"),
        ("files", *form([("x" * 200_000, b"")]), 413, "headers"),
        ("rank", *form(query="", documents=" " * (JSON_LIMIT + 1)), 413, "--http-max-json-size"),
        ("rank", JPEG, {"Content-Type": "image/jpeg"}, 415, "send JSON"),
        ("files", WHOLE, FORM | {"Origin": "http://foreign.test"}, 403, "--cors-origin"),
        ("files", JPEG, {"Content-Type": "text/plain", "Origin": "null"}, 403, "--cors-origin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_is_refused(server, model, body, headers, status, words):
    answer = generate(server, model, body, headers)
    assert (answer.status, words in answer.error) == (status, True), answer.error


def test_a_damaged_form_is_never_a_server_error(server):
    draw = random.Random(0)
    body, headers = form([("image", JPEG), ("others", b"a")], last=2, parameters="{}", priority=1)
    for _ in range(150):
        at, noise = (
            draw.randrange(len(body)),
            draw.choice([b"", b"\r\n", b'"', b"\xff", b"--", b"="]),
        )
        damaged = body[:at] + noise + body[at + draw.choice([0, 1, 20]) :]
        assert generate(server, "files", damaged, headers).status in (200, 400), damaged


def test_a_bytes_result_is_a_file_unless_json_is_preferred(server):
    image = random.Random(0).randbytes(3 * JSON_LIMIT)  # The limit on JSON does not count a file.
    answer = generate(server, "picture", *form([("image", image)]))
    assert (answer.headers["Content-Type"], answer.body == image) == ("image/png", True)
    assert generate(server, "picture", {"image": ""})[::2] == (200, b"")
    headers = {"Content-Type": "image/png", "Accept": "application/json"}
    assert base64.b64decode(generate(server, "picture", image, headers).json) == image


def test_a_plain_generator_streams_from_a_file(server):
    for request in (form([("file", b"a\nb")]), (b"a\nb", {"Content-Type": "text/csv"})):
        assert generate(server, "lines", *request, "_stream").events == ["a", "b"]


def test_a_hang_up_closes_a_plain_generator(server, tmp_path):
    body = {"file": "", "forever": str(tmp_path / "closed")}
    pending = server.http.start("lines", body, route="generate_stream")
    response = pending.connection.getresponse()
    assert response.readline() == b'data: "more"\n'
    response.close()
    pending.hang_up()
    wait_for((tmp_path / "closed").exists)
    server.wait_live(0, model="lines")


def test_one_result_of_a_batch_may_be_an_error(server):
    bodies = [{"numbers": numbers} for numbers in ([1], [1, 2], [], [1, 2, 6])]
    sent = [server.http.start("batched", body, route="generate") for body in bodies]
    answers = [(answer.status, answer.json) for answer in (each.answer() for each in sent)]
    assert answers == [
        (200, {"mean": 1, "batch": 4}),
        (200, {"mean": 1.5, "batch": 4}),
        (400, {"error": "no numbers"}),
        (200, {"mean": 3, "batch": 4}),
    ]


def test_each_row_of_a_kserve_request_is_a_request(server):
    answer = server.http.infer(
        "batched", {"inputs": [given("numbers", [*range(8)], "INT64", [4, 2])]}
    )
    assert answer.data("mean") == [0.5, 2.5, 4.5, 6.5]
    assert answer.json["outputs"][0]["shape"] == [4, 1]


def test_the_tensors_follow_the_rule(server):
    metadata = server.http.get("/v2/models/rank").json
    assert [tuple(each.values()) for each in metadata["inputs"] + metadata["outputs"]] == [
        ("query", "BYTES", [1]),
        ("documents", "BYTES", [1]),
        ("top", "INT64", [1]),
        ("best", "BYTES", [1]),
        ("scores", "FP64", [-1]),
        ("note", "BYTES", [1]),
    ]


def test_tritons_grpc_client(server):
    inputs = []
    for name, text in (("query", "cat"), ("documents", json.dumps(DOCUMENTS))):
        inputs.append(tritonclient.grpc.InferInput(name, [1], "BYTES"))
        inputs[-1].set_data_from_numpy(np.array([text.encode()], object))
    with grpc.connect(server) as client:
        result = client.infer("rank", inputs)
        assert json.loads(result.as_numpy("best")[0]) == BEST
        assert result.as_numpy("note") is None
        inputs[1].set_data_from_numpy(np.array([b"{"], object))
        with pytest.raises(tritonclient.grpc.InferenceServerException, match="input 'documents'"):
            client.infer("rank", inputs)


async def test_tercets_client_takes_plain_values(server):
    async with tercet.connect(server.url) as client:
        outputs = await client.infer("rank", {"query": "cat", "documents": DOCUMENTS, "top": 1})
        assert outputs["scores"].tolist() == [2]
        outputs = await client.infer("scalars", {"text": "a", "scale": 2, "tags": []})
        assert json.loads(outputs["output"][0])["scale"] == 2
        assert (await client.infer("picture", {"image": JPEG + b"\0"}))["output"][0] == JPEG + b"\0"


def test_an_ensemble_has_the_types_of_its_steps(server):
    assert generate(server, "pipeline", {"q": "cat", "docs": DOCUMENTS}).json == {"hits": BEST}


def test_a_plain_function_calls_another_model(server):
    assert generate(server, "caller", {"query": "a", "texts": ["b", "aa", "a"]}).json == [1, 2]
    assert generate(server, "caller", {"query": "a", "texts": []}).json == []


def run(*words):
    done = subprocess.run([*TERCET, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_tercet_infer(server, tmp_path):
    (file := tmp_path / "documents.json").write_text(json.dumps(DOCUMENTS))
    shown = run("infer", "rank", "query=cat", f"documents@{file}", "--json", f"--url={server.url}")
    assert json.loads(shown) == {"best": BEST, "scores": [2, 1]}


@pytest.fixture
def infer(server, capsys):
    def call(*words):
        assert command.main([*words, f"--url={server.url}"]) == 0
        return capsys.readouterr().out

    return call


def test_tercet_infer_takes_any_plain_value(infer, tmp_path):
    (file := tmp_path / "a.json").write_bytes(b"\xef\xbb\xbf[[1], [2, 3]]")
    words = ['language="null"', 'stop:=["a", "b"]', f"rows@{file}", f"text@{file}", f"file@{file}"]
    shown = json.loads(infer("options", *words, "ids=1,2", "--json"))
    expected = {"language": '"null"', "stop": ["a", "b"], "seed": None, "ids": [1, 2]}
    assert shown["given"] == expected | {"rows": [[1], [2, 3]], "text": "[[1], [2, 3]]"}
    assert base64.b64decode(shown["file"]) == file.read_bytes()
    np.save(file := tmp_path / "a.npy", np.eye(2))
    assert '"rows":[[1.0,0.0],[0.0,1.0]]' in infer("options", f"rows@{file}")


def test_tercet_infer_says_what_a_plain_model_takes(infer):
    assert "example: tercet infer rank query=hello documents@FILE.json\n" in infer("rank")
    assert "input  image BYTES [1], file\n" in infer("files")
    assert "input  rows BYTES [1], JSON, optional\n" in infer("options")


@pytest.mark.parametrize(("model", "scheme"), [("rank", "grpc"), ("pipeline", "http")])
def test_tercet_stress_draws_what_the_model_takes(server, model, scheme, tmp_path):
    url, metrics = (
        f"{s}://127.0.0.1:{server.ports[p]}" for s, p in [(scheme,) * 2, ("http", "metrics")]
    )
    flags = f"--url={url}", f"--metrics-url={metrics}", f"--model={model}", f"--save-dir={tmp_path}"
    shown = run("stress", *flags, "--duration=1", "--seed=1", "--timeout=60")
    assert ("verified" in shown, "rejected" in shown) == (True, False), shown


def test_a_workers_models(tmp_path):
    async def handler(request, context):
        count = request["parameters"]["count"]
        yield {"tensors": request["tensors"], "parameters": {"as_parameter": count}}

    with serve_remotely(write_plain(tmp_path, "rank")) as front, program(front) as worker:
        wait_for(lambda: is_ready(front, "rank"))
        assert (
            generate(front, "rank", {"query": "cat", "documents": DOCUMENTS}).json["best"] == BEST
        )
        assert "/v2/models/rank/generate" in front.http.get("/openapi.json").json["paths"]
        worker.register(handler, model="echo")
        worker.start()
        wait_for(lambda: is_ready(front, "echo"))
        body = {"x": [[1, 2], [3, 4]], "y": [1, 0.5], "words": ["a", "b"], "count": 3}
        [event] = generate(front, "echo", body, suffix="_stream").events
        assert event.items() >= (body | {"x": [1, 2, 3, 4], "as_parameter": 3}).items()

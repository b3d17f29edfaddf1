"""Models with plain types, and the forms that browsers and `curl -F` send."""

from pathlib import Path

import httpx2

from tests.support.repos import tensor, write_model

MODELS = Path(__file__).with_name("plain_models")
DOCUMENTS = [{"id": 1, "text": "a cat"}, {"id": 2, "text": "cat, cat"}, {"id": 3, "text": "dog"}]
PIPELINE = (
    'platform: "ensemble"\n'
    + tensor("input", "q", "STRING", 1)
    + tensor("input", "docs", "STRING", 1)
    + tensor("output", "hits", "STRING", 1)
    + """
ensemble_scheduling {
  step { model_name: "rank" model_version: -1
    input_map { key: "query" value: "q" } input_map { key: "documents" value: "docs" }
    output_map { key: "best" value: "two" } }
  step { model_name: "rank" model_version: -1
    input_map { key: "query" value: "q" } input_map { key: "documents" value: "two" }
    output_map { key: "best" value: "hits" } }
}
"""
)


def write_plain(root, *names):
    """Write the named models, or else all of them and an ensemble."""
    for name in names or [file.stem for file in MODELS.glob("*.py")]:
        write_model(root, name, code=(MODELS / f"{name}.py").read_text())
    if not names:
        write_model(root, "pipeline", PIPELINE)
    return root


def form(files=(), **fields):
    """Return the body and the headers. `files` has pairs of a name and its bytes."""
    parts = [(name, (None, str(value))) for name, value in fields.items()]
    parts += [(name, ("file.bin", data)) for name, data in files]
    request = httpx2.Request("POST", "http://127.0.0.1", files=parts)
    return request.read(), {"Content-Type": request.headers["Content-Type"]}

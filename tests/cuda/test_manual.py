"""The models in the CUDA guide run as written."""

import re
from pathlib import Path

from tercet import cuda
from tests.support.server import serve

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "guides/cuda.md").read_text()


def test_the_examples(gpu, tmp_path):
    for text, path in re.findall(r"```\w+\n((?:#|//) (kernels/\S+)\n.*?)```", PAGE, re.DOTALL):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    with serve(tmp_path / "kernels", env=gpu) as server:

        def generate(model, **body):
            return server.http.infer(model, body, route="generate")

        assert generate("scale", x=list(range(257))).json["y"] == [n / 2 for n in range(257)]
        assert generate("collatz", starts=[1, 6, 27]).json["output"] == [0, 8, 111]
        assert generate("collatz", starts=[0], deadline_ms=200).status == 504
        server.wait_live(0)
        server.process.terminate()
        assert server.process.wait() == 0
        assert "PyCUDA" not in server.output  # It complains at exit of a context left pushed.


def test_every_public_name_is_documented():
    reference = (DOCS / "reference/python-api.md").read_text()
    [section] = re.findall(r"^## CUDA\n(.*?)^## ", reference, re.DOTALL | re.MULTILINE)
    assert all(re.search(rf"`(await )?{name}\b", section) for name in cuda.__all__)

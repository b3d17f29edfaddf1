"""The models in the CUDA guide run as written."""

import re
from pathlib import Path

from tercet import cuda
from tests.support.server import serve

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "guides/cuda.md").read_text()


def test_the_examples(gpu, tmp_path):
    files = re.findall(r"```\w+\n((?:#|//) kernels/scale/(\S+)\n.*?)```", PAGE, re.DOTALL)
    # The guide launches one kernel in two ways, and each way leaves out the other's file.
    for model, unused in (("declared", "1/launch.py"), ("launched", "config.pbtxt")):
        (tmp_path / model / "1").mkdir(parents=True)
        for text, path in files:
            if path != unused:
                (tmp_path / model / path).write_text(text)
    with serve(tmp_path, env=gpu) as server:
        for model, output in (("declared", "y"), ("launched", "output")):
            answer = server.http.infer(model, {"x": list(range(257))}, route="generate")
            assert answer.json[output] == [n / 2 for n in range(257)]
        server.wait_live(0)
        server.process.terminate()
        assert server.process.wait() == 0
        assert "PyCUDA" not in server.output  # It complains at exit of a context left pushed.


def test_every_public_name_is_documented():
    reference = (DOCS / "reference/python-api.md").read_text()
    [section] = re.findall(r"^## CUDA\n(.*?)^## ", reference, re.DOTALL | re.MULTILINE)
    assert all(re.search(rf"`(await )?{name}\b", section) for name in cuda.__all__)

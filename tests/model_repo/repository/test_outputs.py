"""In poll mode, what a model's subprocesses and compiled code write is no change."""

from tests.support.http import probe_body
from tests.support.repos import X_TO_Y, write_identity, write_model
from tests.support.server import serve, wait_for

CODE = """
import ctypes, os, subprocess, uuid

HERE, libc = os.path.dirname(__file__), ctypes.CDLL(None)

async def infer(x):
    script = "mkdir -p out; seq 500 > out/$$.txt; seq 9 > last.txt; seq 9 >> all.txt"
    subprocess.run(script, shell=True, cwd=HERE, check=True)
    file = libc.creat(f"{HERE}/{uuid.uuid4()}.bin".encode(), 0o644)
    libc.write(file, b"compiled", 8)
    libc.close(file)
    return x + %d
"""


def test_only_what_others_write_reloads_the_model(tmp_path):
    def amount():
        return server.http.infer("m", probe_body(x=[0])).data()[0]

    def loads_by_now(marker):
        # A reload of `m` would begin before that of a model that is written later.
        write_identity(tmp_path, marker)
        wait_for(lambda: f"loaded model '{marker}'" in server.output)
        return server.output.count(" loading model 'm'")

    folder = write_model(tmp_path, "m", X_TO_Y, CODE % 1)
    with serve(tmp_path, "--model-control-mode=poll", "--repository-poll-secs=0.05") as server:
        assert [amount() for _ in range(3)] == [1, 1, 1]
        assert loads_by_now("first") == 1
        (folder / "model.py").write_text(CODE % 2)
        wait_for(lambda: amount() == 2)  # The folder is never still meanwhile.
        assert amount() == 2
        assert loads_by_now("second") == 2
        (folder / "adapter.bin").write_bytes(bytes(1 << 20))
        wait_for(lambda: "has a change in '1/adapter.bin'" in server.output)

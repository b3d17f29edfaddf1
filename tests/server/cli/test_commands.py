"""The first hour at the shell: `--help`, `tercet init` and `tercet infer`."""

import io
import json
import re
import shlex
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from tercet.server.cli import main as cli
from tests.support.server import TERCET, wait_for
from tests.support.shared_server import server as server


@pytest.fixture
def tercet(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def tercet(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tercet", *words])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, "".join(capsys.readouterr())

    return tercet


@pytest.fixture
def infer(tercet, server):
    return lambda *words: tercet("infer", f"--url={server.url}", *words)


def test_every_help_has_an_example_that_uses_its_own_flags(tercet, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    _, overview = tercet("--help")
    assert "example: tercet " in overview
    commands = re.search(r"{(.*?)}", overview)[1].split(",")
    assert {"serve", "check", "init", "infer"} < set(commands)
    for command in commands:
        status, text = tercet(command, "--help")
        about, *examples = re.split(r"^examples?:", text, flags=re.MULTILINE)
        assert status == 0
        assert f"tercet {command} " in "".join(examples), command
        for line in re.findall(rf"tercet {command} [^&;|\n]*", "".join(examples)):
            assert set(re.findall(r" (--[\w-]+)", line)) <= set(re.findall(r"--[\w-]+", about))


def test_what_init_writes_passes_its_tests_and_mypy(tercet, tmp_path):
    """In a fresh folder, with nothing configured: an editor sees what mypy sees."""
    assert tercet("init", "hello")[0] == tercet("init", "hi.there", "--triton")[0] == 0
    model = tmp_path / "models/hi.there/1/model.py"
    (tmp_path / "wrong.py").write_text(model.read_text().replace("as_numpy", "to_numpy"))
    # This only spares mypy the server's code, which no model uses.
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-tercet.server.*]\nfollow_imports = skip\n")
    with subprocess.Popen(
        [sys.executable, "-m", "mypy", "--strict", model, "wrong.py"],
        stdout=subprocess.PIPE,
        text=True,
    ) as mypy:
        command = [sys.executable, "-m", "pytest", "-q", "-W", "error"]
        tests = subprocess.run(command, capture_output=True, text=True)
        complaints = mypy.stdout.read()
    assert "6 passed" in tests.stdout, tests.stdout + tests.stderr
    [complaint] = re.findall(r".*error:.*", complaints)
    assert re.match(r'wrong.py:\d+: error: .*"Tensor.* has no attribute "to_numpy"', complaint)


@pytest.mark.parametrize(("name", "flags"), [("hello", []), ("hi.there", ["--triton"])])
def test_the_call_that_init_suggests(tercet, infer, name, flags):
    _, said = tercet("init", name, *flags)
    words = shlex.split(re.search(r"call it: +tercet infer (.*)", said)[1])
    assert infer(*words) == (0, "y FP32 [1,2]: [[0.25, 0.75]]\n")
    assert infer(name, "x=0") == (1, "error: a row of x sums to zero\n")


def test_init_writes_over_nothing(tercet, tmp_path):
    (tmp_path / "models/mine").mkdir(parents=True)
    (tmp_path / "models/mine/config.pbtxt").write_text("mine")
    assert tercet("init", "mine") == (1, "error: cannot create models/mine: File exists\n")
    for name in ("../up", ".hidden", "a b", "", "stats"):
        status, said = tercet("init", name)
        assert (status, repr(name) in said) == (2, True)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["INPUT0=a=b, [c]"], ["a=b, [c]"]),
        (["INPUT0=é", "INPUT0="], ["é", ""]),
        (['INPUT0:=["a", "b\\u0000"]'], ["a", "b\0"]),
        (["INPUT0@notes.txt"], ["one\ntwo\n"]),
        (["INPUT0@words.npy"], ["a", "é"]),
        (["INPUT1=1,-2"], [[1], [-2]]),
        (["INPUT1@whole.npy"], [[1], [2]]),
        (["INPUT1@-"], [[7]]),
        (["INPUT2=0.5"], [[0.5]]),
        (["INPUT2=1,2", "INPUT2=3,Infinity"], [[1, 2], [3, np.inf]]),
        (["INPUT2@windows.json"], [[1], [2]]),
        (["INPUT2@fortran.npy"], [[1, 2], [3, 4]]),
        (["INPUT3=true"], [True]),
    ],
)
def test_inputs(infer, tmp_path, monkeypatch, words, expected):
    (tmp_path / "notes.txt").write_text("one\ntwo\n")
    (tmp_path / "windows.json").write_bytes(b"\xef\xbb\xbf[[1],\r\n [2]]\r\n")
    np.save("words.npy", ["a", "é"])
    np.save("whole.npy", [1.0, 2.0])
    np.save("fortran.npy", np.array([[1, 2], [3, 4]], ">f8", order="F"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"7\n")))
    output = f"OUTPUT{words[0][5]}"
    status, said = infer("same", *words, "--json", f"--output={output}")
    assert (status, json.loads(said)) == (0, {output: expected})


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("INPUT1=300", "input 'INPUT1': element 0 is 300, which does not fit INT8"),
        ("INPUT1=1.5", "element 0 is 1.5"),
        ("INPUT2=1e999", "does not fit FP16"),
        ("INPUT1=[[1],[2,3]]", "its lists differ in length"),
        ("INPUT1=one", "not JSON"),
        ("INPUT1=@half.npy", "write NAME@FILE"),
        ("INPUT1@half.npy", "half.npy: it holds 0.5, which does not fit INT8"),
        ("INPUT0@half.npy", "it holds float64, and the model takes BYTES"),
        ("INPUT1@cut.npy", "cut.npy: "),
        ("INPUT1@pickle.npy", "allow_pickle"),
        ("INPUT1@absent", "absent: No such file"),
        ("INPUT9=1", "they are INPUT0, INPUT1, INPUT2, INPUT3"),
    ],
)
def test_a_wrong_input_is_named(infer, tmp_path, word, cause):
    np.save("half.npy", [0.5])
    np.save("pickle.npy", np.array([{}]))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "half.npy").read_bytes()[:-1])
    status, said = infer("same", word)
    assert status == 2
    assert cause in said


def test_what_is_printed(infer, tmp_path):
    assert infer("count", "x=2") == (0, "y FP32 [1]: [0.]\ny FP32 [1]: [1.]\n")
    (tmp_path / "blob").write_bytes(b"\xff" * 1000)
    _, said = infer("same", "INPUT0=\x1b[2J", "INPUT0@blob", "--output=OUTPUT0")
    assert r"'\x1b[2J'" in said
    assert "... (1000 bytes)" in said
    _, usage = infer("embed")
    assert "input  text BYTES [-1]" in usage
    status, said = infer(*shlex.split(usage.partition("example: tercet infer")[2]))
    assert (status, said.splitlines()[0], ", ...," in said) == (0, "embedding FP32 [1,384]:", True)


def test_failures(infer, tercet):
    status, said = infer("native", "x=1", "--parameter=native=hold", "--parameter=deadline_ms=1")
    assert (status, "Deadline exceeded" in said) == (1, True)
    assert "version 2 is not found" in infer("native", "x=1", "--model-version=2")[1]
    status, said = infer("hello", "x=1", "--header=Content-Length:1")
    assert (status, "Content-Length is set by the client" in said) == (2, True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, said = tercet("infer", "m", f"--url=127.0.0.1:{closed.getsockname()[1]}")
    assert (status, "hint: start `tercet serve`" in said) == (1, True)


def test_a_closed_pipe_ends_it_quietly(server, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*TERCET, "infer", "hello", f"--url={server.url}"], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_ctrl_c_cancels_the_request(server):
    server.wait_live(0)
    started = len(server.events("start", "", "native"))
    words = ["infer", "native", "x=1", "--parameter=native=hold", f"--url={server.url}"]
    cancelled = len(server.events("cancelled", "", "native"))
    with subprocess.Popen([*TERCET, *words], stderr=subprocess.PIPE) as process:
        wait_for(lambda: len(server.events("start", "", "native")) > started)
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    assert wait_for(lambda: len(server.events("cancelled", "", "native")) > cancelled)

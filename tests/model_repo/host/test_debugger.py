"""`breakpoint()` in a model, with the server on a real terminal."""

import os
import re
import select
import subprocess
from contextlib import contextmanager, suppress

import pytest

from tests.support.hosts import hosts_of
from tests.support.http import Client, probe_body
from tests.support.repos import X_TO_Y, write_model
from tests.support.server import FREE_PORTS, PATIENCE, TERCET, serve, wait_for

NATIVE = """
    import trio

    async def infer(x):
        factor = 2
        breakpoint()
        await trio.sleep(0.01)
        y = x * factor
        return {"y": y}
"""
TRITON = """
    import pdb
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            x = pb_utils.get_input_tensor_by_name(requests[0], "x").as_numpy()
            print("arrived", x[0])
            pdb.set_trace()
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)])]
"""
PLAIN = """
    def infer(x):
        breakpoint()
        y = x + 1
        return {"y": y}
"""
PROMPT = r"\(Pdb \w+\) "


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor, self.process = descriptor, process
        self.text, self.position = "", 0

    def read(self):
        with suppress(OSError):  # The last writer has gone.
            while select.select([self.descriptor], [], [], 0)[0]:
                self.text += os.read(self.descriptor, 65536).decode(errors="replace")
        return self.text

    def expect(self, pattern):
        """Return what comes up to the next match."""
        found = wait_for(lambda: re.compile(pattern).search(self.read(), self.position), pattern)
        start, self.position = self.position, found.end()
        return self.text[start : self.position]

    def type(self, text):
        os.write(self.descriptor, text.encode())

    def command(self, line):
        self.type(f"{line}\n")
        return self.expect(PROMPT)


@contextmanager
def on_terminal(root, *launcher):
    ours, theirs = os.openpty()
    command = ["setsid", "--ctty", *launcher, *TERCET, "serve", root, *FREE_PORTS]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    terminal = Terminal(ours, process)
    try:
        port = re.search(r"HTTP on \S+:(\d+)", terminal.expect("tercet: ready"))[1]
        terminal.http = Client(int(port))
        yield terminal
    finally:
        process.terminate()
        process.wait()
        print(terminal.read())
        os.close(ours)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_model(root, "native", X_TO_Y, NATIVE)
    write_model(root, "plain", X_TO_Y, PLAIN)
    write_model(root, "triton", X_TO_Y + "instance_group { count: 2 }", TRITON)
    return root


@pytest.fixture(scope="module")
def terminal(root):
    with on_terminal(root) as terminal:
        yield terminal


def test_one_can_look_step_and_change_a_value(terminal):
    pending = terminal.http.start("native", probe_body(x=[21]))
    assert "model.py(" in terminal.expect(PROMPT)
    assert terminal.http.get("/v2/health/ready").status == 200
    assert "42.0" in terminal.command("p float(x[0] * factor)")
    assert terminal.command("where").count(".py(") == 1
    assert "-> y = x * factor" in terminal.command("until 8")
    terminal.command("factor = 3")
    assert '-> return {"y": y}' in terminal.command("next")
    terminal.type("continue\n")
    assert pending.answer().data() == [63]


def test_a_caller_may_leave_while_its_plain_function_is_at_the_prompt(terminal):
    pending = terminal.http.start("plain", probe_body(x=[4]))
    terminal.expect(PROMPT)
    pending.hang_up()
    pending = terminal.http.start("plain", probe_body(x=[6]))
    assert "104" in terminal.command("p int(x[0]) + 100")
    terminal.command("continue")
    assert "106" in terminal.command("p int(x[0]) + 100")
    terminal.type("continue\n")
    assert pending.answer().data() == [7]


@pytest.mark.parametrize("step", ["next", "step"])
def test_a_step_past_the_end_of_the_call_continues(terminal, step):
    pending = terminal.http.start("native", probe_body())
    terminal.expect(PROMPT)
    terminal.command("until 9")
    answered = [pending.connection.sock]
    while True:
        terminal.type(f"{step}\n")
        wait_for(
            lambda: (
                re.search(PROMPT, terminal.read()[terminal.position :])
                or select.select(answered, [], [], 0)[0]
            )
        )
        if select.select(answered, [], [], 0)[0]:
            break
        assert "model.py(9)" in terminal.expect(PROMPT)
    assert pending.answer().data() == [2]


@pytest.mark.parametrize("keys", ["quit\n", "\x04"])
def test_quitting_fails_only_that_request(terminal, keys):
    pending = terminal.http.start("native", probe_body())
    terminal.expect(PROMPT)
    terminal.type(keys)
    assert "BdbQuit" in pending.answer().error
    pending = terminal.http.start("native", probe_body())
    terminal.expect(PROMPT)
    terminal.type("c\n")
    assert pending.answer().data() == [2]
    assert "replacing instance" not in terminal.read()


def test_instances_take_turns_and_one_that_dies_gives_up_its_turn(terminal):
    first = terminal.http.start("triton", probe_body(x=[1]))
    name = re.search(r"Pdb (\w+)", terminal.expect(PROMPT))[1]
    second = terminal.http.start("triton", probe_body(x=[2]))
    wait_for(lambda: "arrived 2.0" in terminal.read())
    assert "101" in terminal.command("p int(x[0]) + 100")
    [host] = [host for host in hosts_of(terminal.process) if host.cmdline()[-1].endswith(name)]
    host.kill()
    assert first.answer().status != 200
    while name in terminal.expect(PROMPT).rpartition("(Pdb")[2]:
        pass
    assert "102" in terminal.command("p int(x[0]) + 100")
    terminal.type("c\n")
    assert second.answer().data() == [2]


def test_ctrl_c_at_a_prompt_finishes_the_requests_and_stops_the_server(root):
    with on_terminal(root) as terminal:
        pending = [terminal.http.start("triton", probe_body(x=[n])) for n in (1, 2)]
        terminal.expect(PROMPT)
        wait_for(lambda: terminal.read().count("arrived") == 2)
        terminal.type("\x03")
        assert [request.answer().data() for request in pending] == [[1], [2]]
        assert terminal.process.wait(PATIENCE) == 0


def test_a_server_in_the_background_leaves_the_terminal_to_the_shell(root):
    script = 'set -m; "$@" & trap "kill $!; wait" TERM; wait'
    with on_terminal(root, "bash", "-c", script, "bash") as terminal:
        assert terminal.http.infer("native", probe_body()).data() == [2]
        terminal.expect("passing a breakpoint")


def test_with_no_terminal_a_breakpoint_is_passed_with_one_warning(root):
    with serve(root, command=("sh", "-c", 'exec "$@" </dev/null', "sh", *TERCET)) as server:
        for _ in range(2):
            assert server.http.infer("native", probe_body()).data() == [2]
        assert server.output.count("model.py:6: passing a breakpoint") == 1

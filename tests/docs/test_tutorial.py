"""Follow docs/tutorial.md from top to bottom in an empty folder, as a reader would."""

import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support.server import PATIENCE, TERCET, serve, wait_for

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
PROGRAMS = {
    "tercet": TERCET,
    "python": (sys.executable, "-W", "error"),
    "pytest": (sys.executable, "-m", "pytest", "-W", "error"),
}


def run(command, shown, server, folder):
    """Run a command of the second terminal, and return the lines that it printed."""
    program, *words = shlex.split(command)
    if program == "curl":  # A bare machine may have no curl.
        _, url, _, body = words
        answer = server.http.send(
            "POST", url.removeprefix("localhost:8000"), body.encode()
        ).answer()
        return answer.body.decode().splitlines()
    if program == "tercet":
        words.append(f"--url=localhost:{server.ports['http']}")
    with subprocess.Popen(
        [*PROGRAMS[program], *words],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        if shown[-1] != "^C":
            return process.communicate(timeout=PATIENCE)[0].splitlines()
        lines = [process.stdout.readline().rstrip() for _ in shown[:-1]]
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=PATIENCE)[0]
        return [*lines, "^C"]


def check(command, shown, server, folder):
    printed = run(command, shown, server, folder)
    if command.startswith("pytest"):
        assert printed[-1].startswith(f"{shown[0]} in "), printed
    elif command == "python crowd.py":
        assert sorted(printed) == sorted(shown)
        # On a busy machine the four requests may miss each other's delay, and make two batches.
        assert server.metric("nv_inference_exec_count", model="next_word") < len(shown)
    else:
        assert printed == shown
    if "^C" in shown:
        wait_for(lambda: server.output.count("story: stopped") == 2)
        assert server.metric("tercet_request_outcomes", model="story", cause="client_left") == 1
        server.wait_live(0)


def test_the_tutorial(tmp_path):
    server, commands = None, []
    with ExitStack() as first_terminal:
        for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
            if language == "sh":
                assert block == "tercet serve --model-repository=models\n"
                first_terminal.close()
                server = first_terminal.enter_context(serve(tmp_path / "models"))
            elif language == "console":
                for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                    command, *shown = step.splitlines()
                    check(command, shown, server, tmp_path)
                    commands.append(command)
            else:
                path = tmp_path / re.match(r"# (\S+)\n", block)[1]
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(
                    block.replace(":8000", f":{server.ports['http']}") if server else block
                )
    assert commands[-1] == "pytest -q"

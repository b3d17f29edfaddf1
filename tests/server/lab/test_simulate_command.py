"""`tercet simulate` as its user meets it: the manual's examples, plug-ins, and mistakes."""

import csv
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tercet.model_repo.ipc.problems import LoadError
from tercet.server.cli import simulate as command
from tercet.server.lab.simulate.setup import load_setup
from tests.support import repos
from tests.support.server import TERCET

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/explanation/simulator.md").read_text()
SMALL = """format = 1
duration_s = 1

[[models]]
name = "m"
service_ms = 20

[[callers]]
model = "m"
rate = 90
patience_ms = 100
"""


@pytest.fixture
def simulate(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("s.toml").write_text(SMALL)

    def simulate(*arguments):
        try:
            status = command.main(list(arguments))
        except SystemExit as error:
            status = error.code
        return status, *capfd.readouterr()

    return simulate


def test_the_built_in_scenarios_log_is_clean(tmp_path):
    with (tmp_path / "log").open("w") as log:
        subprocess.run([*TERCET, "simulate", "--seed", "1", "--json"], stdout=log, check=True)
    assert "no violation" in subprocess.check_output([*TERCET, "trace", log.name], text=True)


def test_the_table_has_the_four_policies(simulate):
    status, out, err = simulate("s.toml")
    assert (status, err) == (0, "")
    assert re.findall(r"1x +(\w+)", out) == ["none", "checked", "structured", "enforced"]


def test_runs_are_consecutive_seeds(simulate):
    flags = ("s.toml", "--csv", "--policy=checked")
    rows = simulate(*flags, "--seed=4", "--runs=2")[1].splitlines()
    assert rows[2] == simulate(*flags, "--seed=5")[1].splitlines()[1]
    assert [row["seed"] for row in csv.DictReader(rows)] == ["4", "5"]


@pytest.mark.parametrize("load", ["1", "0.01,1"])
def test_plots(simulate, load):
    Path("$a^$.toml").write_text(SMALL)
    assert simulate("$a^$.toml", "--load", load, "--plot=p.svg")[0] == 0
    drawn = Path("p.svg").read_text()
    for text in ("Goodput", "Wasted work", "Cancel latency", "Peak memory", "enforced", "$a^$"):
        assert re.search(f"<text[^>]*>{re.escape(text)}", drawn)


def test_the_manuals_scenario(simulate):
    [text] = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
    Path("chat.toml").write_text(re.sub(r"duration_s = \d+", "duration_s = 2", text))
    status, out, err = simulate("chat.toml")
    assert (status, err) == (0, "")
    assert "structured" in out


def test_the_studys_and_the_benchmarks_scenarios_load():
    for path in ("docs/studies/overload.toml", "tests/benchmarks/reality.toml"):
        assert "pipeline" in load_setup(ROOT / path).specs


def test_plug_ins_that_mirror_built_ins_give_their_histories(simulate):
    Path("p.py").write_text(
        "from tercet import Moment\n"
        "class Checked:\n"
        "    def stops(self, moment, request, now): return moment != Moment.LEFT\n"
        "class Adaptive:\n"
        "    def arrange(self, waiting, now):\n"
        "        return list(waiting)[:: -1 if now - [*waiting][0].admitted_at > 0.05 else 1]\n"
    )
    own = simulate("s.toml", "--json", "--policy=p.py:Checked", "--queue-order=p.py:Adaptive")
    assert own == simulate("s.toml", "--json", "--policy=checked", "--queue-order=adaptive")
    assert own != simulate("s.toml", "--json", "--policy=checked")


@pytest.mark.parametrize(
    ("flag", "body", "expected"),
    [
        ("--policy", "def stops(self, *_): return 1 / 0", "p.py:2: P failed: ZeroDivisionError"),
        ("--policy", "def stops(self, *_): pass", "must return True, False or AskAgain; got None"),
        ("--policy", "def stops(self): return True", "p.py:2: `P.stops` has the wrong parameters"),
        ("--policy", "async def stops(self, *_): return True", "`P.stops` cannot be async"),
        ("--policy", "def stops(self, *_): return AskAgain(0.05)", "`now + 0.05`; got 0.05"),
        ("--policy", "def stops(self, *_): return AskAgain(time.time())", "the clock of `now`"),
        ("--queue-order", "def arrange(waiting, now): pass", "def arrange(self, waiting, now)"),
        ("--queue-order", "def arrange(self, *_): pass", "must return the requests; got None"),
        ("--queue-order", "def arrange(self, w, _): w.sort()", "read-only, and has no `sort`"),
        ("--policy", "def stops(", "SyntaxError"),
        ("--policy", "stops = __init__ = lambda self, size, *_: 0", "'size'"),
        ("--policy", "pass", "p.py: there is no class 'P' with a method `stops`"),
        ("--queue-order", "def arrange(self, *_): return []", "must give every waiting request"),
        ("--queue-order", "def arrange(self, *_): return [7]", "one that is not waiting"),
        ("--queue-order", "def arrange(self, *_): yield {}[1]", "p.py:2: P failed: KeyError"),
    ],
)
def test_a_broken_plug_in(simulate, flag, body, expected):
    Path("p.py").write_text(f"class P:\n    {body}\nimport time\nfrom tercet import AskAgain\n")
    status, out, err = simulate("s.toml", flag, "p.py:P")
    assert (status, out) == (1, "")
    assert expected in err


def test_an_order_may_index_and_slice_the_queue(simulate):
    def history(order):
        Path("p.py").write_text(f"class P:\n    arrange = lambda self, w, now: {order}\n")
        status, out, _ = simulate("s.toml", "--json", "--queue-order", "p.py:P")
        assert status == 0
        return out

    assert history("[w[-1], *w[-2::-1]]") == history("reversed(w)") != history("iter(w)")


def test_a_log_is_replayed_from_standard_input(simulate):
    log = simulate("s.toml", "--json")[1]
    Path("e.jsonl").write_text(log)
    flags = ["--csv", "--policy=none"]
    piped = subprocess.check_output([*TERCET, "simulate", "-", *flags], input=log, text=True)
    assert piped.splitlines() == simulate("e.jsonl", *flags)[1].splitlines()
    with pytest.raises(LoadError, match="this is an event log"):
        load_setup(Path("e.jsonl"))


FAULT = 'patience_ms = 100\n[[faults]]\nmodel = "m"\n'
ENSEMBLE = 'model = "e"\nrate = 1\n[[ensembles]]\nname = "e"\nsteps = '
CALLERS = 'model = "m"\nrate = 90\npatience_ms = 100'


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("format = 1", "", "s.toml: the scenario has no `format`"),
        ("format = 1", "format = 2\nnew = 1", "s.toml:1: this release reads format 1; got 2"),
        ("rate = 90", "rate 90", "at line 10"),
        ("rate = 90", "", "s.toml:8: callers: missing `rate`"),
        ("patience_ms", "patience", ":11: callers.patience: unknown key\nhint: did you mean pat"),
        ("[[models]]", "[[model]]", ":4: model: unknown key\nhint: did you mean models?"),
        ("[[models]]", "[models]", ":4: models: expected `array`, got `table`"),
        ("= 20", "= -1", ":6: models.service_ms: expected `float` >= 0"),
        ("= 20", "= nan", ":6: models.service_ms: expected `float` >= 0"),
        ("= 20", "= inf", ":6: models.service_ms: expected `float` <= 3600000"),
        ("= 20", '= "20ms"', ":6: models.service_ms: expected `float | table`, got `str`"),
        ("= 20", '= { kind = "log_normal" }', "did you mean lognormal?"),
        ("= 20", '= { kind = "exponential", men = 1 }', "did you mean mean?"),
        ("= 20", '= { kind = "uniform", low = 2, high = 1 }', "`low` is above `high`"),
        ("= 20", '= 20\nheeds = "cancels"', ":7: models.heeds: unknown value 'cancels'"),
        ("= 20", "= 20\ninstances = 0", ":7: models.instances: expected `int` >= 1"),
        ("= 20", "= 20\ninstances = 999\nconcurrency = 999", "may be at most 16384"),
        ("= 20", "= 20\nmax_queue_delay_ms = 5", "needs a `max_batch_size`"),
        ("= 20", '= 20\n[[models]]\nname = "m"\nservice_ms = 1', ":8: the name 'm' is used twice"),
        ("duration_s = 1", "duration_s = 80000", ":10: a run may have 1,000,000 requests"),
        ('model = "m"', 'model = "mm"', ":9: there is no model 'mm'\nhint: did you mean m?"),
        ('name = "m"', 'name = "\\u001b[2J"', "'\\x1b[2J' is not printable"),
        ("patience_ms = 100", '"\\u001b[2J" = 1', "callers.\\x1b[2J: unknown key"),
        ("patience_ms = 100", "sends_deadline = true", "needs `patience_ms`"),
        ("patience_ms = 100", "from_s = 5", "start after `duration_s`"),
        ("patience_ms = 100", FAULT + 'kind = "crush"', ":14: faults.kind: unknown value"),
        ("patience_ms = 100", FAULT + 'kind = "crash"\nat_s = 9', "comes after `duration_s`"),
        ("patience_ms = 100", FAULT + 'kind = "crash"\nat_s = 0\ninstance = 1', "0 to 0"),
        ("= 20", '= 20\ncalls = ["m"]', "models form a cycle: m -> m"),
        ("= 20", '= 20\ncalls = ["x"]', "there is no model 'x'"),
        ("= 20", "= 20\nmax_sequences = 1\nmax_queue_size = 1", "so no `max_queue_size`"),
        (CALLERS, ENSEMBLE + '["m", "e"]', ":13: ensembles form a cycle: e -> e"),
        (CALLERS, ENSEMBLE + '[\n  "m",\n  ["m", "x"],\n]', ":13: there is no model 'x'"),
        ("duration_s", 'repository = "gone"\nduration_s', ":2: cannot read the repository"),
    ],
)
def test_a_mistake_in_a_scenario(simulate, old, new, expected):
    Path("s.toml").write_text(SMALL.replace(old, new))
    status, out, err = simulate("s.toml", "--json")
    assert (status, out) == (1, "")
    assert expected in err


def test_streams_that_multiply_are_refused(simulate):
    text = SMALL.replace("= 20", "= 20\nresponses = 1000")
    Path("s.toml").write_text(text.replace(CALLERS, ENSEMBLE + '["m", "m", "m"]'))
    assert "may have 10,000,000 responses" in simulate("s.toml")[2]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("\nmax_batch_siz: 1", "config.pbtxt:2:"),
        (repos.DECOUPLED, "s.toml:5: model 'm' is decoupled, so it needs `responses`"),
        (
            'platform: "ensemble" ensemble_scheduling {' + repos.step("n", "x", "y") + "}",
            "its time",
        ),
    ],
)
def test_a_repository_that_does_not_fit(simulate, config, expected):
    repos.write_model(Path("models"), "m", config, "")
    Path("s.toml").write_text(f'repository = "models"\n{SMALL}')
    assert expected in simulate("s.toml")[2]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("gone.toml", "gone.toml: cannot read the scenario"),
        ("/dev/zero", "at most 256 KiB"),
        ("s.toml --policy structure", "did you mean structured?"),
        ("s.toml --policy gone.py:P", "No such file"),
        ("s.toml --load 1,nan", "expected numbers"),
        ("s.toml --json --runs 2", "one history"),
        ("s.toml --plot p.txt", "must end in .svg"),
        ("s.toml --plot gone/p.svg", "no folder"),
    ],
)
def test_a_mistake_on_the_command_line(simulate, arguments, expected):
    status, out, err = simulate(*arguments.split())
    assert (status != 0, out) == (True, "")
    assert expected in err


def test_a_plot_without_matplotlib_says_what_to_install(simulate, monkeypatch):
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    assert "pip install '.[lab]'" in simulate("s.toml", "--plot=p.svg")[2]


def test_a_file_saved_on_windows(simulate):
    Path("w.toml").write_text(SMALL, "utf-8-sig", newline="\r\n")
    assert simulate("w.toml", "--json") == simulate("s.toml", "--json")


@pytest.mark.parametrize(("interrupted", "status"), [(True, 130), (False, 141)])
def test_ctrl_c_and_a_closed_pipe_end_it_quietly(interrupted, status):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*TERCET, "simulate", "--json"], **pipes) as process:
        assert b"tercet-events" in process.stdout.readline()
        if interrupted:
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", status)


@pytest.mark.parametrize(("size", "unit"), [(8, "bytes"), (1024, "KiB"), (1 << 20, "MiB")])
def test_peak_memory_is_shown_in_a_unit_that_fits(simulate, size, unit):
    Path("s.toml").write_text(f"{SMALL}input_bytes = {size}")
    flags = ("--policy=structured", "--load=0.5,1", "--plot=p.svg")
    assert re.search(rf"{unit} *\n", simulate("s.toml", *flags)[1])
    panel = Path("p.svg").read_text().split('id="axes_4"')[1]
    ticks = re.findall(r'id="ytick_\d+".*?<text[^>]*>(.*?)<', panel, re.DOTALL)
    assert f"Peak memory ({unit} of" in panel
    assert len(set(ticks)) == len(ticks) > 2


def test_the_manuals_policy_and_order(simulate):
    [code] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    Path("mine.py").write_text(code)
    Path("s.toml").write_text(SMALL.replace("service_ms = 20", "service_ms = 5000"))
    flags = ("--cancel-policy=mine.py:Grace", "--queue-order=mine.py:SmallestFirst", "--csv")
    [row] = csv.DictReader(simulate("s.toml", *flags)[1].splitlines())
    assert row["cancel_max_ms"] == "50.0"

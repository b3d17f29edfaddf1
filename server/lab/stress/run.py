"""Runs `tercet stress`, from reading the server's metadata to the verdict."""

import math
import shlex
import signal
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import trio
from hypothesis.configuration import set_hypothesis_home_dir

from tercet.server.lab.stress import saved
from tercet.server.lab.stress.checks import Outcome
from tercet.server.lab.stress.client import Client, StressError
from tercet.server.lab.stress.judge import Judge
from tercet.server.lab.stress.metrics import MetricsClient, MetricsUnavailable, conventional_url
from tercet.server.lab.stress.options import Options
from tercet.server.lab.stress.player import Player
from tercet.server.lab.stress.process import ServerProcess
from tercet.server.lab.stress.ranges import WIDEST, ranges_for, widen
from tercet.server.lab.stress.report import Screen, counts, describe
from tercet.server.lab.stress.restarts import RestartShrinker
from tercet.server.lab.stress.scenario import LEAVING, Caller, ScenarioSpace, repeated
from tercet.server.lab.stress.search import Finding, Search
from tercet.server.lab.stress.target import discover, make_client

PASSED, FAULT, NO_VERDICT, INTERRUPTED = 0, 1, 2, 130
_RECOVERY = 1  # A server that can be restarted gets only this many seconds to recover.
_SAMPLES = 12  # The probes are chosen from this many requests.


def stress(options: Options, screen: Screen) -> int:
    """Run the test, and return the exit status. Raises `StressError`."""
    replay = saved.load(options.replay) if options.replay else None
    with ExitStack() as resources:
        client, server = resources.enter_context(closing(make_client(options.url))), None
        # Otherwise Hypothesis leaves a folder here.
        set_hypothesis_home_dir(resources.enter_context(tempfile.TemporaryDirectory()))
        resources.callback(set_hypothesis_home_dir, None)
        if options.server_command:
            server = ServerProcess(options.server_command, client, options.model)
            resources.callback(server.close)
            server.on_progress = lambda: screen.progress("waiting for the model at --url")
            server.restart()
            screen.start = time.monotonic()
        return _Run(options, screen, client, server).run(replay)


class _Run:
    def __init__(
        self, options: Options, screen: Screen, client: Client, server: ServerProcess | None
    ) -> None:
        self._server = server
        self._options = options
        self._screen = screen
        self._client = client
        self._given = dict(options.range)
        target = trio.run(discover, client, options.url, options.model)
        ranges = ranges_for(target.interface, self._given, 1)
        interface = target.interface
        self._space = ScenarioSpace(
            interface, ranges, options.sizes, options.ragged, options.callers
        )
        self._player = Player(client, target, options.timeout, self._space.plain(0))
        self._player.on_progress = self._show_progress
        self._judge = Judge(self._player, options.tolerance)
        # Shrinking on one server is quick, and gets the smaller share where restarts will follow.
        in_place = options.shrink_time / 6 if server else options.shrink_time
        recovery = _RECOVERY if server else options.timeout
        self._search = Search(self._judge, options.duration, in_place, recovery)
        self._shrinker: RestartShrinker | None = None
        self._probes: list[Caller] = []
        self._early: Finding | None = None  # This is a fault that was found outside the search.
        self._usual = 0.0  # The plainest request took this many seconds.
        self._interrupted = False

    def run(self, replay: saved.Saved | None) -> int:
        options, target = self._options, self._player.target
        kind = "decoupled model" if target.decoupled else "model"
        plan = f"replaying {options.replay}" if replay else f"seed {options.seed}"
        server = f"{target.server} {target.version}".strip()
        self._screen.say(f"{server} at {options.url.geturl()}, {kind} {target.model!r}, {plan}")
        # Raised just anywhere, KeyboardInterrupt could be lost in one of Hypothesis's callbacks,
        # or leave one of gRPC's locks held. So it is raised when progress is next shown.
        previous = signal.signal(signal.SIGINT, self._on_interrupt)
        try:
            self._explore(replay)
        except* KeyboardInterrupt:
            self._interrupted = True
        finally:
            signal.signal(signal.SIGINT, previous)
        if finding := self._finding():
            self._report(finding)
            return FAULT
        if self._interrupted:
            self._screen.say(f"interrupted after {counts(self._player.outcomes)}")
            return INTERRUPTED
        return self._conclude()

    def _explore(self, replay: saved.Saved | None) -> None:
        player = self._player
        self._early = trio.run(self._open)
        if self._early:
            return
        if replay:
            self._replay(replay)
        else:
            self._choose_ranges()
            if not self._early:
                samples = self._space.samples(_SAMPLES, self._options.seed)
                self._learn(samples, self._options.duration / 4)
            # After a fault, a search makes sense only if the server is still well.
            if not self._early or trio.run(player.is_healthy):
                self._search.run(self._space, self._options.seed)
            else:
                self._early.remark = "the server did not recover, so it could not be shrunk"
        if not self._finding() and (fault := trio.run(player.finish)):
            *history, last = self._judge.history or [()]
            self._early = Finding(last, fault, "the last that was played", tuple(history))
        if self._server and not replay and (finding := self._finding()) and finding.scenario:
            self._server.on_progress = self._show_progress
            seconds = self._options.shrink_time * 5 / 6
            self._shrinker = RestartShrinker(self._judge, finding, self._restart, seconds)
            try:
                self._shrinker.run()
            except StressError as error:
                finding.remark = f"it could not be shrunk across restarts: {error}"

    def _finding(self) -> Finding | None:
        return self._shrinker.finding if self._shrinker else self._search.finding or self._early

    def _learn(self, candidates: list[Caller], seconds: float) -> None:
        if met := trio.run(self._judge.learn, candidates, seconds):
            self._early = Finding(*met, "it may not be the smallest")
        self._probes = list(self._judge.probes)

    def _replay(self, replay: saved.Saved) -> None:
        waiting = [caller for caller in replay.scenario if caller.behavior not in LEAVING]
        self._learn(list(replay.probes) or [self._player.canary, *waiting], self._options.duration)
        self._player.outcomes.clear()
        # The scenario may fail with no history, which is the quickest way to see it.
        scenarios = [replay.scenario] * bool(replay.history) + [*replay.history, replay.scenario]
        end = time.monotonic() + self._options.duration
        for played in repeated(scenarios, 0 if self._early else replay.rounds):
            for scenario in played:
                if fault := trio.run(self._judge.play, scenario):
                    self._early = Finding(
                        scenario, fault, "as saved", tuple(self._judge.history)[:-1]
                    )
                    return
            if time.monotonic() > end:
                break

    def _restart(self) -> None:
        """Start a fresh server, and learn its answers, since its weights may differ."""
        assert self._server is not None
        self._server.restart()
        is_well = trio.run(self._open) is None
        if not is_well or trio.run(self._judge.learn, self._probes, math.inf):
            raise StressError("a fresh server failed a lone request")

    async def _open(self) -> Finding | None:
        """Send the plainest request, and see that the metrics port counts it."""
        player, options = self._player, self._options
        url = options.metrics_url or conventional_url(options.url, self._client.metrics_offset)
        metrics = MetricsClient(url) if url and player.target.is_tercet else None
        before = None
        try:
            before = await metrics.answered() if metrics else None
        except MetricsUnavailable as error:
            self._note_no_metrics(error)
        start = trio.current_time()
        if fault := await player.call((player.canary,)):
            return Finding((player.canary,), fault, "the plainest request")
        self._usual = trio.current_time() - start
        if metrics is None:
            is_tercet = player.target.is_tercet
            player.no_metrics = "give --metrics-url" if is_tercet else "the server is not Tercet"
        elif before is not None:
            try:
                if await metrics.answered() == before:
                    raise MetricsUnavailable(
                        f"{metrics.url} did not count our request, so is another's"
                    )
                player.metrics = metrics
                await player.check_restarts()
            except MetricsUnavailable as error:
                self._note_no_metrics(error)
        return None

    def _note_no_metrics(self, error: MetricsUnavailable) -> None:
        if self._options.metrics_url:
            raise StressError(f"--metrics-url: {error}")
        self._player.no_metrics = f"{error}; give --metrics-url"

    def _choose_ranges(self) -> None:
        given, space = self._given, self._space
        if None in given or set(space.ranges) <= set(given):
            return
        seconds = self._options.duration / 2
        limit, self._early = trio.run(widen, self._player, space, given, seconds, self._usual)
        given[None] = (-limit, limit)
        self._space = replace(space, ranges=ranges_for(space.interface, given, limit))
        narrow = limit < WIDEST and not self._early
        why = ", since larger ones were not answered, or not cheaply" if narrow else ""
        self._screen.say(f"numbers from {-limit} to {limit}{why} (--range)")

    def _on_interrupt(self, *_: object) -> None:
        self._interrupted = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second one ends the process.

    def _show_progress(self) -> None:
        if self._interrupted:
            raise KeyboardInterrupt
        if finding := self._finding():
            self._screen.progress(f"found a fault ({finding.fault.kind}); shrinking it")
        else:
            self._screen.progress(counts(self._player.outcomes))

    def _conclude(self) -> int:
        player, say = self._player, self._screen.say
        say(counts(player.outcomes))
        if player.last_rejection:
            say(f"the last refusal: {player.last_rejection}")
        if player.metrics:
            say(f"nothing was left alive, according to {player.metrics.url}")
        else:
            say(f"NOT CHECKED whether anything was left alive: {player.no_metrics}")
        if not player.outcomes[Outcome.VERIFIED]:
            say("NO VERDICT: there was no response to verify; see --range and --sizes")
            return NO_VERDICT
        if not (player.outcomes[Outcome.LEFT] or player.outcomes[Outcome.EXPIRED]):
            say("NOT CHECKED what a cancel does: no caller left before its answer")
        judge = self._judge
        if judge.random:
            names = ", ".join(map(repr, sorted(judge.random)))
            say(
                f"NOT CHECKED whether the values of {names} are right: lone requests differ in them"
            )
        elif not judge.matched:
            say("NOT CHECKED whether the values are right: no answer could be held to a lone one")
        if judge.judged and judge.matched:
            say(f"{judge.matched} answers matched those that the same requests got alone")
        if judge.unconfirmed:
            say(f"NO VERDICT: an answer differed, and did not do so again: {judge.unconfirmed}")
            return NO_VERDICT
        say(f"PASSED: no fault in {time.monotonic() - self._screen.start:.1f} s")
        return PASSED

    def _report(self, finding: Finding) -> None:
        options, say = self._options, self._screen.say
        say(*describe(finding))
        if options.replay:
            return
        command = ["tercet", "stress", *options.target_flags()]
        say(f"seed {options.seed}: {shlex.join(command + options.search_flags(self._given))}")
        if finding.scenario:
            try:
                folder, fault = options.save_dir, str(finding.fault)
                content = saved.Saved(finding.scenario, finding.history, self._probes)
                path = saved.save(folder, content, options.model, options.seed, fault)
            except OSError as error:
                say(f"cannot save the scenario in {options.save_dir}: {error.strerror}")
            else:
                say(f"replay: {shlex.join([*command, f'--replay={path}'])}")

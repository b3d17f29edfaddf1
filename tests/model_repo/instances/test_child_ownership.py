"""Which of a model's calls a cancel reaches: those made for the request, but for its clean-up."""

import textwrap

import pytest

from tests.support.http import probe_body
from tests.support.repos import DECOUPLED, X_TO_Y, parameter, write_model, write_probe
from tests.support.scripts import run_script, start_script, write_script_model
from tests.support.server import serve, wait_for

# A thread that `initialize` starts, and a pool whose thread an earlier request may have started.
THREADS = """
import concurrent.futures, queue, threading

def work(jobs):
    while True:
        job, *_ = jobs.get()
        job()

def initialize(self, args):
    self.pool, self.jobs = concurrent.futures.ThreadPoolExecutor(1), queue.Queue()
    self.simple_jobs = queue.SimpleQueue()
    for jobs in self.jobs, self.simple_jobs:
        threading.Thread(target=work, args=[jobs], daemon=True).start()

TritonPythonModel.initialize = initialize
"""
NATIVE = """
import trio
import tercet
from journal import note

async def infer(x, context: tercet.Context):
    [name], options = context.request_ids, context.parameters
    try:
        note("start", name)
        if options["wait"]:
            await trio.sleep_forever()
    finally:
        with trio.move_on_after(60, shield=options["shield"]):
            outputs = await context.infer("leaf", {"x": x}, parameters={"leaf": "hold"})
            note("saw", name, value=outputs["y"].tolist())
    return x
"""
ASYNC_UNTIL_CANCELLED = """
while not request.is_cancelled():
    await asyncio.sleep(0.001)
"""
UNTIL_CANCELLED = """
note('start', name)
while not request.is_cancelled():
    time.sleep(0.001)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("owners")
    write_probe(root, "leaf")
    for name, extra in {"sync": "", "async": "", "streams": DECOUPLED}.items():
        folder = write_script_model(root, name, extra, asynchronous=name != "sync")
        with (folder / "model.py").open("a") as file:
            file.write(THREADS)
    write_script_model(root, "impatient", parameter("cancel_grace_ms", 500))
    write_model(root, "native", X_TO_Y, NATIVE)
    with serve(root, f"--event-log={root / 'events'}") as server:
        yield server
        server.wait_live(0)
        server.stop_and_trace(root / "events")


def start(server, model, name, body, **parameters):
    """In `body`, `child()` makes a call that the test must let go, and notes its outcome."""
    script = f"""
        import asyncio, contextlib, threading, time
        name = {name!r}
        def made():
            return call('leaf', name, parameters={{'leaf': 'hold'}})
        def child():
            note('saw', name, value=seen(made().exec()))
        async def async_child():
            note('saw', name, value=seen(await made().async_exec()))
    """
    script = textwrap.dedent(script) + body
    if model == "streams":
        request = {"x": [1], "id": name, "script": script}
        return server.http.start(model, request, route="generate_stream")
    return start_script(server, model, script, name, **parameters)


def until_cancelled(model):
    return UNTIL_CANCELLED if model == "sync" else ASYNC_UNTIL_CANCELLED


def cancels(server, model):
    return server.metric("nv_inference_request_failure", model=model, reason="CANCELED")


def hang_up(server, model, pending):
    before = cancels(server, model)
    pending.hang_up()
    wait_for(lambda: cancels(server, model) > before)


def assert_child_finishes(server, name):
    server.wait_event("start", name, "leaf")
    server.let_go(name)
    assert server.wait_event("saw", name)["value"] == [1]
    assert len(server.events("start", name, "leaf")) == 1
    server.wait_live(0)


@pytest.mark.parametrize(
    ("model", "how"),
    [
        ("sync", "threading.Timer(0, child).start()"),
        ("sync", "self.pool.submit(int).result(); self.pool.submit(child)"),
        ("sync", "self.pool.submit(lambda: threading.Thread(target=child).start())"),
        ("sync", "self.jobs.put((child, request))"),
        ("sync", "self.simple_jobs.put((child, request))"),
        ("sync", "self.jobs.put([lambda: request and child()])"),
        ("sync", "threading.Thread(target=lambda _: child(), args=[request], daemon=True).start()"),
        ("sync", "self.t = threading.Thread(target=lambda: request and child()); self.t.start()"),
        (
            "sync",
            "class Job:\n def run(self): child()\n"
            "job = Job(); job.request = request\n"
            "threading.Thread(target=job.run, daemon=True).start()",
        ),
        ("async", "task = asyncio.create_task(async_child()); await asyncio.sleep(0)"),
        (
            "async",
            "async def run(request): await async_child()\n"
            "self.task = asyncio.create_task(run(request)); await asyncio.sleep(0)",
        ),
        ("sync", "self.jobs.put([child, {'sender': request.get_response_sender()}])"),
        ("async", "await asyncio.to_thread(child)"),
        ("async", "await asyncio.get_running_loop().run_in_executor(self.pool, child)"),
    ],
)
def test_a_call_in_a_thread_that_was_handed_the_request_is_cancelled(server, name, model, how):
    pending = start(server, model, name, how + until_cancelled(model))
    server.wait_event("start", name, "leaf")
    pending.hang_up()
    server.wait_event("cancelled", name, "leaf")
    assert server.wait_event("saw", name)["value"]["code"] == "CANCELLED"
    server.wait_live(0)


def test_a_threads_call_for_two_requests_is_cancelled_once_both_have_left(server, name):
    before = server.metric("nv_inference_request_failure", model="leaf")
    hand_over = "self.jobs.put((int, request))\n"
    first = start(
        server, "streams", f"{name}a", hand_over + "note('start', name)" + ASYNC_UNTIL_CANCELLED
    )
    server.wait_event("start", f"{name}a")
    second = start(
        server, "streams", name, "self.jobs.put((child, request))" + ASYNC_UNTIL_CANCELLED
    )
    server.wait_event("start", name, "leaf")
    hang_up(server, "streams", second)
    assert server.metric("nv_inference_request_failure", model="leaf") == before
    first.hang_up()
    server.wait_event("cancelled", name, "leaf")
    server.wait_live(0)


@pytest.mark.parametrize(
    ("model", "how"),
    [
        ("sync", "self.jobs.put([child])"),
        ("sync", "self.simple_jobs.put([child])"),
        ("sync", "threading.Thread(target=child, daemon=True).start()"),
        ("sync", "self.thread = threading.Thread(target=child); self.thread.start()"),
        ("async", "self.task = asyncio.create_task(async_child())"),
        ("async", "self.task = asyncio.create_task(asyncio.wait_for(async_child(), 60))"),
    ],
)
def test_a_background_call_outlives_a_cancel(server, name, model, how):
    pending = start(server, model, name, how + until_cancelled(model))
    server.wait_event("start", name, "leaf")
    hang_up(server, model, pending)
    assert_child_finishes(server, name)


def test_a_background_thread_may_call_while_a_cancelled_request_stops(server, name):
    rest = "self.jobs.put([child])\nwhile not is_open(name): time.sleep(0.001)"
    pending = start(server, "sync", name, UNTIL_CANCELLED + rest)
    server.wait_event("start", name, "sync")
    pending.hang_up()
    assert_child_finishes(server, name)


def test_a_model_that_waits_on_a_queue_can_be_interrupted(server, name):
    pending = start(
        server, "impatient", name, "import queue; note('start', name); queue.Queue().get()"
    )
    server.wait_event("start", name)
    pending.hang_up()
    assert run_script(server, "impatient", "return 1") == 1
    assert server.metric("tercet_instance_restarts") == 0


def in_finally(body, cleanup):
    return f"try:\n{textwrap.indent(body, ' ')}\nfinally:\n {cleanup}"


CLEANUPS = [
    ("sync", "child()"),
    ("sync", "self.pool.submit(child).result()"),
    ("async", "await async_child()"),
    ("async", "await asyncio.wait_for(asyncio.gather(async_child()), 60)"),
    ("async", "await asyncio.to_thread(child)"),
]


@pytest.mark.parametrize(("model", "cleanup"), CLEANUPS)
@pytest.mark.parametrize("ending", ["return", "raise RuntimeError"])
def test_cleanup_runs_after_a_cancel(server, name, model, cleanup, ending):
    pending = start(server, model, name, in_finally(UNTIL_CANCELLED + ending, cleanup))
    server.wait_event("start", name, model)
    pending.hang_up()
    assert_child_finishes(server, name)


@pytest.mark.parametrize(("model", "cleanup"), CLEANUPS)
def test_cleanup_that_has_begun_outlives_a_cancel(server, name, model, cleanup):
    pending = start(server, model, name, in_finally("int()", cleanup))
    server.wait_event("start", name, "leaf")
    hang_up(server, model, pending)
    assert_child_finishes(server, name)


def test_cleanup_runs_after_the_deadline_and_holds_its_request(server, name):
    pending = start(server, "sync", name, in_finally(UNTIL_CANCELLED, "child()"), deadline_ms=1500)
    assert pending.answer().status == 504
    server.wait_event("start", name, "leaf")
    assert server.metric("tercet_requests_live", model="sync") == 1
    assert_child_finishes(server, name)


def test_a_call_after_the_finally_block_is_still_refused(server, name):
    pending = start(server, "sync", name, in_finally(UNTIL_CANCELLED, "int()") + "\nchild()")
    server.wait_event("start", name, "sync")
    pending.hang_up()
    assert server.wait_event("saw", name)["value"]["code"] == "CANCELLED"
    assert not server.events("start", name, "leaf")


@pytest.mark.parametrize("wait", [True, False], ids=["after", "during"])
def test_a_shielded_native_call_outlives_a_cancel(server, name, wait):
    pending = server.http.start("native", probe_body(name, shield=True, wait=wait))
    server.wait_event("start", name, "native" if wait else "leaf")
    hang_up(server, "native", pending)
    assert_child_finishes(server, name)


def test_a_native_call_with_no_shield_is_still_refused(server, name):
    pending = server.http.start("native", probe_body(name, shield=False, wait=True))
    server.wait_event("start", name, "native")
    hang_up(server, "native", pending)
    server.wait_live(0)
    assert [event["model"] for event in server.events(request_id=name)] == ["native"]

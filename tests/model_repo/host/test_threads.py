"""Which threads a cancel stops and a request waits for, with `raise_if_cancelled` as their work."""

import pytest

import tercet
from tercet.model_repo.host.inspection import has_while_loop
from tests.support.repos import DECOUPLED
from tests.support.server import serve
from tests.support.stopping import assert_stopped, hang_up, run, script, start, write_runner

STYLES = ("triton", "asyncio", "trio", "plain")
WORK = """
from multiprocessing.pool import ThreadPool
x, results = np.ones(1), queue.Queue()
pool = self.pool = getattr(self, "pool", None) or concurrent.futures.ThreadPoolExecutor(1)
def work(*_):
    spin(name, tercet.raise_if_cancelled)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("threads")
    for style in STYLES:
        write_runner(root, style, style)
    write_runner(root, "decoupled", "triton", DECOUPLED)
    model = root / "decoupled/1/model.py"
    execute = "lambda self, requests: compiled(requests[0], 'def')(self, requests[0])"
    model.write_text(f"{model.read_text()}\nTritonPythonModel.execute = {execute}\n")
    with serve(root, f"--event-log={root / 'events'}") as server:
        yield server
        server.wait_live(0)
        server.stop_and_trace(root / "events")


def stream(server, name, body):
    request = {"x": [1], "id": name, "script": script(name, WORK + body)}
    return server.http.start("decoupled", request, route="generate_stream")


@pytest.mark.parametrize(
    ("model", "how"),
    [
        *((style, "work()") for style in STYLES),
        ("triton", "t = Thread(target=work); t.start(); t.join()"),
        ("triton", "t = self.t = Thread(target=work, daemon=True); t.start(); t.join()"),
        ("triton", "Thread(target=work, args=[x], daemon=True).start(); results.get()"),
        ("triton", "Thread(target=work).start(); threading.Event().wait()"),
        ("triton", "Thread(target=work).start(); queue.SimpleQueue().get(timeout=600)"),
        ("triton", "pool.submit(work).result()"),
        ("triton", "list(pool.map(work, [1]))"),
        ("triton", "pool.submit(work); results.get()"),
        ("triton", "concurrent.futures.wait([pool.submit(work)])"),
        ("triton", "with type(pool)() as own: own.submit(work)"),
        ("triton", "pool.submit(lambda: Thread(target=work).start()); results.get()"),
        ("asyncio", "await asyncio.to_thread(work)"),
        ("asyncio", "async def task(): work()\nawait asyncio.gather(task())"),
        ("asyncio", "Thread(target=work).start(); await asyncio.Queue().get()"),
        ("trio", "await trio.to_thread.run_sync(work)"),
        ("trio", "await trio.to_thread.run_sync(work, abandon_on_cancel=True)"),
        ("trio", "Thread(target=work).start(); await trio.sleep_forever()"),
        ("trio", "Thread(target=work).start(); await trio.to_thread.run_sync(results.get)"),
        ("plain", "Thread(target=work, args=[results], daemon=True).start(); results.get()"),
        ("plain", "asyncio.run(asyncio.to_thread(work))"),
        ("triton", "asyncio.run(asyncio.wait_for(asyncio.to_thread(work), 600))"),
        ("plain", "with ThreadPool(1) as own: own.map(work, [1])"),
        ("plain", "with ThreadPool(1) as own: list(own.imap_unordered(work, [1]))"),
    ],
)
def test_a_cancel_stops_the_calls_own_work(server, name, model, how):
    assert_stopped(server, name, start(server, model, name, WORK + how))
    assert run(server, model, "tercet.raise_if_cancelled(); return 1") == 1
    assert "Stopped" not in server.output


def test_a_decoupled_models_thread_is_stopped_after_execute_has_returned(server, name):
    how = "s = self.kept = request.get_response_sender()\n"
    how += "Thread(target=work, args=[request], daemon=True).start()"
    assert_stopped(server, name, stream(server, name, how))


def test_an_execute_that_may_work_for_an_earlier_request_is_left_alone(server, name):
    earlier = stream(server, "earlier", "self.sender = request.get_response_sender(); note('kept')")
    server.wait_event("kept", "")
    how = """
while not request.is_cancelled(): note('start', name); time.sleep(0.01)
tercet.raise_if_cancelled()
self.sender.send(pb_utils.InferenceResponse([pb_utils.Tensor('y', np.array(['hi'], object))]), 1)
"""
    pending = stream(server, name, how)
    server.wait_event("start", name)
    pending.hang_up()
    assert b'"hi"' in earlier.answer().body
    server.wait_live(0)


@pytest.mark.parametrize(
    "how",
    [
        "Thread(target=deaf).start(); await trio.sleep_forever()",
        "await trio.to_thread.run_sync(deaf, abandon_on_cancel=True)",
    ],
)
def test_a_request_is_released_only_when_its_threads_have_ended(server, name, how):
    deaf = "def deaf(): spin(name, lambda: sum(range(100_000)))\n"
    pending = start(server, "trio", name, deaf + how)
    server.wait_event("start", name)
    hang_up(server, "trio", pending)
    assert run(server, "trio", "return 1") == 1  # So the first call has returned.
    assert server.metric("tercet_requests_live", model="trio") >= 1
    server.let_go(name)
    server.wait_live(0)
    assert server.events("finished", name)


LOOPS = """
jobs = self.jobs = queue.Queue()
jobs.put(1)
def tick():
    tercet.raise_if_cancelled()
    if is_open(name): note('alive', name); raise SystemExit
    time.sleep(0.001)
def loop():
    note('start', name)
    while True: tick()
def consume(*_):
    for _ in iter(jobs.get, None):
        note('start', name); tick(); jobs.put(1)
def wrapped():
    loop()
"""


@pytest.mark.parametrize(
    ("model", "how"),
    [
        ("triton", "Thread(target=loop).start()"),
        ("triton", "Thread(target=wrapped, daemon=True).start()"),
        ("triton", "self.thread = Thread(target=wrapped); self.thread.start()"),
        ("triton", "Thread(target=consume, args=[x]).start()"),
        ("triton", "Thread(target=consume, args=[request]).start()"),
        ("triton", "pool.submit(loop)"),
        ("triton", "pool.submit(consume)"),
        ("asyncio", "asyncio.get_running_loop().run_in_executor(None, consume)"),
        ("plain", "Thread(target=loop).start()"),
        ("trio", "pool.submit(loop)"),
    ],
)
def test_a_loop_that_the_first_request_starts_outlives_its_cancel(server, name, model, how):
    first = f"{name}first"
    wait = f"\nspin({first!r}, tercet.raise_if_cancelled)"
    pending = start(server, model, name, WORK + LOOPS + how + wait)
    server.wait_event("start", name)
    assert_stopped(server, first, pending)
    server.let_go(name)
    server.wait_event("alive", name)


def test_a_thread_that_shows_no_sign_of_being_a_loop_gives_the_token_back_in_the_end(server, name):
    assert run(server, "triton", "Thread(target=time.sleep, args=[600]).start(); return 1") == 1
    server.wait_live(0)


def test_a_pools_thread_goes_on_to_another_requests_job(server, name):
    assert_stopped(server, name, start(server, "trio", name, WORK + "pool.submit(work).result()"))
    body = "return pool.submit(lambda: tercet.raise_if_cancelled() or 1).result()"
    assert run(server, "trio", WORK + body) == 1


def test_a_thread_pool_of_multiprocessing_outlives_a_stop(server, name):
    how = "self.kept_pool = ThreadPool(1); self.kept_pool.apply(work)"
    assert_stopped(server, name, start(server, "plain", name, WORK + how))
    body = "with self.kept_pool as p: return p.map(lambda n: tercet.raise_if_cancelled() or n, [1])"
    assert run(server, "plain", body) == [1]


@pytest.mark.parametrize("begin", ["Thread(target=job).start()", "pool.submit(job)"])
def test_a_thread_is_not_stopped_while_its_call_polls_for_its_result(server, name, begin):
    how = f"""{WORK}
done = []
def job():
    note('start', name)
    for _ in iter(request.is_cancelled, True): time.sleep(0.001)
    tercet.raise_if_cancelled()
    done.append(1)
{begin}
while not done: time.sleep(0.001)
note('done', name)
"""
    pending = start(server, "triton", name, how)
    server.wait_event("start", name)
    pending.hang_up()
    server.wait_event("done", name)


@pytest.mark.parametrize("how", ["work()", "await trio.to_thread.run_sync(work)"])
def test_a_shield_keeps_the_stop_out(server, name, how):
    body = f"""
def work():
    tercet.raise_if_cancelled()
    note('finished', name)
try:
    note('waiting', name)
    await trio.sleep_forever()
except trio.Cancelled:
    with trio.CancelScope(shield=True):
        {how}
    raise
"""
    pending = start(server, "trio", name, body)
    server.wait_event("waiting", name)
    pending.hang_up()
    server.wait_event("finished", name)


DIES = "def job(*out):\n raise ValueError('too long')\n"


@pytest.mark.parametrize(
    ("model", "how"),
    [
        ("triton", "Thread(target=job, args=[results]).start(); results.get()"),
        ("triton", "e = threading.Event(); Thread(target=job, args=[e]).start(); e.wait()"),
        ("triton", "pool.submit(job, results); results.get()"),
        ("plain", "Thread(target=job, args=[results], daemon=True).start(); results.get()"),
        ("asyncio", "q = asyncio.Queue(); Thread(target=job, args=[q]).start(); await q.get()"),
        (
            "trio",
            "send, receive = trio.open_memory_channel(0)\n"
            "Thread(target=job, args=[send]).start(); await receive.receive()",
        ),
    ],
)
def test_a_request_fails_when_the_thread_that_it_waits_for_dies(server, name, model, how):
    answer = start(server, model, name, WORK + DIES + how).answer()
    assert (answer.status, "ValueError: too long" in answer.error) == (500, True)
    assert run(server, model, "return 1") == 1


def test_a_stream_fails_when_the_thread_with_its_sender_dies(server, name):
    how = "self.kept = [request.get_response_sender()]; Thread(target=job, args=[request]).start()"
    assert b"ValueError: too long" in stream(server, name, DIES + how).answer().body


def test_the_death_of_a_thread_that_no_one_waits_for_fails_nothing(server):
    how = "t = Thread(target=job); t.start(); t.join()\n"
    how += "threading.Timer(0.05, results.put, [1]).start(); return results.get()"
    assert run(server, "triton", WORK + DIES + how) == 1


def test_outside_a_model_the_checkpoint_does_nothing():
    assert tercet.raise_if_cancelled() is None


@pytest.mark.parametrize(
    ("body", "loops"),
    [
        ("while True: a()", True),
        ("while a():\n  for b in a: await b", True),
        ("while True:\n  try: a()\n  except OSError: pass", True),
        ("for b in a:\n  if b: continue\n  await b", False),
        ("async for b in a: b()", False),
        ("try: await a\n except OSError: pass\n with a: return [b for b in a]", False),
        ("for b in a:" + "\n  b()" * 200, False),
    ],
)
def test_only_a_while_counts_as_a_loop(body, loops):
    names = {}
    exec(f"async def function(a):\n {body}", names)
    assert has_while_loop(names["function"].__code__) == loops

"""`check_cancellation` on correct models, and on planted bugs whose lines say `# here`."""

import queue
import re
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import trio

from tercet.model_repo.host.session import Session
from tercet.testing import check_cancellation
from tests.support.repos import DECOUPLED, X_TO_Y, write_model

ONE, TWO = {"x": np.float32([1])}, {"x": np.float32([2])}
PRELUDE = """
import asyncio, collections, queue, random, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np, trio, tercet
import triton_python_backend_utils as pb

free = ["a", "b"]
FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def echo(request):
    return pb.InferenceResponse([pb.Tensor("y", request.inputs()[0].as_numpy())])
"""
# Each of these loses a connection at one stopping point, and at no other.
LEAKS = {
    "checkpoint": """
        async def infer(x):
            await trio.sleep(0)
            connection = free.pop()
            await trio.sleep(0.001)  # here
            try:
                await trio.sleep(0)
            finally:
                free.append(connection)
            return x
    """,
    "free_lock": """
        lock = trio.Lock()

        async def infer(x):
            connection = free.pop()
            async with lock:  # here
                free.append(connection)
            return x
    """,
    "child_task": """
        async def fetch():
            connection = free.pop()
            await trio.sleep(0)  # here
            free.append(connection)

        async def infer(x):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(fetch)
            return x
    """,
    "async_yield": """
        async def infer(x):
            yield x
            connection = free.pop()
            yield x  # here
            free.append(connection)
            yield x
    """,
    "plain_yield": """
        def infer(x):
            yield x
            connection = free.pop()
            yield x  # here
            free.append(connection)
            yield x
    """,
    "plain_function": """
        def infer(x):
            tercet.raise_if_cancelled()
            connection = free.pop()
            tercet.raise_if_cancelled()  # here
            free.append(connection)
            return x
    """,
    "trio_thread": """
        def infer(x):
            connection = free.pop()
            trio.from_thread.check_cancelled()  # here
            free.append(connection)
            return x
    """,
    "thread": """
        def work(connection):
            tercet.raise_if_cancelled()  # here
            free.append(connection)

        class TritonPythonModel:
            def execute(self, requests):
                thread = threading.Thread(target=work, args=[free.pop()])
                thread.start()
                thread.join()
                return [echo(requests[0])]
    """,
    "pool_job": """
        pool = ThreadPoolExecutor(2)

        def work():
            connection = free.pop()
            tercet.raise_if_cancelled()  # here
            free.append(connection)

        def infer(x):
            pool.submit(work).result()
            return x
    """,
    "is_cancelled": """
        class TritonPythonModel:
            def execute(self, requests):
                connection = free.pop()
                if requests[0].is_cancelled():  # here
                    return [pb.InferenceResponse(error=pb.TritonError("cancelled"))]
                free.append(connection)
                return [echo(requests[0])]
    """,
    "sender_yield": """
        class TritonPythonModel:
            async def execute(self, requests):
                sender, connection = requests[0].get_response_sender(), free.pop()
                for _ in range(3):
                    sender.send(echo(requests[0]))
                    if sender.is_cancelled():  # here
                        break
                else:
                    free.append(connection)
                sender.send(flags=FINAL)
    """,
    "triton_child_call": """
        class TritonPythonModel:
            def execute(self, requests):
                connection = free.pop()
                call = pb.InferenceRequest("", 0, requests[0].inputs(), ["y"], "other")
                response = call.exec()  # here
                if response.has_error():
                    raise pb.TritonModelException(response.error().message())
                free.append(connection)
                return [echo(requests[0])]
    """,
    "native_child_call": """
        def infer(x, context: tercet.Context):
            connection = free.pop()
            y = trio.from_thread.run(context.infer, "other", {"x": x})["y"]  # here
            free.append(connection)
            return y
    """,
}
OTHER_BUGS = {
    "stale": (
        r"the next answer is wrong: output 'y' is \[1.0\]; expected \[2.0\]",
        """
        replies = collections.deque()

        async def infer(x):
            replies.append(x)
            await trio.sleep(0)  # here
            return replies.popleft()
        """,
    ),
    "first_request": (
        "the next request fails with TypeError",
        """
        started, weights = False, None

        async def infer(x):
            global started, weights
            if not started:
                started = True
                await trio.sleep(0)  # here
                weights = 2
            return x * weights
        """,
    ),
    "lock": (
        r"the next request hangs after .*\n.*await lock.acquire\(\)",
        """
        lock = trio.Semaphore(2)

        async def infer(x):
            await lock.acquire()
            await trio.sleep(0)  # here
            lock.release()
            return x
        """,
    ),
    "task": (
        r"still runs after 2 s:\n  the task 'heartbeat', now at .*await done.wait\(\)",
        """
        async def heartbeat(done):
            await done.wait()

        async def infer(x):
            trio.lowlevel.spawn_system_task(heartbeat, done := trio.Event())
            await trio.sleep(0)  # here
            done.set()
            return x
        """,
    ),
    "thread": (
        r"the thread that was started at .*\.start\(\), now at .*while not done",
        """
        def heartbeat(done):
            while not done.wait(0.05) and time.monotonic() < END: pass

        END = time.monotonic() + 30

        async def infer(x):
            threading.Thread(target=heartbeat, args=[done := threading.Event()]).start()
            await trio.sleep(0)  # here
            done.set()
            return x
        """,
    ),
}
CORRECT = {
    "tasks": """
        lock = trio.Lock()

        async def fetch():
            async with lock:
                connection = free.pop()
                try:
                    await trio.to_thread.run_sync(tercet.raise_if_cancelled)
                finally:
                    with trio.CancelScope(shield=True):
                        await trio.sleep(0)
                    free.append(connection)

        async def infer(x):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(fetch)
                nursery.start_soon(fetch)
            return x
    """,
    "rounding": """
        async def infer(x):
            await trio.sleep(0)
            return x * (1 + 1e-5 * random.random())
    """,
    "random_weights_set_up_late": """
        weights = []

        async def infer(x):
            if not weights:
                await trio.sleep(0)
                weights.append(10 ** random.uniform(-20, 20))
            await trio.sleep(0)
            return x * weights[0]
    """,
    "background_loop": """
        jobs, threads, pool = queue.Queue(), [], ThreadPoolExecutor(8)

        def loop():
            while (job := jobs.get()) is not None:
                job.is_cancelled()
                job.get_response_sender().send(echo(job), FINAL)
                del job

        class TritonPythonModel:
            def execute(self, requests):
                pool.submit(tercet.raise_if_cancelled).result()
                if not threads:
                    threads.append(threading.Thread(target=loop))
                    threads[0].start()
                jobs.put(requests[0])

            def finalize(self):
                jobs.put(None)
    """,
    "clean_up_call": """
        class TritonPythonModel:
            def execute(self, requests):
                connection = free.pop()
                try:
                    tercet.raise_if_cancelled()
                finally:
                    call = pb.InferenceRequest("", 0, requests[0].inputs(), ["y"], "other")
                    if not call.exec().has_error():
                        free.append(connection)
                return [echo(requests[0])]
    """,
}
SEQUENCE = """
    totals = {}

    async def infer(x, context: tercet.Context):
        sequence = context.parameters["sequence_id"]
        totals[sequence] = totals.get(sequence, 0) + x
        await trio.sleep(0)  # here
        return totals.pop(sequence) if context.parameters["sequence_end"] else totals[sequence]
"""


def has_both_connections(model):
    return len(model.module.free) == 2


@pytest.fixture
def sweep(tmp_path):
    def sweep(code, config=None, requests=(ONE, TWO), **options):
        streams = "yield" in code or "FINAL" in code
        config = X_TO_Y + DECOUPLED * streams if config is None else config
        code = PRELUDE + textwrap.dedent(code)
        folder = write_model(tmp_path, "model", config or None, code).parent
        options = {"others": {"other": lambda inputs: {"y": inputs["x"]}}, "within": 60} | options
        return check_cancellation(folder, *requests, **options)

    return sweep


def assert_blames_the_marked_line(raised):
    file, number = re.search(r"cancels? at (\S+):(\d+): ", str(raised.value)).groups()
    assert Path(file).read_text().split("\n")[int(number) - 1].endswith("# here"), raised.value


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_at_one_stopping_point_is_found_from_the_answers_alone(sweep, name):
    with pytest.raises(AssertionError, match="pop from empty list") as raised:
        sweep(LEAKS[name])
    assert_blames_the_marked_line(raised)


@pytest.mark.parametrize(
    ("pool", "take", "give"),
    [
        ("list(range(10))", "pop()", "append(0)"),
        ("trio.Semaphore(100)", "acquire_nowait()", "release()"),
        (
            "trio.CapacityLimiter(40)",
            "acquire_on_behalf_of_nowait(me)",
            "release_on_behalf_of(me)",
        ),
        ("queue.Queue(30)", "put_nowait(0)", "get()"),
        ("queue.SimpleQueue(); list(map(pool.put, range(20)))", "get_nowait()", "put(0)"),
    ],
)
def test_a_large_pool_is_emptied_too(sweep, pool, take, give):
    code = f"""
        pool = {pool}

        async def infer(x):
            me = object()
            pool.{take}
            await trio.sleep(0)  # here
            pool.{give}
            return x
    """
    with pytest.raises(AssertionError, match="the next request fails") as raised:
        sweep(code)
    assert_blames_the_marked_line(raised)


def test_a_model_that_counts_its_cancels_passes_and_is_tried_at_length_only_once(sweep):
    code = """
        cancels = 0

        async def infer(x):
            global cancels
            try:
                await trio.sleep(0)
                await trio.sleep(0)
            except trio.Cancelled:
                cancels += 1
                raise
            return x
    """
    assert len(sweep(code, check=lambda model: model.module.cancels <= 2 * 8 + 256)) == 2


@pytest.mark.parametrize("name", OTHER_BUGS)
def test_other_harm_is_described(sweep, name):
    message, code = OTHER_BUGS[name]
    with pytest.raises(AssertionError, match=message) as raised:
        sweep(code, within=2 if name in ("lock", "task", "thread") else 60)
    assert_blames_the_marked_line(raised)


def test_the_users_check_finds_a_leak_that_answers_do_not_show(sweep):
    code = LEAKS["checkpoint"].replace("free.pop()", "free.pop() if free else 'new'")
    assert len(sweep(code)) == 3
    with pytest.raises(AssertionError, match="`check` returns False") as raised:
        sweep(code, check=has_both_connections)
    assert_blames_the_marked_line(raised)
    with pytest.raises(AssertionError, match="with no cancel, `check` raises AttributeError"):
        sweep(code, check=lambda model: model.module.absent)


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_model_passes(sweep, name):
    assert sweep(CORRECT[name], check=has_both_connections)


@pytest.mark.parametrize("value", ["random.random() * 1000", "next(rare)"])
def test_a_random_model_passes_with_a_warning(sweep, value):
    code = f"""
        rare = iter(([1] * 6 + [2]) * 1000)

        async def infer(x):
            for _ in range(5):
                await trio.sleep(0)
            return x * {value}
    """
    with pytest.warns(UserWarning, match="the values of 'y' were not checked"):
        assert len(sweep(code)) == 5


def test_plain_types_and_the_visits_of_a_loop(sweep):
    code = """
        from collections.abc import Iterator

        def infer(text: str) -> Iterator[dict[str, float]]:
            for word in text.split():
                yield {word: 1 + 1e-6 * random.random()}
    """
    points = sweep(code, "", ({"text": "a " * 9}, {"text": "b"}), max_visits=3)
    assert [point.partition("}")[2] for point in points] == ["", " (visit 2)", " (visit 9)"]


def test_an_endless_stream_needs_a_limit(sweep):
    code = "async def infer(x):\n    while True:\n        yield x"
    with pytest.raises(ValueError, match="give `max_responses`"):
        sweep(code)
    assert len(sweep(code, max_responses=3)) >= 3


def test_a_cancel_ends_a_sequence(sweep):
    options = {"config": X_TO_Y + "sequence_batching {}", "check": lambda m: not m.module.totals}
    with pytest.raises(AssertionError, match="`check` returns False") as raised:
        sweep(SEQUENCE, **options)
    assert_blames_the_marked_line(raised)
    hook = "\n    def sequence_ended(sequence, why):\n        del totals[sequence]"
    assert len(sweep(SEQUENCE + hook, **options)) == 1


def test_the_process_is_left_as_it_was(sweep):
    def state():
        wrapped = threading.Thread.start, ThreadPoolExecutor.submit, queue.SimpleQueue
        return *wrapped, trio.to_thread.run_sync, list(sys.meta_path), Session.current

    before = state()
    with pytest.raises(AssertionError):
        sweep(LEAKS["thread"])
    assert state() == before

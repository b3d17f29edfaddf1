"""Helpers around the real `tritonclient`, and each of its ways to cancel."""

import asyncio
import queue
from contextlib import contextmanager

import numpy as np
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio

from tests.support.server import PATIENCE


def address(server):
    return f"127.0.0.1:{server.ports['grpc']}"


def connect(server):
    return triton.InferenceServerClient(address(server))


def given(name, array, datatype="FP32"):
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)


def probe(model, request_id="", x=(1.0,), **parameters):
    """The arguments of any of the client's `infer` methods."""
    inputs = [given("x", np.asarray(x, np.float32))]
    return {
        "model_name": model,
        "inputs": inputs,
        "request_id": request_id,
        "parameters": parameters,
    }


class Answers:
    """A callback that keeps each result or error."""

    def __init__(self):
        self._queue = queue.Queue()

    def __call__(self, result, error):
        self._queue.put(error or result)

    def next(self):
        return self._queue.get(timeout=PATIENCE)


@contextmanager
def streaming(client, **options):
    answers = Answers()
    client.start_stream(answers, **options)
    try:
        yield answers
    finally:
        client.stop_stream(cancel_requests=True)


# Each style sends `request`, cancels when `ready()` returns, and returns what the client saw.


def cancel_future(url, request, ready):
    with triton.InferenceServerClient(url) as client:
        future = client.async_infer(**request, callback=(answers := Answers()))
        ready()
        future.cancel()
        yield answers.next().status()


def stop_stream(url, request, ready):
    with triton.InferenceServerClient(url) as client, streaming(client) as answers:
        client.async_stream_infer(**request)
        ready()
        client.stop_stream(cancel_requests=True)
        while not isinstance(answer := answers.next(), Exception):
            pass  # A streaming model may have responded before the cancel.
        yield answer.status()


def time_out(url, request, ready, timeout=1.5):
    with triton.InferenceServerClient(url) as client:
        client.is_server_live()
        client.async_infer(**request, callback=(answers := Answers()), client_timeout=timeout)
        ready()
        yield answers.next().status()


def cancel_task(url, request, ready):
    async def cancel(client):
        task = asyncio.create_task(client.infer(**request))
        await asyncio.to_thread(ready)
        task.cancel()
        return await _outcome(task)

    yield from _on_asyncio(url, cancel)


def cancel_iterator(url, request, ready):
    async def requests():
        yield dict(request)

    async def cancel(client):
        responses = client.stream_infer(requests())
        await asyncio.to_thread(ready)
        responses.cancel()
        return await _outcome(asyncio.ensure_future(anext(responses)))

    yield from _on_asyncio(url, cancel)


async def _outcome(task):
    await asyncio.wait([task])
    return "CancelledError" if task.cancelled() else task.result()


def _on_asyncio(url, function):
    async def open_client():
        return triton_aio.InferenceServerClient(url)

    with asyncio.Runner() as runner:
        client = runner.run(open_client())
        try:
            yield runner.run(function(client))
        finally:
            runner.run(client.close())


# As context managers, which keep the channel open: to hang up would cancel the request too.
CANCEL_STYLES = {
    style.__name__: contextmanager(style)
    for style in (cancel_future, stop_stream, time_out, cancel_task, cancel_iterator)
}

"""The bundled kernels on a GPU, against their targets. Usage: python -m tests.benchmarks.cuda

It drives the backend's own streams with no server in between. Install PyTorch for the comparison.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import trio

from tercet import Context, InferenceError
from tercet.model_repo.backends.cuda import api, open_cuda_model
from tercet.model_repo.backends.cuda.lease import Pool
from tercet.model_repo.config.folder import read_folder
from tercet.model_repo.instances.loading import plan_instances
from tests.benchmarks.cuda_cases import CASES, STEPS
from tests.cuda.support import copy_bundled, parameters


class Model:
    """A bundled model, loaded in this process."""

    def __init__(self, root, name, case, megabytes):
        limits = parameters(device_memory_mb=megabytes, pinned_memory_mb=min(16, megabytes))
        folder = copy_bundled(root, name, extra="instance_group { kind: KIND_GPU }\n" + limits)
        if case.corpus is not None:
            np.save(folder / "embeddings.npy", case.corpus)
        [load] = plan_instances(read_folder(folder.parent), 1)
        load.config["max_batch_size"] *= 8  # For batches that no cache can hold.
        self.name, self.batched = name, load.config["max_batch_size"] > 0
        backend = open_cuda_model(load)
        self.infer, self.device = backend._infer._function, backend._device

    def pool(self, streams):
        return Pool(self.device.streams[:streams], self.device.kernels)

    async def call(self, pool, inputs, steps=STEPS, task_status=trio.TASK_STATUS_IGNORED):
        if self.name in ("search", "heat"):
            told = {"steps": steps, "report_every": steps}
            inputs = inputs | {"context": Context(told, ("",), {})}
        async with pool.lease([len(next(iter(inputs.values()))) if self.batched else 0]) as lease:
            task_status.started(lease)
            with api.using(lease):
                if self.name != "heat":
                    return await self.infer(**inputs)
                async with aclosing(self.infer(**inputs)) as reports:
                    return await anext(reports)

    def seconds(self, enqueue, repeats):
        """The median time on the device of what `enqueue` puts on the first stream."""
        cuda, stream = self.device.cuda, self.device.streams[0]._stream
        times = []
        for _ in range(5):
            enqueue()  # It warms up, and keeps the device busy while the rest are queued.
            start = cuda.Event().record(stream)
            for _ in range(repeats):
                enqueue()
            end = cuda.Event().record(stream).synchronize()
            times.append(end.time_since(start) / 1000 / repeats)
        return statistics.median(times)


def report(what, value, target=None, met=None):
    verdict = "" if target is None else f"  target {target}: {'met' if met else 'MISSED'}"
    print(f"  {what:<40}{value:>12}{verdict}", flush=True)


async def time_kernels(model, case, options):
    """Run one call, then replay its launches on the data that it left on the device."""
    stream, cuda = model.device.streams[0], model.device.cuda
    with patch.object(stream, "launch", wraps=stream.launch) as spy:
        outputs = await model.call(model.pool(1), case.inputs)
    stream.flags[:] = 0  # The end of the lease raised them.
    repeats = 1 if options.tiny else 20
    ours = model.seconds(lambda: [stream.launch(*c.args) for c in spy.call_args_list], repeats)
    report("kernels", f"{ours * 1e3:.3f} ms")
    if case.traffic:
        start, half = stream.memory.start, min(len(stream.memory) // 2, 1 << 29)
        copy = model.seconds(
            lambda: cuda.memcpy_dtod_async(start, start + half, half, stream._stream), repeats
        )
        share = case.traffic / ours / (2 * half / copy)
        report("device-to-device copy, read and written", f"{2 * half / copy / 1e9:.0f} GB/s")
        report("share of that bandwidth", f"{share:.0%}", "80% or more", share >= 0.8)
    if find_spec("torch") is None:
        report("PyTorch", "absent")
    else:
        theirs = time_torch(case, outputs, options.torch_device, repeats)
        report("time over PyTorch's", f"{ours / theirs:.2f}", "1 or less", ours <= theirs)


def time_torch(case, expected, device, repeats):
    import torch

    arrays = case.inputs | ({} if case.corpus is None else {"corpus": case.corpus})
    tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    for name, found in case.in_torch(torch, **tensors).items():
        np.testing.assert_allclose(found.cpu().numpy(), expected[name], atol=1e-3)
    times = []
    for _ in range(5):
        getattr(torch, device).synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            case.in_torch(torch, **tensors)
        getattr(torch, device).synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times)


async def time_overlap(model, case, options):
    """Whole calls, with their copies on the host, on one stream and on three by turns."""
    inputs = {name: array[: case.usual_rows] for name, array in case.inputs.items()}

    async def feed(pool):
        for _ in range(1 if options.tiny else 50):
            await model.call(pool, inputs)

    async def seconds(streams):
        pool, start = model.pool(streams), time.perf_counter()
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(feed, pool)
        return time.perf_counter() - start

    rounds = 1 if options.tiny else 5
    gain = statistics.median([await seconds(1) / await seconds(3) for _ in range(rounds)])
    report("three streams over one", f"{gain:.2f}", "1.5 or more", gain >= 1.5)


async def time_cancels(model, case, options):
    """From raising the flag of an endless launch until its stream is free again."""
    pool, stream, times = model.pool(1), model.device.streams[0], []
    plate, cancels = {"plates": case.inputs["plates"][:1]}, 20 if options.tiny else 10_000

    async def endless(task_status):
        try:
            await model.call(pool, plate, 2**31 - 1, task_status)
        except InferenceError:
            times.append(time.perf_counter() - raised)

    before = model.device.cuda.mem_get_info()[0]
    for _ in range(cancels):
        with patch.object(stream, "launch", wraps=stream.launch) as spy:
            async with trio.open_nursery() as nursery:
                lease = await nursery.start(endless)
                await trio.sleep(0.002)
                while not spy.called:  # noqa: ASYNC110
                    await trio.sleep(0.002)
                raised = time.perf_counter()
                lease.cancel_request(0)
    assert len(times) == cancels
    median, worst = np.percentile(times, [50, 99]) * 1e3
    report("flag to end, median", f"{median:.3f} ms")
    report("flag to end, 99th percentile", f"{worst:.3f} ms", "1 ms or less", worst <= 1)
    lost = before - model.device.cuda.mem_get_info()[0]
    report(f"device memory lost in {cancels} cancels", f"{lost} B", "none", lost <= 0)


def measure(name, options):
    case = CASES[name](options.tiny)
    with tempfile.TemporaryDirectory() as folder:
        model = Model(Path(folder), name, case, 4 if options.tiny else case.megabytes)
    print(f"{name} on {model.device.title}", flush=True)
    for part in (time_kernels, time_overlap, *([time_cancels] if name == "heat" else [])):
        trio.run(part, model, case, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    parser.add_argument("--torch-device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    for name in CASES:  # A process can load only one model.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            process.submit(measure, name, options).result()


if __name__ == "__main__":
    main()

"""Tokens a second against transformers and llama.cpp, and what splitting costs and gains.

    python -m tests.benchmarks.llm speed --torch-python=PYTHON [--llama-server=PROGRAM]
    python -m tests.benchmarks.llm split

PYTHON can run `llm_transformers.py`. The rivals take turns, round by round, and each prompt is new,
so that no cache helps. A figure is the median of the rounds.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from statistics import median, quantiles

from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tests.server.llm.servers import proxy, started, tokens_of
from tests.support.gguf_file import write_gguf
from tests.support.http import Client
from tests.support.ports import free_ports
from tests.support.server import wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = ("-m", "tests.benchmarks.llm_transformers")
CORES = len(os.sched_getaffinity(0))
POOL_TOKENS = 2048
RANDOM = random.Random(0)


def new_prompt(length):
    return RANDOM.choices(range(100, 20_000), k=length)


def tercet(*flags):
    return started("llm", MODEL, "--http-port=0", *flags, show_output=False)


def complete(server, prompts, count):
    """The tokens that follow each prompt, and the seconds that all of them took."""
    start = time.perf_counter()
    pendings = [server.start(prompt=p, max_tokens=count, return_token_ids=True) for p in prompts]
    return [tokens_of(pending.answer()) for pending in pendings], time.perf_counter() - start


@contextmanager
def child(*command, **options):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def transformers(python, folder):
    def generate(prompts, count):
        print(json.dumps([prompts, count]), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with child(python, *PEER, "serve", folder, **pipes) as process:
        yield generate


@contextmanager
def llama_cpp(program, file, threads, *flags):
    """Yield a function like `complete`, and the server's process id."""

    def is_ready():
        with suppress(OSError):
            return client.get("/health").status == 200

    def generate(prompts, count):
        fields = {
            "n_predict": count,
            "temperature": 0,
            "cache_prompt": False,
            "return_tokens": True,
        }
        fields |= {"ignore_eos": True, "samplers": ["top_k"], "top_k": 1}
        start = time.perf_counter()
        pendings = [client.send("POST", "/completion", fields | {"prompt": p}) for p in prompts]
        return [p.answer().json["tokens"] for p in pendings], time.perf_counter() - start

    client = Client(*free_ports(1))
    usual = (
        f"--host 127.0.0.1 --port {client.port} -t {threads} -np 8 -c {POOL_TOKENS} --cache-ram 0"
    )
    with child(program, "-m", file, *usual.split(), *flags, stdout=subprocess.DEVNULL) as process:
        wait_for(is_ready, "llama.cpp")
        yield generate, process.pid


def speed(options):
    folder = Checkpoint(MODEL).folder
    with ExitStack() as stack:
        server = stack.enter_context(tercet())
        engines = {"transformers": stack.enter_context(transformers(options.torch_python, folder))}
        if program := options.llama_server:
            file = write_gguf(folder, stack.enter_context(tempfile.NamedTemporaryFile()).name)
            peer = llama_cpp(program, file, CORES, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
            engines["llama.cpp"], _ = stack.enter_context(peer)
        engines["Tercet"] = lambda prompts, count: complete(server, prompts, count)
        server.ready()
        for generate in engines.values():
            generate([new_prompt(32)], 8)
        print("32 tokens in and 64 out, greedy, in fp32")
        print("| Batch | Engine | Tokens/s | Range | To transformers | Answers equal to its |")
        for batch in (1, 8):
            rates, equal = {name: [] for name in engines}, dict.fromkeys(engines, 0)
            for _ in range(options.rounds):
                prompts, expected = [new_prompt(32) for _ in range(batch)], None
                for name, generate in engines.items():
                    answers, seconds = generate(prompts, 64)
                    expected = expected or answers
                    rates[name].append(sum(map(len, answers)) / seconds)
                    equal[name] += sum(a == b for a, b in zip(answers, expected, strict=True))
            for name, own in rates.items():
                ratio = median(own) / median(rates["transformers"])
                cells = f"{median(own):.1f} | {min(own):.1f} to {max(own):.1f} | {ratio:.2f}x"
                print(f"| {batch} | {name} | {cells} | {equal[name]} of {batch * len(own)} |")


@contextmanager
def cluster(*flags):
    with (
        tercet("--max-num-tokens=512", "--max-batch-size=64", *flags) as context,
        tercet("--max-num-tokens=256", "--max-batch-size=32", *flags) as generation,
        proxy([context.ready()], [generation.ready()], show_output=False) as front,
    ):
        for server in (front.ready(), context, generation):
            complete(server, [new_prompt(400)], 4)
        yield front, context, generation


def arrivals(server, count):
    """The time at which each token of a stream comes."""
    pending = server.start(
        prompt=new_prompt(32), max_tokens=count, stream=True, return_token_ids=True
    )
    with closing(pending.connection), closing(pending.connection.getresponse()) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield time.perf_counter()


def gaps_under_prompts(server, prompts=6, period=2):
    """The gaps in one stream while long prompts arrive, and how long each of those took."""
    stream = arrivals(server, 4000)
    times = [next(stream)]

    def send(number):
        time.sleep(number * period)
        return complete(server, [new_prompt(400)], 1)[1]

    with closing(stream), ThreadPoolExecutor(prompts) as threads:
        sent = [threads.submit(send, number) for number in range(prompts)]
        while not all(future.done() for future in sent):
            times.append(next(stream))
    return [b - a for a, b in itertools.pairwise(times)], [future.result() for future in sent]


def seconds_to_free(front, backends, length, delay):
    pending = front.start(prompt=new_prompt(length), max_tokens=1000, stream=True)
    time.sleep(delay)
    assert any(server.gauge("kv_blocks_held") for server in backends)
    start = time.perf_counter()
    pending.hang_up()
    for server in backends:
        server.wait_gauge("kv_blocks_held", 0)
        server.wait_gauge("requests_live", 0)
    return time.perf_counter() - start


def split(options):
    def show_gaps(name, server):
        gaps, prompts = gaps_under_prompts(server)
        cuts = quantiles(gaps, n=100, method="inclusive")
        figures = cuts[49], cuts[98], max(gaps), median(prompts)
        print(f"| {name} | {' | '.join(f'{1000 * figure:.0f}' for figure in figures)} |")

    with cluster() as (front, alone, generation):
        print("| Tokens in, out | One server, ms | Split, ms | Cost | Cost between the fastest |")
        for length, count in (32, 64), (400, 64), (400, 8):
            ones, twos = [], []
            for number in range(options.rounds):
                # Two processes differ a little, so each in turn is the one server.
                ones.append(
                    complete([alone, generation][number % 2], [new_prompt(length)], count)[1]
                )
                twos.append(complete(front, [new_prompt(length)], count)[1])
            one, two = 1000 * median(ones), 1000 * median(twos)
            costs = f"{two / one - 1:+.1%} | {min(twos) / min(ones) - 1:+.1%}"
            print(f"| {length}, {count} | {one:.0f} | {two:.0f} | {costs} |")
        for phase, length, delay in ("prefill", 2000, 0.3), ("decode", 32, 0.5):
            taken = [seconds_to_free(front, [alone, generation], length, delay) for _ in range(5)]
            print(f"From a hang-up in {phase} to no block held: at most {1000 * max(taken):.0f} ms")
        print("A 400-token prompt arrives every 2 s, beside one stream")
        print("| Servers | Gap p50, ms | Gap p99, ms | Longest gap, ms | A prompt's time, ms |")
        show_gaps(f"One, with {CORES} threads", alone)
        show_gaps(f"Split, each with {CORES} threads", front)
    with cluster(f"--threads={max(1, CORES // 2)}") as (front, _, _):
        show_gaps("Split, each with half of the cores", front)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for function in (split, speed):
        command = commands.add_parser(function.__name__)
        command.set_defaults(run=function)
        command.add_argument("--rounds", type=int, default=6)
    command.add_argument("--torch-python", required=True)
    command.add_argument("--llama-server")
    arguments = parser.parse_args()
    arguments.run(arguments)

"""Speed, memory and perplexity of `--quantization=int8`, beside fp32 and llama.cpp at Q8_0.

    python -m tests.benchmarks.llm_int8 [--llama-server=PROGRAM]

`llama-perplexity` must be in the same folder as PROGRAM. The Q8_0 file is written from the same
checkpoint, with the tensors that `llama-quantize` would give it. The engines take turns, round by
round, and each prompt is new, so that no cache helps. A speed is the median of the rounds.
"""

import argparse
import math
import re
import shutil
import subprocess
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean, median

import psutil
from gguf import GGMLQuantizationType

from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tercet.model_repo.backends.llm.prompts import Prompts
from tests.benchmarks.llm import CORES, MODEL, POOL_TOKENS, complete, llama_cpp, new_prompt, tercet
from tests.support.gguf_file import write_gguf

LLAMA, FP32, INT8 = "llama.cpp, Q8_0", "Tercet, fp32", "Tercet, int8"
TEXT = " ".join((topics["execmodel"] + topics["compound"]).split())  # Python's language reference
PASSAGE = 512


def family(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(pid):
    return sum(sum(process.cpu_times()[:2]) for process in family(pid))


def memory_mib(pid):
    """Count each resident page once. PSS would fall when other programs map the same libraries."""
    anonymous, files = 0, Counter()
    for process in family(pid):
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        anonymous += 1024 * int(re.search(r"Pss_Anon: +(\d+)", rollup)[1])
        files |= Counter({m.path: m.rss - m.anonymous for m in process.memory_maps()})
    return (anonymous + files.total()) / 2**20


def perplexity(server, tokens):
    """Score the second half of each passage, as `llama-perplexity` does."""
    logprobs = []
    for start in range(0, len(tokens), PASSAGE):
        prompt = tokens[start : start + PASSAGE]
        [choice] = server.post(prompt=prompt, echo=True, logprobs=0, max_tokens=1).json["choices"]
        logprobs += choice["logprobs"]["token_logprobs"][PASSAGE // 2 + 1 : PASSAGE]
    return math.exp(-fmean(logprobs))


def llama_perplexity(program, file, options):
    """Return the perplexity, and the CPU features that this build of llama.cpp uses."""
    text = file.with_suffix(".txt")
    text.write_text(TEXT)
    flags = f"-c {PASSAGE} -b {PASSAGE} --chunks {options.passages} -t {options.threads}".split()
    command = [program.with_name("llama-perplexity"), "-m", file, "-f", text, "--no-escape", *flags]
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return float(re.search(r"PPL = ([\d.]+)", output)[1]), re.findall(r"(\w+) = 1 \|", output)


def speeds(engines, batch, rounds):
    """Return each engine's tokens a second in each round, and its CPU seconds for each token."""
    rates, costs = defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        prompts = [new_prompt(32) for _ in range(batch)]
        for name, (generate, pid) in engines.items():
            before = cpu_seconds(pid)
            answers, seconds = generate(prompts, 64)
            count = sum(map(len, answers))
            rates[name].append(count / seconds)
            costs[name].append((cpu_seconds(pid) - before) / count)
    return rates, costs


def main(options, program, file):
    folder = Checkpoint(MODEL).folder
    write_gguf(folder, file, GGMLQuantizationType.Q8_0)
    tokens = Prompts(folder, len(TEXT)).of_text(TEXT)[: options.passages * PASSAGE]
    flags = f"--threads={options.threads}", f"--kv-cache-tokens={POOL_TOKENS}"
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(tercet(*flags, f"--quantization={kind}"))
            for name, kind in {FP32: "none", INT8: "int8"}.items()
        }
        engines = {LLAMA: stack.enter_context(llama_cpp(program, file, options.threads))}
        for name, server in servers.items():
            engines[name] = partial(complete, server.ready()), server.process.pid
        for generate, _ in engines.values():
            generate([new_prompt(32)], 8)
        print(f"32 tokens in and 64 out, greedy, with --threads={options.threads}")
        print("| Batch | Engine | Tokens/s | Range | To llama.cpp | CPU ms for each token |")
        for batch in (1, 8):
            rates, costs = speeds(engines, batch, options.rounds)
            for name, own in rates.items():
                ratio = median(own) / median(rates[LLAMA])
                cells = f"{median(own):.1f} | {min(own):.1f} to {max(own):.1f} | {ratio:.2f}x"
                print(f"| {batch} | {name} | {cells} | {1000 * median(costs[name]):.1f} |")
        memory = {name: memory_mib(pid) for name, (_, pid) in engines.items()}
        scores = {name: perplexity(server, tokens) for name, server in servers.items()}
    scores[LLAMA], features = llama_perplexity(program, file, options)
    print("| Engine | Memory of all processes, MiB | Perplexity | To fp32 |")
    for name, mib in memory.items():
        print(
            f"| {name} | {mib:.0f} | {scores[name]:.2f} | {scores[name] / scores[FP32] - 1:+.1%} |"
        )
    print("This build of llama.cpp uses", ", ".join(features))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--passages", type=int, default=6, help=f"each has {PASSAGE} tokens")
    parser.add_argument("--threads", type=int, default=CORES)
    arguments = parser.parse_args()
    if (found := shutil.which(arguments.llama_server)) is None:
        parser.error(f"cannot find {arguments.llama_server}")
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments, Path(found).resolve(), Path(scratch, "q8_0.gguf"))

"""Instances share out the cores that the server may use."""

import os

import pytest

from tercet.model_repo.instances.cores import usable_cores, with_share
from tercet.model_repo.instances.environments import Interpreter
from tests.support.http import probe_body
from tests.support.repos import X_TO_Y, write_model
from tests.support.server import TERCET, serve

V1 = "cpu/cpu.cfs_{}_us".format
SIBLINGS = "../../devices/system/cpu/cpu{}/topology/thread_siblings_list".format


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000"}, 8),
        ("0::/\n", {"cpu.max": "1600000 100000"}, 8),
        ("0::/\n", {"cpu.max": "10000 100000"}, 1),
        ("0::/pod/app\n", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        ("2:cpu,cpuacct:/docker/1\n0::/\n", {V1("quota"): 100000, V1("period"): 50000}, 2),
        ("2:cpu:/\n3:cpuset:/\n", {V1("quota"): -1, V1("period"): 100000}, 8),
        ("", {SIBLINGS(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}, 4),
    ],
)
def test_affinity_quota_and_hyperthreads_count(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (path := (tmp_path / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("given", "instances", "counts"),
    [
        ({}, 1, ["8", "8", "8"]),
        ({}, 3, ["2", "2", "2"]),
        ({}, 9, ["1", "1", "1"]),
        ({"OMP_NUM_THREADS": "5,2"}, 4, ["5,2", "5", "5"]),
        ({"RAYON_NUM_THREADS": "7"}, 4, ["2", "2", "7"]),
    ],
)
def test_what_the_user_has_set_stays(given, instances, counts):
    variables = with_share(Interpreter("python", given), 8, instances).variables
    names = ("OMP_NUM_THREADS", "ORT_INTRA_OP_NUM_THREADS", "RAYON_NUM_THREADS")
    assert [variables[name] for name in names] == counts


def test_a_wait_policy_of_the_users_stays():
    given = {"OMP_WAIT_POLICY": "ACTIVE"}
    assert "GOMP_SPINCOUNT" not in with_share(Interpreter("python", given), 8, 1).variables


def test_libraries_start_no_threads_in_an_instance_that_has_one_core(tmp_path):
    code = """
        import os
        import numpy as np
        import onnxruntime, onnxruntime.datasets, tokenizers

        def started_by(function):
            before = len(os.listdir("/proc/self/task"))
            kept = function()
            return len(os.listdir("/proc/self/task")) - before

        async def infer(x):
            file = onnxruntime.datasets.get_example("sigmoid.onnx")
            tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
            counts = [
                started_by(lambda: np.ones((256, 256)) @ np.ones((256, 256))),
                started_by(lambda: onnxruntime.InferenceSession(file)),
                started_by(lambda: tokenizer.encode_batch(["a", "b"])) - 1,  # Its caller waits.
            ]
            return {"y": np.array(counts, np.float32)}
    """
    write_model(tmp_path, "m", X_TO_Y + "instance_group { count: 2 }", code)
    two = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    with serve(tmp_path, command=("taskset", "-c", two, *TERCET)) as server:
        assert server.http.infer("m", probe_body()).data() == [0, 0, 0]

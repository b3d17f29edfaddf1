from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tritonclient.http as triton
from huggingface_hub import hf_hub_download

from tercet.model_repo.backends.onnx import settings as onnx_settings
from tercet.model_repo.backends.onnx.backend import OnnxBackend
from tercet.model_repo.backends.tokenizer import parse_tokenizer
from tercet.model_repo.config.folder import read_folder
from tercet.model_repo.config.options import LoadOptions
from tercet.model_repo.instances.loading import plan_instances
from tercet.model_repo.ipc.problems import LoadError
from tercet.model_repo.repository.embedding import HUB_MODEL
from tercet.server.settings.fields import Settings
from tests.support import repos
from tests.support.http import given, probe_body
from tests.support.scripts import start_bytes
from tests.support.server import check, serve, wait_for

NEGATE = "g (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }"
TEXT = "g (string[n] x, int64 i) => (string y) { y = Gather(x, i) }"
LOOKUP = """
g (int64[n, 1] x) => (float[n, 1] y) {
    table = Constant<value = float[2] {10, 20}>()
    y = Gather(table, x)
}
"""
LOOP = """
g (int64 x) => (int64 y) {
    go = Constant<value = bool {1}>()
    y = Loop(x, go, x) <body = b (int64 i, bool on, int64 v) => (bool more, int64 w) {
        more = Identity(on)
        w = Neg(v)
    }>
}
"""
TUNED = """
max_batch_size: 8
instance_group { kind: KIND_GPU gpus: 1 }
optimization { graph { level: 2 } priority: PRIORITY_MAX execution_accelerators {
  gpu_execution_accelerator { name: "cuda" parameters { key: "use_tf32" value: "0" } }
  gpu_execution_accelerator { name: "tensorrt"
    parameters { key: "precision_mode" value: "FP16" }
    parameters { key: "max_workspace_size_bytes" value: "1024" }
    parameters { key: "trt_engine_cache_enable" value: "1" } } } }
parameters { key: "intra_op_thread_count" value { string_value: "1" } }
parameters { key: "enable_mem_pattern" value { string_value: "0" } }
parameters { key: "cudnn_conv_algo_search" value { string_value: "1" } }
parameters { key: "memory.enable_memory_arena_shrinkage" value { string_value: "cpu:0" } }
"""
TUNED_ANYWHERE = TUNED.replace("kind: KIND_GPU gpus: 1", "count: 1")


def write_onnx(root, name, graph, config=None):
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>\n' + graph)
    onnx.save(model, repos.write_model(root, name, config) / "model.onnx")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_onnx(root, "negate", NEGATE)
    batching = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    write_onnx(root, "batched", NEGATE, 'platform: "onnxruntime_onnx"\n' + batching)
    write_onnx(root, "text", TEXT)
    write_onnx(root, "loop", LOOP)
    write_onnx(root, "tuned", NEGATE, TUNED_ANYWHERE)
    write_onnx(root, "lookup", LOOKUP, batching)
    write_onnx(root, "echo", "g (string[n, 1] x) => (string[n, 1] y) { y = Identity(x) }", batching)
    with serve(root, "--with-embeddings") as server:
        yield server


def test_the_config_is_read_from_the_graph(server):
    metadata = server.http.get("/v2/models/negate").json
    assert metadata["platform"] == "onnxruntime_onnx"
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
    assert server.http.infer("negate", probe_body(x=[1] * 20, shape=[10, 2])).data() == [-1] * 20


def test_requests_are_joined_and_split(server):
    bodies = [probe_body(x=[1, 2], shape=[1, 2]), probe_body(x=[3, 4, 5, 6], shape=[2, 2])]
    pending = [server.http.start("batched", body) for body in bodies]
    assert [request.answer().data() for request in pending] == [[-1, -2], [-3, -4, -5, -6]]
    assert server.metric("nv_inference_exec_count", model="batched") == 1


def test_a_bad_row_fails_only_its_own_request(server):
    bodies = [{"inputs": [given("x", [index], "INT64", [1, 1])]} for index in (0, 5, 1)]
    first, bad, last = [p.answer() for p in [server.http.start("lookup", b) for b in bodies]]
    assert (first.data(), bad.status, last.data()) == ([10], 400, [20])


def test_bytes_that_are_not_text_fail_only_their_own_request(server):
    pending = [start_bytes(server, "echo", text) for text in (b"a", b"\xff", b"b")]
    first, bad, last = [request.answer() for request in pending]
    assert (first.data(), bad.status, last.data()) == (["a"], 400, ["b"])
    assert "input 'x' for model 'echo' is not UTF-8" in bad.error


def test_strings_scalars_and_a_bad_index(server):
    def pick(index):
        inputs = [given("x", ["a", "日本"], "BYTES"), given("i", [index], "INT64")]
        return server.http.infer("text", {"inputs": inputs})

    assert pick(1).data() == ["日本"]
    assert pick(2).status == 400


def test_a_hang_up_terminates_the_run(server):
    pending = server.http.start("loop", {"inputs": [given("x", [2**62], "INT64")]})
    wait_for(lambda: server.metric("nv_inference_exec_count", model="loop"))
    pending.hang_up()
    assert server.http.infer("loop", {"inputs": [given("x", [3], "INT64")]}).data() == [-3]
    assert server.metric("tercet_instance_restarts") == 0


def test_the_embedding_pipeline_equals_a_direct_run(server):
    sentences = ["A cat sits on the mat.", "A kitten rests on a rug.", "税率 🙂", "", "word " * 254]
    text = triton.InferInput("text", [len(sentences)], "BYTES")
    text.set_data_from_numpy(np.array(sentences, object))
    with triton.InferenceServerClient(f"127.0.0.1:{server.http.port}") as client:
        served = client.infer("embed", [text]).as_numpy("embedding")

    tokenizer = parse_tokenizer(Path(hf_hub_download(HUB_MODEL, "tokenizer.json")).read_text())
    session = onnxruntime.InferenceSession(hf_hub_download(HUB_MODEL, "onnx/model.onnx"))
    for sentence, vector in zip(sentences, served, strict=True):
        ids = np.array([tokenizer.encode(sentence).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-5)
    assert served[0] @ served[1] > 0.5 > served[0] @ served[2]


def test_a_config_that_contradicts_the_graph(tmp_path):
    write_onnx(tmp_path, "dims", NEGATE, repos.tensor("input", "x", dims="2"))
    write_onnx(tmp_path, "type", NEGATE, "\n" + repos.tensor("output", "y", "INT8", "-1, 2"))
    (repos.write_model(tmp_path, "pointer") / "model.onnx").write_text("version 1\noid sha256:0")
    status, output = check(tmp_path)
    assert status == 1
    assert "dims/config.pbtxt:1: tensor 'x': the model expects dims [-1,2]" in output
    assert "type/config.pbtxt:2: configuration expects datatype TYPE_INT8" in output
    assert "Git LFS pointer" in output


def plan(tmp_path, config, **flags):
    write_onnx(tmp_path, "m", NEGATE, config)
    options = LoadOptions.from_flags(Settings(**flags))
    return plan_instances(read_folder(tmp_path / "m", options=options), 1)[0]


def test_a_model_with_no_kind_runs_on_the_cpu_and_says_so(server):
    assert server.http.infer("tuned", probe_body(x=[1, 2], shape=[1, 2])).data() == [-1, -2]
    [group] = server.http.get("/v2/models/tuned/config").json["instance_group"]
    assert group["kind"] == "KIND_CPU"
    assert "'gpu_execution_accelerator' has no effect on the CPU" in server.output
    assert "'optimization.priority' has no effect" in server.output
    assert "parameter '" not in server.output


@pytest.mark.parametrize("group", ["kind: KIND_GPU", "gpus: 1"])
def test_a_model_for_a_gpu_does_not_load_without_cuda(tmp_path, group):
    with pytest.raises(LoadError, match="specifies KIND_GPU but no GPUs") as raised:
        OnnxBackend(plan(tmp_path, f"instance_group {{ {group} }}")).describe()
    assert "install onnxruntime-gpu" in raised.value.problem.hint


def test_nor_when_cuda_is_there_and_does_not_start(tmp_path):
    cpu = ["CPUExecutionProvider"]
    with pytest.raises(LoadError, match="did not start on GPU 1"):
        onnx_settings.check_gpu(plan(tmp_path, TUNED), [onnx_settings.CUDA, *cpu], cpu)


def test_settings_reach_the_session(tmp_path):
    backend = OnnxBackend(plan(tmp_path, TUNED_ANYWHERE))
    assert "dynamic_batching" in backend.describe().config
    options = backend._session.get_session_options()
    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert (options.intra_op_num_threads, options.enable_mem_pattern) == (1, False)


def test_providers_are_chosen_as_triton_chooses_them(tmp_path):
    with_cuda = [onnx_settings.CUDA, "CPUExecutionProvider"]
    assert list(onnx_settings.choose_providers(plan(tmp_path, ""), with_cuda)) == with_cuda
    on_cpu = plan(tmp_path, "instance_group { kind: KIND_CPU }")
    assert list(onnx_settings.choose_providers(on_cpu, with_cuda)) == with_cuda[1:]
    tensorrt, cuda, _ = onnx_settings.choose_providers(plan(tmp_path, TUNED), with_cuda).values()
    assert cuda == {"device_id": "1", "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
    assert tensorrt == {
        "device_id": "1",
        "trt_fp16_enable": "True",
        "trt_max_workspace_size": "1024",
        "trt_engine_cache_enable": "True",
    }
    with pytest.raises(LoadError, match="unknown Execution Accelerator 'tpu'"):
        onnx_settings.choose_providers(plan(tmp_path, TUNED.replace("tensorrt", "tpu")), with_cuda)


def test_the_flags_that_bear_on_onnx(tmp_path):
    settings = ["enable-global-threadpool=1", "intra_op_thread_count=2", "default-max-batch-size=6"]
    backend = OnnxBackend(plan(tmp_path, "", backend_config=[f"onnxruntime,{s}" for s in settings]))
    config = backend.describe().config
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (6, [2])
    assert backend._session.get_session_options().intra_op_num_threads == 2
    with pytest.raises(LoadError, match="lacks the input 'x'"):
        OnnxBackend(plan(tmp_path, "", strict_model_config=True)).describe()

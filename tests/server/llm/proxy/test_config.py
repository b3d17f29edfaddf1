"""The proxy's YAML, and the commands' errors."""

from pathlib import Path

import psutil
import pytest

from tercet.model_repo.ipc.problems import LoadError
from tercet.server.cli import llm as llm_command
from tercet.server.llm.proxy.config import read_config
from tercet.server.llm.proxy.launch import commands
from tests.server.llm.servers import started
from tests.support.ports import free_ports
from tests.support.server import wait_for
from tests.support.tiny_llm import write_tiny

ROOT = Path(__file__).parents[4]
EXAMPLE = (ROOT / "docs/examples/disaggregated.yaml").read_text()
GPU_KEYS = """\
backend: pytorch
free_gpu_memory_fraction: 0.25
kv_cache_config: {enable_block_reuse: true}
router: {type: load_balancing, use_tokens: true, tokens_per_block: 32}
max_retrys: 3
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "config.yaml").write_text(text, encoding)
    return read_config(tmp_path / "config.yaml")


def test_the_example(tmp_path):
    config = read(tmp_path, EXAMPLE)
    assert (config.port, config.unused, config.max_local_prefill_length) == (8000, [], None)
    context, generation = (" ".join(command) for command in commands(config).values())
    assert (
        "--max-batch-size=64 --max-num-tokens=512 --http-address=localhost --http-port=8001"
        in context
    )
    assert "--max-batch-size=32 --max-num-tokens=256" in generation
    assert read(tmp_path, EXAMPLE.replace("\n", "\r\n"), "utf-8-sig") == config
    quantized = commands(read(tmp_path, f"{EXAMPLE}\nquantization: int8"))
    assert ["--quantization=int8" in command for command in quantized.values()] == [True, True]


def test_the_example_for_llama_cpp(tmp_path):
    text = (ROOT / "docs/examples/disaggregated-llama-cpp.yaml").read_text()
    config = read(tmp_path, text.replace("/dev/shm/kv", str(tmp_path)))
    assert (config.generation.engine, config.unused) == ("llama.cpp", [])


def test_keys_are_inherited_and_those_without_effect_are_told_once(tmp_path):
    config = read(tmp_path, GPU_KEYS + EXAMPLE)
    assert config.context.router == config.generation.router
    assert config.context.router.use_tokens
    assert config.unused == [
        *("backend", "free_gpu_memory_fraction", "kv_cache_config"),
        *("max_retrys (did you mean max_retries?)", "router.tokens_per_block"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("num_instances: 1", "num_instances: 2", "context_servers.num_instances is 2"),
        ("max_retries: 1", "max_batch_size: 64", "'max_batch_size' is 64 at the top level, but 32"),
        ("max_retries: 1", "router: {type: fastest}", "context_servers.router.type: .*'fastest'"),
        ("max_retries: 1", "max_retries: many", "max_retries: Expected `int`"),
        ("max_retries: 1", "disagg_cluster: {cluster_uri: x}", "'disagg_cluster' is not supported"),
        ("localhost:8002", "localhost", "generation_servers.urls, 'localhost' is not an address"),
        ("localhost:8002", "127.0.0.256:8002", "'127.0.0.256:8002' is not an address"),
        ("localhost:8002", "[:::1]:8002", r"'\[:::1\]:8002' is not an address"),
        ('"localhost:8002"', '"a:1", "a:1"', "lists a server twice"),
        ('urls: ["localhost:8001"]', "", "context_servers: .*`urls`"),
        ("generation_servers", "generation", "`generation_servers`"),
        ("port: 8000", "\tport: 8000", "config.yaml:3: "),
        (EXAMPLE, "", "expected keys such as"),
        ("max_retries: 1", "quantization: int4", "context_servers.quantization: .*'int4'.* int8"),
        ("model:", "# model:", "must name their 'model'"),
        ("max_retries: 1", "engine: sglang", "context_servers.engine: .*'sglang'.* llama.cpp"),
        ("max_num_tokens: 256", "urls: [a:1]", "config.yaml:15: the key 'urls' is given twice"),
        ("max_retries: 1", "engine: vllm", "--start-servers cannot start vllm"),
        ("max_num_tokens: 256", "engine: vllm", "set 'engine' once"),
        ("max_retries: 1", "engine: llama.cpp", "needs 'slot_save_path'"),
        ("max_retries: 1", "engine: llama.cpp\nslot_save_path: absent", "'absent' is not a folder"),
        ("8002", "8001", "localhost:8001 is in both phases"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named(tmp_path, old, new, words):
    with pytest.raises(LoadError, match=words):
        commands(read(tmp_path, EXAMPLE.replace(old, new)))


def test_a_key_may_override_a_merged_one(tmp_path):
    text = "context_servers: &a {urls: ['a:1'], threads: 3}\n"
    config = read(tmp_path, text + "generation_servers: {<<: *a, urls: ['b:1']}")
    assert (config.generation.urls, config.generation.threads) == (["http://b:1"], 3)


def test_keys_of_another_engine_are_told(tmp_path):
    keys = """\
engine: vllm
internal_request_auth_key: secret
router: {type: kv_cache_aware}
conditional_disagg_config: {max_local_prefill_length: 1}
"""
    assert read(tmp_path, keys + EXAMPLE).unused == [
        "internal_request_auth_key (it is for 'engine: tensorrt-llm')",
        "conditional_disagg_config (it is for 'engine: tercet')",
        "kv_cache_aware (it is for 'engine: tercet')",
    ]


def test_a_servers_key_comes_from_the_file_or_the_environment_or_the_proxy(tmp_path, monkeypatch):
    file = tmp_path / "config.yaml"
    file.write_text(EXAMPLE + "  server_api_key: own\n")
    assert list(read_config(file).server_keys().values()) == [None, "own"]
    assert list(read_config(file, "proxy's").server_keys().values()) == ["proxy's", "own"]
    monkeypatch.setenv("TERCET_SERVER_API_KEY", "shared\r\n")
    assert list(read_config(file, "proxy's").server_keys().values()) == ["shared", "own"]


@pytest.mark.parametrize(
    "lines",
    [
        "server_api_key: secret é",
        "  server_api_key: secret\nserver_api_key: secret2",
        "  internal_request_auth_key: secret\ninternal_request_auth_key: secret2",
    ],
)
def test_an_error_never_quotes_a_key(tmp_path, lines):
    with pytest.raises(LoadError, match="_key'") as caught:
        read(tmp_path, EXAMPLE + lines)
    assert "secret" not in str(caught.value)


def test_the_proxy_may_not_be_one_of_its_servers(tmp_path):
    config = read(tmp_path, EXAMPLE)
    config.check_apart("localhost", 8000)
    config.check_apart("127.0.0.2", 8002)
    for host in ("localhost", "127.0.0.1", "0.0.0.0"):
        with pytest.raises(LoadError, match="localhost:8002 has the proxy's own address"):
            config.check_apart(host, 8002)


def test_a_server_needs_a_port_for_requests(model, capsys):
    with pytest.raises(SystemExit):
        llm_command.main([str(model), "--allow-http=false"])
    assert "--allow-http=false needs --grpc-port" in capsys.readouterr().err


def test_a_server_that_cannot_start_stops_the_others(model, tmp_path):
    (write_tiny(tmp_path) / "tokenizer.json").unlink()
    config = {
        name: {"model": str(folder), "urls": [f"127.0.0.1:{port}"]}
        for name, folder, port in zip(
            ["context_servers", "generation_servers"], [model, tmp_path], free_ports(2), strict=True
        )
    }
    arguments = "disaggregated", "-c", "config.yaml", "--start-servers"
    with started(*arguments, config=config | {"port": 0, "backend": "pytorch"}) as front:
        assert front.process.wait() == 1
        assert "tokenizer.json: cannot read" in front.output
        assert "did not start" in front.output
        assert front.output.count("backend") == 1


def test_started_servers_die_with_a_killed_proxy(model):
    phase = {"model": str(model), "urls": [f"127.0.0.1:{free_ports(1)[0]}"]}
    config = {"port": 0, "context_servers": phase, "generation_servers": phase}
    with started("disaggregated", "-c", "config.yaml", "--start-servers", config=config) as front:
        assert front.ready().post(prompt="Hi").status == 200
        server, _, host = psutil.Process(front.process.pid).children(recursive=True)
        front.process.kill()
        wait_for(lambda: has_ended(server) and has_ended(host))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

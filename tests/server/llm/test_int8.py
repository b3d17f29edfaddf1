"""A quantized model on real servers: alone, split, and in a repository."""

import pytest

from tests.server.llm.servers import llm, proxy, tokens_of
from tests.server.llm.test_kv_transfer import cancel, prefill
from tests.support.repos import parameter, write_model
from tests.support.server import serve
from tests.support.tiny_llm import prompt_of

BODY = {"prompt": prompt_of(70), "max_tokens": 40, "return_token_ids": True, "logprobs": 0}


@pytest.fixture(scope="module")
def servers(model):
    with (
        llm(model, "--quantization=int8") as context,
        llm(model, "--quantization=INT8") as generation,
    ):
        yield context.ready(), generation.ready()


def logprobs_of(answer):
    return answer.json["choices"][0]["logprobs"]["token_logprobs"]


def test_a_split_answer_equals_one_servers_and_is_near_fp32(servers, cluster):
    context, generation = servers
    with proxy([context], [generation]) as front:
        split = logprobs_of(front.ready().post(**BODY))
    assert generation.gauge("llm_tokens_prefilled") == 0
    assert split == logprobs_of(context.post(**BODY))
    assert 0 < abs(split[0] - logprobs_of(cluster.context.post(**BODY))[0]) < 0.2


def test_the_default_pool_holds_twice_the_tokens(servers, cluster):
    assert servers[0].gauge("kv_blocks_capacity") == 2 * cluster.context.gauge("kv_blocks_capacity")


def test_kv_of_another_quantization_is_refused(servers, cluster):
    fields = prefill(servers[0], "Hello")
    refused = cluster.generation.post(**fields)
    assert refused.status == 400
    assert "another model or quantization" in refused.json["error"]["message"]
    cancel(servers[0], fields)


def test_the_parameter_works_like_the_flag(servers, model, tmp_path):
    for name in "Int8", "int4":
        config = parameter("model", model) + parameter("quantization", name)
        write_model(tmp_path, name, 'backend: "llm"\n' + parameter("threads", 1) + config)
    with serve(tmp_path, "--exit-on-error=false") as server:
        body = BODY | {"model": "Int8", "temperature": 0, "ignore_eos": True}
        answer = server.http.send("POST", "/v1/completions", body).answer()
        assert "parameter 'quantization' must be none or int8; got 'int4'" in server.output
        assert "has no effect" not in server.output
    expected = servers[0].post(**BODY)
    assert (tokens_of(answer), logprobs_of(answer)) == (tokens_of(expected), logprobs_of(expected))

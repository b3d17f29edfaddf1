"""One request across three real processes: hang-ups in every phase, deaths, and signed state."""

import base64
import signal
from contextlib import ExitStack, closing

import openai
import pytest

from tests.server.llm.servers import Relay, events_of, llm, proxy, tokens_of
from tests.support.hosts import hosts_of
from tests.support.server import PATIENCE, wait_for
from tests.support.tiny_llm import prompt_of, write_tiny

ENDLESS = 150_000  # Tokens, to prefill or to generate.
LARGE = 1500  # Their KV is 6 MB, which is more than windows and sockets hold.
FETCH, COMPLETE = b"GET /tercet/leases", b"POST /v1/completions"


def prefill(server, prompt, **fields):
    """Do the context phase by hand, and return the fields of the generation phase."""
    answer = server.post(
        prompt=prompt, disaggregated_params={"request_type": "context_only"}, **fields
    )
    params = answer.json["choices"][0]["disaggregated_params"] | {"request_type": "generation_only"}
    return {"prompt": answer.json["prompt_token_ids"], "disaggregated_params": params, **fields}


def cancel(server, fields):
    path = f"/tercet/leases/{fields['disaggregated_params']['ctx_request_id']}"
    assert server.http.send("DELETE", path).answer().status == 200


def assert_hang_up_stops(server, *pendings):
    before = server.outcomes("client_left")
    for pending in pendings:
        pending.hang_up()
    wait_for(lambda: server.outcomes("client_left") == before + len(pendings))


@pytest.mark.parametrize("length", [1, 31, 32, 33, 400])
def test_each_server_does_only_its_phase(cluster, length):
    def counts():
        kinds = "llm_tokens_prefilled", "llm_tokens_generated"
        return [
            server.gauge(kind) for server in (cluster.context, cluster.generation) for kind in kinds
        ]

    body = {"prompt": prompt_of(length, 1000 + length), "max_tokens": 40, "return_token_ids": True}
    before = counts()
    split = tokens_of(cluster.proxy.post(**body))
    assert [new - old for new, old in zip(counts(), before, strict=True)] == [length, 1, 0, 39]
    assert split == tokens_of(cluster.context.post(**body)) == tokens_of(cluster.proxy.post(**body))


def test_a_hang_up_in_prefill_or_in_the_context_servers_queue(cluster):
    running = [cluster.proxy.start(prompt=prompt_of(ENDLESS, seed)) for seed in range(4)]
    cluster.context.wait_gauge("requests_live", 4)
    queued = cluster.proxy.start(prompt="Hi")
    cluster.context.wait_gauge("requests_live", 5)
    wait_for(lambda: cluster.context.metric("nv_inference_pending_request_count") == 1)
    assert_hang_up_stops(cluster.context, queued)
    assert cluster.context.gauge("kv_blocks_held") > 0
    assert_hang_up_stops(cluster.context, *running)


def test_a_hang_up_while_the_context_reply_is_on_its_way(cluster):
    with cluster.to_context.holding(COMPLETE, reply_bytes=0):
        pending = cluster.proxy.start(prompt=prompt_of(40))
        assert cluster.to_context.held.wait(PATIENCE)
        assert cluster.context.gauge("kv_blocks_held") == 2
        assert_hang_up_stops(cluster.context, pending)
        cluster.context.wait_idle()


def test_a_hang_up_between_the_phases(cluster):
    with cluster.to_generation.holding(COMPLETE):
        pending = cluster.proxy.start(prompt=prompt_of(40), stream=True)
        assert cluster.to_generation.held.wait(PATIENCE)
        assert cluster.context.gauge("kv_blocks_held") == 2
        assert_hang_up_stops(cluster.context, pending)
        cluster.context.wait_idle()


def test_a_hang_up_in_mid_transfer(cluster):
    with cluster.for_kv.holding(FETCH, reply_bytes=100_000):
        pending = cluster.proxy.start(prompt=prompt_of(LARGE))
        assert cluster.for_kv.held.wait(PATIENCE)
        assert cluster.context.gauge("kv_blocks_held") == 47
        assert_hang_up_stops(cluster.context, pending)
        cluster.context.wait_idle()


def test_a_hang_up_in_decode_or_in_the_generation_servers_queue(cluster):
    running = [
        cluster.proxy.start(prompt="Hi", max_tokens=ENDLESS, stream=stream)
        for stream in [True, False] * 2
    ]
    cluster.generation.wait_gauge("requests_live", 4)
    queued = cluster.proxy.start(prompt="Hi")
    cluster.generation.wait_gauge("requests_live", 5)
    wait_for(lambda: cluster.generation.metric("nv_inference_pending_request_count") == 1)
    cluster.context.wait_idle()
    assert_hang_up_stops(cluster.generation, queued)
    assert cluster.generation.gauge("kv_blocks_held") >= 4
    assert_hang_up_stops(cluster.generation, *running)


def test_a_cancel_frees_nothing_in_mid_transfer(cluster):
    body = {"prompt": prompt_of(LARGE, 1), "return_token_ids": True}
    fields = prefill(cluster.context, **body)
    with cluster.for_kv.holding(FETCH, reply_bytes=100_000):
        pending = cluster.generation.start(**fields)
        assert cluster.for_kv.held.wait(PATIENCE)
        cancel(cluster.context, fields)
        assert cluster.context.post(prompt="A later request").status == 200
        assert cluster.context.gauge("kv_blocks_held") == 47
    assert tokens_of(pending.answer()) == tokens_of(cluster.context.post(**body))


def test_leases_take_no_place_in_the_batch(cluster):
    leases = [prefill(cluster.context, f"Prompt {number}") for number in range(6)]
    assert cluster.context.gauge("kv_blocks_held") == 6
    assert [cluster.generation.post(**fields).status for fields in leases] == [200] * 6


def test_either_server_does_either_phase_or_both(cluster):
    body = {"prompt": "Hello", "return_token_ids": True}
    expected = tokens_of(cluster.context.post(**body))
    for second in (cluster.context, cluster.generation):
        assert tokens_of(second.post(**prefill(cluster.generation, **body))) == expected
    short = prefill(cluster.context, max_tokens=1, **body)
    assert tokens_of(cluster.generation.post(**short)) == expected[:1]


def test_a_client_cannot_steer_the_transfer(cluster):
    fields = prefill(cluster.context, "Hello")
    params = fields["disaggregated_params"]
    refused = cluster.proxy.post(**fields)
    assert (refused.status, refused.json["error"]["param"]) == (400, "disaggregated_params")

    state = base64.b64decode(params["encoded_opaque_state"])
    elsewhere = state.replace(cluster.for_kv.url.encode(), cluster.to_context.url.encode())
    assert elsewhere != state
    for changes, status in [
        ({"encoded_opaque_state": base64.b64encode(elsewhere).decode()}, 403),
        ({"encoded_opaque_state": "not base64 é"}, 403),
        ({"encoded_opaque_state": None}, 403),
        ({"first_gen_tokens": [params["first_gen_tokens"][0] + 1]}, 400),
    ]:
        answer = cluster.generation.post(**fields | {"disaggregated_params": params | changes})
        assert answer.status == status
        assert "encoded_opaque_state" in answer.json["error"]["message"]
    assert cluster.generation.post(**fields | {"prompt": "Jello"}).status == 400
    assert cluster.context.http.get(f"/tercet/leases/{params['ctx_request_id']}").status == 403

    assert cluster.generation.post(**fields).status == 200
    again = cluster.generation.post(**fields)
    assert again.status == 502
    assert "no such lease" in again.json["error"]["message"]


def test_the_host_header_is_not_what_gets_signed(cluster):
    body = {"prompt": "Hi", "disaggregated_params": {"request_type": "context_only"}}
    host = {"Host": cluster.for_kv.url.removeprefix("http://")}
    answer = cluster.generation.http.send("POST", "/v1/completions", body, host).answer()
    [choice] = answer.json["choices"]
    state = base64.b64decode(choice["disaggregated_params"]["encoded_opaque_state"])
    assert f"{cluster.generation.url}/".encode() in state
    cancel(cluster.generation, choice)


def test_peers_share_a_token_and_a_model(cluster, model, tmp_path):
    env = {"TERCET_WORKER_TOKEN": "shared"}
    with ExitStack() as stack:
        first, second, other = (
            stack.enter_context(llm(folder, env=env | {"XDG_STATE_HOME": str(tmp_path / name)}))
            for name, folder in zip(
                "abc", [model, model, write_tiny(tmp_path / "m", 1)], strict=True
            )
        )
        fields = prefill(first.ready(), "Hello")
        stranger = cluster.generation.post(**fields)
        assert stranger.status == 403
        assert "TERCET_WORKER_TOKEN" in stranger.json["error"]["message"]
        assert "another model" in other.ready().post(**fields).json["error"]["message"]
        assert second.ready().post(**fields).status == 200


def test_the_leases_of_a_killed_proxy_run_out_and_waiting_prefill_goes_on(cluster, model):
    with (
        llm(model, "--kv-lease-timeout-secs=1", "--kv-cache-tokens=64") as context,
        proxy([context.ready()], [cluster.to_generation]) as doomed,
        cluster.to_generation.holding(COMPLETE),
        closing(doomed.ready().start(prompt=prompt_of(40)).connection),
    ):
        assert cluster.to_generation.held.wait(PATIENCE)
        doomed.process.kill()
        assert context.post(prompt=prompt_of(40, 1)).status == 200  # It needs the whole pool.
        assert context.outcomes("deadline") == 1

        prefill(context, prompt_of(40))
        context.wait_idle()  # With no new traffic.
        assert context.outcomes("deadline") == 2


def test_a_server_bounds_the_bodies_that_it_holds_and_has_a_short_name(model):
    with llm(model, "--max-request-bytes=300000", "--served-model-name=maker/tiny:1") as server:
        label = "x" * 100_000  # It never reaches the model, whose own budget cannot see it.
        endless = server.ready().start(prompt="Hi", max_tokens=ENDLESS, user=label)
        server.wait_gauge("requests_live", 1)
        for heavy in ({"user": label}, {"metadata": [[]] * 1000}):
            refused = server.post(prompt="Hi", **heavy)
            assert (refused.status, b"--max-request-bytes" in refused.body) == (503, True)
        assert_hang_up_stops(server, endless)
        wait_for(lambda: server.post(prompt="Hi", user=label).status == 200)

        assert server.post(prompt="Hi", model="tiny:1").status == 200
        assert server.http.get("/v1/models/tiny:1").json["id"] == "maker/tiny:1"


def test_a_proxy_bounds_its_requests_and_finishes_them_until_a_second_signal(cluster):
    with proxy([cluster.context], [cluster.to_generation], None, "--max-requests=2") as front:
        endless = front.ready().start(prompt="Hi", max_tokens=ENDLESS)
        cluster.generation.wait_gauge("requests_live", 1)
        with cluster.to_generation.holding(COMPLETE):
            short = front.start(prompt="Hi")
            assert cluster.to_generation.held.wait(PATIENCE)
            third = front.post(prompt="Hi")
            assert (third.status, b"--max-requests" in third.body) == (503, True)
            front.process.terminate()
            wait_for(lambda: "stopping" in front.output)
        assert short.answer().status == 200
        front.process.terminate()
        assert front.process.wait() == 0
        with pytest.raises(ConnectionError):
            endless.answer()


def test_a_dead_server_is_retried_on_another_until_the_first_token(cluster, model):
    body = {"prompt": prompt_of(50, 5), "return_token_ids": True}
    expected = tokens_of(cluster.context.post(**body))
    with ExitStack() as stack:
        first, second, third = (stack.enter_context(llm(model)) for _ in range(3))
        relay = stack.enter_context(closing(Relay()))
        relay.port = second.ready().ports["http"]
        contexts, generators = [first.ready(), cluster.context], [relay, third.ready()]
        front = stack.enter_context(proxy(contexts, generators, max_retries=2)).ready()

        # The context server dies between the phases, and then the generation server does.
        with relay.holding(COMPLETE):
            pending = front.start(stream=True, **body)
            assert relay.held.wait(PATIENCE)
            for server in (first, second):
                server.process.kill()
                server.process.wait()
        *chunks, _ = events_of(pending.answer().body)
        assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == expected
        assert front.http.get("/health").status == 200

        with front.client() as client:
            options = {"max_tokens": ENDLESS, "extra_body": {"ignore_eos": True}}
            for victim, words in [
                (hosts_of(third.process)[0], "died"),
                (third.process, f"{third.url} broke off"),
            ]:
                wait_for(lambda: front.http.get("/health").status == 200)
                stream = client.completions.create(
                    model="tiny", prompt="Hi", stream=True, **options
                )
                next(stream)
                victim.send_signal(signal.SIGKILL)
                with pytest.raises(openai.APIError, match=words):
                    list(stream)
        third.process.wait()
        assert front.http.get("/health").status == 503
        assert front.post(**body).status in (502, 503)

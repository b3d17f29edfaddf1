"""A cancel stops real PyTorch, transformers and ONNX Runtime code, and harms no other request."""

import json

import pytest

from tests.support.http import probe_body
from tests.support.repos import parameter
from tests.support.server import serve, wait_for
from tests.support.stopping import assert_stopped, hang_up, run, script, start, write_runner

FOREVER = 2**62
PAIRS = """max_batch_size: 2
dynamic_batching { preferred_batch_size: [2] max_queue_delay_microseconds: 600000000 }
"""
SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 600000000 }\n"
HOOKS = "len(sys.modules['torch'].nn.modules.module._global_forward_pre_hooks)"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """No model imports a framework before a request makes it."""
    root = tmp_path_factory.mktemp("frameworks")
    write_runner(root, "triton", "triton")
    write_runner(root, "trio", "trio", parameter("max_concurrency", 4))
    write_runner(root, "plain", "plain")
    write_runner(root, "pairs", "triton", PAIRS)
    write_runner(root, "opted_out", "triton", parameter("interruptible", "false"))
    write_runner(root, "stateful", "triton", SEQUENCES)
    # The frameworks' own deprecation warnings are not errors here.
    with serve(root, env={"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}) as server:
        yield server


def after_cancel(body):
    return "note('start', name)\nwhile not request.is_cancelled(): time.sleep(0.001)\n" + body


def cancel(server, model, name, body):
    pending = start(server, model, name, body)
    server.wait_event("start", name)
    hang_up(server, model, pending)
    server.wait_live(0)


def test_pytorch_is_stopped_although_it_is_imported_after_the_cancel(server, name):
    cancel(server, "triton", name, after_cancel("spin(name)"))
    assert server.wait_event("finally", name)["error"] == "Stopped"
    assert run(server, "triton", f"return counts[{name!r}]") == 0


@pytest.mark.parametrize(
    ("model", "how"),
    [
        ("triton", "spin(name)"),
        ("triton", "t = Thread(target=spin, args=[name]); t.start(); t.join()"),
        ("trio", "spin(name)"),
        ("trio", "await trio.to_thread.run_sync(spin, name)"),
    ],
)
def test_pytorch_stops_and_later_answers_are_identical(server, name, model, how):
    before = run(server, model, "return forward(name)")
    assert_stopped(server, name, start(server, model, name, how))
    assert run(server, model, f"return forward(name), {HOOKS}") == [before, 0]


def test_no_module_starts_after_the_cancel_except_in_a_finally_block(server, name):
    body = f"""
net = layers()
net[0].register_forward_hook(lambda *_: wait())
def wait():
    note('start', name)
    while not {HOOKS}: time.sleep(0.001)
try:
    forward(name, net)
finally:
    forward(name + 'cleanup')
"""
    cancel(server, "triton", name, body)
    assert run(server, "triton", f"return counts['{name}'], counts['{name}cleanup']") == [1, 3]


def test_a_request_that_runs_beside_a_cancelled_one_goes_on(server, name):
    how = "await trio.to_thread.run_sync(spin, name)"
    staying = start(server, "trio", f"{name}stays", how)
    # This one keeps the hook in place, while the other runs modules.
    leaving = start(server, "trio", name, "await trio.to_thread.run_sync(spin, name, int)")
    server.wait_event("start", f"{name}stays")
    server.wait_event("start", name)
    hang_up(server, "trio", leaving)
    wait_for(lambda: run(server, "trio", f"forward(name); return {HOOKS}") == 1)
    count = f"return counts['{name}stays']"
    before = run(server, "trio", count)
    wait_for(lambda: run(server, "trio", count) > before)
    server.let_go(name)
    server.let_go(f"{name}stays")
    assert staying.answer().status == 200
    server.wait_live(0)


def test_a_batch_is_stopped_only_once_all_its_requests_have_left(server, name):
    def pair(name, body):
        request = probe_body(name, shape=[1, 1], script=script(name, body))
        return [server.http.start("pairs", request) for _ in range(2)]

    first, second = pair(name, "spin(name, lambda: count_to(3, 'step')); return 1")
    server.wait_event("start", name)
    hang_up(server, "pairs", first)
    steps = len(server.events("finally", "step"))
    wait_for(lambda: len(server.events("finally", "step")) > steps + 3)
    server.let_go(name)
    assert json.loads(second.answer().data()[0]) == 1

    first, second = pair(f"{name}b", f"count_to({FOREVER}, name)")
    server.wait_event("start", f"{name}b")
    first.hang_up()
    assert_stopped(server, f"{name}b", second)


def test_a_sequence_that_is_stopped_half_way_never_goes_on(server, name):
    first = {"sequence_id": 7, "sequence_start": True}
    assert run(server, "stateful", "return 1", **first) == 1
    pending = start(server, "stateful", name, f"count_to({FOREVER}, name)", sequence_id=7)
    assert_stopped(server, name, pending)
    assert start(server, "stateful", name, "return 1", sequence_id=7).answer().status == 400
    assert run(server, "stateful", "return count_to(7, name)", **first) == 7


def test_a_model_can_opt_out(server, name):
    cancel(server, "opted_out", name, after_cancel("note('saw', name, value=count_to(9, 'x'))"))
    assert server.wait_event("saw", name)["value"] == 9
    body = "spin(name, tercet.raise_if_cancelled)"
    assert_stopped(server, f"{name}b", start(server, "opted_out", f"{name}b", body))


@pytest.mark.parametrize(
    "make",
    ["torch.jit.trace(net, x)", "torch.compile(net, backend='eager', fullgraph=True)"],
    ids=["torchscript", "compile"],
)
def test_a_compiled_module_stops_at_its_next_call(server, name, make):
    body = f"""
import torch
net, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.ones(4)
compiled = self.compiled = {make}
self.before = compiled(x).tolist()
spin(name, lambda: compiled(x))
"""
    assert_stopped(server, name, start(server, "trio", name, body))
    again = "import torch; return self.compiled(torch.ones(4)).tolist() == self.before"
    assert run(server, "trio", again)


def test_a_cancel_neither_recompiles_nor_breaks_another_requests_module(server, name):
    compile_and_run = """
import torch
net, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.{}()), torch.ones(4)
graphs = self.graphs = []
def backend(graph, inputs):
    graphs.append(graph)
    return graph.forward
self.compiled = torch.compile(net, backend=backend, fullgraph=True)
return torch.equal(self.compiled(x), net(x))
"""
    assert run(server, "trio", compile_and_run.format("ReLU"))
    leaving = start(server, "trio", name, "await trio.to_thread.run_sync(spin, name, int)")
    server.wait_event("start", name)
    hang_up(server, "trio", leaving)
    wait_for(lambda: run(server, "trio", f"return {HOOKS}") == 1)
    again = "import torch; self.compiled(torch.ones(4)); return len(self.graphs)"
    assert run(server, "trio", again) == 1
    assert run(server, "trio", compile_and_run.format("Sigmoid"))
    server.let_go(name)
    server.wait_live(0)


STREAMER = """
import torch, transformers
model, tokenizer = gpt2()
model.lm_head.register_forward_hook(lambda *_: counts.update([name]) or time.sleep({pause}))
streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
ids = torch.ones(1, {prompt}, dtype=torch.long)
options = dict(input_ids=ids, streamer=streamer, max_new_tokens={tokens})
self.thread = Thread(target=model.generate, kwargs=options, daemon=True)
self.thread.start()
return [note('start', name) or text for text in streamer]
"""


def test_generate_in_a_streamers_thread_is_stopped(server, name):
    short = STREAMER.format(prompt=2, tokens=5, pause=0)
    before = run(server, "trio", short)
    cancel(server, "trio", name, STREAMER.format(prompt=2, tokens=4000, pause=0.05))
    assert run(server, "trio", f"self.thread.join(); return counts[{name!r}]") < 4000
    assert run(server, "trio", short) == before


def test_a_prompt_that_is_too_long_fails_only_its_request(server, name):
    answer = start(server, "trio", name, STREAMER.format(prompt=4097, tokens=5, pause=0)).answer()
    assert (answer.status, "IndexError" in answer.error) == (500, True)
    assert run(server, "trio", STREAMER.format(prompt=2, tokens=5, pause=0))


@pytest.mark.parametrize(
    ("model", "how"),
    [
        ("triton", "count_to({}, name)"),
        ("triton", "Thread(target=count_to, args=[{}, name]).start(); queue.Queue().get()"),
        ("trio", "count_to({}, name)"),
        ("trio", "Thread(target=count_to, args=[{}, name]).start(); await trio.sleep_forever()"),
        ("plain", "count_to({}, name)"),
    ],
)
def test_onnx_runtime_stops_in_the_middle_of_a_run(server, name, model, how):
    assert_stopped(server, name, start(server, model, name, how.format(FOREVER)))
    assert run(server, model, "return count_to(7, name)") == 7


@pytest.mark.parametrize("method", ["run_with_iobinding", "run_with_ort_values"])
def test_onnx_runtimes_other_ways_to_run_stop_too(server, name, method):
    body = f"return count_to({{}}, name, method={method!r})"
    assert_stopped(server, name, start(server, "plain", name, body.format(FOREVER)))
    assert run(server, "plain", body.format(7)) == 7


OPTIONS = "import onnxruntime\nself.options = getattr(self, 'options', onnxruntime.RunOptions())\n"


@pytest.mark.parametrize("given", ["self.options", "run_options=self.options"])
def test_a_models_own_run_options_stop_the_run_and_work_afterwards(server, name, given):
    body = OPTIONS + f"count_to({FOREVER}, name, {given})"
    assert_stopped(server, name, start(server, "plain", name, body))
    assert run(server, "plain", f"return count_to(7, name, {given})") == 7


def test_run_options_that_a_wanted_run_shares_are_left_alone(server, name):
    body = OPTIONS + f"await trio.to_thread.run_sync(count_to, {FOREVER}, name, self.options)"
    staying = start(server, "trio", f"{name}stays", body)
    server.wait_event("start", f"{name}stays")
    # This returns once the first run is inside ONNX Runtime.
    inside = "return any(f.f_code.co_name == 'run' and 'input_feed' in f.f_locals"
    wait_for(lambda: run(server, "trio", inside + " for f in sys._current_frames().values())"))
    leaving = start(server, "trio", name, body)
    server.wait_event("start", name)
    hang_up(server, "trio", leaving)
    assert run(server, "trio", "return self.options.terminate") is False
    assert not server.events("finally", f"{name}stays")
    assert_stopped(server, f"{name}stays", staying)

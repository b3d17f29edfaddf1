"""The network against transformers' tokens for each tiny model, and the files that it reads."""

import json
from pathlib import Path

import numpy as np
import pytest
import trio
from safetensors.numpy import save_file

from tercet.model_repo.backends.llm.blocks import BlockManager
from tercet.model_repo.backends.llm.checkpoint import Checkpoint
from tercet.model_repo.backends.llm.model_runner import ModelRunner
from tercet.model_repo.backends.llm.prompts import Prompts
from tercet.model_repo.backends.llm.request import GenerationRequest, Options
from tercet.model_repo.backends.llm.sampling import Sampler
from tercet.model_repo.backends.llm.scheduler import Scheduler, Sequence
from tercet.model_repo.ipc.problems import LoadError
from tercet.scheduler.errors import InferenceError
from tests.support import tiny_llm

# Written by tests/benchmarks/llm_transformers.py, from transformers in fp32.
REFERENCE = json.loads(Path(__file__).with_name("tiny-greedy.json").read_text())


def sequence_of(length):
    request = GenerationRequest(tiny_llm.prompt_of(length), Options())
    return Sequence(list(request.prompt), length, Sampler(request), lambda: False)


async def greedy(folder, lengths, count=16, max_num_tokens=300):
    runner = ModelRunner(Checkpoint(str(folder)), 64, 1)
    for block in range(64):  # What a broken request might leave behind.
        runner.write(block, memoryview(np.full(len(runner.read(0, 32)) // 4, np.nan, np.float32)))
    scheduler = Scheduler(BlockManager(64), 8, max_num_tokens, None)
    sequences = [sequence_of(int(length)) for length in lengths]
    for sequence in sequences:
        scheduler.add(sequence)
    while chunks := scheduler.schedule():
        for chunk, token in await runner.step(chunks):
            scheduler.update(chunk)
            sequence = chunk.sequence
            sequence.tokens += [] if token is None else [token]
            if len(sequence.tokens) == sequence.prompt_length + count:
                scheduler.remove(sequence)
    return {str(s.prompt_length): s.tokens[s.prompt_length :] for s in sequences}


@pytest.mark.parametrize("max_num_tokens", [7, 300])
@pytest.mark.parametrize("name", tiny_llm.FAMILY)
async def test_greedy_tokens_equal_transformers(tmp_path, name, max_num_tokens):
    folder = tiny_llm.write_tiny(tmp_path, **tiny_llm.FAMILY[name])
    assert await greedy(folder, REFERENCE[name], max_num_tokens=max_num_tokens) == REFERENCE[name]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llm.write_tiny(tmp_path_factory.mktemp("models") / "tiny")


async def test_a_pass_that_nobody_wants_is_not_finished(model):
    runner, scheduler = (
        ModelRunner(Checkpoint(str(model)), 99, 1),
        Scheduler(BlockManager(99), 8, 3000, None),
    )
    dropped, kept = sequence_of(2500), sequence_of(5)
    scheduler.add(dropped)
    scheduler.add(kept)

    async def drop():
        runner.drop(dropped)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(drop)
        results = await runner.step(scheduler.schedule())
    assert [(c.sequence, token) for c, token in results] == [(kept, REFERENCE["llama"]["5"][0])]


async def test_files_as_people_save_them(tmp_path):
    """In shards of other types, with byte-order marks, CRLF, and a template of its own."""
    folder = tiny_llm.write_tiny(tmp_path / "my model")
    (folder / "model.safetensors").unlink()
    arrays = {n: a.astype(np.float32) for n, a in tiny_llm.weights(tiny_llm.CONFIG, 0).items()}
    places = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(arrays)}
    for file in set(places.values()):
        save_file({n: a for n, a in arrays.items() if places[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}\n{{ m | tojson }}\n{% endfor %}"
    )
    for file in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    (folder / "._model.safetensors").write_text("stray")
    assert await greedy(folder, [5]) == {"5": REFERENCE["llama"]["5"]}
    assert Checkpoint(str(folder)).end_tokens == {1, 2, tiny_llm.END}
    assert bytes(Prompts(folder, 99).of_chat([{"é": "<{{1}}"}])).decode() == '{"é": "<{{1}}"}\n'


def test_a_path_that_is_no_folder_is_not_sought_on_the_hub(model):
    for path in "./absent", str(model / "model.safetensors"):
        with pytest.raises(LoadError, match=f"{path}: this is not a folder"):
            Checkpoint(path)


def test_of_several_templates_the_default_is_used(tmp_path):
    templates = [{"name": name, "template": name} for name in ("default", "tool_use")]
    config = json.dumps({"chat_template": templates})
    (tiny_llm.write_tiny(tmp_path) / "tokenizer_config.json").write_text(config)
    assert bytes(Prompts(tmp_path, 99).of_chat([])) == b"default"


def test_a_model_without_a_template_takes_no_chat(tmp_path):
    (tiny_llm.write_tiny(tmp_path) / "tokenizer_config.json").unlink()
    with pytest.raises(InferenceError, match="no chat template"):
        Prompts(tmp_path, 99).of_chat([{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        (
            "config.json",
            {"architectures": ["GPT2LMHeadModel"]},
            "architecture GPT2LMHeadModel is not",
        ),
        ("config.json", {"rope_scaling": {"rope_type": "yarn"}}, "rope_type 'yarn' is not"),
        ("config.json", {"hidden_act": "gelu"}, "hidden_act 'gelu' is not"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantization_config is not"),
        ("config.json", {"use_sliding_window": True}, "use_sliding_window is not"),
        ("config.json", {"hidden_size": "big"}, r"config.json: .*\$.hidden_size"),
        ("config.json", {"intermediate_size": 50}, r"gate_proj.weight' has shape \[48, 32\]"),
        (
            "config.json",
            {"num_hidden_layers": 3},
            "'model.layers.2.input_layernorm.weight' is missing",
        ),
        ("config.json", None, "config.json: cannot read"),
        ("model.safetensors", None, "must be in the safetensors format"),
        ("model.safetensors", "version https://git-lfs", "Git LFS"),
        ("tokenizer.json", None, "tokenizer.json: cannot read"),
        ("tokenizer.json", "{}", "tokenizer.json: "),
        ("tokenizer_config.json", {"chat_template": ["text"]}, r"\$.chat_template\[0\]"),
        ("tokenizer_config.json", {"chat_template": {"default": "text"}}, r"\$.chat_template"),
        ("chat_template.jinja", "\n{% if %}", "line 2 of the chat template"),
    ],
    ids=str,
)
def test_what_cannot_be_loaded_is_named(tmp_path, file, content, words):
    path = tiny_llm.write_tiny(tmp_path) / file
    if content is None:
        path.unlink()
    else:
        path.write_text(
            content if isinstance(content, str) else json.dumps(tiny_llm.CONFIG | content)
        )
    with pytest.raises(LoadError, match=words):
        ModelRunner(Checkpoint(str(tmp_path)), 1, 1), Prompts(tmp_path, 99)

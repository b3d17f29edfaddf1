"""Every field of Triton's config is honoured, noted or refused.

Each field is changed in turn, and what the loader, the scheduler or a host is given must change.
"""

from dataclasses import replace
from types import SimpleNamespace

import msgspec
import onnxruntime
import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tercet.model_repo.backends import supplied
from tercet.model_repo.backends.onnx import settings as onnx_settings
from tercet.model_repo.config.folder import read_folder
from tercet.model_repo.config.source import is_map
from tercet.model_repo.config.spec import build_spec
from tercet.model_repo.config.warmup import read_warmups
from tercet.model_repo.host.controls import Controls
from tercet.model_repo.instances.loading import plan_instances
from tercet.model_repo.ipc.problems import LoadError
from tercet.scheduler.messages import Request
from tercet.scheduler.zeros import zeros
from tests.support.repos import X_TO_Y, parameter, step

# These change nothing in Triton's Python, ONNX and identity backends either.
ONLY_DESCRIBE = {
    "input.format",
    "batch_output.kind",  # It has one value.
    "sequence_batching.state.initial_state.name",
}
PYTHON = 'backend: "python" max_batch_size: 4\n' + X_TO_Y
CONTROL = 'sequence_batching { control_input { name: "c" control { %s } } }'
# Each field has its meaning in at least one of these.
CONFIGS = [
    PYTHON + parameter("cancel_grace_ms", "5") + "instance_group { kind: KIND_GPU }",
    PYTHON
    + """
    dynamic_batching { priority_levels: 2 default_priority_level: 1 priority_queue_policy { key: 1 } }
    batch_input { target_name: "n" data_type: TYPE_INT32 source_input: "x" }
    batch_output { target_name: "y" source_input: "x" }
    model_warmup { batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 zero_data: true } } }
    """,  # noqa: E501
    PYTHON
    + """
    sequence_batching { state {
      input_name: "i" output_name: "o" data_type: TYPE_FP32 dims: 1
      initial_state { data_type: TYPE_FP32 dims: 1 zero_data: true } } }
    """,
    PYTHON + 'instance_group { rate_limiter { resources { name: "r" count: 1 } } }',
    PYTHON
    + """
    model_metrics { metric_control {
      metric_identifier { family: "nv_inference_first_response_histogram_ms" } } }
    """,
    PYTHON + CONTROL % "int32_false_true: [0, 1]",
    PYTHON + CONTROL % "kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64",
    PYTHON.replace("[-1]", "[2] reshape { shape: [1, 2] }"),
    f'platform: "ensemble" {X_TO_Y} ensemble_scheduling {{ {step("other", "x", "y")} }}',
    f"""
    backend: "onnxruntime" {X_TO_Y} instance_group {{ kind: KIND_GPU }}
    optimization {{ execution_accelerators {{
      gpu_execution_accelerator {{ name: "cuda" parameters {{ key: "a" value: "b" }} }}
      cpu_execution_accelerator {{ name: "openvino" parameters {{ key: "a" value: "b" }} }} }} }}
    """,
]
CONFIGS.append(CONFIGS[-1].replace("KIND_GPU", "KIND_CPU"))


def leaves(kind, path=()):
    for field in kind.fields:
        inner = (
            field.message_type.fields_by_name["value"] if is_map(field) else field
        ).message_type
        if inner is not None and inner.fields:
            yield from leaves(inner, (*path, field))
        else:
            yield (*path, field)


def name_of(path):
    return ".".join(field.name for field in path)


def first_key(field, entries):
    is_text = field.message_type.fields_by_name["key"].type == field.TYPE_STRING
    return next(iter(entries), "a" if is_text else 1)


def reach(message, path):
    """The message that holds the last field, which is made if the config lacks it."""
    for field in path[:-1]:
        value = getattr(message, field.name)
        if is_map(field):
            message = value[first_key(field, value)]
        elif field.is_repeated:
            message = value[0] if value else value.add()
        else:
            message = value
            message.SetInParent()
    return message


def change(message, field):
    value = getattr(message, field.name)
    if is_map(field):
        value[first_key(field, value)] += "1"
    elif field.message_type is not None:
        value.SetInParent()
    elif field.is_repeated:
        value.append({field.TYPE_STRING: "1", field.TYPE_BOOL: True}.get(field.type, 1))
    elif field.enum_type is not None:
        others = set(field.enum_type.values_by_number) - {value}
        setattr(message, field.name, max(others, default=value))
    else:
        other = not value if isinstance(value, bool) else value + type(value)(2)
        setattr(message, field.name, other)


def given_to_a_host(load):
    config, row = load.config, Request([zeros("x", "FP32", (1, 3, 2))])
    found = [msgspec.structs.replace(load, config={}), supplied.scattered_outputs(config)]
    found.append(repr(supplied.batch_inputs(config, [SimpleNamespace(request=row)] * 2)))
    if "sequence_batching" in config:
        found.append(Controls(config).filler(row))
    if config["backend"] == "onnxruntime":
        found.append(onnx_settings.session_options(onnxruntime, load).graph_optimization_level)
        found.append(onnx_settings.choose_providers(load, ()))
    return found


def outcome(path, config):
    """Whether it loads, what is said about it, and all that comes of it but the config itself."""
    try:
        folder = read_folder(path, json_format.MessageToJson(config))
        folder.check_files(1)
        loads = plan_instances(folder, 1)
        spec = build_spec(folder.config, 1, folder=path)
        effects = [replace(spec, config=None), folder.versions, *map(given_to_a_host, loads)]
        effects.append(read_warmups(folder.config, spec, path))
    except LoadError as error:
        return False, [error.problem.message], None
    return True, [note.message for note in folder.notes], effects


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for version in "123":
        (folder / version).mkdir()
        (folder / version / "model.py").touch()
        (folder / version / "model.onnx").touch()
    return folder


def is_heeded(folder, path):
    names = [name_of(path[: end + 1]) for end in range(len(path))]
    verdicts = {f"'{n}' {says}" for n in names for says in ("has no effect", "is not supported")}
    for text in CONFIGS:
        config = text_format.Parse(text, ModelConfig())
        holder = reach(config, path)
        before = outcome(folder, config)
        change(holder, path[-1])
        after = outcome(folder, config)
        if verdicts & {*after[1]} or ((before[0] or after[0]) and before != after):
            return True
    return False


@pytest.mark.parametrize("text", CONFIGS, ids=range(len(CONFIGS)))
def test_the_configs_load(folder, text):
    loads, said, _ = outcome(folder, text_format.Parse(text, ModelConfig()))
    assert (loads, said) == (True, [])


def test_no_field_is_passed_over(folder):
    ignored = {name_of(p) for p in leaves(ModelConfig.DESCRIPTOR) if not is_heeded(folder, p)}
    assert ignored == ONLY_DESCRIBE

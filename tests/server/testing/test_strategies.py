"""Whatever `tercet.testing.inputs` draws, the server's own validation accepts."""

import numpy as np
import pytest
from google.protobuf import text_format
from google.protobuf.json_format import MessageToDict
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tercet.model_repo.config.source import to_json
from tercet.model_repo.config.spec import build_spec
from tercet.scheduler.messages import Request
from tercet.scheduler.tensors import DATATYPES, Tensor, to_config_type
from tercet.scheduler.validation import prepare
from tercet.testing import inputs
from tests.support.repos import tensor

NUMBERS = [datatype for datatype in DATATYPES if datatype not in ("BOOL", "BYTES")]
MIXED = (
    "max_batch_size: 5\n"
    + tensor("input", "a", dims="-1, 2")
    + tensor("input", "b", "INT64")
    + tensor("input", "extra", "STRING", "1", "optional: true")
)
few = settings(max_examples=15)


def parsed(text):
    return text_format.Parse(text, ModelConfig())


def metadata(datatype, shape=(-1,)):
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": list(shape)}]}


def assert_valid(config, arrays):
    prepare(build_spec(config, 1), Request([Tensor.from_numpy(*item) for item in arrays.items()]))


def some(strategy, condition):
    return find(strategy, condition, settings=settings(max_examples=2000, phases=[Phase.generate]))


@pytest.mark.parametrize("datatype", DATATYPES)
@few
@given(data=st.data())
def test_every_data_type_is_valid(datatype, data):
    config = parsed(tensor("input", "x", to_config_type(datatype)[5:], "-1, 2"))
    arrays = data.draw(inputs(to_json(config), sizes=(0, 3)))
    assert_valid(config, arrays)
    assert arrays["x"].shape[0] <= 3


@pytest.mark.parametrize("as_json", [to_json, lambda c: MessageToDict(c, False, True)])
@few
@given(data=st.data(), ragged=st.booleans())
def test_inputs_share_their_batch_and_unless_ragged_their_free_sizes(as_json, data, ragged):
    arrays = data.draw(inputs(as_json(parsed(MIXED)), ragged=ragged))
    assert_valid(parsed(MIXED), arrays)
    assert ragged or arrays["a"].shape[1] == arrays["b"].shape[1]


def test_the_corners_are_reached():
    drawn = inputs(to_json(parsed(MIXED)), ragged=True)
    assert some(drawn, lambda arrays: "extra" in arrays)
    assert some(drawn, lambda arrays: "extra" not in arrays)
    assert some(drawn, lambda arrays: len(arrays["a"]) == 5)
    assert some(drawn, lambda arrays: arrays["a"].shape[1] != arrays["b"].shape[1])
    assert some(drawn, lambda arrays: np.isnan(arrays["a"]).any())
    assert some(inputs(metadata("BOOL", ())), lambda arrays: arrays["x"].shape == ())


@pytest.mark.parametrize("datatype", NUMBERS)
@few
@given(data=st.data(), bounds=st.sampled_from([(0.1, 1.3), (-1e300, 1e300), (-0.7, 0), (3, 3)]))
def test_numbers_keep_to_a_range_that_their_type_cannot_spell(datatype, data, bounds):
    x = data.draw(inputs(metadata(datatype), values=bounds))["x"].astype(np.float64)
    assert bounds[0] <= x.min() <= x.max() <= bounds[1]


@few
@given(inputs(metadata("BYTES"), values={"x": st.sampled_from([b"\xff\0", b""])}))
def test_an_input_may_have_its_own_strategy(arrays):
    assert set(arrays["x"]) <= {b"\xff\0", b""}


def test_a_config_is_read_as_people_save_it(tmp_path):
    (tmp_path / "config.pbtxt").write_text(MIXED, "utf-8-sig", newline="\r\n")
    for path in (tmp_path, str(tmp_path / "config.pbtxt")):
        assert some(inputs(path), bool)["a"].shape == (1, 1, 2)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (metadata("FP8"), {}, "unknown data type 'FP8'"),
        (metadata("FP32", [-2]), {}, "shape"),
        ({}, {}, "no inputs"),
        (metadata("UINT8"), {"values": (-5, -1)}, "'x' is UINT8, which has no value"),
        (metadata("FP32"), {"values": (2, 1)}, "must run upwards"),
        (metadata("FP32"), {"values": {"y": (0, 1)}}, "no input 'y'"),
        (metadata("FP32"), {"sizes": (3, 1)}, "sizes"),
        ("nowhere", {}, r"no such file.*server\.config"),
    ],
)
def test_a_mistake_is_named_before_anything_is_drawn(model, options, message):
    with pytest.raises(ValueError, match=message):
        inputs(model, **options)

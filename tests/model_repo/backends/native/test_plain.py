"""A plain `infer` and its annotations, in this process."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings

from tercet import InferenceError, testing
from tests.support.repos import parameter, tensor, write_model
from tests.support.server import serve, wait_for

IMPORTS = """
import asyncio, dataclasses, datetime, enum, threading, uuid
from collections.abc import AsyncIterator, Iterator
from typing import *
import msgspec, numpy as np, pydantic, tercet
from numpy.typing import NDArray
"""


@pytest.fixture
def load(tmp_path):
    @contextmanager
    def loaded(code, config=None):
        write_model(tmp_path, "m", config, IMPORTS + code)
        with testing.load_model(tmp_path / "m") as model:
            yield model

    return loaded


def listed(outputs):
    return {name: array.tolist() for name, array in outputs.items()}


RECORDS = """
class Color(enum.Enum):
    RED = "red"
class Typed(TypedDict):
    a: int
    b: NotRequired[bytes]
class Struct(msgspec.Struct, rename="camel"):
    two_words: Annotated[list[int], msgspec.Meta(min_length=2, max_length=3)]
class Model(pydantic.BaseModel):
    size: int = pydantic.Field(gt=0, alias="Size")
    when: datetime.date | None = None
"""


@pytest.mark.parametrize(
    ("hint", "datatype", "dims"),
    [
        ("bool", "BOOL", 1),
        ("Literal[1, 2]", "INT64", 1),
        ("float | None", "FP64", 1),
        ("Annotated[float, pydantic.Field(gt=0, lt=1)]", "FP64", 1),
        ("Color", "STRING", 1),
        ("uuid.UUID", "STRING", 1),
        ("list[bytes]", "STRING", -1),
        ("tuple[float, ...]", "FP64", -1),
        ("tuple[int, str]", "STRING", 1),
        ("list[list[int]]", "STRING", 1),
        ("int | str", "STRING", 1),
        ("dict[int, Typed]", "STRING", 1),
        ("list[Struct]", "STRING", 1),
        ("list[Model]", "STRING", 1),
    ],
)
def test_each_type_is_its_tensor_both_ways(load, hint, datatype, dims):
    with load(f"{RECORDS}\ndef infer(x: {hint}) -> {hint}: return x") as model:
        for [found] in (model.config["input"], model.config["output"]):
            assert (found["data_type"], found["dims"]) == (f"TYPE_{datatype}", [dims])

        @settings(max_examples=10)
        @given(testing.inputs(model.config, values=(-9, 9)))
        def goes_round(inputs):
            output = model.infer(inputs)["output"]
            assert model.infer({"x": output})["output"].tolist() == output.tolist()
            if not hint.startswith(("dict", "list[Model")):
                assert output.tolist() == inputs["x"].tolist()

        goes_round()


@pytest.mark.parametrize(
    ("record", "inputs", "wrong", "words"),
    [
        ("Typed", {"a": [1], "b": [b"\xff"]}, {"a": [1], "b": [1]}, "'b' data-type"),
        ("Struct", {"twoWords": [1, 2]}, {"twoWords": [1]}, r"`\$.twoWords`"),
        ("Model", {"Size": [1], "when": [b"2020-01-02"]}, {"Size": 0}, r"than 0 - at `\$.Size`"),
    ],
)
def test_a_record_has_a_tensor_for_each_field(load, record, inputs, wrong, words):
    with load(f"{RECORDS}\ndef infer(x: {record}) -> {record}: return x") as model:
        assert listed(model.infer(inputs)) == inputs
        with pytest.raises(InferenceError, match=words):
            model.infer(wrong)


def test_pydantic_runs_its_own_validators_and_takes_files(load):
    code = """
class File(pydantic.BaseModel):
    data: bytes
    name: str
    @pydantic.field_validator("name")
    @classmethod
    def lower(cls, name):
        assert name, "it is empty"
        return name.lower()
def infer(file: File) -> File: return file
"""
    with load(code) as model:
        outputs = model.infer({"data": b"\xff", "name": "A"})
        assert listed(outputs) == {"data": [b"\xff"], "name": [b"a"]}
        with pytest.raises(InferenceError, match=r"it is empty - at `\$.name`"):
            model.infer({"data": b"", "name": ""})


def test_a_default_gives_a_type_or_pydantics_limits(load):
    with load("def infer(a=2, b: int = pydantic.Field(3, le=4)) -> int: return a * b") as model:
        assert listed(model.infer({"a": 5})) == {"output": [15]}
        with pytest.raises(InferenceError, match=r"`\$.b`"):
            model.infer({"b": 5})


def test_a_record_may_hold_arrays(load):
    code = """
@dataclasses.dataclass
class Both:
    x: Annotated[NDArray[np.float32], -1]
    name: str
def infer(both: Both) -> Both: return Both(both.x * 2, str(both.x.dtype))
"""
    with load(code) as model:
        outputs = model.infer({"x": np.float32([1, 2]), "name": ""})
        assert listed(outputs) == {"x": [2, 4], "name": [b"float32"]}
        assert outputs["x"].dtype == np.float32


def test_a_result_with_arrays_may_leave_fields_out(load):
    code = """
class Result(TypedDict):
    x: NotRequired[NDArray[np.int8]]
    note: NotRequired[str]
    n: int
def infer() -> Result: return {"n": 1}
"""
    with load(code) as model:
        assert listed(model.infer({})) == {"n": [1]}


def test_a_result_is_initialized_once(load):
    code = """
@dataclasses.dataclass
class Result:
    percent: float
    def __post_init__(self): self.percent *= 100
def infer(share: float) -> Result: return Result(share)
"""
    with load(code) as model:
        assert listed(model.infer({"share": 0.5})) == {"percent": [50]}


@pytest.mark.parametrize("more", ["", "    def __post_init__(self): pass"])
def test_a_dataclasss_defaults_reach_the_model_and_its_result(load, more):
    code = f"""
@dataclasses.dataclass(frozen=True)
class Item:
    size: int = 3
{more}
@dataclasses.dataclass
class Order:
    items: dict[str, list[Item]]
    note: str = "none"
def infer(order: Order) -> Order:
    assert vars(order).keys() == {{"items", "note"}}
    return order
"""
    with load(code) as model:
        outputs = listed(model.infer({"items": {"a": [{}, {"size": 4.0}]}}))
        assert outputs == {"items": [b'{"a":[{"size":3},{"size":4}]}'], "note": [b"none"]}


@pytest.mark.parametrize(
    ("parameter", "values"),
    [
        ("str | None", ["None", None]),
        ("str | None = 'en'", ["fr", "7", "[a", "{}", ""]),
        ("int | None = 5", [3]),
        ("bool | None = True", [False]),
        ("int | str", [1, "auto"]),
        ("list[float]", [[1, 2], []]),
        ("list[list[float]]", [[[1.5, 2], [3, 4]], [[1], [2, 3]], [[]]]),
        ("list[int | None]", [[1, None], [1]]),
        ("list[list[dict]]", [[[{"a": 1}]]]),
    ],
)
def test_a_clients_plain_value_arrives_as_it_is(load, parameter, values):
    with load(f"def infer(x: {parameter}): return [x]") as model:
        for value in values:
            assert json.loads(model.infer({"x": value})["output"][0]) == [value]


def test_a_result_needs_no_annotation_beside_arrays(load):
    with load("def infer(x: NDArray[np.float32]): return {'sum': x.sum()}") as model:
        assert listed(model.infer({"x": np.float32([1, 2])})) == {"output": [b'{"sum":3.0}']}


def test_a_clients_nan_reaches_a_nested_list(load):
    with load("def infer(x: list[list[float]]) -> str: return str(x)") as model:
        assert listed(model.infer({"x": [[1, np.nan]]})) == {"output": [b"[[1.0, nan]]"]}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_array_result_may_be_a_tensor_with_a_gradient(load, dtype):
    code = f"""
import torch
def infer(x: NDArray[np.float32]) -> NDArray[np.float32]:
    return torch.tensor(x, requires_grad=True).to(torch.{dtype}) * 2
"""
    with load(code) as model:
        assert listed(model.infer({"x": np.float32([1, 2.5])})) == {"output": [2, 5]}


def test_a_function_that_returns_an_iterable_streams(load):
    with (
        load("def infer(text: str) -> Iterable[str]: return map(str.upper, text)") as model,
        model.stream({"text": "ab"}) as responses,
    ):
        assert list(map(listed, responses)) == [{"output": [b"A"]}, {"output": [b"B"]}]


def test_a_result_may_hold_any_mapping_or_sequence(load):
    code = """
import collections, pathlib
def infer(n: int): return [collections.UserDict(a=range(n)), {"b": 1}.keys(), pathlib.Path("c")]
"""
    with load(code) as model:
        assert json.loads(model.infer({"n": 2})["output"][0]) == [{"a": [0, 1]}, ["b"], "c"]


def test_pydantic_writes_its_own_json(load):
    code = """
class Inner(pydantic.BaseModel):
    data: pydantic.Base64Bytes
    extra: Any = None
class Outer(pydantic.BaseModel):
    inner: Inner
    raw: bytes = pydantic.Field(serialization_alias="Raw")
def infer(inner: Inner, n: int) -> Outer:
    inner.extra = np.arange(n)
    return Outer(inner=inner, raw=inner.data)
"""
    with load(code) as model:
        outputs = model.infer({"inner": {"data": "/w=="}, "n": 1})
        assert listed(outputs) == {"inner": [b'{"data":"/w==","extra":[0]}'], "Raw": [b"\xff"]}


def test_numpys_values_are_fine_in_a_result(load):
    code = "def infer(n: int): return {'a': np.arange(n), 'b': np.float64(1), 'c': np.str_('x')}"
    with load(code) as model:
        assert json.loads(model.infer({"n": 2})["output"][0]) == {"a": [0, 1], "b": 1, "c": "x"}


@pytest.mark.parametrize(
    ("hint", "value", "words"),
    [("int", "'a'", "Expected `int`"), ("Typed", "{}", "field `a`"), ("dict", "{1: len}", "carry")],
)
def test_a_wrong_result_is_the_models_fault(load, hint, value, words):
    code = f"{RECORDS}\ndef infer(x: int) -> {hint}: return {value}"
    with load(code) as model, pytest.raises(TypeError, match=words):
        model.infer({"x": 1})


def test_a_batch_of_values_that_are_not_records(load):
    code = """
@tercet.batch
async def infer(text: list[str]) -> list[NDArray[np.float32]]:
    return np.float32([[len(each), len(text)] for each in text])
"""
    with load(code, "max_batch_size: 2") as model:
        assert model.config["max_batch_size"] == 2
        answers = model.infer_batch([{"text": "abc"}, {"text": "d"}])
        assert [listed(each) for each in answers] == [{"output": [[3, 2]]}, {"output": [[1, 2]]}]


def test_a_batch_needs_a_result_for_each_request(load):
    code = "@tercet.batch()\ndef infer(text: list[str]) -> list[str]: return []"
    with load(code) as model, pytest.raises(TypeError, match="a list of 1 results"):
        model.infer({"text": "a"})


def test_a_function_that_returns_an_iterator_streams(load):
    code = "def infer(text: str) -> Iterator[str]: return iter(text)"
    with load(code) as model, model.stream({"text": "ab"}) as responses:
        assert [each["output"][0] for each in responses] == [b"a", b"b"]


def test_an_async_models_listed_tensors_stay_arrays(load):
    config = tensor("input", "x") + tensor("output", "y")
    with load("async def infer(x: list[float]) -> dict: return {'y': x * 2}", config) as model:
        assert listed(model.infer({"x": np.float32([1, 2])})) == {"y": [2, 4]}
        assert model.config["parameters"] == {}


def test_the_config_may_choose_a_plain_numbers_width(load):
    config = tensor("input", "x") + tensor("output", "y", "FP16")
    with load("def infer(x: list[float]) -> list[float]: return x * 2", config) as model:
        outputs = model.infer({"x": np.float32([1, 2])})
        assert (listed(outputs), outputs["y"].dtype) == ({"y": [1, 2, 1, 2]}, np.float16)


@pytest.mark.parametrize(
    ("code", "config", "words"),
    [
        ("def infer(x: threading.Thread): ...", None, "`Thread` is not a plain type"),
        ("def infer(x: str, y): ...", None, "input 'y' has no data type"),
        ("def infer(y): ...", None, "input 'y' has no data type"),
        ("def infer(x: str, **more): ...", None, "name each input"),
        ("def infer(*args): ...", None, "functools.wraps"),
        ("def infer(x: str): ...", "max_batch_size: 2", "@tercet.batch()"),
        ("def infer(x: str): ...", tensor("input", "x"), "TYPE_FP32 here, but BYTES"),
        ("@tercet.batch()\ndef infer(x: str): ...", None, "takes one list"),
        ("@tercet.batch()\ndef infer(x: list[str]): yield", None, "cannot stream"),
    ],
)
def test_a_signature_that_cannot_be_served(load, code, config, words):
    with pytest.raises(RuntimeError) as caught, load(code, config):
        pass
    assert words in str(caught.value)


@pytest.mark.parametrize("body", ["await asyncio.sleep(1)", "yield await asyncio.sleep(0)"])
def test_awaiting_asyncio_says_that_models_run_on_trio(load, body):
    with (
        load(f"async def infer(x: int): {body}") as model,
        pytest.raises(RuntimeError, match="runs on Trio"),
        model.stream({"x": 1}) as responses,
    ):
        list(responses)


def test_calls_take_turns_unless_the_config_says_otherwise(tmp_path):
    code = """
import pathlib, time
def infer(mine: str, wait_for: str) -> Iterator[bool]:
    pathlib.Path(mine).touch()
    while not pathlib.Path(wait_for).exists():
        time.sleep(0.005)
    yield True
"""
    write_model(tmp_path / "models", "alone", None, IMPORTS + code)
    write_model(tmp_path / "models", "shared", parameter("max_concurrency", 2), IMPORTS + code)
    with serve(tmp_path / "models") as server:

        def start(model, mine, other):
            body = {"mine": str(tmp_path / mine), "wait_for": str(tmp_path / other)}
            return server.http.start(model, body, route="generate")

        both = [start("shared", "a", "b"), start("shared", "b", "a")]
        assert [each.answer().json for each in both] == [True, True]
        first = start("alone", "c", "go")
        wait_for((tmp_path / "c").exists)
        second = start("alone", "d", "d")
        wait_for(lambda: server.metric("nv_inference_pending_request_count", model="alone") == 1)
        assert not (tmp_path / "d").exists()
        (tmp_path / "go").touch()
        assert [first.answer().json, second.answer().json] == [True, True]


def test_a_hang_up_stops_a_plain_function(tmp_path):
    code = """
import pathlib, time
def infer(folder: str) -> None:
    pathlib.Path(folder, "started").touch()
    try:
        while True:
            tercet.raise_if_cancelled()
            time.sleep(0.005)
    finally:
        pathlib.Path(folder, "stopped").touch()
"""
    write_model(tmp_path / "models", "m", None, IMPORTS + code)
    with serve(tmp_path / "models") as server:
        pending = server.http.start("m", {"folder": str(tmp_path)}, route="generate")
        wait_for((tmp_path / "started").exists)
        pending.hang_up()
        wait_for((tmp_path / "stopped").exists)
        server.wait_live(0)

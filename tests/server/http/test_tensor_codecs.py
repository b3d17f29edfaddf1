"""Whatever a client sends, the model gets exactly that, or the client gets an error."""

import json
import math
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from tercet.model_repo.ipc import framing, link
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Job, Response
from tercet.scheduler.spec import ModelSpec, TensorSpec
from tercet.scheduler.tensors import DATATYPES, Tensor, dtype_of
from tercet.scheduler.validation import prepare
from tercet.server.http import generate, json_values, kserve
from tests.fuzz.http import check_infer

SHAPES = npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)


def spec_for(datatype):
    tensors = {"x": TensorSpec("x", datatype, None)}
    return ModelSpec("m", 1, tensors, tensors)


@st.composite
def arrays(draw):
    datatype = draw(st.sampled_from(DATATYPES))
    if datatype == "BYTES":
        return draw(npst.arrays(object, SHAPES, elements=st.text().map(str.encode)))
    if datatype == "BF16":
        return draw(npst.arrays(np.uint16, SHAPES)).view(dtype_of("BF16"))
    return draw(npst.arrays(dtype_of(datatype), SHAPES))


def same(one, other):
    # As text, so that NaN equals itself and -0.0 differs from 0.0.
    return (one.shape, one.dtype, str(one.tolist())) == (
        other.shape,
        other.dtype,
        str(other.tolist()),
    )


@given(arrays(), st.booleans(), st.booleans())
def test_an_array_survives_whatever_its_layout(array, transposed, swapped):
    array = array.T if transposed else array
    stored = (
        array.astype(array.dtype.newbyteorder()) if swapped and array.dtype.kind in "iuf" else array
    )
    result = Tensor.from_numpy("x", stored).to_numpy()
    assert same(result, array)
    assert result.flags.writeable
    assert result.flags.aligned


@given(arrays(), st.sampled_from(["flat", "nested", "binary"]), st.booleans())
def test_a_tensor_survives_a_request_and_a_response(array, form, binary_output):
    tensor = Tensor.from_numpy("x", array)
    spec = spec_for(tensor.datatype)
    entry = {"name": "x", "datatype": tensor.datatype, "shape": tensor.shape}
    if form == "binary":
        entry["parameters"] = {"binary_data_size": len(tensor.data)}
    else:
        entry["data"] = (array.ravel() if form == "flat" else array).tolist()
    body = {"inputs": [entry], "parameters": {"binary_data_output": binary_output}}
    head = json.dumps(body, default=bytes.decode).encode()
    decoded = kserve.decode(spec, head + tensor.data * (form == "binary"), len(head))
    request = prepare(spec, decoded.request).request
    assert same(request.inputs[0].to_numpy(), array)

    text, *binary = kserve.encode(spec, decoded, Response(request.inputs))
    [output] = json.loads(text)["outputs"]
    assert tuple(output["shape"]) == array.shape
    if binary_output:
        assert binary == [request.inputs[0].data]
    else:
        values = [v.encode() if isinstance(v, str) else v for v in output["data"]]
        assert same(np.array(values, array.dtype).reshape(array.shape), array)


@given(st.sampled_from([d for d in DATATYPES if "INT" in d]), st.booleans(), st.integers(1))
def test_an_integer_out_of_range_is_never_wrapped(datatype, above, excess):
    bounds = np.iinfo(dtype_of(datatype))
    with pytest.raises(ValueError, match=f"element 1 .* does not fit {datatype}"):
        json_values.pack([0, bounds.max + excess if above else bounds.min - excess, 0], datatype)


@pytest.mark.parametrize(
    ("datatype", "text"),
    [
        ("FP16", "65520"),
        ("BF16", "3.4e38"),
        ("FP32", "-1e39"),
        ("FP64", "1e999"),
        ("FP64", "9" * 400),
    ],
)
def test_a_finite_number_never_becomes_infinite(datatype, text):
    values = json_values.parse_object(b'{"v": [Infinity, %b]}' % text.encode())["v"]
    assert np.frombuffer(json_values.pack(values[:1], datatype), dtype_of(datatype)) == math.inf
    with pytest.raises(ValueError, match=r"element 1 .* does not fit"):
        json_values.pack(values, datatype)


WORDS = st.sampled_from(
    [
        *("x", "id", "inputs", "outputs", "parameters", "name", "data", "shape", "FP32", "\ud800"),
        *("binary_data", "binary_data_size", "binary_data_output", "priority", "deadline_ms"),
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@given(
    st.sampled_from(DATATYPES),
    st.dictionaries(WORDS, JSON, max_size=2),
    st.dictionaries(WORDS, JSON, max_size=2),
    st.binary(max_size=12),
)
def test_any_body_is_either_usable_or_refused(datatype, in_tensor, in_body, tail):
    spec = spec_for(datatype)
    entry = {"name": "x", "datatype": datatype, "shape": [0], "data": []} | in_tensor
    head = json.dumps({"inputs": [entry]} | in_body).encode()
    for decode in (
        lambda: kserve.decode(spec, head, None),
        lambda: kserve.decode(spec, head + tail, len(head)),
        lambda: kserve.decode(spec, tail, 0),
        lambda: generate.decode(spec, json.dumps(in_body).encode(), None),
    ):
        with suppress(InferenceError):
            request = prepare(spec, decode().request).request
            [frame] = framing.encode([link.Submit([Job(1, request)])])
            [received] = framing.Reader(link.Submit).feed(frame)
            [tensor] = received.jobs[0].request.inputs
            assert tensor.to_numpy().shape == tensor.shape


# Pieces of JSON that two parsers might read differently.
MEMBERS = st.lists(
    st.sampled_from(
        [
            *(
                '"name":"x"',
                '"name":"\\u003a"',
                '"datatype":"FP64"',
                '"shape":[1]',
                '"shape":[1.0]',
            ),
            *('"data":[-0]', '"data":[1e999]', '"data":[0.1e1]', '"data":null', '"other":{"a":1}'),
            *('"data":[123456789012345678901234567890]', '"data":["\\ud800"]', '"data":[1,]'),
            *('"parameters":{}', '"parameters":{"binary_data_size":0,"binary_data_size":0}'),
        ]
    ),
    max_size=2,
)


@given(MEMBERS, MEMBERS, st.sampled_from(["", ',"data":[2]']))
def test_the_quick_parse_agrees_with_the_thorough_one(in_tensor, in_body, data):
    tensor = ",".join(['"name":"x","datatype":"FP64","shape":[1]' + data, *in_tensor])
    text = "{{{}}}".format(",".join([f'"inputs":[{{{tensor}}}]', *in_body])).encode()
    quick = json_values.parse_plain(text, kserve._decoder, kserve._fewest_keys)
    assert quick is not None or in_tensor or in_body
    if quick is not None:
        thorough = kserve._parse(text)
        assert repr((quick.inputs, quick.parameters)) == repr(
            (thorough.inputs, thorough.parameters)
        )


ELEMENTS = (
    st.integers(-2, 300) | st.integers() | st.floats() | st.sampled_from([True, None, "1", [1]])
)


@given(st.sampled_from(DATATYPES), st.lists(ELEMENTS, max_size=2), st.integers(0, 2))
def test_packing_in_one_pass_gives_the_same_tensor_or_error(datatype, data, count):
    tensor = {"name": datatype, "datatype": datatype, "shape": [count], "data": data}
    check_infer(b"\0" + json.dumps({"inputs": [tensor]}).encode())
    check_infer(b"\0" + json.dumps({"inputs": [tensor | {"shape": [len(data)]}]}).encode())


@pytest.mark.parametrize("count", [16383, 16384, 16385, 40000])
@pytest.mark.parametrize("last", [math.nan, 0.5, b"text"])
def test_a_long_output_is_written_in_runs(count, last):
    values = [b"" if isinstance(last, bytes) else 1.0] * (count - 1) + [last]
    array = np.array(values, object if isinstance(last, bytes) else float)
    tensor, aside = Tensor.from_numpy("x", array), []
    expected = json.dumps(values, default=bytes.decode, separators=(",", ":"))
    assert msgspec.json.encode(json_values.unpack(tensor)).decode() == expected
    tensors = tensor, Tensor.from_numpy("x", np.zeros(count, int))
    one, other = (json_values.put_aside(json_values.long_text(t), aside) for t in tensors)
    text = json_values.write([one, "\0", other], aside)
    assert text.decode() == f'[{expected},"\\u0000",[{",".join("0" * count)}]]'


@pytest.mark.parametrize(
    "strings", [["é\n€" * 200_000], ["a", "€" * 300_000, "", "b" * 200_000] * 2]
)
def test_long_strings_are_written_in_steps(strings):
    tensor = Tensor.from_numpy("x", np.array(strings, object))
    pieces = list(json_values.long_text(tensor, bare_scalar=True))
    assert json.loads(b"".join(pieces)) == (strings if len(strings) > 1 else strings[0])
    assert max(map(len, pieces)) < 400_000

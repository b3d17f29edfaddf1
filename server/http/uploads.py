"""The other ways to send `/generate` its inputs: a form, a bare file, and the query string.

Like any request from a web page, these reach a model only if `browsers.py` has admitted them.
"""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.http import parse_options_header
from werkzeug.sansio import multipart

from tercet.scheduler.conversions import check_cancelled
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.spec import ModelSpec, TensorSpec
from tercet.scheduler.tensors import Data, Tensor, joined, pack_strings
from tercet.server.http import generate, json_values, plain_json
from tercet.server.http.bodies import Bodies, Received
from tercet.server.http.kserve import Decoded
from tercet.server.http.replies import Headers, HttpError
from tercet.server.net.offload import convert

_FORM = b"multipart/form-data"
_MEDIA = (b"image/", b"audio/", b"video/")
_URL_ENCODED = b"application/x-www-form-urlencoded"
_FIRST_NAME = re.compile(rb"[\w%.~*+-][\w%.~*+\[\]-]{0,255}=")  # No JSON begins so.
_CHECKBOX = {"on": "true", "off": "false"}
_MAX_PARTS = 1000
_CHUNK = 64 << 10


class Part(NamedTuple):
    name: str
    packed: bytes  # Its length comes first, so that a file is a BYTES tensor with no further copy.
    is_file: bool

    @classmethod
    def of(cls, name: str, data: Data, *, is_file: bool) -> "Part":
        return cls(name, joined([len(data).to_bytes(4, "little"), data]), is_file)

    @property
    def text(self) -> str:
        return str(memoryview(self.packed)[4:], "utf-8-sig")


def is_upload(spec: ModelSpec, headers: Headers, body: Data = b"") -> bool:
    """Whether a request has more to it than a JSON body."""
    kind = _content_type(headers)
    if _is_url_encoded(kind, body):
        return True
    if spec.schema is None:  # Its clients' JSON may come with any other content type.
        return kind == _FORM or kind.startswith(_MEDIA)
    return bool(headers.query) or kind == _FORM or _is_file(spec, kind)


def file_inputs(spec: ModelSpec) -> list[str]:
    """Return the inputs that a bare body could be meant for."""
    if spec.schema is None:
        names = [name for name, tensor in spec.inputs.items() if tensor.datatype == "BYTES"]
    else:
        names = [name for name in spec.inputs if plain_json.field_of(spec, name).binary]
    return [name for name in names if not spec.inputs[name].optional] or names


async def read(spec: ModelSpec, sent: Received, bodies: Bodies) -> Decoded:
    """Decode a request for which `is_upload` holds. Raises `InferenceError`."""
    sent.claim.resize(max(sent.claim.size, len(sent.body)))  # It may have to wait.
    if _content_type(sent.headers) == _URL_ENCODED:
        json_values.check_size(len(sent.body), bodies.max_json_size)
    try:
        parts, text = await convert(len(sent.body), _split, spec, sent)
    except ValueError as error:
        raise InferenceError(f"{error} for model '{spec.name}'") from None
    size = len(text) + sum(len(part.packed) for part in parts if not _is_bytes(spec, part))
    json_values.check_size(size, bodies.max_json_size)
    return await bodies.parse(sent, size, _decode, replace(spec, config=None), parts, text)


def _content_type(headers: Headers) -> bytes:
    return headers.get(b"content-type", b"").partition(b";")[0].strip().lower()


def _is_url_encoded(kind: bytes, body: Data) -> bool:
    """Whether the body is the form that its type says. `curl -d` gives JSON that type too."""
    return kind == _URL_ENCODED and _FIRST_NAME.match(body) is not None


def _is_file(spec: ModelSpec, kind: bytes) -> bool:
    is_json = kind in (b"", b"application/json", _URL_ENCODED)
    return kind.startswith(_MEDIA) or (not is_json and bool(file_inputs(spec)))


def _is_bytes(spec: ModelSpec, part: Part) -> bool:
    """Whether a part goes into its tensor as it is."""
    if part.name not in spec.inputs:
        return spec.open_ended and part.is_file
    field = plain_json.field_of(spec, part.name)
    return field.binary or (field.form == "array" and spec.inputs[part.name].datatype == "BYTES")


def _split(spec: ModelSpec, sent: Received) -> tuple[list[Part], Data]:
    """Return the parts, and the body if that is JSON."""
    parts, kind = _url_parts(sent.headers.query), _content_type(sent.headers)
    if _is_url_encoded(kind, sent.body):
        return parts + _url_parts(sent.body), b""
    if kind == _FORM:
        _, options = parse_options_header(sent.headers[b"content-type"].decode("latin-1"))
        if not options.get("boundary"):
            raise ValueError("the form's Content-Type has no boundary")
        try:
            return [*parts, *_form_parts(sent.body, options["boundary"].encode("latin-1"))], b""
        except ValueError as error:
            raise ValueError(f"the form is cut short or malformed ({error})") from None
        except RequestEntityTooLarge:
            message = f"a form may have {_MAX_PARTS} parts, each with {_CHUNK} bytes of headers"
            raise HttpError(message, 413) from None
    if not _is_file(spec, kind):
        return parts, sent.body
    if len(names := file_inputs(spec)) != 1:
        hint = f"send a form, with a part for each of {', '.join(names)}" if names else "send JSON"
        message = f"model '{spec.name}' does not take one bare file: {hint}"
        raise HttpError(message, 415)
    return [*parts, Part.of(names[0], sent.body, is_file=True)], b""


def _url_parts(encoded: Data) -> list[Part]:
    # Latin-1 keeps each byte as it is, since a value may be a file.
    text = str(encoded, "latin-1")
    if text.count("&") >= _MAX_PARTS:
        raise HttpError(f"a form or a query may have {_MAX_PARTS} fields", 413)
    return [
        Part.of(name.encode("latin-1").decode(), value.encode("latin-1"), is_file=False)
        for name, value in parse_qsl(text, keep_blank_values=True, encoding="latin-1")
    ]


def _form_parts(body: Data, boundary: bytes) -> Iterator[Part]:
    for event in _events(body, boundary):
        if isinstance(event, multipart.Field | multipart.File):
            if event.name is None:
                raise ValueError("a part has no name")
            head, packed = event, io.BytesIO()
            packed.write(bytes(4))
        elif isinstance(event, multipart.Data):
            packed.write(event.data)
            if event.more_data:
                continue
            size, filename = packed.tell() - 4, getattr(head, "filename", None)
            packed.seek(0)
            packed.write(size.to_bytes(4, "little"))
            if size or filename != "":  # A browser sends such a part if no file was chosen.
                yield Part(head.name, packed.getvalue(), filename is not None)


def _events(body: Data, boundary: bytes) -> Iterator[multipart.Event]:
    decoder = multipart.MultipartDecoder(boundary, 2 * _CHUNK, max_parts=_MAX_PARTS)
    for start in range(0, len(body) + _CHUNK, _CHUNK):
        check_cancelled()
        decoder.receive_data(bytes(body[start : start + _CHUNK]) or None)
        while not isinstance(event := decoder.next_event(), multipart.NeedData):
            if isinstance(event, multipart.Epilogue):
                return
            yield event


def _decode(spec: ModelSpec, parts: list[Part], text: Data) -> Decoded:
    by_name: dict[str, list[Part]] = {}
    for part in parts:
        if not _is_left_blank(spec, part):
            by_name.setdefault(part.name, []).append(part)
    try:
        members = json_values.parse_object(bytes(text)) if text else {}
        for name, given in by_name.items():
            if name in members:
                raise ValueError(f"'{name}' is given twice")
            try:
                members[name] = _member(spec, name, given)
            except (RecursionError, ValueError) as error:
                raise ValueError(f"invalid field '{name}': {error}") from None
        decoded = generate.from_fields(spec, members)
    except ValueError as error:
        raise InferenceError(f"{error} for model '{spec.name}'") from None
    json_values.check_extras(decoded.request)
    return decoded


def _is_left_blank(spec: ModelSpec, part: Part) -> bool:
    """Whether a part is an empty box of an HTML form, for an input that cannot be empty text."""
    tensor, field = spec.inputs.get(part.name), plain_json.field_of(spec, part.name)
    if tensor is None or len(part.packed) > 4:
        return False
    return tensor.datatype != "BYTES" or field.form == "json"


def _member(spec: ModelSpec, name: str, parts: list[Part]) -> Any:
    """Return the tensor that the parts with one name make, or else their value as JSON has it."""
    field, tensor = plain_json.field_of(spec, name), spec.inputs.get(name)
    if _is_bytes(spec, parts[0]):
        tensor = tensor or TensorSpec(name, "BYTES", None)
        data = parts[0].packed if len(parts) == 1 else joined(part.packed for part in parts)
        if field.form == "array":
            return Tensor(name, "BYTES", generate.flat_shape(tensor, len(parts)), data)
        return plain_json.shaped(tensor, field, data, len(parts))
    if tensor is None and parts[0].is_file:
        raise ValueError(f"the inputs are {', '.join(spec.inputs)}")
    texts = [part.text for part in parts]
    if tensor is not None and tensor.datatype == "BOOL":
        texts = [_CHECKBOX.get(text, text) for text in texts]
    if tensor is not None and field.form == "list":
        is_whole = tensor.datatype != "BYTES" and len(texts) == 1 and texts[0].startswith("[")
        return plain_json.input_tensor(tensor, field, json.loads(texts[0]) if is_whole else texts)
    if len(texts) > 1:
        raise ValueError(f"it is given {len(texts)} times")
    if tensor is not None and field.form == "value":
        return plain_json.input_tensor(tensor, field, texts[0])
    if tensor is not None and field.form == "json":  # The model's process reads it.
        return plain_json.shaped(tensor, field, pack_strings([texts[0].encode()]), 1)
    if tensor is None and name == "id":
        return texts[0]
    try:
        return json.loads(texts[0], parse_constant=json_values.Spelled)
    except ValueError as error:
        if tensor is None:  # A parameter that is no number or boolean is text.
            return texts[0]
        raise ValueError(f"expected JSON: {error}") from None

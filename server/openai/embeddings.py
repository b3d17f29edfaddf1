"""OpenAI's `/v1/embeddings`, for any model that turns `text` into `embedding`."""

import base64
import codecs
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from numpy.typing import NDArray

from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.messages import Request
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.tensors import Data, Tensor, pack_strings
from tercet.server.extensions.headers import HeaderRules
from tercet.server.http import json_values
from tercet.server.http.bodies import Bodies
from tercet.server.http.replies import Reply
from tercet.server.http.routes import App
from tercet.server.http.schemas import ref
from tercet.server.http.views import current_exchange
from tercet.server.net.offload import offload
from tercet.server.openai.errors import ApiError
from tercet.server.openai.routes import OpenAiRoutes

_MAX_TEXTS = 2048  # This is OpenAI's limit.
_MAX_BYTES = 8 << 20
_BATCH_SIZE = 128  # It applies without a max_batch_size, and suits the bundled pipeline.
_NAMED_TEXT = re.compile(r"\btext\[([0-9]{1,9})\]")
_TEXTS_SCHEMA = {"items": {"type": "string"}, "minItems": 1, "maxItems": _MAX_TEXTS}
_FLOATS = ("FP16", "BF16", "FP32", "FP64")


class EmbeddingRequest(msgspec.Struct):
    """`dimensions` must be the model's own. `truncate` is not OpenAI's, and goes to the model."""

    model: str
    input: str | Annotated[list[Any], msgspec.Meta(extra_json_schema=_TEXTS_SCHEMA)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    truncate: bool | None = None
    user: Any = None


def add_embedding_route(app: App, engine: Engine, bodies: Bodies, rules: HeaderRules) -> None:
    post, vectors_schema = OpenAiRoutes(app).post, ref("Embeddings")

    @post("/v1/embeddings", "A vector for each text", body=EmbeddingRequest, reply=vectors_schema)
    async def embeddings() -> Reply:
        sent = current_exchange()
        await bodies.decompress(sent, limit := min(bodies.max_json_size, _MAX_BYTES))
        if (size := len(sent.body)) > limit:
            raise ApiError(f"the body exceeds {limit} bytes: send fewer texts at once", 413)
        given, texts = await bodies.parse(sent, size, _parse, sent.body)
        sent.body = b""  # Its claim now stands for the texts, which wait for their batches.
        model = engine.model(_find(engine, given.model))
        _check_dimensions(given, model.spec.outputs["embedding"].published_shape[-1])
        vectors: list[NDArray[Any]] = []
        counts: list[int] = []
        claim = sent.lifetime.enter_context(bodies.responses.claim(None, 0))
        # The batches run one at a time, so that other callers' requests run in between.
        for request in _requests(model.spec, texts, bool(given.truncate)):
            rules.annotate(request, sent.headers.sent)
            bodies.responses.check(model)
            try:
                with engine.infer(model, request, in_callers_task=True) as call:
                    outputs = {t.name: t.to_numpy() for t in (await call.result()).outputs or ()}
            except InferenceError as error:
                raise _renumbered(error, len(vectors)) from None
            rows, found = request.inputs[0].shape[0], outputs.get("embedding")
            if found is None or found.ndim != 2 or len(found) != rows:
                raise ApiError(f"model '{given.model}' did not give a vector for each text", 500)
            _check_dimensions(given, found.shape[1])
            vectors.extend(found.astype("<f4"))
            claim.resize(claim.size + 4 * found.size)
            counts += [int(outputs["token_count"].sum())] if "token_count" in outputs else []
        sent.drop_body()
        reply = await offload(claim.size, _reply, given, vectors, counts)
        claim.release()
        return msgspec.structs.replace(reply, claim=bodies.responses.claim(model, reply.size))


def _parse(body: Data) -> tuple[EmbeddingRequest, list[Data]]:
    try:
        fields = msgspec.json.decode(bytes(body).removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
        given = msgspec.convert(fields, EmbeddingRequest)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"invalid request: {error}") from None
    for name, value in fields.items():
        if name not in EmbeddingRequest.__struct_fields__ and value is not None:
            message = f"parameter '{name[:100]}' is not supported"
            raise ApiError(message, param=name[:100], code="unsupported_parameter")
    texts = [given.input] if isinstance(given.input, str) else given.input
    if not all(isinstance(text, str) for text in texts):
        raise ApiError(
            "'input' must be text, or a list of texts: token ids mean nothing to another model's "
            "tokenizer. In LangChain, set check_embedding_ctx_length=False",
            param="input",
        )
    if not 1 <= len(texts) <= _MAX_TEXTS:
        raise ApiError(
            f"'input' must hold 1 to {_MAX_TEXTS} texts; got {len(texts)}", param="input"
        )
    given.input, given.user = "", None  # They may be large, and this may be another process.
    return given, [text.encode() for text in texts]


def _find(engine: Engine, name: str) -> str:
    if engine.versions(name) and embeds(engine.model(name).spec):
        return name
    raise ApiError(
        f"There is no embedding model '{name[:100]}'. One takes BYTES 'text' and gives floats in "
        "'embedding', as 'embed' does in `tercet serve --with-embeddings`",
        404,
        param="model",
        code="model_not_found",
    )


def embeds(spec: ModelSpec) -> bool:
    text, embedding = spec.inputs.get("text"), spec.outputs.get("embedding")
    if text is None or embedding is None or spec.decoupled:
        return False
    return text.datatype == "BYTES" and embedding.datatype in _FLOATS


def _check_dimensions(given: EmbeddingRequest, size: int) -> None:
    if size != -1 and given.dimensions not in (None, size):
        message = (
            f"model '{given.model}' gives {size} dimensions, and cannot give {given.dimensions}"
        )
        raise ApiError(message, param="dimensions")


def _requests(spec: ModelSpec, texts: list[Data], truncate: bool) -> Iterator[Request]:
    first, *others = spec.inputs["text"].published_shape
    step = spec.max_batch_size or (_BATCH_SIZE if first == -1 else first)
    counted = spec.outputs.get("token_count")
    outputs = ("embedding", *([counted.name] if counted and "INT" in counted.datatype else []))
    for start in range(0, len(texts), step):
        some = texts[start : start + step]
        shape = (len(some), *[1] * len(others))
        tensor = Tensor("text", "BYTES", shape, pack_strings(map(bytes, some)))
        yield Request([tensor], outputs, parameters={"truncate": True} if truncate else {})


def _renumbered(error: InferenceError, earlier: int) -> InferenceError:
    """The model names a text by its place in one batch, and the caller by its place in `input`."""
    if error.code is not Code.INVALID_ARG or not (found := _NAMED_TEXT.search(str(error))):
        return error
    message = str(error).replace(found[0], f"input[{int(found[1]) + earlier}]", 1)
    return ApiError(message, param="input")


def _reply(given: EmbeddingRequest, vectors: list[NDArray[Any]], counts: list[int]) -> Reply:
    def encoded(vector: NDArray[Any]) -> object:
        if given.encoding_format == "base64":
            return base64.b64encode(vector.tobytes()).decode()
        return vector.tolist()

    def rows() -> Iterator[bytes]:
        for index, vector in enumerate(vectors):
            row = {"object": "embedding", "index": index, "embedding": encoded(vector)}
            yield (b"," if index else b"[") + msgspec.json.encode(row)
        yield b"]"

    aside: json_values.Aside = []
    data = json_values.put_aside(rows(), aside)
    usage = {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
    answer = {"object": "list", "model": given.model, "data": data}
    return Reply(200, json_values.write(answer | {"usage": usage} if counts else answer, aside))

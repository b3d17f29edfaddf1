"""Serves completions from the language models that this server has loaded."""

import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from tercet.model_repo.backends.llm.request import (
    DETAILS,
    Details,
    GenerationRequest,
    check_ids,
    check_prompt,
)
from tercet.scheduler.call import Call
from tercet.scheduler.engine import Engine
from tercet.scheduler.errors import InferenceError
from tercet.scheduler.messages import Request, Response
from tercet.scheduler.model import Model
from tercet.server.extensions.headers import HeaderRules
from tercet.server.http.parser_pool import JsonParserPool
from tercet.server.http.replies import EventStream, Reply
from tercet.server.http.views import current_exchange
from tercet.server.net.offload import offload
from tercet.server.openai.choices import Choices, read_piece, start_call
from tercet.server.openai.embeddings import embeds
from tercet.server.openai.errors import ApiError
from tercet.server.openai.replies import error_event, json_reply
from tercet.server.openai.requests import (
    CompletionRequest,
    Detokenize,
    TokenizerRequest,
    is_called,
    parse,
    parse_for_tokenizer,
)
from tercet.server.openai.responses import Piece, Prompt, Writer
from tercet.server.openai.tokenizing import AsyncTokenizer

_MAX_ECHOED = 500_000  # This counts the tokens of every choice, and the alternatives to each.
_WRITE_COST = 32  # A response's byte takes this many times longer than `offload` expects.

Read = Callable[[Response], Piece]


@dataclass(frozen=True, slots=True)
class Job:
    """A completion whose prompts have been tokenized and checked."""

    completion: CompletionRequest
    model: Model
    generations: list[GenerationRequest]  # There is one for each prompt.
    writer: Writer
    annotate: Callable[[Request], None]  # It gives a request what the caller's headers bring.


class LocalCompleter:
    parse = staticmethod(parse)
    parse_for_tokenizer = staticmethod(parse_for_tokenizer)

    def __init__(
        self, engine: Engine, helpers: JsonParserPool, rules: HeaderRules, shown: str | None = None
    ) -> None:
        """`shown` is what clients call the model, on a server that has only one."""
        self._engine = engine
        self._helpers = helpers
        self._rules = rules
        self._shown = shown
        self._created = int(time.time())
        self._tokenizers: dict[str, AsyncTokenizer] = {}

    async def models(self) -> list[dict[str, Any]]:
        entries = []
        for name in self._engine.names:
            entry = {"id": self._shown or name, "object": "model", "created": self._created}
            if details := self._details(name):
                entries.append(entry | {"owned_by": "tercet", "max_model_len": details.longest})
            elif embeds(self._engine.model(name).spec):
                entries.append(entry | {"owned_by": "tercet"})
        return entries

    async def tokenize(self, request: TokenizerRequest) -> Reply:
        body, tokenizer = request.body, self._find(request.body.model)[1]
        if isinstance(body, Detokenize):
            check_ids(body.tokens, tokenizer.details.vocabulary, "'tokens'")
            return json_reply({"prompt": await tokenizer.text_of(body.tokens)})
        [ids] = await tokenizer.ids_of([request.text], request.size, body.add_special_tokens)
        limit = tokenizer.details.longest
        return json_reply({"count": len(ids), "max_model_len": limit, "tokens": ids})

    async def complete(
        self, completion: CompletionRequest, lifetime: ExitStack
    ) -> Reply | EventStream:
        if completion.body.disaggregated_params is not None:
            message = "only `tercet llm` takes 'disaggregated_params'"
            raise ApiError(message, param="disaggregated_params", code="unsupported_parameter")
        job = await self._prepare(completion)
        return await answer(job, lifetime.enter_context(Choices(self._calls(job))))

    def _calls(self, job: Job) -> Iterator[Call]:
        for generation in job.generations:
            options = generation.options
            for number in range(job.completion.body.n):
                # As in vLLM, each choice has the next seed.
                seed = None if options.seed is None else _wrapped(options.seed + number)
                each = replace(generation, options=replace(options, seed=seed))
                yield start_call(self._engine, job.model, each, job.writer.id, job.annotate)

    async def _prepare(self, completion: CompletionRequest) -> Job:
        arrived_at = time.time()
        model, tokenizer = self._find(completion.body.model)
        all_ids = await self._tokenize(completion, tokenizer)
        try:
            check_ids(list(completion.logit_bias), tokenizer.details.vocabulary, "'logit_bias'")
        except InferenceError as error:
            raise ApiError(error.message, param="logit_bias") from None
        if completion.echo:
            _check_echo(completion, sum(map(len, all_ids)))
        prompts = []
        for given, ids in zip(completion.prompts, all_ids, strict=True):
            if completion.echo and not isinstance(given, str):
                given = await tokenizer.text_of(ids)
            prompts.append(Prompt(ids, str(given) if completion.echo else ""))
        shared = GenerationRequest(
            [],
            completion.options,
            logit_bias=completion.logit_bias,
            logprobs=completion.logprobs,
            scores_prompt=completion.echo and completion.logprobs is not None,
            grammar=completion.grammar and await tokenizer.checked(completion.grammar),
            arrived_at=arrived_at,
        )
        writer = Writer(self._shown or model.spec.name, completion, prompts)
        generations = [replace(shared, prompt=ids) for ids in all_ids]
        annotate = partial(self._rules.annotate, headers=current_exchange().headers.sent)
        return Job(completion, model, generations, writer, annotate)

    async def _tokenize(
        self, completion: CompletionRequest, tokenizer: AsyncTokenizer
    ) -> list[list[int]]:
        found = [prompt for prompt in completion.prompts if isinstance(prompt, list)]
        if texts := [prompt for prompt in completion.prompts if not isinstance(prompt, list)]:
            found = await tokenizer.ids_of(texts, completion.size)
        details = tokenizer.details
        for ids in found:
            check_prompt(ids, completion.options.max_tokens, details.vocabulary, details.longest)
        return found

    def _details(self, name: str) -> Details | None:
        found = self._engine.model(name).spec.details.get(DETAILS)
        return None if found is None else msgspec.convert(found, Details)

    def _find(self, asked: str | None) -> tuple[Model, AsyncTokenizer]:
        """Find a language model. A request need not name the only one."""
        names = [asked] if asked and self._engine.versions(asked) else self._engine.names
        loaded = {name: details for name in names if (details := self._details(name))}
        matches = [
            n for n in loaded if asked in (None, n) or is_called(self._shown or n, asked or "")
        ]
        if len(matches) != 1:
            has = ", ".join(f"'{self._shown or name}'" for name in loaded) or "none of that kind"
            if matches:
                raise ApiError(f"'model' is needed, as this server has {has}", param="model")
            message = f"The language model '{asked or ''}' does not exist; this server has {has}"
            raise ApiError(message, 404, param="model", code="model_not_found")
        [name] = matches
        if name not in self._tokenizers or self._tokenizers[name].details != loaded[name]:
            kept = self._tokenizers.items()
            self._tokenizers = {n: each for n, each in kept if self._engine.versions(n)}
            self._tokenizers[name] = AsyncTokenizer(loaded[name], self._helpers)
        return self._engine.model(name), self._tokenizers[name]


async def answer(job: Job, choices: Choices, read: Read = read_piece) -> Reply | EventStream:
    """Write the choices as they come. The first response decides a stream's status."""
    writer, found = job.writer, await choices.next()

    async def write(
        function: Callable[[int, Piece], bytes], index: int, response: Response
    ) -> bytes:
        return await offload(_WRITE_COST * response.size, lambda: function(index, read(response)))

    async def events(found: tuple[int, Response] | None) -> AsyncGenerator[bytes, None]:
        while found:
            if data := await write(writer.events, *found):
                yield data
            try:
                found = await choices.next()
            except InferenceError as error:
                yield error_event(error)
                return

    def encode(index: int, piece: Piece) -> bytes:
        return msgspec.json.encode(writer.choice(index, piece))

    if job.completion.options.stream:
        return EventStream(200, events(found))
    written, budget = {}, job.model.budget
    count = len(job.generations) * job.completion.body.n
    with ExitStack() as held:
        while found:
            written[found[0]] = data = msgspec.Raw(await write(encode, *found))
            if len(written) < count:  # This choice must wait for the others.
                if not budget.try_take(len(data)):
                    limit = f"{budget.limit} bytes (--max-request-bytes)"
                    raise ApiError(f"the answers here would exceed {limit}: stream this one", 503)
                held.callback(budget.give_back, len(data))
            found = await choices.next()
    return json_reply(writer.whole([written[index] for index in sorted(written)]))


def _check_echo(completion: CompletionRequest, tokens: int) -> None:
    count = tokens * completion.body.n * (1 + (completion.logprobs or 0))
    if count > _MAX_ECHOED:
        message = f"'echo' would give {count} tokens, and may give {_MAX_ECHOED}"
        raise ApiError(f"{message}: send fewer prompts at once", param="echo")


def _wrapped(seed: int) -> int:
    return seed - 2**64 if seed >= 2**63 else seed

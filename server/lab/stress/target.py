"""Find out what is being tested, or say at once why that cannot be done."""

from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import SplitResult

import msgspec
import trio

from tercet.scheduler.schema import ModelSchema, ensemble_schema
from tercet.server.client.answers import Broken, Malformed, Refused
from tercet.server.client.interface import read_interface
from tercet.server.lab.stress.client import Client, StressError, Target
from tercet.server.lab.stress.http import HttpClient

METADATA_TIMEOUT = 5  # A request that runs no model gets this many seconds.


class _Server(msgspec.Struct):
    name: str
    version: str | None = None
    extensions: tuple[str, ...] = ()


class _Transactions(msgspec.Struct):
    decoupled: bool = False


class _Step(msgspec.Struct):
    model_name: str
    input_map: dict[str, str] = {}
    output_map: dict[str, str] = {}


class _Ensemble(msgspec.Struct):
    step: list[_Step] = []


class _Config(msgspec.Struct):
    parameters: dict[str, Any] = {}
    ensemble_scheduling: _Ensemble | None = None
    model_transaction_policy: _Transactions | None = None
    sequence_batching: dict[str, Any] | None = None


def make_client(url: SplitResult) -> Client:
    if url.scheme.startswith("http"):
        return HttpClient(url)
    from tercet.server.lab.stress.grpc import GrpcClient  # It is slow to import.

    return GrpcClient(url)


async def discover(client: Client, url: SplitResult, model: str) -> Target:
    """Read the server's and the model's metadata. Raises `StressError`."""
    is_http = isinstance(client, HttpClient)
    other = "a gRPC port needs grpc://" if is_http else "an HTTP port needs http://"
    failing, hint = f"no KServe v2 server answers at {url.geturl()}", f" ({other})"
    never_killed: set[str] = set()
    schema = None
    try:
        with trio.fail_after(METADATA_TIMEOUT):
            server = msgspec.convert(await client.server_metadata(), _Server)
            failing, hint = f"cannot read the metadata of model {model!r}", ""
            metadata, config = await client.model_metadata(model), {}
            if "model_configuration" in server.extensions:
                with suppress(Refused):  # The config may be restricted, and the metadata will do.
                    config = await client.model_config(model)
            if config and server.name == "tercet":
                never_killed = await _never_killed(client, model)
                schema = await _schema(client, model)
        interface = replace(read_interface(config | metadata), schema=schema)
        traits = msgspec.convert(config, _Config)
    except trio.TooSlowError:
        raise StressError(f"{failing}: no answer in {METADATA_TIMEOUT} s{hint}") from None
    except (Broken, Malformed, Refused, ValueError) as error:
        hint = "" if "refused" in str(error) else hint
        raise StressError(f"{failing}: {error}{hint}") from None
    decoupled = (traits.model_transaction_policy or _Transactions()).decoupled
    sequences = traits.sequence_batching is not None
    target = Target(
        server.name, server.version or "", server.extensions, model, interface, decoupled, sequences
    )
    if decoupled and is_http and not target.is_tercet:
        # The body of `/generate_stream` has no shapes, so it cannot tell a batch from a long row.
        interface = replace(interface, max_batch_size=min(1, interface.max_batch_size))
    return replace(target, interface=interface, never_killed=frozenset(never_killed))


async def _never_killed(client: Client, model: str) -> set[str]:
    config = msgspec.convert(await client.model_config(model), _Config)
    names = set() if "cancel_grace_ms" in config.parameters else {model}
    for step in (config.ensemble_scheduling or _Ensemble()).step:
        names |= await _never_killed(client, step.model_name)
    return names


async def _schema(client: Client, model: str) -> ModelSchema | None:
    """Read a model's plain types. An ensemble's are in the configs of its steps."""
    config = await client.model_config(model)
    interface = read_interface(config, may_be_empty=True)
    if (ensemble := msgspec.convert(config, _Config).ensemble_scheduling) is None:
        return interface.schema
    steps = [
        (s.input_map, s.output_map, await _schema(client, s.model_name)) for s in ensemble.step
    ]
    inputs, outputs = ([t.name for t in side] for side in (interface.inputs, interface.outputs))
    return ensemble_schema(inputs, outputs, steps)

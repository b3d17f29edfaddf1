"""A `model.py` for unit tests: no server and no other process, so mocks and debuggers reach it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from tercet.model_repo.backends.python import import_model_file
from tercet.model_repo.backends.table import backend_of
from tercet.model_repo.config.folder import ModelFolder, read_folder
from tercet.model_repo.config.source import to_json
from tercet.model_repo.host.backend import model_file
from tercet.model_repo.instances.loading import described_spec, plan_instances
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.scheduler.messages import Response
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.validation import prepare, reshape_outputs
from tercet.server.client.base import Arrays, Parameters, arrays_of, request_of
from tercet.server.client.local import refuse_if_decoupled
from tercet.server.testing.model_thread import Around, ModelThread, open_model_thread

Given: TypeAlias = Mapping[str, ArrayLike]
StandIns: TypeAlias = Mapping[str, Callable[[Arrays], Given | Iterable[Given]]]


class Model:
    """Get one from `load_model`. An exception in the model is raised as it is."""

    def __init__(self, thread: ModelThread, spec: ModelSpec, module: ModuleType) -> None:
        self.module = module
        """The imported `model.py`."""
        self.instance: Any = getattr(thread.backend, "_model", None)
        """Its `TritonPythonModel`, or None for a native model."""
        self.config: dict[str, Any] = to_json(spec.config)
        """The complete config, as `GET /v2/models/NAME/config` gives it."""
        self._thread = thread
        self._spec = spec

    def infer(
        self, inputs: Given, *, outputs: Sequence[str] = (), parameters: Parameters | None = None
    ) -> Arrays:
        """Return one request's outputs. An error that the model returns raises `InferenceError`."""
        return self.infer_batch([inputs], outputs=outputs, parameters=parameters)[0]

    def infer_batch(
        self,
        requests: Sequence[Given],
        *,
        outputs: Sequence[str] = (),
        parameters: Parameters | None = None,
    ) -> list[Arrays]:
        """Give the model all the requests in one batch, and return the outputs of each."""
        refuse_if_decoupled(self._spec)
        prepared = [prepare(self._spec, request_of(r, outputs, parameters)) for r in requests]
        rows, most = sum(p.batch_size for p in prepared), self._spec.max_batch_size or 1
        if not 1 <= rows <= most:
            raise ValueError(f"a batch of '{self._spec.name}' has 1 to {most} rows; got {rows}")
        responses = dict(self._thread.run([each.request for each in prepared]))
        return [self._arrays(responses[index]) for index in range(len(prepared))]

    @contextmanager
    def stream(
        self, inputs: Given, *, outputs: Sequence[str] = (), parameters: Parameters | None = None
    ) -> Iterator[Iterator[Arrays]]:
        """Stream the responses. Leaving the block cancels the request, and waits until it stops."""
        request = prepare(self._spec, request_of(inputs, outputs, parameters)).request
        with closing(self._thread.run([request])) as responses:
            yield (self._arrays(response) for _, response in responses if not response.empty)

    def _arrays(self, response: Response) -> Arrays:
        if response.outputs:
            response.outputs = reshape_outputs(self._spec, response.outputs)
        return arrays_of(response)


def load_model(
    folder: str | os.PathLike[str], *, version: int | None = None, others: StandIns | None = None
) -> AbstractContextManager[Model]:
    """Import and initialize the Python model in a folder such as `models/NAME`.

    `others` stands in for the models that it calls: a function from inputs to outputs for each
    name, or one that yields them. Raises `RuntimeError` for a wrong config.
    """
    return open_model(folder, version, others, nullcontext, sequences=False)


@contextmanager
def open_model(
    folder: str | os.PathLike[str],
    version: int | None,
    others: StandIns | None,
    around: Around,
    *,
    sequences: bool,
) -> Iterator[Model]:
    """Load a model. `sequences` says that the caller will send only whole sequences."""
    try:
        source = _read(Path(folder).resolve(), sequences=sequences)
        source.check_files(version := source.versions[-1] if version is None else version)
    except LoadError as error:
        raise RuntimeError(f"cannot load the model: {error}") from None
    load = plan_instances(source, version)[0]
    with open_model_thread(load, partial(_stand_in, others or {}), around) as thread:
        try:
            spec = described_spec(source, version, thread.describe())
            thread.initialize(to_json(spec.config))
        except LoadError as error:
            problem = source.source.locate(error.problem)
            raise RuntimeError(f"cannot load the model: {problem}") from None
        yield Model(thread, spec, import_model_file(load, model_file(load)))


def _read(path: Path, *, sequences: bool) -> ModelFolder:
    if not path.is_dir() or (path / "model.py").exists():
        hint = "name the folder that holds config.pbtxt and 1/model.py"
        raise LoadError(Problem("not a model's folder", hint, str(path)))
    source = read_folder(path)
    rules = source.config.sequence_batching
    needs_scheduler = source.config.HasField("sequence_batching") and (
        not sequences or rules.state or rules.iterative_sequence
    )
    if not backend_of(source.config).is_python or needs_scheduler:
        feature = "implicit state or iterative sequences" if sequences else "sequence_batching"
        message = f"only a Python model without {feature} runs on its own"
        raise LoadError(Problem(message, "use `tercet.testing.serve`", str(path)))
    return source


def _stand_in(others: StandIns, call: link.Invoke) -> Iterator[Response]:
    if call.model not in others:
        raise LookupError(f"the model calls {call.model!r}: give `load_model` that in `others`")
    given = others[call.model]({tensor.name: tensor.to_numpy() for tensor in call.request.inputs})
    if isinstance(given, Mapping):
        yield Response(request_of(given, (), None).inputs)
    else:
        for outputs in given:
            yield Response(request_of(outputs, (), None).inputs, final=False)

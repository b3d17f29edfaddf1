"""Load a model's backend in the test's own process, to spare each case a framework's import."""

from pkgutil import resolve_name
from types import SimpleNamespace

import numpy as np

from tercet.model_repo.config.folder import read_folder
from tercet.model_repo.config.options import DEFAULT_OPTIONS
from tercet.model_repo.instances.loading import described_spec, plan_instances
from tercet.scheduler.messages import Request
from tercet.scheduler.tensors import Tensor


class Loaded:
    """A `JoinedBackend`, which is called with one request's arrays."""

    def __init__(self, model_folder, options=DEFAULT_OPTIONS):
        folder = read_folder(model_folder, options=options)
        load = plan_instances(folder, 1)[0]
        with folder.source.locating():
            self.backend = resolve_name(load.factory)(load)
            self.described = self.backend.describe()
            self.spec = described_spec(folder, 1, self.described)
        self.notes = [note.message for note in self.described.notes]

    def __call__(self, inputs):
        inputs = {name: np.asarray(value) for name, value in inputs.items()}
        tensors = [Tensor.from_numpy(name, array) for name, array in inputs.items()]
        request = Request(inputs=tensors, outputs=list(self.spec.outputs))
        self._work = SimpleNamespace(request=request, cancelled=False, filler=False)
        return self.backend.compute(self, [self._work], inputs)

    def _on_signal(self):
        pass

    def watch(self, works, callback):
        self._on_signal = callback

    def cancel(self):
        self._work.cancelled = True
        self._on_signal()

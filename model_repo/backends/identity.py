"""Triton's `identity` backend: each OUTPUTn is a copy of INPUTn."""

import threading
import time

from tercet.model_repo.backends.arrays import batch_size
from tercet.model_repo.backends.parameters import whole_parameter
from tercet.model_repo.host.backend import Backend, model_dims, when_all_cancelled
from tercet.model_repo.host.session import Session, Work
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import config_error
from tercet.scheduler.messages import Response
from tercet.scheduler.tensors import Tensor, from_config_type
from tercet.scheduler.zeros import zeros


class IdentityBackend(Backend):
    def initialize(self, config: link.Config) -> None:
        super().initialize(config)
        inputs = {tensor["name"]: tensor for tensor in config["input"]}
        self._sources = {}
        for index, output in enumerate(config["output"]):
            name = output["name"]
            source = inputs.get("INPUT" + name.removeprefix("OUTPUT"))
            if source is None or not name.startswith("OUTPUT"):
                hint = "the identity backend copies INPUT0 to OUTPUT0, INPUT1 to OUTPUT1, ..."
                message = f"output '{name}' has no input to copy"
                raise config_error(message, "output", index, hint=hint)
            same_type = source["data_type"] == output["data_type"]
            if not (same_type and model_dims(source) == model_dims(output)):
                message = f"'{name}' must have the data type and shape of '{source['name']}'"
                raise config_error(message, "output", index)
            self._sources[name] = source
        multiplier = whole_parameter(config, "instance_wise_delay_multiplier")
        factor = max(1, multiplier * self.load.instance_index)
        self._delay = whole_parameter(config, "execute_delay_ms") * factor / 1000
        time.sleep(whole_parameter(config, "creation_delay_sec"))

    def execute(self, session: Session, works: list[Work]) -> None:
        if self._delay:
            abandoned = threading.Event()
            when_all_cancelled(session, works, abandoned.set)
            abandoned.wait(self._delay)
        for work in works:
            session.respond(work, Response([self._copy(work, n) for n in work.request.outputs]))

    def _copy(self, work: Work, name: str) -> Tensor:
        source = self._sources[name]
        for tensor in work.request.inputs:
            if tensor.name == source["name"]:
                return tensor.viewed(name, tensor.shape)
        shape = tuple(1 if dim == -1 else dim for dim in model_dims(source))
        if self.config["max_batch_size"]:
            shape = (batch_size(work), *shape)
        return zeros(name, from_config_type(source["data_type"]), shape)

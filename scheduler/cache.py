"""The response cache: one for all models, bounded in bytes, and least recently used goes first."""

from __future__ import annotations

import hashlib
from collections import OrderedDict

import msgspec
from msgspec.structs import replace

from tercet.scheduler.messages import Request, Response

_MAX_ENTRY = 16 << 20  # To hash or copy more would hold up the event loop for over 10 ms.
_OVERHEAD = 256  # What an entry, and each of its tensors, takes beside the data.
_SCHEDULING = ("priority", "timeout", "deadline_ms")


class ResponseCache:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self._entries: OrderedDict[bytes, Response] = OrderedDict()

    def key(self, load: int, request: Request) -> bytes | None:
        """`load` stands for one load of one version. A model can see parameters, so they count."""
        if request.size > _MAX_ENTRY:
            return None
        inputs = sorted(request.inputs, key=lambda tensor: tensor.name)
        layout = [(tensor.name, tensor.shape, len(tensor.data)) for tensor in inputs]
        parameters = sorted(
            item for item in request.parameters.items() if item[0] not in _SCHEDULING
        )
        head = msgspec.msgpack.encode(
            (load, layout, request.outputs, request.named_outputs, parameters)
        )
        digest = hashlib.sha256(head)
        for tensor in inputs:
            digest.update(tensor.data)
        return digest.digest()

    def get(self, key: bytes) -> Response | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key]

    def put(self, key: bytes, response: Response) -> None:
        if key not in self._entries and _cost(response) <= min(self.limit, _MAX_ENTRY):
            # A view would keep all of the buffer that it is a part of.
            outputs = [replace(t, data=bytes(t.data)) for t in response.outputs or ()]
            self._entries[key] = replace(response, outputs=outputs)
            self.held += _cost(response)
            while self.held > self.limit:
                self.held -= _cost(self._entries.popitem(last=False)[1])


def _cost(response: Response) -> int:
    return response.size + _OVERHEAD * (1 + len(response.outputs or ()))

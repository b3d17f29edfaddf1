"""The link between the server and a host: its messages, and how they are framed.

It has two lanes. The work lane carries loading, jobs and everything that the host reports. The
signal lane carries cancels and credit, so that they neither queue behind a large tensor nor wait
for a busy model. A signal can therefore overtake its own job; rising tickets tell the two apart.

A frame is an eight-byte length and a MessagePack list of messages. Tensors are raw buffers in it.
"""

import socket
import struct
from typing import Any, Generic, TypeVar

import msgspec

from tercet.model_repo.problems import Problem
from tercet.scheduler.messages import Job, Response

Config = dict[str, Any]  # A model's config, as Triton writes it in JSON.


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Load(Message):
    config: Config
    folder: str  # The model's, which holds the version's.
    version: int
    instance_name: str
    instance_kind: str
    instance_index: int
    verbose: bool


class Initialize(Message):
    config: Config  # What was `Described`, checked and with its defaults.


class Submit(Message):
    jobs: list[Job]


class Stop(Message):
    pass


class Cancel(Message):
    ticket: int


class Credit(Message):
    ticket: int
    count: int
    size: int


class Interrupt(Message):
    pass


class Described(Message):
    config: Config  # With whatever the model's own files add to it.
    concurrency: int = 1
    any_shape: list[tuple[str, str]] = []  # ("input" or "output", name): no `dims` can say this.
    notes: list[Problem] = []


class Ready(Message):
    pass


class LoadFailed(Message):
    problem: Problem


class Started(Message):
    tickets: list[int]


class Responded(Message):
    ticket: int
    response: Response


class Jammed(Message):
    ticket: int


class Released(Message):
    ticket: int


class Finished(Message):
    first_ticket: int
    seconds: float | None


Order = Load | Initialize | Submit | Stop
Signal = Cancel | Credit | Interrupt
Report = Described | Ready | LoadFailed | Started | Responded | Jammed | Released | Finished

_LENGTH = struct.Struct("<Q")
_encoder = msgspec.msgpack.Encoder()
M = TypeVar("M")


def encode(messages: list[Message]) -> bytearray:
    frame = bytearray(_LENGTH.size)
    _encoder.encode_into(messages, frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


class Reader(Generic[M]):
    """Turns what arrives on a socket into messages of the given union."""

    def __init__(self, messages: object, chunk_size: int = 1 << 18) -> None:
        self._decoder = msgspec.msgpack.Decoder(list[messages])  # type: ignore[valid-type]
        self._chunk = memoryview(bytearray(chunk_size))
        self._buffer = bytearray()

    def read(self, sock: socket.socket, flags: int = 0) -> list[M]:
        """Receive once. Raises `EOFError` when the other end has gone."""
        try:
            size = sock.recv_into(self._chunk, 0, flags)
        except BlockingIOError:
            return []
        except ConnectionError:
            size = 0
        if not size:
            raise EOFError
        return self.feed(self._chunk[:size])

    def feed(self, data: bytes | memoryview) -> list[M]:
        buffer = self._buffer
        buffer += data
        messages: list[M] = []
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages += self._decoder.decode(memoryview(buffer)[_LENGTH.size : end])
            del buffer[:end]
        return messages

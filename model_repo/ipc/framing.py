"""How the link's messages are framed on a socket.

A frame is a header, a MessagePack list of messages, and then the data of its large tensors. Those
are sent from where they lie, and each is received straight into a buffer of its own.
"""

import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

import msgspec
from msgspec.structs import replace

from tercet.model_repo.ipc.link import Invoke, Message, Reply, Responded, Submit
from tercet.scheduler.tensors import LARGE, STRIDE, Data, Tensor, new_buffer

M = TypeVar("M")

_HEADER = struct.Struct("<QI")  # The size of the messages, and the number of large tensors.
_PLACE = struct.Struct("<IQ")  # After it, for each: its number among the tensors, and its size.
_SOCKET_BUFFER = 1 << 20
_CARRIERS = frozenset([Submit, Invoke, Responded, Reply])  # Of tensors.
_encoder = msgspec.msgpack.Encoder()


def open_lane() -> tuple[socket.socket, socket.socket]:
    """With room for a large tensor at once, if the kernel allows it."""
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
    return ends


def encode(messages: list[Message]) -> list[Data]:
    """One frame, in pieces."""
    for message in messages:
        if type(message) in _CARRIERS:
            for tensors in _tensor_lists(message):
                for tensor in tensors:
                    if len(tensor.data) >= LARGE:
                        return _encode_apart(messages)
    packed = _encoder.encode(messages)
    return [_HEADER.pack(len(packed), 0) + packed]


def send(lane: socket.socket, messages: list[Message]) -> None:
    """For a socket that blocks."""
    for piece in encode(messages):
        lane.sendall(piece)


class Reader(Generic[M]):
    """Turns what arrives on a socket into messages of the given union.

    A large tensor is `writable` only in a host, where nothing else will see it.
    """

    def __init__(
        self, messages: object, chunk_size: int = LARGE, *, writable: bool = False
    ) -> None:
        self._decoder = msgspec.msgpack.Decoder(list[messages])  # type: ignore[valid-type]
        self._writable = writable
        self._chunk = memoryview(bytearray(chunk_size))
        self._buffer = bytearray()
        self._waiting: list[M] = []  # For the rest of their tensors.
        self._unfilled: deque[memoryview] = deque()

    def read(self, sock: socket.socket, flags: int = 0) -> list[M]:
        """Receive once. Raises `EOFError` when the other end has gone."""
        target = self._unfilled[0][:STRIDE] if self._unfilled else self._chunk
        try:
            size = sock.recv_into(target, 0, flags)
        except BlockingIOError:
            return []
        except ConnectionError:
            size = 0
        if not size:
            raise EOFError
        return self._filled(size) if self._unfilled else self.feed(target[:size])

    def feed(self, data: Data) -> list[M]:
        """Raises `msgspec.DecodeError`."""
        buffer = self._buffer
        buffer += data
        messages: list[M] = []
        while buffer:
            if self._unfilled:
                end = min(len(buffer), len(self._unfilled[0]))
                self._unfilled[0][:end] = memoryview(buffer)[:end]
                messages += self._filled(end)
            elif len(buffer) < _HEADER.size:
                break
            else:
                size, count = _HEADER.unpack_from(buffer)
                start = _HEADER.size + count * _PLACE.size
                if len(buffer) < (end := start + size):
                    break
                try:
                    decoded = self._decoder.decode(memoryview(buffer)[start:end])
                except RecursionError:
                    raise msgspec.DecodeError("a message is nested too deeply") from None
                if count:
                    self._expect(decoded, buffer[_HEADER.size : start])
                else:
                    messages += decoded
            del buffer[:end]
        return messages

    def _expect(self, messages: list[M], places: bytearray) -> None:
        slots = _slots(messages)
        for number, size in _PLACE.iter_unpack(places):
            try:
                (tensors, index), data = slots[number], new_buffer(size)
            except (IndexError, MemoryError, ValueError) as error:
                raise msgspec.DecodeError(f"cannot take a tensor of {size} bytes") from error
            tensors[index] = replace(
                tensors[index], data=data if self._writable else data.toreadonly()
            )
            self._unfilled.append(data)
        self._waiting = messages

    def _filled(self, size: int) -> list[M]:
        if rest := self._unfilled.popleft()[size:]:
            self._unfilled.appendleft(rest)
        if self._unfilled:
            return []
        messages, self._waiting = self._waiting, []
        return messages


def _encode_apart(messages: list[Message]) -> list[Data]:
    messages, places, pieces = list(map(_with_own_lists, messages)), [], []
    for number, (tensors, index) in enumerate(_slots(messages)):
        if len(data := tensors[index].data) >= LARGE:
            tensors[index] = replace(tensors[index], data=b"")
            places.append(_PLACE.pack(number, len(data)))
            pieces.append(data)
    packed = _encoder.encode(messages)
    return [b"".join([_HEADER.pack(len(packed), len(places)), *places, packed]), *pieces]


def _tensor_lists(message: object) -> Sequence[list[Tensor]]:
    if isinstance(message, Submit):
        return [job.request.inputs for job in message.jobs]
    if isinstance(message, Invoke):
        return (message.request.inputs,)
    return (message.response.outputs or [],) if isinstance(message, (Responded, Reply)) else ()


def _slots(messages: Sequence[object]) -> list[tuple[list[Tensor], int]]:
    lists = (tensors for message in messages for tensors in _tensor_lists(message))
    return [(tensors, index) for tensors in lists for index in range(len(tensors))]


def _with_own_lists(message: Message) -> Message:
    """Others hold the message's lists of tensors, and must not see them change."""
    if isinstance(message, Submit):
        requests = (replace(job.request, inputs=[*job.request.inputs]) for job in message.jobs)
        return Submit([replace(job, request=next(requests)) for job in message.jobs])
    if isinstance(message, Invoke):
        return replace(message, request=replace(message.request, inputs=[*message.request.inputs]))
    if isinstance(message, Responded | Reply) and (outputs := message.response.outputs):
        return replace(message, response=replace(message.response, outputs=[*outputs]))
    return message

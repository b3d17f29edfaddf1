"""How the link's messages are framed on a socket.

A frame is a header, a MessagePack list of messages, and then the data of its large tensors. Those
are sent from where they lie, and each is received straight into a buffer of its own.
"""

import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import astuple, replace

from tercet.model_repo.ipc.link import Invoke, Message, Reply, Responded, Submit
from tercet.scheduler.messages import Job, Request, Response
from tercet.scheduler.tensors import LARGE, STRIDE, Data, Tensor, new_buffer

M = TypeVar("M")

_HEADER = struct.Struct("<QI")  # It gives the messages' size, and the count of large tensors.
_TENSOR_HEADER = struct.Struct("<IQ")  # Each large tensor has its index among all, and its size.
_SOCKET_BUFFER = 1 << 20
# These are the messages that carry tensors, and where each keeps them.
_TENSOR_LISTS: dict[type, Callable[[Any], list[list[Tensor]]]] = {
    Submit: lambda message: [job.request.inputs for job in message.jobs],
    Invoke: lambda message: [message.request.inputs],
    Responded: lambda message: [message.response.outputs or []],
    Reply: lambda message: [message.response.outputs or []],
}
_CONTAINERS = {list, Job, Request, Response, *_TENSOR_LISTS}
_encoder = msgspec.msgpack.Encoder()


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Make two connected sockets that can buffer a large tensor, if the kernel allows that."""
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
    return ends


def encode(messages: list[Message]) -> list[Data]:
    """Encode one frame, as pieces that must be sent in order."""
    for message in messages:
        if lists_of := _TENSOR_LISTS.get(type(message)):
            for tensors in lists_of(message):
                for tensor in tensors:
                    if len(tensor.data) >= LARGE:
                        return _encode_large(messages)
    packed = _encoder.encode(messages)
    return [_HEADER.pack(len(packed), 0) + packed]


def send(sock: socket.socket, messages: list[Message]) -> None:
    """Send on a blocking socket. Large responses are framed apart, to be read one at a time."""
    size = 0
    frame: list[Message] = []
    for message in messages:
        if type(message) is Responded:
            if size >= STRIDE:
                send(sock, frame)
                frame, size = [], 0
            size += message.response.size
        frame.append(message)
    for piece in encode(frame):
        sock.sendall(piece)


class Reader(Generic[M]):
    """A reader turns what arrives on a socket into messages of the given union.

    A large tensor is `writable` only in a host, where nothing else will see it.
    """

    def __init__(
        self, messages: object, chunk_size: int = LARGE, *, writable: bool = False
    ) -> None:
        self._decoder = msgspec.msgpack.Decoder(list[messages])  # type: ignore[valid-type]
        self._writable = writable
        self._chunk = memoryview(bytearray(chunk_size))
        self._buffer = bytearray()
        self._waiting: list[M] = []  # These wait for the rest of their tensors.
        self._unfilled: deque[memoryview] = deque()

    @property
    def expects_tensors(self) -> bool:
        """Whether the data of a large tensor comes next."""
        return bool(self._unfilled)

    def read(self, sock: socket.socket, flags: int = 0) -> list[M]:
        """Receive once, and return any whole messages. A closed socket raises `EOFError`."""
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
        """Return the messages that the data completes. Bad data raises `msgspec.DecodeError`."""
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
                start = _HEADER.size + count * _TENSOR_HEADER.size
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

    def _expect(self, messages: list[M], headers: bytearray) -> None:
        slots = _slots(messages)
        for number, size in _TENSOR_HEADER.iter_unpack(headers):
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


def _encode_large(messages: list[Message]) -> list[Data]:
    messages, headers, pieces = _copy(messages), [], []
    for number, (tensors, index) in enumerate(_slots(messages)):
        if len(data := tensors[index].data) >= LARGE:
            tensors[index] = replace(tensors[index], data=b"")
            headers.append(_TENSOR_HEADER.pack(number, len(data)))
            pieces.append(data)
    packed = _encoder.encode(messages)
    return [b"".join([_HEADER.pack(len(packed), len(headers)), *headers, packed]), *pieces]


def _slots(messages: Sequence[object]) -> list[tuple[list[Tensor], int]]:
    """Return the list and the index of every tensor in the messages."""
    return [
        (tensors, index)
        for message in messages
        if (lists_of := _TENSOR_LISTS.get(type(message)))
        for tensors in lists_of(message)
        for index in range(len(tensors))
    ]


def _copy(value: Any) -> Any:
    """Copy messages down to their lists of tensors, which others hold and must not see change."""
    parts = value if type(value) is list else astuple(value)
    copies = [_copy(part) if type(part) in _CONTAINERS else part for part in parts]
    return copies if type(value) is list else type(value)(*copies)

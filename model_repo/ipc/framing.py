"""How the link's messages are framed on a socket.

A frame is a header, a MessagePack list of messages, and then the data of its large tensors. Those
are sent from where they lie, and each is received straight into a buffer of its own. On the work
socket that data goes through `Rings`, and only the size of each piece follows the frame.
"""

import socket
import struct
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from tercet.model_repo.ipc.link import Invoke, Message, Reply, Responded, Submit
from tercet.model_repo.ipc.rings import COUNT, Rings
from tercet.scheduler.messages import Job
from tercet.scheduler.tensors import LARGE, STRIDE, Data, Tensor, data_of, new_buffer

M = TypeVar("M")

_HEADER = struct.Struct("<QI")  # It gives the messages' size, and the count of large tensors.
_HEADER_SIZE = _HEADER.size
_TENSOR_HEADER = struct.Struct("<IQ")  # Each large tensor has its index among all, and its size.
_SOCKET_BUFFER = 1 << 20
_INPUTS_OF_JOB = attrgetter("request.inputs")
# These are the messages that carry tensors, and where each keeps them.
_TENSOR_LISTS: dict[type, Callable[[Any], Iterable[list[Tensor]]]] = {
    Submit: lambda message: map(_INPUTS_OF_JOB, message.jobs),
    Invoke: lambda message: [message.request.inputs],
    Responded: lambda message: [message.response.outputs or []],
    Reply: lambda message: [message.response.outputs or []],
}
_encoder = msgspec.msgpack.Encoder()


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Make two connected sockets that can buffer a large tensor, if the kernel allows that."""
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
    return ends


def encode(messages: list[Message]) -> list[Data]:
    """Encode one frame. The data of its large tensors follows it in the list."""
    return _encode_large(messages) if _tensor_bytes(messages) >= LARGE else [_encode(messages)]


def send(sock: socket.socket, messages: list[Message], rings: Rings | None = None) -> None:
    """Send on a blocking socket. Large responses are framed apart, to be read one at a time."""
    if _tensor_bytes(messages) < LARGE:
        sock.sendall(_encode(messages))
        return
    size = 0
    frame: list[Message] = []
    for message in messages:
        if type(message) is Responded:
            if size >= STRIDE:
                _send_large(sock, frame, rings)
                frame, size = [], 0
            size += message.response.size
        frame.append(message)
    _send_large(sock, frame, rings)


def _send_large(sock: socket.socket, messages: list[Message], rings: Rings | None) -> None:
    pieces = deque(_encode_large(messages))
    if rings is None:
        for piece in pieces:
            sock.sendall(piece)
        return
    sock.sendall(bytes(pieces.popleft()) + rings.put(pieces))
    while pieces:
        rings.socket.recv(1, socket.MSG_PEEK)  # It waits for the receiver to free some space.
        sock.sendall(rings.put(pieces))


class Reader(Generic[M]):
    """A reader turns what arrives on a socket into messages of the given union.

    A large tensor is `writable` only in a host, where nothing else will see it.
    """

    def __init__(
        self,
        messages: object,
        chunk_size: int = LARGE,
        *,
        writable: bool = False,
        rings: Rings | None = None,
    ) -> None:
        self._decoder = msgspec.msgpack.Decoder(list[messages])  # type: ignore[valid-type]
        self._writable = writable
        self._rings = rings
        self._chunk = new_buffer(chunk_size)
        self._buffer = bytearray()
        self._waiting: list[M] = []  # These wait for the rest of their tensors.
        self._unfilled: deque[memoryview] = deque()

    @property
    def expects_tensors(self) -> bool:
        """Whether the data of a large tensor comes next."""
        return bool(self._unfilled)

    @property
    def can_read(self) -> bool:
        """Whether the next `read` takes data that is in the ring already, and so cannot wait.

        The server may put that off, for want of memory. A host's reader never leaves it so.
        """
        return bool(self._unfilled and self._rings) and len(self._buffer) >= COUNT.size

    def read(self, sock: socket.socket, flags: int = 0) -> list[M]:
        """Receive once, and return any whole messages. A closed socket raises `EOFError`."""
        if self._unfilled and self.can_read:
            return self._take_from_ring()
        is_tensor = self._unfilled and self._rings is None
        target = self._unfilled[0][:STRIDE] if is_tensor else self._chunk
        try:
            size = sock.recv_into(target, 0, flags)
        except BlockingIOError:
            return []
        except ConnectionError:
            size = 0
        if not size:
            raise EOFError
        messages = self._filled(size) if is_tensor else self.feed(target[:size])
        while self._unfilled and self._writable and self.can_read:
            messages += self._take_from_ring()
        return messages

    def feed(self, data: Data) -> list[M]:
        """Return the messages that the data completes. Bad data raises `msgspec.DecodeError`."""
        buffer = self._buffer
        buffer += data
        messages: list[M] = []
        while buffer:
            if self._unfilled:
                if self._rings is not None:
                    break
                end = min(len(buffer), len(self._unfilled[0]))
                self._unfilled[0][:end] = memoryview(buffer)[:end]
                messages += self._filled(end)
            elif len(buffer) < _HEADER_SIZE:
                break
            else:
                size, count = _HEADER.unpack_from(buffer)
                start = _HEADER_SIZE + count * _TENSOR_HEADER.size if count else _HEADER_SIZE
                if len(buffer) < (end := start + size):
                    break
                try:
                    decoded = self._decoder.decode(buffer[start:end])
                except RecursionError:
                    raise msgspec.DecodeError("a message is nested too deeply") from None
                if count:
                    self._expect(decoded, buffer[_HEADER_SIZE:start])
                else:
                    messages += decoded
            del buffer[:end]
        return messages

    def _take_from_ring(self) -> list[M]:
        assert self._rings is not None
        messages: list[M] = []
        while self.can_read:
            [size] = COUNT.unpack_from(self._buffer)
            del self._buffer[: COUNT.size]
            try:
                self._rings.take(self._unfilled[0], size)
            except ValueError as error:
                raise msgspec.DecodeError(str(error)) from None
            messages += self._filled(size)
        return messages + self.feed(b"")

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


def _tensor_bytes(messages: list[Message]) -> int:
    size = 0
    for message in messages:
        if type(message) in _TENSOR_LISTS:
            tensors = chain.from_iterable(_TENSOR_LISTS[type(message)](message))
            size += sum(map(len, map(data_of, tensors)))
    return size


def _encode(messages: list[Message]) -> bytes:
    packed = _encoder.encode(messages)
    return _HEADER.pack(len(packed), 0) + packed


def _encode_large(messages: list[Message]) -> list[Data]:
    messages, headers, pieces = [*map(_copy, messages)], [], []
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


def _copy(message: Any) -> Any:
    """Copy a message down to its lists of tensors, which others hold and must not see change."""
    kind = type(message)
    if kind is Submit:
        return Submit([*map(_copy, message.jobs)])
    if kind is Job or kind is Invoke:
        return replace(message, request=replace(message.request, inputs=[*message.request.inputs]))
    if kind in _TENSOR_LISTS and (outputs := message.response.outputs):
        return replace(message, response=replace(message.response, outputs=[*outputs]))
    return message

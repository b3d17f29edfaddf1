"""Every bound of the gRPC port. docs/reference/http-and-grpc.md states them."""

from dataclasses import dataclass

MAX_STREAMS = 1024  # This limit is for each connection.
# An idle call has no request in a model. When all connections together have this many, each may
# open more only up to its equal part of the reserve.
MAX_IDLE_CALLS = 4096
IDLE_CALL_RESERVE = 2048
LEAST_IDLE_CALLS = 4

MAX_METADATA = 64 << 10  # A call with more fails.
MAX_HEADER_BLOCK = 80 << 10  # A larger block ends its connection.
MAX_ALL_METADATA = 16 << 20
MAX_FRAME = 128 << 10
MAX_STATUS_MESSAGE = (
    4096  # This counts encoded bytes. By default clients refuse trailers over 8 KiB.
)

MAX_CONTROL_MESSAGE = 64 << 10  # It is for the methods that carry neither tensors nor files.
# These bound a message without its tensors and files. Protobuf parses that in one step, which
# cannot be cancelled, and makes an object of each field, which may have taken two bytes.
MAX_FIELDS = 65536
MAX_DESCRIPTION = 8 << 20

# A client may send this far ahead: on any call, on a stream of requests, and within one message.
CALL_WINDOW = 1 << 20
STREAM_WINDOW = 4 << 20
MESSAGE_WINDOW = 16 << 20
# This one holds nothing back, or a stream that is not being read would starve the others.
CONNECTION_WINDOW = 32 << 20

# Responses wait while a connection has the first amount unsent, and at the second it stops
# reading. Responses alone never reach the second, so they never keep a cancel from being read.
MAX_UNSENT_DATA = 256 << 10
MAX_UNSENT = 1 << 20

# A ModelStreamInfer with this much unanswered reads no more until a request has been answered.
MAX_STREAM_REQUESTS = 256
MAX_STREAM_REQUEST_BYTES = 128 << 20

# A call's metadata, request or response of this size is left out of the memory account. The bounds
# on calls bound these, and a health check passes when the account is full.
UNCOUNTED = 2048

# A message on its way, in or out, has a timeout for each step of this many bytes.
PROGRESS = 64 << 10


@dataclass(frozen=True)
class Limits:
    """The bounds that come from flags."""

    max_message: int
    send_timeout: float
    receive_timeout: float = 60


MAX_SPARE_TASKS = 256  # On all connections, this many tasks may wait for another call to serve.

"""Every bound of the gRPC port. docs/grpc.md states them."""

from tercet.scheduler.tokens import ByteBudget

MAX_STREAMS = 1024  # On one connection.
MAX_METADATA = 64 << 10  # Past this a call fails,
MAX_HEADER_BLOCK = 256 << 10  # and past this its connection does.
MAX_FRAME = 128 << 10
MAX_STATUS_MESSAGE = 4096  # Encoded. By default clients refuse trailers over 8 KiB.

MESSAGE_WINDOW = 4 << 20  # How far a client may send ahead in a message that is being waited for.
# This one holds nothing back, or a stream that is not being read would starve the others.
CONNECTION_WINDOW = 16 << 20

# What a connection may have waiting for its socket before responses wait, and before it stops
# reading. Responses alone never reach the second, so they never keep a cancel from being read.
MAX_UNSENT_DATA = 256 << 10
MAX_UNSENT = 1 << 20

# Unanswered on one ModelStreamInfer. At either, it reads no more until one has been answered.
MAX_STREAM_REQUESTS = 256
MAX_STREAM_REQUEST_BYTES = 128 << 20

# A message on its way, in or out, has a timeout for each step of this many bytes.
PROGRESS = 64 << 10


class Limits:
    """The bounds that come from flags, and what all connections hold between them."""

    def __init__(self, max_message: int, send_timeout: float, receive_timeout: float = 60) -> None:
        self.max_message = max_message
        self.send_timeout = send_timeout
        self.receive_timeout = receive_timeout
        self.arriving = ByteBudget(max(4 * max_message, 256 << 20))
        self.leaving = ByteBudget(self.arriving.limit)

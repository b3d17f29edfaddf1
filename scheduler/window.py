"""Flow control for one stream of responses. The server and every kind of instance keep a copy."""

from tercet.scheduler.messages import Response

# How far a stream may run ahead of its reader. One oversized response always passes.
WINDOW = 16
WINDOW_BYTES = 4 << 20


class Window:
    """The reader grants credit and the model spends it. Each may do so in a thread of its own."""

    __slots__ = ("_granted", "_granted_bytes", "_spent", "_spent_bytes")

    def __init__(self, credit: int, credit_bytes: int) -> None:
        self._granted, self._granted_bytes = credit, credit_bytes
        self._spent = self._spent_bytes = 0

    @property
    def credit(self) -> tuple[int, int]:
        """The responses and the bytes that are left."""
        return self._granted - self._spent, self._granted_bytes - self._spent_bytes

    @property
    def full(self) -> bool:
        """Whether the model must wait before it sends a response that is not final."""
        return self._spent >= self._granted or self._spent_bytes >= self._granted_bytes

    def grant(self, count: int, size: int) -> None:
        self._granted += count
        self._granted_bytes += size

    def spend(self, response: Response) -> None:
        if not response.final:
            self._spent += 1
            self._spent_bytes += response.size

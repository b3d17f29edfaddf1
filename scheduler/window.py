"""Flow control for one stream of responses. The server and every kind of instance keep a copy."""

import msgspec

from tercet.scheduler.messages import Response

# How far a stream may run ahead of its reader. One oversized response always passes.
WINDOW = 16
WINDOW_BYTES = 4 << 20


class Window(msgspec.Struct, gc=False):
    """The reader grants credit and the model spends it. Each may do so in a thread of its own."""

    granted: int
    granted_bytes: int
    spent: int = 0
    spent_bytes: int = 0

    @property
    def credit(self) -> tuple[int, int]:
        """The responses and the bytes that are left."""
        return self.granted - self.spent, self.granted_bytes - self.spent_bytes

    @property
    def full(self) -> bool:
        """Whether the model must wait before it sends a response that is not final."""
        return self.spent >= self.granted or self.spent_bytes >= self.granted_bytes

    def grant(self, count: int, size: int) -> None:
        self.granted += count
        self.granted_bytes += size

    def spend(self, response: Response) -> None:
        if not response.final:
            self.spent += 1
            self.spent_bytes += response.size

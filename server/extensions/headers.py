"""What a request takes from its headers: forwarded parameters, and its caller's trace."""

import re
from collections.abc import Iterable

from tercet.scheduler.messages import Request
from tercet.server.extensions.access import Access

_TRACE = (b"traceparent", b"tracestate")
# The scheduler's own parameters, and headers that are a part of gRPC itself.
_NEVER = re.compile(
    rb"priority|timeout|deadline_ms|sequence_(id|start|end)|binary_data_output|triton_.*"
    rb"|:.*|te|grpc-.*|.*-bin"
)


def compile_pattern(text: str) -> re.Pattern[str]:
    """As in Triton, case matters only after `(?-i)`. Raises `ValueError`."""
    exact = text.startswith("(?-i)")
    try:
        return re.compile(text.removeprefix("(?-i)"), 0 if exact else re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None


class HeaderRules:
    """For one port."""

    def __init__(
        self,
        access: Access | None = None,
        forward: re.Pattern[str] | None = None,
        *,
        traced: bool = False,
    ) -> None:
        self.access = access or Access()
        self.annotates = traced or forward is not None
        self._forward = forward
        self._traced = traced

    def annotate(self, request: Request, headers: Iterable[tuple[bytes, bytes]]) -> None:
        """A header wins over a parameter in the body, so a proxy can vouch for its value."""
        for name, value in headers:
            key, lower = name.decode("latin-1"), name.lower()
            text = value.strip().decode(errors="replace")
            if self._traced and lower in _TRACE:
                request.trace = (request.trace or {}) | {key.lower(): text}
            if self._forward is None or lower in self.access.secrets or _NEVER.fullmatch(lower):
                continue
            if self._forward.search(key):
                request.parameters[key] = text

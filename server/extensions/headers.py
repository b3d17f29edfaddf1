"""Gives a request what its headers bring: forwarded parameters, and its caller's trace."""

import re
from collections.abc import Iterable

from tercet.scheduler.messages import Request
from tercet.server.extensions.access import Access

_TRACE = (b"traceparent", b"tracestate")
# The scheduler's own parameters, and the headers of gRPC itself, are never forwarded.
_NEVER = re.compile(
    rb"priority|timeout|deadline_ms|sequence_(id|start|end)|binary_data_output|triton_.*"
    rb"|:.*|te|grpc-.*|.*-bin"
)


class HeaderRules:
    """Says which headers one port requires, and which it passes on to models."""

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

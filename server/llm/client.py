"""The HTTP client and the paths with which the proxy and the LLM servers call each other."""

import ssl

import httpx2

LEASES = "/tercet/leases"
PROBE = "/tercet/probe"  # The path of the request that is asked about follows this.
CONNECT_TIMEOUT = 5


def new_client() -> httpx2.AsyncClient:
    """Make a client that gives each request its own connection, so that a close cancels one."""
    return httpx2.AsyncClient(
        timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=False,  # No HTTP proxy stands between them.
        verify=ssl.create_default_context(),  # This trusts the system, or `SSL_CERT_FILE`.
    )


def describe(error: Exception) -> str:
    """Describe an error. Some, such as a refused certificate, have text only in their cause."""
    cause: BaseException | None = error
    while cause is not None and not str(cause):
        cause = cause.__cause__ or cause.__context__
    return str(cause) if isinstance(cause, Exception) else type(error).__name__

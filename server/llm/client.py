"""How these servers call each other."""

import ssl

import httpx2

LEASES = "/tercet/leases"
PROBE = "/tercet/probe"  # Followed by the path of the request that is asked about.
CONNECT_TIMEOUT = 5


def new_client() -> httpx2.AsyncClient:
    """Each request has a connection of its own, so to close it is to cancel just that request."""
    return httpx2.AsyncClient(
        timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=False,  # No HTTP proxy stands between them.
        verify=ssl.create_default_context(),  # The machine's authorities, or `SSL_CERT_FILE`.
    )


def describe(error: Exception) -> str:
    """Some errors, such as that of a refused certificate, have words only in their cause."""
    cause: BaseException | None = error
    while cause is not None and not str(cause):
        cause = cause.__cause__ or cause.__context__
    return str(cause) if isinstance(cause, Exception) else type(error).__name__

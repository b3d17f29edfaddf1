"""How these servers call each other."""

import httpx2

LEASES = "/tercet/leases"
PROBE = "/tercet/probe"  # Followed by the path of the request that is asked about.
CONNECT_TIMEOUT = 5


def new_client() -> httpx2.AsyncClient:
    """Each request has a connection of its own, so to close it is to cancel just that request."""
    return httpx2.AsyncClient(
        timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=False,
    )


def describe(error: Exception) -> str:
    return str(error) or type(error).__name__

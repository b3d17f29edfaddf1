"""The handshake, in which each end proves that it holds the token without sending it.

    worker     greeting: magic, version, nonce
    front end  greeting
    worker     HMAC(token, "worker" and both greetings)
    front end  HMAC(token, "front end" and both greetings), or zeros if the worker's was wrong
    front end  its terms

Every step has a fixed size, so nothing from an unauthenticated peer is parsed or stored. The worker
sends its proof first, so that a peer who dials the port gets nothing to guess the token from.
"""

import hmac
import secrets
import socket
import ssl
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import trio

from tercet.server.workers.protocol.frames import LinkError
from tercet.server.workers.protocol.sockets import receive_exactly, send_all, start_tls

# Raise this with any change to the messages, here or in `link`, that an older peer would misread.
VERSION = 2
HANDSHAKE_TIMEOUT = 3

_MAGIC = b"TERCETWK"
_GREETING = struct.Struct("<8sH32s")
_TERMS = struct.Struct("<dQ")
_NO_PROOF = bytes(32)
_TLS_HINT = "is it the --worker-port, and do both ends use TLS or neither?"


class MismatchError(LinkError):
    """The two ends are configured differently, so a retry will not help."""


class Terms(NamedTuple):
    """The front end sets these for both ends."""

    timeout: float
    max_message_size: int


async def greet_front_end(sock: socket.socket, token: bytes) -> Terms:
    """Do the worker's half of the handshake. Raises `LinkError`."""
    with _handshake_errors():
        await start_tls(sock)
        await send_all(sock, ours := _greeting())
        theirs = await _read_greeting(sock)
        _check_version(theirs)
        await send_all(sock, _proof(token, b"worker", ours + theirs))
        await _check_proof(sock, _proof(token, b"front end", ours + theirs))
        return Terms(*_TERMS.unpack(await receive_exactly(sock, _TERMS.size)))


async def greet_worker(sock: socket.socket, token: bytes, terms: Terms) -> None:
    """Do the front end's half of the handshake. Raises `LinkError`."""
    with _handshake_errors():
        await start_tls(sock)
        theirs = await _read_greeting(sock)
        await send_all(sock, ours := _greeting())
        _check_version(theirs)
        try:
            await _check_proof(sock, _proof(token, b"worker", theirs + ours))
        except MismatchError:
            await send_all(sock, _NO_PROOF)
            raise
        await send_all(sock, _proof(token, b"front end", theirs + ours) + _TERMS.pack(*terms))


@contextmanager
def _handshake_errors() -> Iterator[None]:
    try:
        with trio.fail_after(HANDSHAKE_TIMEOUT):
            yield
    except trio.TooSlowError:
        raise LinkError(
            f"it did not prove itself within {HANDSHAKE_TIMEOUT} s; {_TLS_HINT}"
        ) from None
    except ssl.SSLCertVerificationError as error:
        raise MismatchError(f"its certificate is not trusted: {error.verify_message}") from None
    except MismatchError:
        raise
    except (OSError, LinkError) as error:
        raise LinkError(f"the greeting failed: {error}; {_TLS_HINT}") from None


def _greeting() -> bytes:
    return _GREETING.pack(_MAGIC, VERSION, secrets.token_bytes(32))


async def _read_greeting(sock: socket.socket) -> bytes:
    if await receive_exactly(sock, len(_MAGIC)) != _MAGIC:
        raise MismatchError(f"it does not speak Tercet's worker link: {_TLS_HINT}")
    return _MAGIC + await receive_exactly(sock, _GREETING.size - len(_MAGIC))


def _check_version(greeting: bytes) -> None:
    if (version := _GREETING.unpack(greeting)[1]) != VERSION:
        raise MismatchError(
            f"it speaks version {version} of the worker link, and this end version {VERSION}: "
            "install the same release of Tercet on both"
        )


def _proof(token: bytes, role: bytes, greetings: bytes) -> bytes:
    return hmac.digest(token, role + greetings, "sha256")


async def _check_proof(sock: socket.socket, expected: bytes) -> None:
    if not hmac.compare_digest(await receive_exactly(sock, len(expected)), expected):
        raise MismatchError("the two ends hold different tokens (TERCET_WORKER_TOKEN)")

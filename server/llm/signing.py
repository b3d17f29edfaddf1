"""Signs what a context server tells a generation server, since other programs carry it."""

import base64
import functools
import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from tercet.model_repo.backends.llm.request import Logprob
from tercet.server.openai.errors import ApiError
from tercet.server.workers.protocol.settings import TOKEN_VARIABLE

_MAC_SIZE = 32


class State(msgspec.Struct):
    model: str  # This is the checkpoint's fingerprint.
    tokens: str  # This is a digest of the prompt and the first token.
    cached_tokens: int
    url: str | None  # The blocks are here, unless the answer needs none.
    nonce: str
    logprobs: list[Logprob] = []  # This has the first token's, if the request asked for it.


def seal(state: State) -> str:
    data = msgspec.json.encode(state)
    return base64.b64encode(_mac(b"state", data) + data).decode()


def unseal(text: str) -> State:
    """Check the signature and return the state. Raises `ApiError`."""
    with suppress(ValueError):
        sealed = base64.b64decode(text, validate=True)
        if hmac.compare_digest(sealed[:_MAC_SIZE], _mac(b"state", sealed[_MAC_SIZE:])):
            return msgspec.json.decode(sealed[_MAC_SIZE:], type=State)
    raise ApiError(
        "'encoded_opaque_state' was not signed by a peer of this server. Servers on different "
        f"machines, or of different users, must share {TOKEN_VARIABLE}",
        403,
        param="disaggregated_params",
    )


def proof(nonce: str) -> str:
    """Return the `Authorization` header that fetches a lease's blocks."""
    return f"Bearer {_mac(b'fetch', nonce.encode()).hex()}"


def _mac(purpose: bytes, data: bytes) -> bytes:
    return hmac.digest(_key(), b"tercet kv %b:%b" % (purpose, data), "sha256")


@functools.cache
def _key() -> bytes:
    """Return the shared token, or else a key that is made once for this user of this machine."""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return os.fsencode(token)
    try:
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        file = Path(state, "tercet", "kv-key")
        if not file.exists():
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            # A link appears whole or not at all, so servers that race agree on one key.
            with tempfile.NamedTemporaryFile(dir=file.parent) as draft, suppress(FileExistsError):
                draft.write(secrets.token_hex(32).encode())
                draft.flush()
                os.fsync(draft)
                os.link(draft.name, file)
        return file.read_bytes()
    except (OSError, RuntimeError) as error:
        message = f"cannot keep a key to sign with ({error}): set {TOKEN_VARIABLE}"
        raise ApiError(message, 500) from None

"""The address of a repository in cloud storage, as Triton spells it. This imports little."""

import re
from dataclasses import dataclass, field
from pathlib import Path

_FORMS = {
    "s3": "s3://[[https://]HOST:PORT/]BUCKET[/PATH]",
    "gs": "gs://BUCKET[/PATH]",
    "as": "as://ACCOUNT/CONTAINER[/PATH]",
}
_REST = r"(?P<bucket>[\w.-]+)(?:/(?P<prefix>.*))?"
_PATTERNS = {
    "s3": rf"(?:(?P<host>(?:https?://)?(?:[\w.-]+|\[[\da-f:]+]):\d+|https?://[\w.-]+)/+)?{_REST}",
    "gs": _REST,
    "as": rf"(?P<host>[\w.-]+)/+{_REST}",
}


@dataclass(frozen=True, slots=True)
class StorageUrl:
    scheme: str
    host: str  # This is S3's endpoint, if it is not Amazon's, or Azure's account.
    bucket: str
    prefix: str
    text: str = field(compare=False)

    def __str__(self) -> str:
        return self.text


Root = Path | StorageUrl


def parse_root(text: str) -> Root:
    """Parse the place of a repository, or raise `ValueError`."""
    if not (found := re.fullmatch(r"(\w+)://(.*)", text, re.DOTALL)):
        return Path(text)
    scheme, rest = found.groups()
    if scheme not in _FORMS:
        raise ValueError(f"a repository is a path, or is at s3://, gs:// or as://; got {scheme}://")
    if not (found := re.fullmatch(_PATTERNS[scheme], rest.strip("/"), re.ASCII)) or "?" in rest:
        raise ValueError(f"expected {_FORMS[scheme]}, with no credentials in it")
    host = found.groupdict().get("host") or ""
    if scheme == "s3" and host and "://" not in host:
        host = f"http://{host}"
    prefix = "/".join(filter(None, (found["prefix"] or "").split("/")))
    return StorageUrl(scheme, host, found["bucket"], prefix, text.rstrip("/"))

"""A server's address, as a person writes it."""

from urllib.parse import SplitResult, quote, urlsplit


def parse_url(text: str, schemes: tuple[str, ...] = ("http", "https")) -> SplitResult:
    """With no scheme it is http. Raises `ValueError`."""
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        has_port = url.port is not None
    except ValueError as error:
        raise ValueError(f"{text!r}: {error}") from None
    if url.scheme not in schemes or not url.hostname:
        *others, last = (f"{scheme}://" for scheme in schemes)
        problem = f"expected {', '.join(others)} or {last}, and then HOST:PORT"
    elif url.query or url.fragment or "@" in url.netloc:
        problem = "a query, a fragment or a user name is not supported"
    elif not (text.isascii() and text.isprintable()) or " " in text:
        problem = "only ASCII without spaces is allowed"
    elif url.scheme.startswith("grpc") and (not has_port or url.path.strip("/")):
        problem = "gRPC needs a port, and takes no path"
    else:
        return url
    raise ValueError(f"{text!r}: {problem}")


def model_path(model: str, version: int | None = None) -> str:
    path = f"/v2/models/{quote(model, safe='', errors='surrogateescape')}"
    return path if version is None else f"{path}/versions/{version:d}"

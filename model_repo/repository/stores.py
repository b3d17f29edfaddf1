"""Open a bucket with the credentials that Triton would use, from its file or from variables.

With no credentials a bucket is read as a public one. A machine's own identity comes from its
metadata service, which is asked only if a variable or the file says so.
"""

import configparser
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
from obstore.store import AzureStore, GCSStore, S3Store

from tercet.model_repo.repository.urls import StorageUrl

Store = AzureStore | GCSStore | S3Store

_FILE = "TRITON_CLOUD_CREDENTIAL_PATH"
_OPTIONS: dict[str, Any] = {
    # A download may take any time while it makes progress. Only an endpoint that is given is HTTP.
    "client_options": {"timeout": "30d", "read_timeout": "60s", "allow_http": True},
    "retry_config": {"max_retries": 4, "retry_timeout": timedelta(days=30)},
}
_AWS_ROLES = (  # Each set of variables names a role that a service has given to this process.
    {"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"},
    {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"},
    {"AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"},
)
_AZURE_OTHERS = ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_TOKEN")
PUBLIC_HINTS = {
    "s3": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or, for the role of "
    "an EC2 instance, AWS_EC2_METADATA_DISABLED=false",
    "gs": "set GOOGLE_APPLICATION_CREDENTIALS, or, for an attached service account, "
    "GCE_METADATA_HOST=metadata.google.internal",
    "as": "set AZURE_STORAGE_KEY, or AZURE_STORAGE_AUTH_TYPE=managed_identity",
}


class _Aws(msgspec.Struct):
    key_id: str = ""
    secret_key: str = ""
    session_token: str = ""
    region: str = ""
    profile: str = ""


class _Azure(msgspec.Struct):
    account_str: str = ""
    account_key: str = ""
    auth_type: str = ""
    client_id: str = ""


class _CredentialsFile(msgspec.Struct):
    """Each key is the start of the addresses that its value is for."""

    s3: dict[str, _Aws] = {}
    gs: dict[str, str] = {}
    as_: dict[str, _Azure] = msgspec.field(default={}, name="as")


def open_store(url: StorageUrl, settings: dict[str, Any]) -> Store:
    kind: Any = {"s3": S3Store, "gs": GCSStore, "as": AzureStore}[url.scheme]
    store: Store = kind(url.bucket, prefix=url.prefix or None, **_OPTIONS, **settings)
    return store


def store_settings(url: StorageUrl) -> dict[str, Any]:
    """Return the keywords for the URL's store. This raises `OSError` or `ValueError`."""
    settings_of: Any = {"s3": _s3, "gs": _gcs, "as": _azure}[url.scheme]
    settings = settings_of(url, _from_file(url))
    return {name: value for name, value in settings.items() if value}


def _from_file(url: StorageUrl) -> Any:
    if not (path := os.environ.get(_FILE)):
        return None
    try:
        file = msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=_CredentialsFile)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ValueError(f"{_FILE}={path}: {error}") from None
    entries: dict[str, Any] = getattr(file, url.scheme.replace("as", "as_"))
    if not (names := [name for name in entries if f"{url}/".startswith(name)]):
        raise ValueError(f"{path} has no credentials for it")
    return entries[max(names, key=len)]


def _variables(*names: str) -> list[str]:
    return [os.environ.get(name, "") for name in names]


def _s3(url: StorageUrl, given: _Aws | None) -> dict[str, Any]:
    keys = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    given = given or _Aws(*_variables(*keys, "AWS_REGION", "AWS_PROFILE"))
    if given.key_id and given.secret_key:
        key_id, secret, token = given.key_id, given.secret_key, given.session_token
    else:
        key_id, secret, token = (_aws_profile(given.profile).get(key.lower(), "") for key in keys)
    region = given.region or os.environ.get("AWS_DEFAULT_REGION")
    settings: dict[str, Any] = {"region": region or _aws_profile(given.profile).get("region")}
    if url.host:  # The second of these would otherwise come from a variable, and prevail.
        settings |= {"endpoint": url.host, "aws_endpoint_url_s3": url.host}
    if key_id and secret:  # Keywords would be mixed with a session token from the variables.
        found = {"access_key_id": key_id, "secret_access_key": secret, "token": token or None}
        return settings | {"credential_provider": lambda: found | {"expires_at": None}}
    has_role = any(all(_variables(*names)) for names in _AWS_ROLES)
    if has_role or os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false":
        return settings
    if given.profile:
        raise ValueError(f"the AWS profile '{given.profile}' has no access key")
    return settings | {"skip_signature": True}


def _aws_profile(name: str) -> dict[str, str]:
    """Read what `aws configure` has stored."""
    found: dict[str, str] = {}
    for variable, default in (
        ("AWS_CONFIG_FILE", "config"),
        ("AWS_SHARED_CREDENTIALS_FILE", "credentials"),
    ):
        path = os.environ.get(variable) or f"~/.aws/{default}"
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(os.path.expanduser(path), "utf-8-sig")  # noqa: PTH111 (It needs no home.)
        except configparser.Error:  # Its message would quote a line, which may hold a key.
            raise ValueError(f"{path} is not an INI file") from None
        for section in (name or "default", f"profile {name or 'default'}"):
            if parser.has_section(section):
                found |= parser[section]
    return found


def _gcs(url: StorageUrl, path: str | None) -> dict[str, Any]:
    login = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")  # noqa: PTH111
    if path is None:
        path = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or os.path.isfile(login) * login  # noqa: PTH113
    if path:
        return {"application_credentials": path}
    return {"skip_signature": not any(_variables("GCE_METADATA_HOST", "GOOGLE_SERVICE_ACCOUNT"))}


def _azure(url: StorageUrl, given: _Azure | None) -> dict[str, Any]:
    names = (f"AZURE_STORAGE_{name}" for name in ("ACCOUNT", "KEY", "AUTH_TYPE", "CLIENT_ID"))
    given = given or _Azure(*_variables(*names))
    settings = {
        "account_name": given.account_str or url.host.removesuffix(".blob.core.windows.net")
    }
    if given.auth_type in ("managed_identity", "default"):
        return settings | {"client_id": given.client_id}
    if given.auth_type not in ("", "key"):
        raise ValueError(
            f"the auth type is 'key', 'managed_identity' or 'default'; got {given.auth_type!r}"
        )
    is_public = not (given.account_key or any(_variables(*_AZURE_OTHERS)))
    return settings | {"account_key": given.account_key, "skip_signature": is_public}

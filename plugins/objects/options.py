"""`storage_options`: how object stores are reached. docs/storage.md describes each option."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from damacy.agent import AgentError, Settings
from damacy.agent.arguments import is_integer, is_positive
from damacy.agent.uris import normalize

MAX_REQUESTS = 1024
_MAX_SECONDS = 86400
_STORE_URL = re.compile(
    r"(?:s3a?|gc?s|az|https?)://[^/@?#\s]+|abfss?://[^/:?#\s]+"
    r"|https://\w+\.(?:blob|dfs)\.core\.windows\.net/[^/?#\s]+"
)
_SERVER_URL = re.compile(r"https?://[^/@?#\s]+(?:/[^?#\s]*)?")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OTHER_LIBRARIES_NAMES = {
    "anon": "anonymous",
    "skip_signature": "anonymous",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "client_kwargs": "endpoint_url",
    "config_kwargs": "addressing_style",
    "virtual_hosted_style_request": "addressing_style",
    "request_payer": "requester_pays",
    "credential": "sas_token",
}


@dataclass(frozen=True, repr=False)
class BucketOptions:
    """The options of one bucket, container or web server."""

    anonymous: bool | None = None
    deadline_s: float = 120.0
    stall_timeout_s: float = 15.0
    retries: int | None = None
    max_requests: int | None = None
    nixl: bool | None = None
    ca_bundle: str | None = None
    endpoint_url: str | None = None
    region: str | None = None
    addressing_style: str | None = None
    requester_pays: bool | None = None
    profile: str | None = None
    access_key_id: str | None = None
    secret_access_key: str | None = None
    session_token: str | None = None
    connection_string: str | None = None
    account_name: str | None = None
    account_url: str | None = None
    account_key: str | None = None
    sas_token: str | None = None
    service_account: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    allowed_targets: tuple[str, ...] = ()


class StorageOptions(Mapping[str, Any]):
    """A checked, read-only copy. Its repr shows no value that could be a secret."""

    def __init__(self, given: object, store: str | None = None) -> None:
        if not isinstance(given, Mapping):
            raise ValueError(f"storage_options must be a mapping, not {type(given).__name__}")
        self._values = dict(
            _checked(name, value, store) for name, value in given.items() if value is not None
        )
        if ("access_key_id" in self) != ("secret_access_key" in self):
            raise ValueError("storage_options: give access_key_id and secret_access_key together")
        if "session_token" in self and "access_key_id" not in self:
            raise ValueError("storage_options: session_token needs access_key_id beside it")
        if self.get("anonymous") and (named := sorted(_CREDENTIALS & self.keys())):
            raise ValueError(
                f"storage_options: anonymous=True contradicts {named[0]}; put one of them under"
                ' its bucket, as in {"s3://bucket": {"anonymous": True}}'
            )

    def of(self, store: str) -> BucketOptions:
        """The general options, under those given for the bucket or server at the URL `store`."""
        merged = {name: value for name, value in self.items() if name in _CHECKS}
        for url in sorted(self):
            if f"{store}/".startswith(f"{url}/"):
                own = self[url]
                if own.get("anonymous") or _CREDENTIALS & own.keys():  # never a mix of two sets
                    for name in (*_CREDENTIALS, "anonymous"):
                        merged.pop(name, None)
                if own.keys() & {"account_name", "account_url", "connection_string"}:
                    _drop_other_account(merged, own.get("account_name"))
                merged.update(own)
        return BucketOptions(**merged)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        hidden = _CREDENTIALS | {"headers"}
        return repr({name: "***" if name in hidden else self[name] for name in self})


def _drop_other_account(general: dict[str, Any], own_name: str | None) -> None:
    """For a container that names its own Azure account. A secret stays with the one it is for."""
    name = general.pop("account_name", None)
    known_as = [name] if name else re.findall(r"\w+", general.get("account_url", ""))
    if own_name and known_as and own_name not in known_as:
        for each in "account_url", "account_key", "sas_token":
            general.pop(each, None)


def transfer_timeout(given: Mapping[str, object]) -> float:
    """A `Settings.timeout_s` that leaves the retries their time."""
    options = StorageOptions(given)
    longest = max(options.of(url).deadline_s for url in ("", *(options.keys() - _CHECKS.keys())))
    return max(Settings.timeout_s or 0, 2.5 * longest)


def _checked(name: object, value: object, store: str | None) -> tuple[str, object]:
    """Messages never quote a value: it may be a secret under the wrong name."""
    if isinstance(name, str) and "://" in name and store is None:
        if not _STORE_URL.fullmatch(url := name.rstrip("/")):
            raise ValueError(
                "storage_options: a URL must name a bucket or server and no more,"
                ' as "s3://bucket" or "https://host" does'
            )
        return url, StorageOptions(value, url)
    if not isinstance(name, str) or name not in _CHECKS:
        text = str(name).partition("://")[0]
        close = difflib.get_close_matches(text.lower(), _CHECKS, 1)
        meant = _OTHER_LIBRARIES_NAMES.get(text) or next(iter(close), None)
        fix = f"did you mean {meant}?" if meant else f"there are {', '.join(_CHECKS)}"
        raise ValueError(f"storage_options has no option {text!r}; {fix}")
    if name == "headers" and not (store or "").startswith("http"):
        raise ValueError(
            "storage_options: headers go under the server that may see them,"
            ' as in {"https://host": {"headers": ...}}'
        )
    if name in ("max_requests", "allowed_targets") and store:
        raise ValueError(f"storage_options: {name} is for all stores, and goes under none")
    convert, expected = _CHECKS[name]
    if (converted := convert(value)) is None:
        raise ValueError(f"storage_options: {name} must be {expected}")
    return name, converted


def _flag(value: object) -> bool | None:
    return value if isinstance(value, bool) else None


def _seconds(value: object) -> float | None:
    return float(value) if is_positive(value) and value <= _MAX_SECONDS else None


def _count(low: int, high: int) -> _Check:
    def convert(value: object) -> int | None:
        return int(value) if is_integer(value) and low <= value <= high else None

    return convert, f"an integer from {low} to {high}"


def _text(value: object) -> str | None:
    """A secret that is read from a file often ends in a newline."""
    text = value.strip() if isinstance(value, str) else ""
    return text if text and text.isprintable() else None


def _region(value: object) -> str | None:
    """It becomes part of a host's name."""
    text = _text(value) or ""
    return text if re.fullmatch(r"[\w-]+", text, re.ASCII) else None


def _account_name(value: object) -> str | None:
    """It becomes part of a host's name."""
    text = (_text(value) or "").lower()
    return text if re.fullmatch("[a-z0-9]{1,24}", text) else None


def _addressing_style(value: object) -> str | None:
    return value if isinstance(value, str) and value in ("path", "virtual", "auto") else None


def _url(value: object) -> str | None:
    text = (_text(value) or "").rstrip("/")
    return text if _SERVER_URL.fullmatch(text) else None


def _file(value: object) -> str | None:
    path = os.path.expanduser(value) if isinstance(value, str | os.PathLike) else ""
    return os.path.abspath(path) if os.path.isfile(path) else None


def _headers(value: object) -> dict[str, str] | None:
    if not isinstance(value, Mapping):
        return None
    headers = {name: _text(each) or "" for name, each in value.items()}
    names_valid = all(isinstance(name, str) and _HEADER_NAME.fullmatch(name) for name in headers)
    return headers if names_valid and all(v and v.isascii() for v in headers.values()) else None


def _places(value: object) -> tuple[str, ...] | None:
    places = [value] if isinstance(value, str | os.PathLike) else value
    try:
        return tuple(map(normalize, places)) if isinstance(places, list | tuple) else None
    except (AgentError, TypeError):
        return None


_Check = tuple[Callable[[object], object], str]
_FLAG = _flag, "True or False"
_SECONDS = _seconds, f"a number of seconds above 0 and up to {_MAX_SECONDS}"
_TEXT = _text, "a line of text"
_URL = _url, "an http:// or https:// URL with no password or query"
_FILE = _file, "the path of a file that exists"
_CHECKS: dict[str, _Check] = {
    "anonymous": _FLAG,
    "deadline_s": _SECONDS,
    "stall_timeout_s": _SECONDS,
    "retries": _count(0, 1_000_000),
    "max_requests": _count(1, MAX_REQUESTS),
    "nixl": _FLAG,
    "ca_bundle": _FILE,
    "endpoint_url": _URL,
    "region": (_region, "a name such as us-east-1"),
    "addressing_style": (_addressing_style, '"path", "virtual" or "auto"'),
    "requester_pays": _FLAG,
    "profile": _TEXT,
    "access_key_id": _TEXT,
    "secret_access_key": _TEXT,
    "session_token": _TEXT,
    "connection_string": _TEXT,
    "account_name": (_account_name, "the name of a storage account: up to 24 letters and digits"),
    "account_url": _URL,
    "account_key": _TEXT,
    "sas_token": _TEXT,
    "service_account": _FILE,
    "headers": (_headers, "a mapping of header names to lines of ASCII text"),
    "allowed_targets": (_places, "a list of folders and URLs"),
}
_CREDENTIALS = {
    "profile",
    "access_key_id",
    "secret_access_key",
    "session_token",
    "connection_string",
    "account_key",
    "sas_token",
    "service_account",
}

"""Splits URLs, and gives one spelling to each way that people name a location."""

from __future__ import annotations

import os
import re
from typing import NamedTuple
from urllib.parse import unquote

from damacy.agent.errors import BackendUnavailable, TransferError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
# What pathlib, a stray space or fsspec's chaining make of a URL.
_BROKEN_URL = re.compile(r"\s*(?:\w+::)*(https?|s3a?|gc?s|az|abfss?):/", re.IGNORECASE)
_ESCAPES = str.maketrans({"%": "%25", "?": "%3F", "#": "%23"})
_FILE_URL = re.compile(r"file:(?://(?P<host>[^/]*))?(?P<path>/.*)?", re.IGNORECASE | re.DOTALL)


class Url(NamedTuple):
    """The parts of `scheme://authority/path`, as they are written."""

    scheme: str
    authority: str  # a bucket, an export, a host and port, or container@account
    path: str  # without the slash before it

    @property
    def root(self) -> str:
        return f"{self.scheme}://{self.authority}"


def split_url(url: str) -> Url:
    """Unlike `urlsplit`, it keeps "?", "#" and control characters, which a key may hold."""
    scheme, _, rest = url.partition("://")
    authority, _, path = rest.partition("/")
    return Url(scheme, authority, path)


def with_scheme(server: str, default: str) -> str:
    """The URL of a server that may be given as host:port."""
    return server if "://" in server else f"{default}://{server}"


def scheme_of(uri: str) -> str:
    """In lower case; empty for a path."""
    match = None if uri.startswith("/") else _SCHEME.match(uri)
    return match[1].lower() if match else ""


def normalize(uri: str | os.PathLike[str], cwd: str | None = None) -> str:
    """An absolute path or a URL, with no slash at its end."""
    text = os.fsdecode(uri)
    if not text or "\0" in text:
        raise BackendUnavailable(f"{text!r} is neither a path nor a URL")
    if url := _FILE_URL.fullmatch(text):
        host, path = url["host"] or "", url["path"] or ""
        if host.lower() not in ("", "localhost"):
            raise BackendUnavailable(
                f"a file:// URL names the host {host.rpartition('@')[2]!r}; a local path is written"
                " file:///absolute/path"
            )
        text = _path_of_file_url(path or "/")
    elif scheme_of(text):
        return _normal_url(text)
    elif url := _BROKEN_URL.match(text):  # not quoted, since it may carry a secret
        raise BackendUnavailable(
            f"a URI has {url[1]}:/ in it, but does not start with {url[1]}://; give a URL as a str"
            " (a Path drops a slash), with nothing before it, and any secret in storage_options"
        )
    # Not abspath: it drops "link/..", which the system resolves through the link.
    text = os.path.expanduser(text)
    path = text if text.startswith("/") else os.path.join(cwd or os.getcwd(), text)
    return "/" + "/".join(_names_in(path))


def uri_below(uri: str, path: str) -> str:
    """`path` is of names as they are stored, which in a web address may need escapes."""
    if uri.startswith(("http://", "https://")):
        path = path.translate(_ESCAPES)
    return f"{uri}/{path}" if path else uri


def _normal_url(text: str) -> str:
    """Refuses one that carries a secret, since URIs are named in errors and logs."""
    scheme, _, rest = text.partition("://")
    scheme = scheme.lower()
    is_web = scheme in ("http", "https")
    if scheme.startswith("abfs"):  # which has container@account
        has_user = ":" in split_url(text).authority
    else:  # a secret may hold slashes
        has_user = bool(re.match(r"[^/@]*@|[^/:\[]*:(?!\d*/)[^@]*@", rest))
    if has_user:
        raise BackendUnavailable(
            f"a {scheme}:// URI has a user or password in it; give those in storage_options"
        )
    is_signed = re.search("(?i)[?&][a-z-]*(?:sig|signature|credential|token)=", rest)
    if (is_web or is_signed) and (query := re.search("[?#]", rest)):
        raise BackendUnavailable(
            f"{scheme}://{rest[: query.start()]} is followed by {query[0]!r}; give a token in"
            " storage_options (sas_token or headers), and write %3F or %23 in a name"
        )
    url = split_url(text)._replace(scheme=scheme)
    return "/".join([url.root, *_names_in(url.path)])


def _names_in(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def _path_of_file_url(path: str) -> str:
    """`Path.as_uri()` escapes a path and f"file://{path}" does not; both are in common use."""
    unescaped = unquote(path, errors="surrogateescape")
    if unescaped == path or "\0" in unescaped:
        return path
    if not os.path.lexists(path):
        return unescaped
    if os.path.lexists(unescaped):
        raise TransferError(
            f"file://{path} is ambiguous: both {path} and {unescaped} exist; give a plain path"
        )
    return path

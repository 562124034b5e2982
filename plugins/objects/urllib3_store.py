"""The `head` and `get` of an obstore store, through urllib3.

obstore is faster, and is used where it can be. But it shows no header of a refusal, takes no reply
without Content-Length, cannot send an escaped slash, lets headers follow any redirect, and does
not survive a fork.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import logging
import re
import ssl
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode, urljoin

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from damacy.agent.uris import with_scheme
from damacy.plugins.objects.connector import Address, system_ca_bundle
from damacy.plugins.objects.content_encoding import compressions, decoded
from damacy.plugins.objects.faults import (
    BAD_KEY,
    ENDLESS_REDIRECTS,
    NO_SIZE,
    STALLED,
    UNTRUSTED,
    FaultKind,
    RequestFault,
    refusal,
)
from damacy.plugins.objects.options import MAX_REQUESTS, BucketOptions

_USER_AGENT = "damacy"
_REDIRECTS = 301, 302, 303, 307, 308
_MAX_REDIRECTS = 10  # as obstore
_PIECE_BYTES = 1 << 20
_MAX_REFUSAL_BYTES = 1 << 16
_MAX_COUNTED_BYTES = 1 << 30
_CONTENT_RANGE = re.compile(r"\s*bytes (\d{1,20})-(\d{1,20})/(\d{1,20})\s*")
_NO_DATE = datetime.fromtimestamp(0, UTC)  # as obstore gives it

# These log signed URLs and session tokens. The program's own requests are logged as ever.
_is_requesting = ContextVar("is_requesting", default=False)
for _name in "urllib3.connection", "urllib3.connectionpool", "botocore.auth":
    logging.getLogger(_name).addFilter(lambda record: not _is_requesting.get())


class Reply(NamedTuple):
    """Has the names of obstore's GetResult."""

    meta: Mapping[str, Any]
    range: tuple[int, int]
    attributes: Mapping[str, str]
    content: bytes

    def bytes(self) -> bytes:
        return self.content

    def stream(self, min_chunk_size: int) -> Iterator[builtins.bytes]:
        return iter([self.content])


class Urllib3Store:
    """Each call is one attempt, and raises a Fault."""

    def __init__(self, address: Address, ca_bundle: str | None, options: BucketOptions) -> None:
        self._address = address
        self._ca_bundle = ca_bundle
        self._deadline_s = options.deadline_s
        self._stall_s = min(options.stall_timeout_s, options.deadline_s)
        self._pools: dict[tuple[object, ...], urllib3.PoolManager] = {}  # by origin
        self.was_sent_elsewhere = False  # by a redirect

    def head(self, key: str) -> Mapping[str, Any]:
        with self._open("HEAD", key, {}) as reply:
            _check_status(reply, b"")
            if (size := _content_length(reply)) is None:
                raise RequestFault(FaultKind.REFUSED, NO_SIZE)
            return _meta(reply, size)

    def header(self, key: str, name: str) -> str:
        """Of the reply to a HEAD, whatever its status."""
        with self._open("HEAD", key, {}) as reply:
            return reply.headers.get(name, "")

    def get(self, key: str, *, options: Mapping[str, Any]) -> Reply:
        """`options` may have "if_match", and a "range" of (start, stop) or {"suffix": length}."""
        headers, span = {}, slice(None)
        match options.get("range"):
            case (start, stop):
                headers["Range"], span = f"bytes={start}-{stop - 1}", slice(start, stop)
            case {"suffix": length}:
                headers["Range"], span = f"bytes=-{length}", slice(-length, None)
        if "if_match" in options:
            headers["If-Match"] = options["if_match"]
        deadline = time.monotonic() + self._deadline_s
        with self._open("GET", key, headers) as reply:
            pieces = _pieces(reply, deadline)
            if reply.status not in (200, 206):
                _check_status(reply, _first(pieces, _MAX_REFUSAL_BYTES)[0])
            encoding = reply.headers.get("Content-Encoding", "")
            if reply.status == 206:
                start, stop, size = _content_range(reply, span)
                # A compressed document may be described by the range of the plain one. In any other
                # reply, one byte too many shows the caller that it is wrong.
                longest = span.stop if compressions(encoding) else stop - start + 1
                content, _ = _first(pieces, longest)
            elif span.start:
                raise RequestFault(FaultKind.RANGE_IGNORED, "the server ignores the Range header")
            else:
                content, size = _first(pieces, span.stop)
                size = _content_length(reply) or size + _count(pieces)
                start, stop = 0, len(content)
            return Reply(_meta(reply, size), (start, stop), {"Content-Encoding": encoding}, content)

    def query(self, parameters: Mapping[str, str], max_bytes: int) -> bytes:
        """The reply to a GET of the bucket itself."""
        deadline = time.monotonic() + self._deadline_s
        with self._open("GET", "", {}, urlencode(parameters, quote_via=quote)) as reply:
            content, _ = _first(_pieces(reply, deadline), max_bytes)
            _check_status(reply, content)
            return decoded(content, reply.headers.get("Content-Encoding", ""), max_bytes)

    @contextlib.contextmanager
    def _open(
        self, method: str, key: str, asked: Mapping[str, str], query: str = ""
    ) -> Iterator[BaseHTTPResponse]:
        name = unquote(key)
        if ".." in name.split("/") or re.search(r"[\x00-\x1f\x7f]", name):
            raise RequestFault(FaultKind.REFUSED, BAD_KEY)
        with _unlogged(), _faults():
            url, private = self._address(method, key, query)
            for _ in range(_MAX_REDIRECTS + 1):
                headers = urllib3.HTTPHeaderDict({"User-Agent": _USER_AGENT, **asked})
                headers |= private
                reply = self._pool(url).urlopen(
                    method,
                    url,
                    headers=headers,
                    redirect=False,
                    retries=False,
                    preload_content=False,
                    decode_content=False,
                )
                try:
                    if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                        yield reply
                        return
                finally:
                    _release(reply)
                target = urljoin(url, reply.headers["Location"])
                if not _is_same_server(url, target):
                    private, self.was_sent_elsewhere = {}, True
                url = target
        raise RequestFault(FaultKind.REFUSED, ENDLESS_REDIRECTS)

    def _pool(self, url: str) -> urllib3.PoolManager:
        origin = _origin(url)
        if origin not in self._pools:
            settings: dict[str, Any] = {"maxsize": 2 * MAX_REQUESTS, "timeout": self._stall_s}
            if origin[0] == "https":
                settings["ssl_context"] = _tls(self._ca_bundle)
            self._pools.setdefault(origin, _new_pool(url, settings))
        return self._pools[origin]


def _new_pool(url: str, settings: dict[str, Any]) -> urllib3.PoolManager:
    """Through the proxy that the environment names for `url`, as obstore would go."""
    if urllib.request.getproxies():
        from requests import utils  # slow to import

        if proxy := utils.select_proxy(url, utils.get_environ_proxies(url)):
            parts = urllib3.util.parse_url(with_scheme(proxy, "http"))
            login = urllib3.make_headers(proxy_basic_auth=parts.auth and unquote(parts.auth))
            return urllib3.ProxyManager(parts.url, proxy_headers=login, **settings)
    return urllib3.PoolManager(**settings)


@functools.cache
def _tls(ca_bundle: str | None) -> ssl.SSLContext:
    """Trusts what obstore does: the system's certificates, and those of `ca_bundle`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    for path in filter(None, (system_ca_bundle(), ca_bundle)):
        context.load_verify_locations(path)
    return context


def _origin(url: str) -> tuple[object, ...]:
    parts = urllib3.util.parse_url(url)
    return parts.scheme, parts.host, parts.port or (443 if parts.scheme == "https" else 80)


def _is_same_server(url: str, target: str) -> bool:
    scheme, host, port = origin = _origin(url)
    upgraded = ("https", host, 443) if (scheme, port) == ("http", 80) else origin
    return _origin(target) in (origin, upgraded)


def _release(reply: BaseHTTPResponse) -> None:
    """A connection serves another request only once the body is read, which a long one is not."""
    if reply.length_remaining is not None and reply.length_remaining <= _MAX_REFUSAL_BYTES:
        reply.drain_conn()
    reply.close()
    reply.release_conn()


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    token = _is_requesting.set(True)
    try:
        yield
    finally:
        _is_requesting.reset(token)


@contextlib.contextmanager
def _faults() -> Iterator[None]:
    """urllib3's own messages may quote a signed URL."""
    try:
        yield
    except exceptions.ProxyError:
        raise RequestFault(
            FaultKind.UNREACHABLE, "the proxy is not reached, or refuses the server"
        ) from None
    except exceptions.ConnectTimeoutError as error:  # which a refused connection is too
        cause = getattr(error.__cause__, "strerror", None) or STALLED
        raise RequestFault(FaultKind.UNREACHABLE, cause) from None
    except exceptions.TimeoutError:
        raise RequestFault(FaultKind.TRANSIENT, STALLED) from None
    except exceptions.SSLError as error:
        if isinstance(error.args[0], ssl.SSLCertVerificationError | ValueError):
            raise RequestFault(FaultKind.REFUSED, UNTRUSTED) from None
        raise RequestFault(FaultKind.UNREACHABLE, "the TLS connection failed") from None
    except ValueError:
        raise RequestFault(
            FaultKind.REFUSED, "the address of the server or its proxy is not valid"
        ) from None
    except exceptions.HTTPError:
        raise RequestFault(FaultKind.TRANSIENT, "the server closed the connection") from None


def _pieces(reply: BaseHTTPResponse, deadline: float) -> Iterator[bytes]:
    while piece := reply.read1(_PIECE_BYTES):
        if time.monotonic() > deadline:
            raise RequestFault(FaultKind.TRANSIENT, "the server sends too slowly")
        yield piece


def _first(pieces: Iterator[bytes], nbytes: int | None) -> tuple[bytes, int]:
    """Up to `nbytes` of a body, and how many were received for that."""
    kept, received = [], 0
    for piece in pieces:
        kept.append(piece)
        received += len(piece)
        if nbytes is not None and received > nbytes:
            break
    return b"".join(kept)[:nbytes], received


def _count(pieces: Iterator[bytes]) -> int:
    """The bytes that are left of a body whose length the server does not give."""
    nbytes = 0
    for piece in pieces:
        if (nbytes := nbytes + len(piece)) > _MAX_COUNTED_BYTES:
            raise RequestFault(
                FaultKind.REFUSED, f"it has over {_MAX_COUNTED_BYTES >> 30} GiB, and {NO_SIZE}"
            )
    return nbytes


def _check_status(reply: BaseHTTPResponse, body: bytes) -> None:
    if reply.status == 200:
        return
    phrase = next((each.phrase for each in HTTPStatus if each == reply.status), "")
    fault = refusal(reply.status, phrase, body.decode("latin-1"))
    fault.retry_after_s = _retry_after_s(reply.headers)
    raise fault


def _retry_after_s(headers: Mapping[str, str]) -> float:
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,20}(\.[0-9]+)?", text):
        return float(text)
    now = _date(headers.get("Date")) or datetime.now(UTC)  # the server's clock may differ from ours
    return max(((_date(text) or now) - now).total_seconds(), 0.0)


def _content_length(reply: BaseHTTPResponse) -> int | None:
    text = "" if "Transfer-Encoding" in reply.headers else reply.headers.get("Content-Length", "")
    return int(text) if re.fullmatch(r"\s*[0-9]{1,20}\s*", text) else None


def _content_range(reply: BaseHTTPResponse, span: slice) -> tuple[int, int, int]:
    """Start, stop and the object's size, if the server sends `span`."""
    if found := _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", "")):
        start, last, size = map(int, found.groups())
        if (start, last + 1) == span.indices(size)[:2]:
            return start, last + 1, size
    raise RequestFault(FaultKind.RANGE_IGNORED, "the server ignores the Range header")


def _meta(reply: BaseHTTPResponse, size: int) -> dict[str, Any]:
    modified = _date(reply.headers.get("Last-Modified")) or _NO_DATE
    return {"size": size, "e_tag": reply.headers.get("ETag"), "last_modified": modified}


def _date(text: str | None) -> datetime | None:
    try:
        date = parsedate_to_datetime(text or "")
        return date.astimezone(UTC) if date.tzinfo else date.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None

"""Talks to etcd through its JSON gateway. TLS and users are set as for etcdctl.

NIXL's own exchange through etcd is not used: its keys have no lease, and it does not outlive an
outage.
"""

from __future__ import annotations

import base64
import json
import os
import re
import ssl
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import requests
from urllib3.exceptions import ReadTimeoutError, SSLError

from damacy.agent.group.records import KeyValue
from damacy.agent.group.settings import GroupError, StoreUnreachable
from damacy.agent.uris import with_scheme

_DEFAULT_PORT = 2379
_TIMEOUT_S = 3.0
# By gRPC status, as the gateway passes it on.
_INVALID, _NOT_FOUND, _DENIED, _PRECONDITION, _UNAUTHENTICATED = 3, 5, 7, 9, 16
_REFUSALS = _INVALID, _DENIED, _PRECONDITION, _UNAUTHENTICATED
_STALE_TOKEN = re.compile("invalid auth token|revision of auth store is old|user name is empty")
_MAY_BE_TLS = ssl.SSLError, SSLError, ConnectionResetError, BrokenPipeError
_FIX_FOR_USERS = "set ETCDCTL_USER and ETCDCTL_PASSWORD, to a user who may write the namespace"
_FIX_FOR_TLS = "check ETCDCTL_CACERT, ETCDCTL_CERT and ETCDCTL_KEY, and http:// against https://"


class _EtcdFailure(Exception):
    """etcd answered with an error."""

    def __init__(self, body: Any) -> None:
        if isinstance(body.get("error"), dict):  # as a stream reports it
            body = body["error"]
        super().__init__(str(body.get("message") or body.get("error"))[:300])
        self.code = body.get("code", body.get("grpc_code"))


class Etcd:
    """Safe between threads. It stays with an endpoint until that fails, then takes the next."""

    def __init__(self, endpoints: Sequence[str], first: int = 0) -> None:
        self._session = session = requests.Session()
        session.trust_env = False  # a proxy for the internet is no way to the cluster's etcd
        authority, certificate, key = (_file(f"ETCDCTL_{n}") for n in ("CACERT", "CERT", "KEY"))
        session.verify = authority or True
        session.cert = (certificate, key) if certificate and key else certificate
        user, _, password = os.environ.get("ETCDCTL_USER", "").partition(":")
        password = password or os.environ.get("ETCDCTL_PASSWORD", "")
        self._login = {"name": user, "password": password} if user else None
        self._token: str | None = None
        scheme = "https" if authority or certificate else "http"
        self._servers = [_server_url(each, scheme) for each in endpoints]
        self._current = first % len(endpoints)

    def version(self) -> str:
        return str(self._call("maintenance/status", {})["version"])

    def grant(self, seconds: int) -> int:
        return int(self._call("lease/grant", {"TTL": seconds})["ID"])

    def refresh(self, lease: int) -> bool:
        return int(self._call("lease/keepalive", {"ID": lease})["result"].get("TTL", 0)) > 0

    def revoke(self, lease: int) -> None:
        self._call("lease/revoke", {"ID": lease})

    def put_if(
        self, key: str, expected: bytes | None, changes: Mapping[str, bytes | None], lease: int
    ) -> bytes | None:
        condition: dict[str, Any] = {"target": "CREATE", "create_revision": 0}
        if expected is not None:
            condition = {"target": "VALUE", "value": _text(expected)}
        operations = [
            {"request_delete_range": {"key": _text(name)}}
            if value is None
            else {"request_put": {"key": _text(name), "value": _text(value), "lease": lease}}
            for name, value in changes.items()
        ]
        transaction = {
            "compare": [{"key": _text(key), "result": "EQUAL", **condition}],
            "success": operations,
            "failure": [{"request_range": {"key": _text(key)}}],
        }
        result = self._call("kv/txn", transaction)
        if result.get("succeeded"):
            return expected
        found = result["responses"][0]["response_range"].get("kvs")
        return _entry(found[0]).value if found else None

    def snapshot(self, prefix: str) -> tuple[list[KeyValue], int]:
        result = self._call("kv/range", _span(prefix))
        return list(map(_entry, result.get("kvs", ()))), int(result["header"]["revision"])

    def watch(self, prefix: str, revision: int, quiet_s: float) -> Iterator[list[KeyValue]]:
        server = self._servers[self._current]
        try:
            with self._session.post(
                f"{server}/v3/watch",
                json={"create_request": {**_span(prefix), "start_revision": revision + 1}},
                # Without this, a member that is cut off from its cluster would just be quiet.
                headers={"Grpc-Metadata-hasleader": "true", **self._authorization(server)},
                stream=True,
                timeout=(_TIMEOUT_S, quiet_s),
            ) as response:
                for line in filter(None, response.iter_lines(chunk_size=1 << 20)):
                    result = json.loads(line)["result"]
                    if result.get("canceled") or int(result["header"]["revision"]) < revision:
                        break
                    if events := result.get("events"):
                        yield [_entry(each["kv"], each.get("type") == "DELETE") for each in events]
        except requests.ConnectionError as error:
            if isinstance(error.args[0], ReadTimeoutError):
                return
        except (OSError, ValueError, LookupError, _EtcdFailure):
            pass
        raise StoreUnreachable(f"the watch on {server} broke off")

    def _call(self, path: str, body: Mapping[str, Any]) -> Any:
        problems, refusal = [], None
        first, count = self._current, len(self._servers)
        for number in range(first, first + count):
            server = self._servers[number % count]
            try:
                result = self._post_as_user(server, path, body)
                self._current = number % count
                return result
            except _EtcdFailure as error:
                problem = f"etcd at {server} says: {error}"
                if error.code in _REFUSALS:
                    raise GroupError(f"{problem}; {_FIX_FOR_USERS}") from None
                if error.code == _NOT_FOUND and "lease" not in problem:
                    refusal = f"{problem}; etcd 3.4 or newer is needed"
                problems.append(problem)
            except (OSError, ValueError) as error:
                cause = _cause(error)
                problems.append(f"etcd at {server} does not answer ({cause})")
                if isinstance(cause, _MAY_BE_TLS):
                    problems[-1] += f"; if it uses TLS, {_FIX_FOR_TLS}"
                if isinstance(cause, ssl.SSLCertVerificationError):
                    refusal = problems[-1]
        raise GroupError(refusal) if refusal else StoreUnreachable("; ".join(problems))

    def _post_as_user(self, server: str, path: str, body: Mapping[str, Any]) -> Any:
        try:
            return self._post(server, path, body, self._authorization(server))
        except _EtcdFailure as error:
            if not (self._token and _STALE_TOKEN.search(str(error))):
                raise
        self._token = None
        return self._post(server, path, body, self._authorization(server))

    def _authorization(self, server: str) -> dict[str, str]:
        if self._login and not self._token:
            try:
                self._token = self._post(server, "auth/authenticate", self._login, {})["token"]
            except _EtcdFailure as error:
                if "authentication is not enabled" not in str(error):
                    raise
        return {"Authorization": token} if (token := self._token) else {}

    def _post(
        self, server: str, path: str, body: Mapping[str, Any], headers: dict[str, str]
    ) -> Any:
        url = f"{server}/v3/{path}"
        reply = self._session.post(url, json=body, headers=headers, timeout=_TIMEOUT_S)
        if reply.status_code != 200:
            try:
                failure = dict(reply.json())
            except (ValueError, TypeError):
                failure = {"message": ascii(reply.text.strip()), "code": _NOT_FOUND}
            raise _EtcdFailure({"error": failure})
        result = reply.json()
        if not isinstance(result, dict) or not result.keys() & {"header", "result"}:
            raise _EtcdFailure(result if isinstance(result, dict) else {})
        return result


def _server_url(endpoint: str, default_scheme: str) -> str:
    url = urlsplit(with_scheme(endpoint, default_scheme))
    host = url.netloc if url.port else f"{url.netloc.removesuffix(':')}:{_DEFAULT_PORT}"
    return f"{url.scheme}://{host}"


def _cause(error: BaseException) -> BaseException:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error


def _file(variable: str) -> str | None:
    path = os.path.expanduser(os.environ.get(variable, ""))
    if path and not os.access(path, os.R_OK):
        raise GroupError(f"{variable} names {path}, which cannot be read")
    return path or None


def _text(value: str | bytes) -> str:
    return base64.b64encode(os.fsencode(value)).decode()


def _span(prefix: str) -> dict[str, str]:
    return {"key": _text(prefix), "range_end": _text(prefix[:-1] + chr(ord(prefix[-1]) + 1))}


def _entry(pair: Mapping[str, Any], deleted: bool = False) -> KeyValue:
    value = None if deleted else base64.b64decode(pair.get("value", ""))
    return KeyValue(os.fsdecode(base64.b64decode(pair["key"])), value, int(pair["mod_revision"]))

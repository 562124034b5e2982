"""Keeps credentials out of a record, which people attach to bug reports."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

HIDDEN = "***"
ADDRESS_OPTIONS = frozenset({"endpoint_url", "account_url", "account_name"})
# Named one by one, so that a new option is hidden until it is known to be harmless.
HARMLESS_OPTIONS = frozenset(
    {"anonymous", "deadline_s", "stall_timeout_s", "retries", "max_requests", "nixl", "region"}
    | {"addressing_style"}
)
# No secrets, but a record does not choose who signs in, whom to trust or who pays.
_UNRECORDED_OPTIONS = frozenset({"profile", "ca_bundle", "requester_pays", "allowed_targets"})

# Anywhere, and with one slash too, which is what pathlib leaves of a URL. A password may hold
# slashes. Without one, what abfs has before the @ is a container.
_USER = re.compile(r"(?<=:/)(?P<slash>/?)(?P<secret>[^/@]*|[^/:\[]*:(?!\d*/).*)(?=@)", re.DOTALL)
_QUERY = re.compile(r":/[^?#]*[?#](?P<secret>.*=.*)", re.DOTALL)
_SHORTEST_SECRET = 4  # a shorter one would be found in any text


def without_secrets(uri: str) -> str:
    for pattern in _QUERY, _USER:
        if found := _find(pattern, uri):
            uri = uri[: found.start("secret")] + HIDDEN + uri[found.end("secret") :]
    return uri


def public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """`storage_options`, with only the names of those that may be secret."""
    shown = HARMLESS_OPTIONS | ADDRESS_OPTIONS
    return {
        name: public_options(value) if "://" in name else value if name in shown else HIDDEN
        for name, value in options.items()
    }


def scrubbed(message: str, uris: Iterable[str], options: Mapping[str, Any]) -> str:
    """Take the secrets out of a message.

    Piece by piece, since a message may spell a URI otherwise than it was given.
    """
    found = (_find(pattern, uri) for uri in uris for pattern in (_QUERY, _USER))
    secrets = {piece for each in found if each for piece in re.split("[/&]", each["secret"])}
    for secret in sorted(secrets.union(_secret_values(options)), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            message = message.replace(secret, HIDDEN)
    return message


def _find(pattern: re.Pattern[str], uri: str) -> re.Match[str] | None:
    found = pattern.search(uri)
    if found and pattern is _USER and uri.startswith("abfs") and ":" not in found["secret"]:
        return None
    return found


def _secret_values(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_values(value)
        elif name not in HARMLESS_OPTIONS | ADDRESS_OPTIONS | _UNRECORDED_OPTIONS:
            yield str(value)

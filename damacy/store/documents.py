"""Reads the metadata files of arrays and groups, also where an absent one is denied."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from damacy.agent import Blob
from damacy.agent.errors import AccessDenied
from damacy.errors import DamacyError
from damacy.formats import parse_document
from damacy.formats.limits import MAX_METADATA_BYTES
from damacy.store.requests import Requests


class Document(NamedTuple):
    """`content` is None for one that is absent, as far as the store lets us tell."""

    content: dict[str, Any] | None
    denial: AccessDenied | None = None


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Say in an error where it arose."""
    try:
        yield
    except DamacyError as error:
        raise type(error)(f"{place}: {error}") from None


def read_document(requests: Requests, uri: str) -> tuple[Blob, dict[str, Any]] | None:
    found = requests.fetch(uri, slice(MAX_METADATA_BYTES + 1))
    with naming(uri):
        return (found[0], parse_document(found[1])) if found else None


def read_optional(requests: Requests, uri: str) -> Document:
    try:
        found = read_document(requests, uri)
    except AccessDenied as denial:
        if not may_mean_absent(requests, uri, denial):
            raise
        return Document(None, denial)
    return Document(found[1] if found else None)


def may_mean_absent(requests: Requests, uri: str, denial: AccessDenied) -> bool:
    """S3 denies absent keys to those who may not list. Other denials hide something that exists."""
    if denial.is_outage:  # the credentials themselves were refused
        return False
    folder, _, name = uri.rpartition("/")
    absent = ".absent" if name.startswith(".") else "absent.json"  # web servers deny dot files
    try:
        requests.fetch(f"{folder}/{absent}", slice(1))
    except AccessDenied as again:
        return not again.is_outage
    return False


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}

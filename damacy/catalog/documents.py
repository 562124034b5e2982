"""Reads the metadata files of arrays and groups, also where an absent one is denied."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from damacy.agent.errors import AccessDenied
from damacy.catalog.requests import Requests
from damacy.errors import DamacyError
from damacy.formats import parse_document
from damacy.formats.limits import MAX_METADATA_BYTES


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


def read_document(requests: Requests, uri: str) -> dict[str, Any] | None:
    found = requests.fetch(uri, slice(MAX_METADATA_BYTES + 1))
    with naming(uri):
        return parse_document(found[1]) if found else None


def read_optional(requests: Requests, uri: str) -> Document:
    try:
        return Document(read_document(requests, uri))
    except AccessDenied as denial:
        if not denies_absent_keys(requests, uri):
            raise
        return Document(None, denial)


def denies_absent_keys(requests: Requests, beside: str) -> bool:
    """As S3 does to those who may not list. Elsewhere a denial hides something that exists."""
    folder, _, name = beside.rpartition("/")
    absent = ".absent" if name.startswith(".") else "absent.json"  # web servers deny dot files
    try:
        requests.fetch(f"{folder}/{absent}", slice(1))
    except AccessDenied:
        return True
    return False


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}

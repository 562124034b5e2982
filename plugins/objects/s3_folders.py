"""Lists folders with S3's ListObjectsV2, which Google Cloud Storage also has.

obstore takes a page that is truncated, but has no continuation token, for the last one.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple
from xml.etree import ElementTree

from damacy.plugins.objects.faults import ENDLESS_LISTING, FaultKind, RequestFault
from damacy.plugins.objects.urllib3_store import Urllib3Store

_MAX_PAGE_BYTES = 64 << 20
_AFTER_ANY_NAME = "\U0010fffd"


class Page(NamedTuple):
    folders: list[str]  # each with its parent before it, and a slash after it
    last: str  # key or folder
    is_truncated: bool
    token: str | None


def read_page(store: Urllib3Store, query: Mapping[str, str]) -> Page:
    try:
        root = ElementTree.fromstring(store.query(query, _MAX_PAGE_BYTES))
    except ElementTree.ParseError:
        root = None
    if root is None or not root.tag.endswith("ListBucketResult"):
        raise RequestFault(
            FaultKind.REFUSED, "the server's reply is no listing; check the endpoint"
        )
    folders = [each.text or "" for each in root.iterfind("{*}CommonPrefixes/{*}Prefix")]
    keys = [each.text or "" for each in root.iterfind("{*}Contents/{*}Key")]
    token = root.findtext("{*}NextContinuationToken")
    is_truncated = bool(token) or root.findtext("{*}IsTruncated", "").lower() == "true"
    return Page(folders, max(folders + keys, default=""), is_truncated, token)


def list_folders(
    request: Callable[[Mapping[str, str]], Page], parent: str, limit: int, deadline_s: float
) -> list[str]:
    """All their names, or at least `limit`. Pages that bring nothing new end at the deadline."""
    prefix = parent and f"{parent}/"
    query = {"delimiter": "/", "list-type": "2", "prefix": prefix}
    names: set[str] = set()
    position: dict[str, str] = {}
    passed: set[str] = set()
    furthest, moved_at = "", time.monotonic()
    while True:
        page = request(query | position)
        names.update(filter(None, (each[len(prefix) : -1] for each in page.folders)))
        if not page.is_truncated or len(names) >= limit:
            return sorted(names)
        if page.last > furthest:
            furthest, moved_at = page.last, time.monotonic()
        elif time.monotonic() > moved_at + deadline_s:
            raise RequestFault(FaultKind.REFUSED, ENDLESS_LISTING)
        if page.token:
            position = {"continuation-token": page.token}
        else:  # past all that the last folder holds, or it would be listed again
            position = {"start-after": page.last + _AFTER_ANY_NAME * (page.last in page.folders)}
        place = page.token or page.last
        if not place or place in passed:
            raise RequestFault(
                FaultKind.REFUSED,
                "the server cuts its listing short, and gives no way to go on; name the arrays one"
                " by one",
            )
        passed.add(place)

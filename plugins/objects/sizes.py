"""Finds the sizes of many objects: from listings where those save requests, else one by one."""

from __future__ import annotations

import posixpath
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from damacy.agent.workers import Workers
from damacy.plugins.objects.bucket import Bucket, Entry
from damacy.plugins.objects.faults import FaultKind, RequestFault
from damacy.plugins.objects.hedging import Hedging
from damacy.plugins.objects.obstore_runtime import obstore_runs
from damacy.plugins.objects.requests import Found

Result = TypeVar("Result")

_KEYS_WORTH_A_LISTING = 8  # about what a page costs, in time and in fees
_KEYS_WORTH_A_LISTING_AGAIN = 16  # since that one does not spare later lookups
_KEYS_WORTH_ANOTHER_PAGE = 64  # pages come one after the other, and HEADs all at once
_ENTRIES_WORTH_A_LOOKUP = 16  # in the time that they take to list and to parse
_MAX_PAGES = 8
_MAX_REMEMBERED = 1 << 18


Answer = Entry | RequestFault | None  # None for an object that is absent
LookUp = Callable[[Sequence[str]], list[Found | RequestFault]]  # each key by itself, all at once


@dataclass
class _Search:
    fewest_for_a_listing: int
    known: Mapping[str, Entry] = field(default_factory=dict)
    found: dict[str, Answer] = field(default_factory=lambda: {"": None})  # the bucket is no object
    cost: int = 0  # in lookups


class Sizes:
    """Remembers what listings showed to be present. What is absent is asked anew each time."""

    def __init__(self, bucket: Bucket, workers: Workers, hedging: Hedging, look_up: LookUp) -> None:
        self._bucket = bucket
        self._workers = workers
        self._hedging = hedging
        self._look_up = look_up
        self._listed: dict[str, Entry] = {}
        self._too_large: set[str] = set()  # folders
        self._lock = threading.Lock()
        self.may_list = bucket.connector.has_listings

    def of(self, keys: Sequence[str], look_up: LookUp | None = None) -> list[Answer]:
        """`look_up` takes the place of the usual HEADs."""
        return self._find(keys, _Search(_KEYS_WORTH_A_LISTING, self._listed), look_up)

    def current(self, keys: Sequence[str]) -> tuple[list[Answer], int]:
        """With nothing from earlier listings. Also gives what that cost, in lookups."""
        search = _Search(_KEYS_WORTH_A_LISTING_AGAIN)
        return self._find(keys, search), search.cost

    def one_by_one(self, keys: Sequence[str]) -> list[Answer]:
        """With no listing at all."""
        return self._find(keys, _Search(len(keys) + 1))

    def forget_listings(self) -> None:
        self._listed = {}

    def _find(
        self, keys: Sequence[str], search: _Search, look_up: LookUp | None = None
    ) -> list[Answer]:
        found, wanted = search.found, list(dict.fromkeys(filter(None, keys)))
        if len(wanted) >= search.fewest_for_a_listing:
            self._from_listings(wanted, search)
        wanted = [key for key in wanted if key not in found]
        search.cost += len(wanted)
        replies = (look_up or self._look_up)(wanted) if wanted else []
        answers = [each.entry if isinstance(each, Found) else each for each in replies]
        absent = [key for key, each in zip(wanted, answers, strict=True) if _is_absent(each)]
        found.update(zip(wanted, answers, strict=True))
        doubt = None
        if absent and not any(isinstance(each, tuple) for each in answers):
            # Only the body of a reply tells a missing object from a missing bucket.
            (reply,) = self._all([partial(self._bucket.fetch_start, absent[0], 1)])
            doubt = reply if isinstance(reply, RequestFault) and not _is_absent(reply) else None
        found.update(dict.fromkeys(absent, doubt))
        return [found[key] for key in keys]

    def _from_listings(self, keys: list[str], search: _Search) -> None:
        """Lists the folder that holds all keys; if that is too large, the ones below it."""
        fewest, known, found = search.fewest_for_a_listing, search.known, search.found
        groups = [keys]
        while self.may_list and obstore_runs():
            folders: dict[str, list[str]] = {}
            while groups:
                group = groups.pop()
                found.update({key: entry for key in group if (entry := known.get(key))})
                group = [key for key in group if key not in found]
                if len(group) >= fewest:
                    folder = _common_folder(group)
                    if folder in self._too_large:
                        groups += _by_subfolder(folder, group)
                    else:
                        folders[folder] = group
            if not folders:
                return
            listings = self._all([partial(self._list, *each) for each in folders.items()])
            for (folder, group), listing in zip(folders.items(), listings, strict=True):
                if isinstance(listing, RequestFault):  # say, the right to read but not to list
                    self.may_list = False
                    continue
                entries, ended = listing
                search.cost += _KEYS_WORTH_A_LISTING + len(entries) // _ENTRIES_WORTH_A_LOOKUP
                last = _last_if_sorted(entries)
                found.update(
                    {key: entries.get(key) for key in group if key in entries or key < last}
                )
                if not ended:
                    groups += _by_subfolder(folder, group)

    def _list(self, folder: str, keys: list[str]) -> tuple[dict[str, Entry], bool]:
        pages = min(1 + len(keys) // _KEYS_WORTH_ANOTHER_PAGE, _MAX_PAGES)
        listed = self._listed  # so that a listing which is under way is forgotten too
        entries, ended = self._bucket.listing(folder, pages)
        with self._lock:
            if len(listed) + len(self._too_large) > _MAX_REMEMBERED:
                listed.clear()
                self._too_large.clear()
            listed.update(entries)
            if not ended:
                self._too_large.add(folder)
        return entries, ended

    def _all(self, requests: Sequence[Callable[[], Result]]) -> list[Result | RequestFault]:
        """Once one has used up its retries, those that still wait share its fate."""
        outage: list[RequestFault] = []

        def run(request: Callable[[], Result]) -> Result | RequestFault:
            try:
                return outage[0] if outage else request()
            except RequestFault as fault:
                if fault.is_outage:
                    outage.append(fault)
                return fault

        attempts = self._hedging.run(self._workers, [partial(run, each) for each in requests])
        return [each.result() for each in attempts]


def _common_folder(keys: list[str]) -> str:
    """What the first and the last have in common, all have."""
    return posixpath.commonpath([posixpath.dirname(each(keys)) for each in (min, max)])


def _last_if_sorted(entries: Mapping[str, Entry]) -> str:
    """A listing shows a key to be absent only by going past it: it may have been cut short."""
    keys = list(entries)
    return keys[-1] if keys and keys == sorted(keys) else ""


def _is_absent(answer: object) -> bool:
    return isinstance(answer, RequestFault) and answer.kind is FaultKind.ABSENT


def _by_subfolder(folder: str, keys: list[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for key in keys:
        name, slash, _ = key[len(folder) :].lstrip("/").partition("/")
        if slash:
            groups[name].append(key)
    return list(groups.values())

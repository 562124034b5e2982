"""Encodes the record that a rank publishes, and names its keys.

<namespace>/damacy:<name>:<job>:<rank>/layout              a Member, as JSON
<namespace>/damacy:<name>:<job>:<rank>/state               joining, reading or done
<namespace>/damacy:<name>:<job>:<rank>/cache               its node's NodeShare, as JSON
<namespace>/damacy:<name>:<job>:<rank>/probe               asks the rank's holder to speak up
<namespace>/damacy:<name>:<job>:<rank>:<life>/metadata     as NIXL itself would publish it
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple, Protocol
from urllib.parse import quote, unquote

FORMAT = 3  # of these records, of the way in which owners are chosen, and of the checksums
JOINING, READING, DONE = b"joining", b"reading", b"done"
LAYOUT, STATE, SHARE, PROBE, METADATA = "layout", "state", "cache", "probe", "metadata"

_MAX_RECORD_BYTES = 1 << 20
_KEY = re.compile(r"([^:/]*):([0-9]{1,9})(?::[0-9a-f]{16})?/([a-z]+)")


class KeyValue(NamedTuple):
    key: str
    value: bytes | None  # None if it was deleted
    revision: int


class KeyValueStore(Protocol):
    """As much of etcd as a group needs. Calls raise StoreUnreachable, or GroupError if refused."""

    def grant(self, seconds: int) -> int: ...

    def refresh(self, lease: int) -> bool:
        """False if it has expired."""

    def revoke(self, lease: int) -> None: ...

    def put_if(
        self, key: str, expected: bytes | None, changes: Mapping[str, bytes | None], lease: int
    ) -> bytes | None:
        """Make all changes if `key` holds `expected`. Returns what it held."""

    def snapshot(self, prefix: str) -> tuple[list[KeyValue], int]:
        """And the revision that it was taken at."""

    def watch(self, prefix: str, revision: int, quiet_s: float) -> Iterator[list[KeyValue]]:
        """The changes after `revision`, until there have been none for `quiet_s`."""


@dataclass(frozen=True)
class Member:
    agent: str  # its NIXL name, which no other life of the rank shares
    rank: int
    world_size: int
    host: str
    pid: int
    transport: str
    node: str  # the same for the ranks that share their memory
    pools: dict[str, int]  # the bytes that it adds to each of those that peers may read
    data: list[str]
    exports: dict[str, str]

    def __str__(self) -> str:
        return f"rank {self.rank} (process {self.pid} on {self.host})"

    @property
    def cache_bytes(self) -> int:
        return self.pools.get("cache", 0)

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}).encode()

    @classmethod
    def decode(cls, record: bytes) -> Member | None:
        """None for one of another format."""
        try:
            fields = json.loads(record) if len(record) <= _MAX_RECORD_BYTES else {}
            if fields.pop("format") != FORMAT:
                return None
            self = cls(**fields)
            numbers = [self.rank, self.world_size, self.pid, *self.pools.values()]
            texts = [self.agent, self.host, self.transport, self.node]
            texts += [*self.data, *self.exports.values()]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return None
        sound = all(map(_is_count, numbers)) and type(self.data) is list
        return self if sound and all(type(each) is str for each in texts) else None

    def disagreement(self, other: Member) -> str | None:
        """Why the two cannot be in one group."""
        for name in "world_size", "transport":
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours != theirs:
                return f"{other} has {name}={theirs}, but {self} has {ours}; give all the same"
        for name in self.exports.keys() & other.exports.keys():
            if (self.host, self.exports[name]) != (other.host, other.exports[name]):
                return (
                    f"{other} exports {other.exports[name]} as {name!r}, and {self} exports"
                    f" {self.exports[name]} under that name too; give each folder its own"
                )
        return None


class NodeShare(NamedTuple):
    """What decides which chunks a node owns. It is known once the node's ranks have all come."""

    first_rank: int
    cache_bytes: int

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decode(cls, record: bytes) -> NodeShare | None:
        try:
            self = cls(**json.loads(record))
        except (ValueError, TypeError, RecursionError):
            return None
        return self if all(map(_is_count, self)) else None


def _is_count(number: object) -> bool:
    return type(number) is int and 0 <= number < 2**63


class ParsedKey(NamedTuple):
    job: str
    rank: int
    kind: str


class GroupKeys:
    def __init__(self, namespace: str, name: str, job: str = "") -> None:
        self._namespace = namespace
        self._stem = f"damacy:{name}:{quote(job, safe='', errors='surrogateescape')}:"
        self.of_all_jobs = f"{namespace}/damacy:{name}:"  # NIXL, too, always adds the slash
        self.prefix = f"{namespace}/{self._stem}"

    def agent(self, rank: int, life: str) -> str:
        return f"{self._stem}{rank}:{life}"

    def of_rank(self, rank: int, kind: str) -> str:
        return f"{self.prefix}{rank}/{kind}"

    def of_metadata(self, agent: str) -> str:
        return f"{self._namespace}/{agent}/{METADATA}"

    def of_post(self, key: str) -> str:
        return f"{self._namespace}/posted:{self._stem}/{key}"

    def parse(self, key: str) -> ParsedKey | None:
        match = _KEY.fullmatch(key.removeprefix(self.of_all_jobs))
        return ParsedKey(unquote(match[1]), int(match[2]), match[3]) if match else None

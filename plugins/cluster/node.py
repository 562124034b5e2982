"""node://<export>/<path>: files that only one node has, read through a rank that exports them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import numpy as np

from damacy.agent import (
    AgentClosed,
    Backend,
    BackendUnavailable,
    Blob,
    MemoryKind,
    Region,
    Settings,
    TransferError,
)
from damacy.agent.backend import BLOB, LENGTH, Failures, Job, Ranges
from damacy.agent.compiled import prepare_ranges
from damacy.agent.errors import StoreDown
from damacy.agent.group.compiled import copy_own, deal, request_table
from damacy.agent.group.exports import file_label
from damacy.agent.group.messages import MAX_ROWS, MAX_WANTED_BYTES, Message, MessageKind
from damacy.agent.group.peers import Peers
from damacy.agent.group.pull import Wanted
from damacy.agent.group.records import Member
from damacy.agent.group.serving import ABSENT
from damacy.agent.group.settings import PeerError
from damacy.agent.uris import split_url
from damacy.agent.workers import Workers
from damacy.plugins.cluster.handles import open_handles
from damacy.plugins.files.status import blob_of

Result = TypeVar("Result")

_REQUESTS_PER_EXPORT = 4  # which bounds what a frozen reader keeps of an exporter's memory
_RETRY_S = 0.05
_LOCAL_MOVER = "POSIX"


class NodeBackend(Backend):
    name = "node"
    memory = frozenset({MemoryKind.HOST})
    request_bytes = 16 << 10

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._exports: dict[str, _ExportClient] = {}
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def register(self, region: Region) -> None:
        """Bytes are copied into it, as agent/group/exchange.py explains."""

    def stat(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        by_export: dict[str, list[str]] = {}
        for uri in uris:
            by_export.setdefault(split_url(uri).authority, []).append(uri)
        found: dict[str, Blob | TransferError | None] = {}
        for its_uris in by_export.values():
            for first in range(0, len(its_uris), MAX_ROWS):
                some = its_uris[first : first + MAX_ROWS]
                try:
                    found.update(zip(some, self._export(some[0]).stat(some), strict=True))
                except TransferError as error:
                    found.update(dict.fromkeys(some, error))
        return [found[uri] for uri in uris]

    def fetch(self, uri: str, span: slice) -> tuple[Blob, bytes] | None:
        (blob,) = self.stat([uri])
        if isinstance(blob, TransferError):
            raise blob
        if blob is None:
            return None
        start, stop, _ = span.indices(blob.size)
        content = np.empty(max(stop - start, 0), np.uint8)
        ranges = np.array([[0, start, len(content), 0]], np.int64)
        ranges, _ = prepare_ranges(ranges, 1, len(content), MAX_WANTED_BYTES)
        for row in range(len(ranges)):
            self._export(uri).read([blob], ranges[row : row + 1], Region.of(content), bytearray(1))
        return blob, content.tobytes()

    def children(self, uri: str, limit: int) -> list[str]:
        return self._export(uri).children(uri, limit)

    def submit(self, blobs: Sequence[Blob], ranges: Ranges, region: Region) -> list[Job]:
        numbers: dict[str, int] = {}
        of_blob = [
            numbers.setdefault(split_url(blob.uri).authority, len(numbers)) for blob in blobs
        ]
        # A job is a run of rows, so each run of one export is dealt as if it had its own owner.
        exports = np.array(of_blob)[ranges[:, BLOB]]
        runs = np.cumsum(np.diff(exports, prepend=exports[0]) != 0)
        cuts = deal(ranges, runs, int(runs[-1]) + 1)[1][:, 1:].tolist()
        chosen = [self._export(blobs[ranges[first, BLOB]].uri) for first, _ in cuts]
        jobs, doubted = [], bytearray(len(blobs))
        for export, (first, stop) in zip(chosen, cuts, strict=True):
            outcome = export.workers.submit(
                export.read_each, blobs, ranges[first:stop], region, doubted
            )
            jobs.append(Job(first, outcome, export.mover, doubted=doubted))
        return jobs

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
        for export in self._exports.values():
            export.workers.stop()

    def join(self, deadline: float) -> bool:
        """Always true: a read that is stuck writes to the group's own memory."""
        self._exports = {}
        return True

    def _export(self, uri: str) -> _ExportClient:
        name = split_url(uri).authority
        peers = None if name in self._exports else _peers_with(name)
        with self._lock:
            if self._stopped.is_set():
                raise AgentClosed("the agent is closed")
            if peers and name not in self._exports:
                self._exports[name] = _ExportClient(peers, name, self._stopped)
            return self._exports[name]


def _peers_with(export: str) -> Peers:
    if not (handles := open_handles()):
        raise BackendUnavailable(
            f"node://{export} can be read only while a Loader or Pipeline with a group is open"
        )
    offered: set[str] = set()
    for handle in handles:
        if not (peers := handle.session().peers):
            continue
        membership = peers.membership
        if export in membership.view.exporters or membership.last_exporter(export):
            return peers
        offered |= membership.view.exporters.keys()
    raise BackendUnavailable(
        f"no rank of the group exports {export!r}; check the name, and that its node runs."
        f" The exports are: {', '.join(sorted(offered)) or 'none'}"
    )


class _ExportClient:
    """There is no storage to fall back on. So a request is tried for as long as a lease lasts."""

    def __init__(self, peers: Peers, name: str, stopped: threading.Event) -> None:
        self.workers = Workers("node", _REQUESTS_PER_EXPORT)
        self._local = peers.exports if name in peers.settings.exports else None
        self.mover = _LOCAL_MOVER if self._local else peers.settings.transport
        self._peers = peers
        self._name = name
        self._stopped = stopped
        self._failing_since: float | None = None

    def stat(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        if self._local:
            return self._local.stat(uris)
        answer = self._ask(uris[0], Message(MessageKind.STAT, uris))
        if not len(answer.table) == len(answer.texts) == len(uris):
            raise TransferError(f"the answer about {uris[0]} has the wrong length")
        return [
            blob_of(uri, size, *version)
            if size >= 0
            else (None if size == ABSENT else TransferError(f"on {self._node()}: {error}"))
            for uri, (size, *version), error in zip(
                uris, answer.table.tolist(), answer.texts, strict=True
            )
        ]

    def children(self, uri: str, limit: int) -> list[str]:
        if self._local:
            return self._local.children(uri, limit)
        question = Message(MessageKind.CHILDREN, [uri], np.array([[limit]], np.int64))
        return list(self._ask(uri, question).texts)

    def read(
        self, blobs: Sequence[Blob], ranges: Ranges, region: Region, doubted: bytearray
    ) -> None:
        """As many ranges as one request takes. It marks the blobs that may have changed."""
        rows = np.arange(len(ranges))
        table, named = request_table(ranges, rows)
        labels = [file_label(blobs[number]) for number in named.tolist()]
        wanted = Wanted(Message(MessageKind.FILES, labels, table), ranges, rows, region)

        def pull(peer: Member) -> Sequence[str]:
            missing, reason, is_final, in_doubt, _ = self._peers.pull(peer, wanted).result()
            if len(missing):
                raise TransferError(f"on {peer.host}: {reason}") if is_final else PeerError(reason)
            return in_doubt

        in_doubt: Sequence[str]
        if self._local:
            addresses, lease, in_doubt = self._local.read(labels, table)
            copy_own(addresses, ranges, rows, region.address)
            self._local.take_back(lease)
        else:
            in_doubt = self._persist(blobs[named[0]].uri, pull)
        for number, label in zip(named.tolist(), labels, strict=True) if in_doubt else ():
            if label in in_doubt:
                doubted[number] = 1

    def read_each(
        self, blobs: Sequence[Blob], ranges: Ranges, region: Region, doubted: bytearray
    ) -> Failures:
        """A request fails as a whole. Halving it finds the ranges that are to blame."""
        try:
            if len(ranges) == 1 and ranges[0, LENGTH] > MAX_WANTED_BYTES:
                parts, _ = prepare_ranges(ranges, len(blobs), region.nbytes, MAX_WANTED_BYTES)
                for row in range(len(parts)):
                    self.read(blobs, parts[row : row + 1], region, doubted)
            else:
                self.read(blobs, ranges, region, doubted)
            return {}
        except TransferError as error:
            if len(ranges) == 1 or self._failing_since:
                return dict.fromkeys(range(len(ranges)), error)
        half = len(ranges) // 2
        later = self.read_each(blobs, ranges[half:], region, doubted)
        return self.read_each(blobs, ranges[:half], region, doubted) | {
            half + row: error for row, error in later.items()
        }

    def _ask(self, uri: str, question: Message) -> Message:
        def ask(peer: Member) -> Message:
            outcome = Future[Message | PeerError]()
            self._peers.exchange.ask(peer, question, outcome.set_result)
            answer = outcome.result()
            if isinstance(answer, PeerError):
                raise answer
            if answer.kind == MessageKind.FAILED:
                raise TransferError(f"on {peer.host}: {' '.join(answer.texts)}")
            if answer.kind != MessageKind.FOUND:
                raise PeerError(" ".join(answer.texts))
            return answer

        return self._persist(uri, ask)

    def _persist(self, uri: str, attempt: Callable[[Member], Result]) -> Result:
        peers, reason = self._peers, "it has left the group"
        while not self._stopped.is_set():
            exporters = peers.membership.view.exporters.get(self._name, [])
            if usable := [each for each in exporters if each.agent not in peers.exchange.down]:
                try:
                    result = attempt(usable[peers.settings.rank % len(usable)])
                    self._failing_since = None
                    return result
                except PeerError as error:
                    reason = str(error)
                except TransferError:
                    self._failing_since = None
                    raise
            elif exporters:
                reason = "it does not answer"
            now = time.monotonic()
            self._failing_since = since = self._failing_since or now
            if now - since > peers.settings.lease_s:
                raise StoreDown(
                    f"cannot read {uri}: only {self._node()} has it, and {reason}; restart it"
                )
            self._stopped.wait(_RETRY_S)
        raise AgentClosed("the agent is closed")

    def _node(self) -> str:
        return str(self._peers.membership.last_exporter(self._name))

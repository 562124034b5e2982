"""The pieces that this rank owns. Each is read from storage once, whoever asks first."""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from damacy.agent.agent import Agent
from damacy.agent.arrays import Ints, Ints2
from damacy.agent.backend import BLOB, NO_VERSION, Blob
from damacy.agent.cache import CLAIMED_BY_ANOTHER, HIT, CacheLookup, ChunkCache
from damacy.agent.errors import AgentClosed, AgentError
from damacy.agent.group.compiled import claimed_reads, fitting_names, held_addresses, wanted_pieces
from damacy.agent.group.labels import Collection, DeclaredCollections, Label, identity_of
from damacy.agent.group.settings import GroupError, GroupSettings
from damacy.agent.memory import allocate_host
from damacy.agent.uris import scheme_of

_log = logging.getLogger("damacy")

_UNKNOWN = Blob("/", 0, NO_VERSION)  # nothing fits in it
_STUCK_CHECK_S = 0.2


class OwnedChunks:
    """Its answers are an address for each row of a request: 0 where storage must be asked."""

    def __init__(
        self, settings: GroupSettings, agent: Agent, declared: DeclaredCollections, nbytes: int
    ) -> None:
        self.cache = ChunkCache(agent.register(allocate_host(nbytes)))
        self._settings = settings
        self._agent = agent
        self._declared = declared
        self._verified: dict[str, Blob] = {}  # by label: declared, and the same to this rank
        self._unchecked: defaultdict[str, set[str]] = defaultdict(set)  # digests, by collection
        self._changed = threading.Condition()
        self._closed = False
        self._warned: set[str] = set()

    def declare(self, collection: Collection) -> None:
        is_news = self._declared.add_opened(collection)
        if is_news and self._unchecked.pop(collection.uri, set()) - {collection.digest}:
            # So that those who disagree get to hear of it.
            for text in list(self._verified):
                if (label := Label.parse(text)) and self._declared.disagrees(label):
                    self._verified.pop(text, None)

    def hold_own(self, labels: Sequence[str], blobs: Sequence[Blob], wanted: Ints2) -> Ints:
        """For this rank, whose blobs need no second look."""
        self._verified.update(zip(labels, blobs, strict=True))
        return self.hold(blobs, wanted)

    def at_hand(self, labels: Sequence[str], wanted: Ints2) -> Ints | None:
        """The answer, if it takes no wait."""
        blobs = list(filter(None, map(self._verified.get, labels)))
        if len(blobs) < len(labels):
            return None
        addresses, pending = self.peek(blobs, wanted)
        return None if pending else addresses

    def peek(self, blobs: Sequence[Blob], wanted: Ints2) -> tuple[Ints, bool]:
        """What is here now, and whether `hold` would give more."""
        return held_addresses(wanted, self.cache.peek(blobs, wanted_pieces(wanted, _sizes(blobs))))

    def verify_labels(self, texts: Sequence[str], wanted: Ints2) -> list[Blob]:
        """The blobs that a peer names, as far as it may have them. This looks them up."""
        blobs = [self._verified.get(text, _UNKNOWN) for text in texts]
        fits = fitting_names(wanted, len(texts), self.cache.free_bytes).tolist()
        unknown = defaultdict(list)
        for number, text in enumerate(texts):
            if blobs[number] is _UNKNOWN and (label := self._allowed(text)) and fits[number]:
                unknown[scheme_of(label.uri)].append((number, label))
        for labels in unknown.values():
            uris = [label.uri for _, label in labels]
            try:
                found = self._agent.backend(uris[0]).stat(uris)
            except AgentError as error:
                self._warn_once("unreadable", f"cannot serve the group: {error}")
                continue
            for (number, label), blob in zip(labels, found, strict=True):
                if isinstance(blob, Blob) and identity_of(blob) == label.identity:
                    blobs[number] = self._verified[texts[number]] = blob
                    self._unchecked[label.root].add(label.digest)
                else:
                    self._warn_once(
                        "different",
                        f"{label.uri} is not the same file to this rank as to a peer, which so"
                        " reads it from storage; a URI must mean the same on all ranks",
                    )
        return blobs

    def hold(self, blobs: Sequence[Blob], wanted: Ints2) -> Ints:
        """Read what is not yet here, as far as there is room."""
        pieces = wanted_pieces(wanted, _sizes(blobs))
        found = self.cache.look_up(blobs, pieces)
        reads, rows = claimed_reads(pieces, found, self.cache.region.address)
        if len(reads):
            self._fill(blobs, reads, rows, found)
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or not self.cache.is_being_written(found),
                self._settings.patience_s,
            )
        return held_addresses(wanted, self.cache.peek(blobs, pieces))[0]

    def discard(self, labels: Sequence[str], wanted: Ints2) -> None:
        """Everyone reads these pieces from storage from now on."""
        self.discard_own([self._verified.get(text, _UNKNOWN) for text in labels], wanted)

    def discard_own(self, blobs: Sequence[Blob], wanted: Ints2) -> None:
        found = self.cache.peek(blobs, wanted_pieces(wanted, _sizes(blobs)))
        self.cache.discard(found, range(len(wanted)), HIT)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _allowed(self, text: str) -> Label | None:
        label = Label.parse(text)
        if not (label and self._declared.allows(label, self._settings.peer_timeout_s)):
            _log.debug("a peer asked for %.200r, which this rank has not declared", text)
            return None
        if self._declared.disagrees(label):
            raise GroupError(label.root)
        return label

    def _fill(self, blobs: Sequence[Blob], reads: Ints2, rows: Ints, found: CacheLookup) -> None:
        try:
            transfer = self._agent.gather(blobs, reads, self.cache.region)
            failures = transfer.failures()
            if not transfer.done:  # its entries stay claimed while it may write
                while not (transfer.done or self._closed):
                    with self._changed:
                        self._changed.wait(_STUCK_CHECK_S)
                failures = transfer.failures()
            if self._closed:
                raise AgentClosed("the group is closed")
            # Who asked reads them itself, and so meets the error, if it is not only this rank's.
            # The same goes for a doubt, which only the one who has the blob's index can settle.
            failed = rows[[*failures, *_rows_of(transfer.doubted, reads)]]
        except AgentClosed:
            raise
        except AgentError as error:
            self._warn_once("unreadable", f"cannot serve the group: {error}")
            failed = rows
        if len(failed):
            self.cache.abandon(CacheLookup(*(column[failed] for column in found)))
            found.state[failed] = CLAIMED_BY_ANOTHER
        self.cache.confirm(found, range(len(found.state)))
        with self._changed:
            self._changed.notify_all()

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned and not self._closed:
            self._warned.add(kind)
            _log.warning("%s", ascii(message)[1:-1])


def _rows_of(blobs: set[int], reads: Ints2) -> list[int]:
    named = reads[:, BLOB].tolist() if blobs else []
    return [row for row, blob in enumerate(named) if blob in blobs]


def _sizes(blobs: Sequence[Blob]) -> Ints:
    return np.array([blob.size for blob in blobs], np.int64)

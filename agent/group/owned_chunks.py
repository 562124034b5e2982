"""Gives peers the pieces that this node owns. Each is read once, whoever asks first."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from damacy.agent.agent import Agent
from damacy.agent.arrays import Ints, Ints2
from damacy.agent.backend import NO_VERSION, Blob
from damacy.agent.cache import HIT, SKIPPED
from damacy.agent.chunks.chain import TierChain
from damacy.agent.chunks.pieces import Blobs, Collection, Content, Locate
from damacy.agent.errors import AgentClosed, AgentError
from damacy.agent.group.compiled import held_addresses, sort_shared, wanted_pieces
from damacy.agent.group.labels import DeclaredCollections, Label, identity_of
from damacy.agent.group.node.cache import CLAIM_ALL, CLAIM_NONE
from damacy.agent.group.node.filling import Filler, Lookup
from damacy.agent.group.settings import GroupError, GroupSettings
from damacy.agent.uris import scheme_of, split_url

_log = logging.getLogger("damacy")

_UNKNOWN = Content(Blob("/", 0, NO_VERSION))  # nothing fits in it
_MAX_LABELS = 1 << 18  # that are remembered


class OwnedChunks:
    """Its answers are an address for each row of a request: 0 where storage must be asked."""

    def __init__(
        self,
        settings: GroupSettings,
        agent: Agent,
        declared: DeclaredCollections,
        filler: Filler,
        below: TierChain,
    ) -> None:
        agent.register(filler.cache.region)
        self.filler = filler
        self._below = below
        self._settings = settings
        self._agent = agent
        self._declared = declared
        self._verified: dict[str, Content] = {}  # by label: declared, and the same to this rank
        self._unchecked: defaultdict[str, set[str]] = defaultdict(set)  # digests, by collection
        self._reached: set[str] = set()  # buckets
        self._warned: set[str] = set()

    def declare(self, collection: Collection) -> None:
        is_news = self._declared.add_opened(collection)
        if is_news and self._unchecked.pop(collection.uri, set()) - {collection.digest}:
            # So that those who disagree get to hear of it.
            for text in list(self._verified):
                if (label := Label.parse(text)) and self._declared.disagrees(label):
                    self._verified.pop(text, None)

    def at_hand(self, labels: Sequence[str], wanted: Ints2) -> Ints | None:
        """The answer, if it takes no wait."""
        contents = list(filter(None, map(self._verified.get, labels)))
        if len(contents) < len(labels):
            return None
        addresses, lacks_some = held_addresses(wanted, self._look_up(contents, wanted).found)
        return None if lacks_some else addresses

    def verify_labels(self, texts: Sequence[str]) -> list[Content]:
        """The blobs that a peer names, as far as it may have them. This looks them up."""
        contents = [self._verified.get(text, _UNKNOWN) for text in texts]
        if len(self._verified) > _MAX_LABELS:
            self._verified.clear()
        agent, unknown = self._agent, defaultdict(list)
        for number, text in enumerate(texts):
            if contents[number] is _UNKNOWN and (label := self._allowed(text)):
                locate = self._declared.locators.get(label.root)
                unknown[scheme_of(label.uri), locate].append((number, label))
        for (_, locate), labels in unknown.items():
            uris, keys = zip(*((label.uri, label.key) for _, label in labels), strict=True)
            try:
                found = self._locate(locate, keys) if locate else agent.backend(uris[0]).stat(uris)
            except AgentError as error:
                self._warn_once("unreadable", f"cannot serve the group: {error}")
                continue
            for (number, label), blob in zip(labels, found, strict=True):
                if isinstance(blob, Blob) and label.identity == identity_of(
                    blob, agent.server_of(blob.uri), bool(locate)
                ):
                    part = "" if blob.uri == label.uri else label.uri
                    content = Content(blob, part, label.index_checksum)
                    contents[number] = self._verified[texts[number]] = content
                    self._unchecked[label.root].add(label.digest)
                else:
                    self._warn_once(
                        "different",
                        f"{label.uri} is not the same file to this rank as to a peer, which so"
                        " reads it from storage; a URI must mean the same on all ranks",
                    )
        return contents

    def hold(self, contents: Sequence[Content], wanted: Ints2) -> Ints:
        """Read what is not yet here, as far as there is room.

        What fails or is doubted, the peer reads itself. So it meets the error, if that is not only
        this rank's; and only it has the index that can settle a doubt.
        """
        lookup = self._look_up(contents, wanted, CLAIM_ALL)
        _, claimed, awaited = sort_shared(lookup.found.state)
        try:
            if len(claimed):
                self.filler.fill(lookup, claimed)[1].result()
            self.filler.wait(lookup, awaited)
        except AgentClosed:
            raise
        except AgentError as error:
            self._warn_once("unreadable", f"cannot serve the group: {error}")
        return held_addresses(wanted, self._look_up(contents, wanted).found)[0]

    def discard(self, labels: Sequence[str], wanted: Ints2) -> None:
        """Everyone reads these pieces from storage from now on."""
        contents = [self._verified.get(text, _UNKNOWN) for text in labels]
        source, pieces, found, _ = self._look_up(contents, wanted)
        self.filler.cache.discard(found.entry[found.state == HIT])
        self._below.discard(source, pieces, np.flatnonzero(found.state != SKIPPED))

    def _look_up(
        self, contents: Sequence[Content], wanted: Ints2, may_claim: Ints = CLAIM_NONE
    ) -> Lookup:
        blobs = [content.blob for content in contents]
        pieces = wanted_pieces(wanted, np.array([blob.size for blob in blobs], np.int64))
        return self.filler.look_up(Blobs(blobs, contents), pieces, may_claim, self._below.read)

    def _locate(self, locate: Locate, keys: Sequence[str]) -> Sequence[Blob | None]:
        """That takes another agent. Ours may learn a bucket's server only with a request."""
        found = locate(keys)
        for blob in filter(None, found):
            if scheme_of(blob.uri) and (bucket := split_url(blob.uri).root) not in self._reached:
                self._agent.stat(blob.uri)
                self._reached.add(bucket)
        return found

    def _allowed(self, text: str) -> Label | None:
        label = Label.parse(text)
        if not (label and self._declared.allows(label, self._settings.peer_timeout_s)):
            _log.debug("a peer asked for %.200r, which this rank has not declared", text)
            return None
        if self._declared.disagrees(label):
            raise GroupError(label.root)
        return label

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            _log.warning("%s", ascii(message)[1:-1])

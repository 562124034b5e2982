"""Serves the folders that only this node has, as `node://<name>/<path>`, and no other file."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from damacy.agent.agent import Agent
from damacy.agent.arrays import Ints, Ints2
from damacy.agent.backend import Blob, Version
from damacy.agent.errors import AgentClosed, TransferError
from damacy.agent.group.compiled import reads_end_to_end, shift_reads
from damacy.agent.group.messages import MAX_WANTED_BYTES
from damacy.agent.group.settings import NODE_SCHEME
from damacy.agent.memory import Lease, Pool, allocate_host
from damacy.agent.uris import split_url

_RELAY_BYTES = 16 * MAX_WANTED_BYTES
_MAX_LOANS = 256
_EXPIRY_CHECK_S = 0.05


def file_label(blob: Blob) -> str:
    return " ".join([*(str(int(number)) for number in (blob.size, *blob.version)), blob.uri])


class Exports:
    """Ranges pass through the relay pool. A reader has `loan_s` to take them from there."""

    def __init__(self, folders: Mapping[str, str], agent: Agent, loan_s: float) -> None:
        self.relay = Pool(agent.register(allocate_host(_RELAY_BYTES)), _MAX_LOANS)
        self._folders = {name: os.path.realpath(folder) for name, folder in folders.items()}
        self._agent = agent
        self._loan_s = loan_s
        self._loans: dict[Hashable, tuple[Lease, float]] = {}
        self._changed = threading.Condition()
        self._closed = False

    def stat(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        found: dict[str, Blob | TransferError | None] = {}
        paths = {}
        for uri in uris:
            try:
                paths[uri] = self._path(uri)
            except TransferError as error:
                found[uri] = error
        if paths:
            blobs = self._agent.backend("/").stat(list(paths.values()))
            for uri, blob in zip(paths, blobs, strict=True):
                found[uri] = blob._replace(uri=uri) if isinstance(blob, Blob) else blob
        return [found[uri] for uri in uris]

    def children(self, uri: str, limit: int) -> list[str]:
        return self._agent.backend("/").children(self._path(uri), limit)

    def read(self, labels: Sequence[str], wanted: Ints2) -> tuple[Ints, Lease, list[str]]:
        """The address of each range, until the lease is given to `take_back` or `lend`.

        Also the labels of the files that may have changed.
        """
        blobs = list(map(self._blob, labels))
        reads, nbytes = reads_end_to_end(wanted)
        lease = self._lease(nbytes)
        addresses = shift_reads(reads, lease.start, self.relay.region.address)
        transfer = self._agent.gather(blobs, reads, self.relay.region)
        if failures := transfer.failures():
            if transfer.done:  # else a read may still write to it
                self.take_back(lease)
            raise failures[min(failures)]
        return addresses, lease, [labels[number] for number in transfer.doubted]

    def lend(self, reader: Hashable, lease: Lease) -> None:
        self.end_loan(reader)
        with self._changed:
            self._loans[reader] = lease, time.monotonic() + self._loan_s

    def end_loan(self, reader: Hashable) -> None:
        with self._changed:
            if loan := self._loans.pop(reader, None):
                self.take_back(loan[0])

    def take_back(self, lease: Lease) -> None:
        with self._changed:
            lease.release()
            self._changed.notify_all()

    def stop(self) -> None:
        self._closed = True

    def _lease(self, nbytes: int) -> Lease:
        with self._changed:
            while not (lease := self.relay.try_lease(nbytes)):
                if self._closed:
                    raise AgentClosed("the group is closed")
                now = time.monotonic()
                # A reader that comes after this finds that the checksums do not match.
                if overdue := [reader for reader, (_, due) in self._loans.items() if due < now]:
                    self.end_loan(overdue[0])
                else:
                    self._changed.wait(_EXPIRY_CHECK_S)
        return lease

    def _blob(self, label: str) -> Blob:
        try:
            *numbers, uri = label.split(" ", 1 + len(Version._fields))
            size, tag, touched, inode, is_weak = (int(np.int64(each)) for each in numbers)
            return Blob(self._path(uri), size, Version(tag, touched, inode, bool(is_weak)))
        except (ValueError, OverflowError):
            raise TransferError("the request names no version of a file") from None

    def _path(self, uri: str) -> str:
        scheme, name, inner = split_url(uri)
        folder = self._folders.get(name)
        if folder is None or scheme != NODE_SCHEME:
            raise TransferError(f"{uri} is in no folder that this rank exports")
        named = os.path.join(folder, inner)
        try:
            path = os.path.realpath(named)
        except ValueError:
            raise TransferError(f"{uri!r} is no path") from None
        if ".." in inner.split("/") or os.path.commonpath([folder, path]) != folder:
            raise TransferError(
                f"{uri} leads out of the exported folder; export the one that it leads to"
            )
        return named  # so that a link to nothing is an error, as it is in a local array

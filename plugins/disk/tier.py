"""The disk cache as a tier of the chunk store."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Hashable

import numpy as np

from damacy.agent import Agent, Blob, Region
from damacy.agent.arrays import Ints2
from damacy.agent.backend import LENGTH, NO_VERSION, TARGET
from damacy.agent.checksums import crc32
from damacy.agent.chunks.pieces import Reads
from damacy.agent.chunks.tiers import Read, Tier
from damacy.agent.transfer import Transfer
from damacy.plugins.compiled import take_in_gaps
from damacy.plugins.disk.checked_read import CheckedRead
from damacy.plugins.disk.contents import DiskContents
from damacy.plugins.disk.folder import CacheFolder
from damacy.plugins.disk.space import DiskSpace
from damacy.plugins.disk.tables import MOVER
from damacy.plugins.disk.writer import DiskWriter, Landed
from damacy.plugins.files.jobs import REQUEST_BYTES
from damacy.plugins.files.posix import posix_readers

_NEVER_CACHED = bytes(16)
_REMEMBERED_KEYS = 1 << 16
_FADING = 0.9  # of a count, at each read
_RARE = 0.02
_NEAR_BYTES = 8 << 10


class DiskTier(Tier):
    """Keeps what is read of remote objects in a folder.

    Args:
        parent: The user's `disk_cache`.
        nbytes: Its size, or None for the default.
        agent: Its backends say what is remote, and its settings hold for our readers too.

    Raises:
        OSError: The folder cannot be made or written to.
    """

    mover = MOVER

    def __init__(self, parent: str, nbytes: int | None, agent: Agent) -> None:
        folder, settings = CacheFolder(parent), agent.settings
        folder.create()
        space = DiskSpace(folder, nbytes)
        self._contents = DiskContents(folder)
        self._writer = DiskWriter(folder, self._contents, space, settings.cpus)
        self._readers = posix_readers(settings)
        self._regions: set[Region] = set()
        self._registering = threading.Lock()
        crc32()  # so that its absence is an error now
        self._timeout_s = settings.timeout_s
        self._key_of = functools.lru_cache(_REMEMBERED_KEYS)(functools.partial(_key, agent))
        self._recent_rows = self._recent_misses = 0.0
        self._writer.shrink()

    def read(self, reads: Reads, below: Read) -> Transfer:
        contents, keys = self._contents, self._keys(reads)
        found = contents.find_newest(keys, reads.table)
        self._note_misses(len(reads.table), len(found.lacking))
        if self._writer.is_taking:
            take_in_gaps(keys, reads.table, found.lacking)
        if not len(found.ranges):
            return below(reads)
        contents.mark_used(found.data_paths)
        with self._registering:
            if reads.region not in self._regions:
                self._regions.add(reads.region)
                self._readers.register(reads.region)
        files = [Blob(path, 0, NO_VERSION) for path in found.data_paths]
        job = self._readers.submit(files, found.ranges, reads.region, MOVER, found.checks)
        return CheckedRead(job, found, contents, reads, below, self._timeout_s).as_transfer()

    def keep(self, reads: Reads) -> None:
        keys, table, region = self._keys(reads), reads.table, reads.region
        writes = self._contents.writes(keys, table, region.address)
        if not (len(writes) and self._writer.wants(int(writes["length"].sum()))):
            return
        if reads.hold:
            self._writer.add(Landed(keys, table, region.address, reads.hold()))
            return
        for rows in _near_rows(table):
            start, stop = int(rows[0, TARGET]), int(rows[-1, TARGET] + rows[-1, LENGTH])
            copy = Region.of(region.bytes(start, stop).copy())
            self._writer.add(Landed(keys, rows, copy.address - start, [copy].clear, copy.nbytes))

    def discard(self, reads: Reads) -> None:
        self._writer.spoil(self._keys(reads), reads.table)

    def stop(self) -> None:
        self._readers.stop()
        self._writer.stop()

    def join(self, deadline: float) -> bool:
        ended = [self._writer.join(deadline), self._readers.join(deadline)]
        self._contents.holds.close()
        return all(ended)

    def _note_misses(self, rows: int, misses: int) -> None:
        """While they are rare, parts of chunks are planned as finely as for a local file."""
        self._recent_rows = _FADING * self._recent_rows + rows
        self._recent_misses = _FADING * self._recent_misses + misses
        is_warm = self._recent_misses < _RARE * self._recent_rows
        self.request_bytes = REQUEST_BYTES if is_warm else None

    def _keys(self, reads: Reads) -> Ints2:
        blobs, contents = reads.source.blobs, reads.source.contents
        keys = bytearray().join(map(self._key_of, blobs, contents)) or bytearray(16 * len(blobs))
        return np.frombuffer(keys, np.int64).reshape(-1, 2)


def _key(agent: Agent, blob: Blob, content: Hashable) -> bytes:
    """KEY and SALT. Another version has others, so nothing that is found is ever stale."""
    if blob.version.is_weak or not (server := agent.server_of(blob.uri)):
        return _NEVER_CACHED
    return hashlib.blake2b(ascii((server, content)).encode(), digest_size=16).digest()


def _near_rows(table: Ints2) -> list[Ints2]:
    """Runs of a copy of the rows. A host cache may have room for some at either of its ends."""
    gaps = table[1:, TARGET] - table[:-1, TARGET] - table[:-1, LENGTH]
    return np.split(table.copy(), np.flatnonzero((gaps < 0) | (gaps > _NEAR_BYTES)) + 1)

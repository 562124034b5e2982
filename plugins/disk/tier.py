"""The disk cache as a tier of the chunk store."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections import Counter
from collections.abc import Hashable

import numpy as np

from damacy.agent import Agent, Blob, Region
from damacy.agent.arrays import Ints, Ints2, Records
from damacy.agent.backend import LENGTH, NO_VERSION, TARGET, Failures, Job
from damacy.agent.checksums import crc32c
from damacy.agent.chunks.pieces import Reads
from damacy.agent.chunks.tiers import Read, Tier
from damacy.agent.compiled import total_length
from damacy.agent.transfer import Transfer, TransferPart
from damacy.plugins.compiled import unsound_checks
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
        crc32c()  # so that its absence is an error now
        self._timeout_s = settings.timeout_s
        self._key_of = functools.lru_cache(_REMEMBERED_KEYS)(functools.partial(_key, agent))
        self._recent_rows = self._recent_misses = 0.0
        self._writer.shrink()

    def read(self, reads: Reads, below: Read) -> Transfer:
        contents, keys = self._contents, self._keys(reads)
        ranges, checks, segments, lacking = contents.index.find(keys, reads.table)
        if len(lacking) and keys.any() and contents.catch_up():
            ranges, checks, segments, lacking = contents.index.find(keys, reads.table)
        self._note_misses(len(reads.table), len(lacking))
        if not len(ranges):
            return below(reads)
        paths = [contents.data_paths[segment] for segment in segments]
        contents.mark_used(paths)
        with self._registering:
            if reads.region not in self._regions:
                self._regions.add(reads.region)
                self._readers.register(reads.region)
        files = [Blob(path, 0, NO_VERSION) for path in paths]
        from_disk = self._readers.submit(files, ranges, reads.region, MOVER, checks)
        read = _CheckedRead(from_disk, checks, contents, reads, below)
        requests = len(ranges) + read.pass_down(lacking)
        read.moved[MOVER] = total_length(ranges)
        # Each byte counts for its true mover, so none is left for the job's own.
        job = Job(0, read, "the disk cache", read.moved, read.doubted, from_disk.progress)
        part = TransferPart(job, _row_numbers(len(reads.table).bit_length()), paths[0], 0)
        return Transfer([part], requests, self._timeout_s)

    def keep(self, reads: Reads) -> None:
        keys, table, region = self._keys(reads), reads.table, reads.region
        writes = self._contents.index.writes(keys, table, region.address)
        if not (len(writes) and self._writer.wants(int(writes["length"].sum()))):
            return
        if reads.hold:
            self._writer.add(Landed(keys, table, region.address, reads.hold()))
        else:
            start, stop = table[:, TARGET].min(), (table[:, TARGET] + table[:, LENGTH]).max()
            copy = Region.of(region.bytes(start, stop).copy())
            self._writer.add(Landed(keys, table.copy(), copy.address - int(start), lambda: copy))

    def discard(self, reads: Reads) -> None:
        self._writer.spoil(self._keys(reads), reads.table)

    def stop(self) -> None:
        self._readers.stop()

    def join(self, deadline: float) -> bool:
        return all([self._writer.finish(deadline), self._readers.join(deadline)])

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
    if blob.version.is_weak or not (server := agent.backend(blob.uri).server_of(blob.uri)):
        return _NEVER_CACHED
    return hashlib.blake2b(ascii((server, content)).encode(), digest_size=16).digest()


@functools.cache
def _row_numbers(bits: int) -> Ints:
    """Made once, since `arange` gives up the GIL."""
    return np.arange(1 << bits)


class _CheckedRead:
    """The outcome of a read from the disk. Rows that fail their check come from `below`."""

    def __init__(
        self, from_disk: Job, checks: Records, contents: DiskContents, reads: Reads, below: Read
    ) -> None:
        self.moved = Counter[str]()
        self.doubted = bytearray(len(reads.source.blobs))
        self._from_disk, self._checks, self._contents = from_disk.outcome, checks, contents
        self._reads, self._below = reads, below
        self._passed_down: list[tuple[Ints, Transfer]] = []
        self._failures: Failures | None = None

    def pass_down(self, rows: Ints) -> int:
        """Returns the number of requests."""
        if not len(rows):
            return 0
        self._passed_down.append((rows, transfer := self._below(self._reads.take(rows))))
        return transfer.requests

    def done(self) -> bool:
        return self._from_disk.done() and all(each.done for _, each in self._passed_down)

    def result(self, timeout: float | None = None) -> Failures:
        if self._failures is None:
            self._from_disk.result(timeout)
            if len(unsound := unsound_checks(self._checks)):
                self._contents.index.forget(unsound)  # so that `keep` stores them again
                runs = map(np.arange, unsound["row"], unsound["last_row"] + 1)
                self.pass_down(np.unique(np.concatenate(list(runs))))
            failures: Failures = {}
            for rows, transfer in self._passed_down:
                failures |= {int(rows[row]): error for row, error in transfer.failures().items()}
                self.moved.update(transfer.bytes_by_backend)
                for number in transfer.doubted:
                    self.doubted[number] = 1
            self._failures = failures
        return self._failures

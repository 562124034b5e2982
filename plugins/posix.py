"""Files, through NIXL's POSIX backend.

NIXL opens a job's files when it starts and closes them when it ends, in one call each and without
the GIL. So no descriptor is cached, and their number is bounded by the jobs that run at once.
"""

from __future__ import annotations

import errno
import itertools
import logging
import os
import resource
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from damacy.agent import Backend, BackendUnavailable, Blob, MemoryKind, Region, Settings
from damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET, Failures, Job, Ranges
from damacy.agent.errors import TransferError
from damacy.agent.nixl import NixlAgent, NixlError
from damacy.agent.workers import Workers, usable_cores

_log = logging.getLogger("damacy")

_JOB_RANGES = 4096  # with more descriptors in flight than its pool holds, a NIXL agent breaks
_MIN_JOB_BYTES = 2 << 20
_MAX_JOB_BYTES = 32 << 20  # a job cannot be cancelled, so this bounds the time that close() takes
# Linux AIO first: it blocks while storage works, where the others need polling.
_QUEUES = ("use_aio", "use_uring", "use_posix_aio")
_FIXES = {
    errno.EACCES: "; give this user read access to it and to the folders above it",
    errno.EMFILE: "; raise `ulimit -n`, or close other files",
}


class Posix(Backend):
    name = "POSIX"
    memory = frozenset({MemoryKind.HOST})
    request_bytes = 16 << 10

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        open_files = max(1, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 4096))
        threads = min(settings.threads or max(4, min(usable_cores(), 16)), open_files)
        self._job_files = open_files // threads
        self._workers = Workers("io", threads, settings.cpus)
        self._regions: list[Region] = []
        self._lock = threading.Lock()
        self._queue, first = _first_agent()
        self._idle = [first]

    def register(self, region: Region) -> None:
        self._regions.append(region)

    def stat(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        if len(uris) < 8:
            return [_stat(path) for path in uris]
        with self._agent() as agent:
            return _stat_many(agent, uris)

    def fetch(self, uri: str, span: slice) -> tuple[Blob, bytes] | None:
        try:
            with _opened(uri) as (descriptor, blob):
                start, stop, _ = span.indices(blob.size)
                content = bytearray(max(0, stop - start))
                _read_exactly(descriptor, blob, start, memoryview(content))
                return blob, bytes(content)
        except OSError as error:
            if failure := _unless_absent(uri, error):
                raise failure from None
            return None

    def children(self, uri: str, limit: int) -> list[str]:
        try:
            with os.scandir(uri) as entries:
                folders = (entry.name for entry in entries if entry.is_dir())
                return sorted(itertools.islice(folders, limit))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise _explained(uri, error) from None

    def submit(self, blobs: Sequence[Blob], ranges: Ranges, region: Region) -> list[Job]:
        cost = (ranges[:, LENGTH] + self.request_bytes).cumsum()
        share = min(max(-(-int(cost[-1]) // self._workers.count), _MIN_JOB_BYTES), _MAX_JOB_BYTES)
        files = (ranges[1:, BLOB] != ranges[:-1, BLOB]).cumsum() // self._job_files
        job = cost[:-1] // share + files  # of each row but the first
        starts = [0, *(np.flatnonzero(np.diff(job, prepend=0)) + 1).tolist()]
        return [
            Job(
                start,
                self._workers.submit(self._read, blobs, ranges[start:stop], region),
                self.name,
            )
            for start, stop in itertools.pairwise([*starts, len(ranges)])
        ]

    def stop(self) -> None:
        self._workers.stop()

    def join(self, deadline: float) -> bool:
        ended = self._workers.join(deadline)
        self._idle.clear()
        self._regions.clear()
        return ended

    @contextmanager
    def _agent(self) -> Iterator[NixlAgent]:
        """A NIXL agent for this thread alone. One that raised is dropped, which ends its reads."""
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        agent = idle or _new_agent(self._queue)
        for region in list(self._regions):
            agent.register(region)
        yield agent
        self._idle.append(agent)

    def _read(self, blobs: Sequence[Blob], ranges: Ranges, region: Region) -> Failures:
        try:
            if self._read_through_nixl(blobs, ranges, region):
                return {}
        except NixlError as error:
            _log.debug("NIXL failed a read (%s); reading its ranges one by one", str(error))
        # NIXL fails a whole list without naming the range, and the sound ranges are still wanted.
        return _read_one_by_one(blobs, ranges, region)

    def _read_through_nixl(self, blobs: Sequence[Blob], ranges: Ranges, region: Region) -> bool:
        """False if a file is no longer the one that the ranges were planned for."""
        used = {index: blobs[index] for index in set(ranges[:, BLOB].tolist())}
        sources = {index: b"ro:" + os.fsencode(blob.uri) for index, blob in used.items()}
        remote = np.ascontiguousarray(ranges[:, [OFFSET, LENGTH, BLOB]])
        with self._agent() as agent:
            agent.read("FILE_SEG", sources, remote, region, ranges[:, TARGET])
            return _stat_many(agent, [blob.uri for blob in used.values()]) == list(used.values())


def _first_agent() -> tuple[str, NixlAgent]:
    for queue in _QUEUES:
        try:
            return queue, _new_agent(queue)
        except NixlError as error:
            _log.warning("NIXL's POSIX backend does not start with %s: %s", queue, error)
    raise BackendUnavailable(
        "NIXL's POSIX backend does not start; check NIXL_PLUGIN_DIR and `sysctl fs.aio-max-nr`"
    )


def _new_agent(queue: str) -> NixlAgent:
    sizes = {"ios_pool_size": str(_JOB_RANGES), "kernel_queue_size": "64"}
    return NixlAgent("POSIX", {queue: "true", **sizes})


def _stat_many(agent: NixlAgent, paths: Sequence[str]) -> list[Blob | TransferError | None]:
    """In one call, without the GIL. NIXL gives no reason for a miss, so those are asked again."""
    answers = agent.query("FILE_SEG", [os.fsencode(path) for path in paths])
    return [
        Blob(path, int(found["size"]), int(found["mtime"]))
        if found and stat.S_ISREG(int(found["mode"]))
        else _stat(path)
        for path, found in zip(paths, answers, strict=True)
    ]


def _stat(path: str) -> Blob | TransferError | None:
    try:
        return _blob(path, os.stat(path))
    except OSError as error:
        return _unless_absent(path, error)


def _blob(path: str, status: os.stat_result) -> Blob:
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise OSError(errno.EINVAL, f"it is {kind}")
    return Blob(path, status.st_size, status[stat.ST_MTIME])  # whole seconds, as NIXL reports


def _unless_absent(path: str, error: OSError) -> TransferError | None:
    if error.errno != errno.ENOENT:
        return _explained(path, error)
    nearest = path
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    if os.path.exists(nearest):
        return None
    return TransferError(
        f"cannot read {path}: {nearest} is a link to {os.readlink(nearest)}, which does not exist;"
        " fetch or mount what it points to"
    )


def _explained(path: str, error: OSError) -> TransferError:
    return TransferError(f"cannot read {path}: {error.strerror}{_FIXES.get(error.errno or 0, '')}")


@contextmanager
def _opened(path: str) -> Iterator[tuple[int, Blob]]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe would wait forever
    try:
        yield descriptor, _blob(path, os.fstat(descriptor))
    finally:
        os.close(descriptor)


def _read_exactly(descriptor: int, blob: Blob, offset: int, target: memoryview) -> None:
    stop = offset + len(target)
    while target:
        count = os.preadv(descriptor, [target], stop - len(target))
        if not count:
            raise OSError(errno.EIO, f"it has {blob.size} bytes, but {offset} to {stop} are needed")
        target = target[count:]


def _read_one_by_one(blobs: Sequence[Blob], ranges: Ranges, region: Region) -> Failures:
    failures: Failures = {}
    for row, (index, offset, length, target) in enumerate(ranges.tolist()):
        expected = blobs[index]
        try:
            with _opened(expected.uri) as (descriptor, blob):
                if blob != expected:
                    raise OSError(
                        errno.ESTALE,
                        f"it changed while in use (from {expected.size} to {blob.size} bytes);"
                        " finish writing before reading starts",
                    )
                _read_exactly(descriptor, blob, offset, region.bytes(target, target + length).data)
        except OSError as error:
            failures[row] = _explained(expected.uri, error)
    return failures

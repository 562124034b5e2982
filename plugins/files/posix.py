"""Files, through NIXL's POSIX backend."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Sequence
from functools import partial

from damacy.agent import Backend, BackendUnavailable, Blob, MemoryKind, Region, Settings
from damacy.agent.backend import Failures, Job, Ranges
from damacy.agent.errors import NixlError, NixlStatus, TransferError
from damacy.agent.fair_share import core_share
from damacy.plugins.files import status
from damacy.plugins.files.capi import FileAgent
from damacy.plugins.files.jobs import MAX_PIECE_ROWS, REQUEST_BYTES
from damacy.plugins.files.readers import FileReaders, Method

_log = logging.getLogger("damacy")

_MAX_PIECE_BYTES = 2 << 20
_MOST_COPYING, _MOST_WAITING = 16, 48  # readers
# Linux AIO first: it blocks while storage works, where the others need polling.
_QUEUES = ("use_aio", "use_uring", "use_posix_aio")


class Posix(Backend):
    name = "POSIX"
    memory = frozenset({MemoryKind.HOST})
    request_bytes = REQUEST_BYTES

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._readers = posix_readers(settings)
        self.threads = self._readers.count

    def register(self, region: Region) -> None:
        self._readers.register(region)

    def deregister(self, region: Region) -> None:
        self._readers.deregister(region)

    def stat(self, uris: Sequence[str]) -> list[Blob | TransferError | None]:
        return status.look_up(uris)

    def fetch(self, uri: str, span: slice) -> tuple[Blob, bytes] | None:
        if found := status.read_end(uri, span):
            return found
        try:
            with status.opened(uri) as (descriptor, blob):
                start, stop, _ = span.indices(blob.size)
                content = bytearray(max(0, stop - start))
                status.read_exactly(descriptor, blob, start, memoryview(content))
                return blob, bytes(content)
        except OSError as error:
            if failure := status.unless_absent(uri, error):
                raise failure from None
            return None

    def children(self, uri: str, limit: int) -> list[str]:
        try:
            with os.scandir(uri) as entries:
                folders = (entry.name for entry in entries if _may_be_folder(entry))
                return sorted(itertools.islice(folders, limit))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise status.explained(uri, error) from None

    def submit(self, blobs: Sequence[Blob], ranges: Ranges, region: Region) -> list[Job]:
        return [self._readers.submit(blobs, ranges, region, Posix.name)]

    def stop(self) -> None:
        self._readers.stop()

    def join(self, deadline: float) -> bool:
        return self._readers.join(deadline)


def posix_readers(settings: Settings) -> FileReaders:
    new_agent = partial(_new_agent, _working_queue())
    method = Method(new_agent, os.O_RDONLY, _MAX_PIECE_BYTES, _read_one_by_one)
    if settings.threads:
        return FileReaders(method, settings.threads, settings)
    # With a reader on each of 16 cores, the stages slowed down, and blosc by 7% with them.
    cores = core_share(settings.cpus)
    threads = max(2, min(cores - 1 if cores >= 8 else cores, _MOST_COPYING))
    # Of 15 readers on 16 cores, 9 read a lone job. None is held back with 8 cores, or with 24.
    step = 2 * threads // 15 if 2 * cores < 3 * threads else 0
    return FileReaders(method, threads, settings, _MOST_WAITING, step)


def _may_be_folder(entry: os.DirEntry[str]) -> bool:
    """A link to nowhere counts, so that whoever opens it can say what is missing."""
    if entry.is_symlink() and not os.path.exists(entry.path):
        return True
    return entry.is_dir()


def _working_queue() -> str:
    for queue in _QUEUES:
        try:
            _new_agent(queue).close()
            return queue
        except NixlError as error:
            if error.status is NixlStatus.NOT_FOUND:
                raise BackendUnavailable(f"files cannot be read: {error}") from error
            _log.warning("NIXL's POSIX backend does not start with %s: %s", queue, error)
    raise BackendUnavailable(
        "NIXL's POSIX backend does not start; check `sysctl fs.aio-max-nr`, and run `damacy doctor`"
    )


def _new_agent(queue: str) -> FileAgent:
    # With more descriptors in flight than its pool holds, a NIXL agent breaks.
    sizes = {"ios_pool_size": str(MAX_PIECE_ROWS), "kernel_queue_size": "64"}
    return FileAgent("POSIX", {queue: "true", **sizes}, MemoryKind.HOST)


def _read_one_by_one(blobs: Sequence[Blob], ranges: Ranges, region: Region) -> Failures:
    _log.debug("NIXL failed a read; reading its %d ranges one by one", len(ranges))
    failures: Failures = {}
    for row, (index, offset, length, target) in enumerate(ranges.tolist()):
        try:
            with status.opened(blobs[index].uri) as (descriptor, blob):
                status.check_unchanged(blobs[index], descriptor)
                room = region.bytes(target, target + length).data
                status.read_exactly(descriptor, blob, offset, room)
                status.check_unchanged(blobs[index], descriptor)
        except OSError as error:
            failures[row] = status.explained(blobs[index].uri, error)
    return failures

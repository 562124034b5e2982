"""Keeps what the catalog remembers of files true, although they may change during a run.

Time passes in rounds: one starts with each `look_again`, and after `_ROUND_S` at the latest. What
no read would show to be outdated is looked up again once in a round, when a batch relies on it.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import TypeVar

from damacy.agent import Blob
from damacy.errors import StorageError
from damacy.store.cache import LruCache
from damacy.store.catalog.files import ChunkFile, FileKey, load_files, reload_files
from damacy.store.catalog.redefinition import Packings, check_documents
from damacy.store.kinds.interface import Extent
from damacy.store.requests import Requests

Result = TypeVar("Result")

_ROUND_S = 30.0
_SEEN_IN, _CHECKED_IN = attrgetter("seen_in"), attrgetter("checked_in")
_DAMAGED = -1  # in place of the round in which a file was checked


class Changes:
    """With `is_caching`, chunks may be delivered without a read that would notice a change.

    With `reads_new_files`, a file that is seen for the first time is sure to be read from storage.
    """

    def __init__(
        self,
        requests: Requests,
        files: LruCache[FileKey, ChunkFile],
        is_caching: bool,
        reads_new_files: bool,
    ) -> None:
        self.packings = Packings(requests)
        self._requests = requests
        self._files = files
        self._is_caching = is_caching
        self._reads_new_files = reads_new_files
        self._round = 0
        self._round_ends_at = time.monotonic() + _ROUND_S
        self._changed_before = 0  # a round; whatever was checked in an earlier one is suspect
        self._has_failed = False  # whether a batch has, for a change, since this round began

    def look_again(self) -> None:
        if not self._reads_new_files:  # so no read would show a listed version to be outdated
            self._requests.agent.forget_listings()
        if self._has_failed:
            self._changed_before, self._has_failed = self._round + 1, False
        self._round += 1
        self._round_ends_at = time.monotonic() + _ROUND_S

    def current_round(self) -> int:
        if time.monotonic() > self._round_ends_at:
            self.look_again()
        return self._round

    def note_change(self) -> None:
        """A batch has failed for one. The next round takes the files as they are by then."""
        self._has_failed = True

    def note_damage(self, file: ChunkFile) -> None:
        """Its index or a block table may have been damaged on its way."""
        file.checked_in = _DAMAGED

    def load(self, keys: Sequence[FileKey]) -> list[ChunkFile | Exception]:
        now = self.current_round()
        owners = {array for array, _ in keys}
        packings = self.packings.start_checks(owners)
        arrays = [array for array in owners if not array.is_just_read(now)]
        checks = self._requests.start(check_documents, self._requests, arrays) if arrays else None
        # After a change, what a backend remembers from its listings may be outdated too.
        again = self._has_failed or self._changed_before > 0
        files = load_files(self._requests, keys, now, again, self._reads_new_files)
        faults = checks.result() if checks else {}
        for array, check in packings.items():
            if isinstance(fault := check.exception(), Exception):
                faults.setdefault(array, fault)
        return [faults.get(array, file) for (array, _), file in zip(keys, files, strict=True)]

    def up_to_date(
        self, keys: Sequence[FileKey], files: list[ChunkFile], with_holes: Iterable[int]
    ) -> list[ChunkFile]:
        """`files` itself, or a list with newer ones. The batch needs absent chunks of some."""
        now, oldest = self.current_round(), min(map(_CHECKED_IN, files))
        if oldest >= now:
            return files
        due = {number for number in with_holes if files[number].checked_in < now}
        if oldest == _DAMAGED:
            due |= {number for number, file in enumerate(files) if file.checked_in == _DAMAGED}
        files = self._checked(keys, files, sorted(due), now)

        newest = self._changed_before
        if self._is_caching:  # else old cached chunks could go with files that are newer
            newest = max(newest, max(map(_SEEN_IN, files)))
        if oldest < newest and min(map(_CHECKED_IN, files)) < newest:
            stale = [number for number, file in enumerate(files) if file.checked_in < now]
            files = self._checked(keys, files, stale, now)
        return files

    def retry(self, keys: Sequence[FileKey], files: list[ChunkFile]) -> list[ChunkFile]:
        """For samples of a batch that has failed. If a change did that, the next round starts."""
        now = self.current_round()
        if not self._has_failed:
            return files
        checked = self._checked(keys, files, list(range(len(files))), now)
        if not all(map(ChunkFile.has_content_of, files, checked)):
            self.look_again()
        return checked

    def settle_doubts(
        self,
        keys: Sequence[FileKey],
        files: Sequence[ChunkFile],
        doubted: Iterable[int],
        changed_layout: Callable[[dict[int, Blob]], int | None],
    ) -> bool:
        """After reads of these files, raise unless their indexes and block tables are the same.

        Returns whether a file has been touched, so that its chunks may be others.
        """
        numbers = [number for number in doubted if _can_be_settled(keys[number], files[number])]
        if not numbers:
            return False
        now = self.current_round()
        # For a shard, the read of its index says as much as a lookup.
        singles = [number for number in numbers if not keys[number][0].metadata.shard_index]
        fresh = self._reloaded(keys, files, numbers, self._locate(files, singles), now)
        for number, new in fresh.items():
            old = files[number]
            if old.blob.has_changed(*new.blob[1:]) or not old.has_index_of(new):
                raise _changed(old, "its size, version or shard index is another")
        if (changed := changed_layout({n: new.blob for n, new in fresh.items()})) is not None:
            raise _changed(files[changed], "the block table of a chunk is another")

        is_newer = False
        for number, new in fresh.items():
            is_newer |= not files[number].has_content_of(new)
            self._succeed(keys[number], files[number], new)
        if is_newer and self._is_caching:
            self.note_change()
            self.look_again()
        return is_newer

    def _checked(
        self, keys: Sequence[FileKey], files: list[ChunkFile], numbers: list[int], now: int
    ) -> list[ChunkFile]:
        if not numbers:
            return files
        extents, differing = self._locate(files, numbers), []
        for number in numbers:
            file, extent = files[number], extents[number]
            is_same = extent == file.extent and not file.blob.version.is_weak
            if (extent is None and file.index is None) or (is_same and file.checked_in != _DAMAGED):
                file.checked_in = now
            else:
                differing.append(number)
        fresh = self._reloaded(keys, files, differing, extents, now)
        if not all(files[number].has_content_of(new) for number, new in fresh.items()):
            self._changed_before = max(self._changed_before, now)
        kept = {n: self._succeed(keys[n], files[n], new) for n, new in fresh.items()}
        return [kept.get(number, file) for number, file in enumerate(files)] if kept else files

    def _locate(self, files: Sequence[ChunkFile], numbers: list[int]) -> dict[int, Extent | None]:
        found = self._requests.locate_all([files[number].uri for number in numbers], again=True)
        return dict(zip(numbers, map(_unless_error, found), strict=True))

    def _reloaded(
        self,
        keys: Sequence[FileKey],
        files: Sequence[ChunkFile],
        numbers: list[int],
        extents: dict[int, Extent | None],
        now: int,
    ) -> dict[int, ChunkFile]:
        wanted = [(keys[number], extents.get(number)) for number in numbers]
        loaded = map(_unless_error, reload_files(self._requests, wanted, now))
        fresh, arrays = dict(zip(numbers, loaded, strict=True)), set()
        for number, new in fresh.items():
            old = files[number]
            if new.index is None and old.index is not None:
                raise StorageError(
                    f"{old.uri} was removed or unmounted while in use; restore it, or make a"
                    " new loader or pipeline to read it as fill"
                )
            if new.blob != old.blob or old.checked_in < now:
                arrays.add(keys[number][0])
        for fault in check_documents(self._requests, list(arrays)).values():
            raise fault
        for check in self.packings.start_checks(arrays).values():
            check.result()
        return fresh

    def _succeed(self, key: FileKey, old: ChunkFile, new: ChunkFile) -> ChunkFile:
        """The one to go on with."""
        if old.has_content_of(new):
            if new.blob == old.blob and old.checked_in != _DAMAGED:
                old.checked_in = new.checked_in
                return old
            new.cached_as, new.seen_in = old.cached_as, old.seen_in
            new.is_cached_weakly = old.is_cached_weakly
        else:
            old.is_doubted = True  # for the batches that were planned with it
        self._files.replace(key, old, new)
        return new


def _can_be_settled(key: FileKey, file: ChunkFile) -> bool:
    """A weak version of a chunk's own file has nothing to compare, and needs nothing."""
    has_index = key[0].metadata.shard_index or file.layouts or not file.is_whole_blob
    return bool(has_index or not file.blob.version.is_weak)


def _changed(file: ChunkFile, sign: str) -> StorageError:
    return StorageError(
        f"cannot read {file.uri}: it changed while in use ({sign});"
        " finish writing before reading starts"
    )


def _unless_error(result: Result | Exception) -> Result:
    if isinstance(result, Exception):
        raise result
    return result

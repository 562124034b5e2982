"""Keeps track of the stream objects that a program makes through torch and CuPy.

CUDA, torch and CuPy keep no list of them, and one may come and go between two batches with its
work still queued. So we add a step to their constructors, which notes each new one.
"""

from __future__ import annotations

import functools
import gc
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from damacy.devices.dlpack import PER_THREAD_STREAM

_ANY_GPU = -1  # as CuPy says of another library's stream

ignored: set[int] = set()  # the handles of our own streams, and of those that are waited for anyway


class ProgramStreams(NamedTuple):
    """Those of one GPU, at one moment."""

    of_cupy: list[Any]  # they exist for as long as this list does
    borrowed: set[int]  # handles from another library, which may have destroyed them
    gone: int  # how many objects have been dropped so far


class _Noted(NamedTuple):
    handle: int
    gpu: int
    keeper: weakref.ref[Any]  # a CuPy stream, or else a `_Tag`


class _Tag:
    """Goes with the object that it is put on. A weak reference to a torch stream would crash."""


class _Tracker:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._watched: set[type] = set()
        self._noted: list[_Noted] = []
        self._gone: Counter[int] = Counter()  # by GPU

    def look(self, gpu: int) -> ProgramStreams:
        with self._lock:
            # Either may be half imported.
            if kind := getattr(sys.modules.get("torch.cuda"), "Stream", None):
                self._watch(kind, self._note_torch)
            if kind := getattr(sys.modules.get("cupy.cuda"), "Stream", None):
                self._watch(kind.__base__, self._note_cupy)  # also that of ExternalStream
            here = [(each, keeper) for each, keeper in self._alive() if each.gpu in (gpu, _ANY_GPU)]
            return ProgramStreams(
                [keeper for _, keeper in here if not isinstance(keeper, _Tag)],
                {each.handle for each, keeper in here if isinstance(keeper, _Tag)},
                self._gone[gpu] + self._gone[_ANY_GPU],
            )

    def _watch(self, kind: Any, note: Callable[[Any], None]) -> None:
        if kind in self._watched:
            return
        self._watched.add(kind)
        construct = kind.__init__

        @functools.wraps(construct)
        def construct_and_note(stream: Any, *arguments: Any, **options: Any) -> None:
            if construct is not object.__init__:
                construct(stream, *arguments, **options)
            note(stream)

        kind.__init__ = construct_and_note
        kinds = kind, *kind.__subclasses__()
        for stream in gc.get_referrers(*kinds):
            if type(stream) in kinds:
                note(stream)
        self._gone[_ANY_GPU] += 1  # some may have gone before we watched

    def _note_torch(self, stream: Any) -> None:
        self._note(stream, stream.cuda_stream, stream.device_index, keeps_it=False)

    def _note_cupy(self, stream: Any) -> None:
        if hasattr(stream, "device_id"):  # else another thread is making it, and will note it
            keeps_it = isinstance(stream, sys.modules["cupy.cuda"].Stream)
            self._note(stream, stream.ptr, stream.device_id, keeps_it)

    def _note(self, stream: Any, handle: int, gpu: int, keeps_it: bool) -> None:
        if handle > PER_THREAD_STREAM and handle not in ignored:
            keeper = stream if keeps_it else vars(stream).setdefault("_damacy_tag", _Tag())
            with self._lock:
                self._alive()
                self._noted.append(_Noted(handle, gpu, weakref.ref(keeper)))

    def _alive(self) -> list[tuple[_Noted, Any]]:
        """Count and forget the others."""
        found = [(each, each.keeper()) for each in self._noted if each.handle not in ignored]
        self._gone.update(each.gpu for each, keeper in found if keeper is None)
        alive = [(each, keeper) for each, keeper in found if keeper is not None]
        self._noted = [each for each, _ in alive]
        return alive


look = _Tracker().look

"""Pipeline: the user pushes samples, and pops batches."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal, Self

from damacy.batch import Batch, BatchInfo
from damacy.config import Config
from damacy.diagnostics.replay.record import keep_record
from damacy.diagnostics.stats import Stats
from damacy.dtype import ITEMSIZES, Dtype
from damacy.engine.engine import Engine
from damacy.engine.feed import Feed
from damacy.engine.reader import Reader
from damacy.engine.results import Finished, Result, interrupted
from damacy.errors import DamacyError, ShutdownError, TryAgain, clear_callers, raised_again
from damacy.sample import Sample

# For the stage that fills a slot which has just come free: pulling samples will hold the GIL.
_HEAD_START_S = 1e-4


class Pipeline:
    """Reads the samples that are pushed, ahead of time, and hands them out as batches, in order.

    `push`, `pop` and `close` are safe from different threads. A `with` block closes it.

    Args:
        config: The batches' size, shape and type, the device, and the limits on memory.

    Raises:
        InvalidArgument: A setting cannot be honoured on this machine.
        BudgetExceeded: The batches do not fit `max_gpu_memory_bytes`.
        OutOfMemory: The machine cannot provide the memory.
    """

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"Pipeline takes a Config, not {type(config).__name__}")
        self._config = config
        self._dtype = Dtype.coerce(config.dtype)
        size, shape = config.samples_per_batch, tuple(config.sample_shape)
        self._reader = Reader(config, size * math.prod(shape) * ITEMSIZES[self._dtype], "pipeline")
        try:
            self._feed = Feed(size, shape, self._dtype)
        except BaseException:
            self._reader.close()
            raise
        self._puller: object = None  # a token of the call that is pulling samples
        self._failure: DamacyError | None = None
        self._pull_error: Exception | None = None  # waits for the batches before it

    @property
    def config(self) -> Config:
        """The Config that it was made with."""
        return self._config

    @property
    def device(self) -> int | Literal["cpu"]:
        """The GPU's index, or "cpu"."""
        return self._open_engine("device").device.label

    @property
    def pending(self) -> bool:
        """Whether a pushed iterable may hold more samples."""
        return not self._reader.closed and bool(self._feed.iterators or self._pull_error)

    def push(self, samples: Iterable[Sample]) -> None:
        """Queue samples, and start to read the first of them.

        Args:
            samples: Any iterable, which may be endless. It is pulled only within `push` and `pop`,
                so the error of a later sample is raised by the `pop` of its batch.

        Raises:
            RankMismatch: A sample has another number of axes than `sample_shape`.
            InvalidArgument: A sample has another extent than `sample_shape`.
            ShutdownError: The pipeline is closed, or has stopped at an error.
        """
        engine = self._open_engine("push")
        if self._failure:
            raise ShutdownError(f"the pipeline stopped at an error: {self._failure}", "push")
        # Programs shuffle or refill a list while its samples are still queued.
        iterator = iter(tuple(samples) if type(samples) is list else samples)
        engine.look_again()
        with self._reader.lock:
            self._feed.iterators.append(iterator)
            self._reader.ring()
        self._pull("push")

    def pop(self) -> Batch:
        """Wait for the next batch.

        Returns:
            The batch. Its memory is used again once it is released and its tensors are gone.

        Raises:
            TryAgain: No samples are pushed or in flight. The pipeline goes on.
            PoolStarved: No batch came within `pop_timeout_s`. The pipeline goes on.
            DamacyError: The batch cannot be read, and every later `pop` raises the same. The
                subclass says why: NotFound, StorageError, DecodeError and so on.
        """
        batch = self._reader.timed(self._wait_for_batch)
        if batch is None:
            raise TryAgain("no samples are pushed or in flight; push some first")
        return batch

    def batches(self, n: int) -> Iterator[Batch]:
        """Yield the next `n` batches, each as `pop` returns it."""
        for _ in range(n):
            yield self.pop()

    def __iter__(self) -> Iterator[Batch]:
        """Yield batches until what was pushed is used up. `drop_last` drops a remainder."""
        wait = partial(self._wait_for_batch, until_used_up=True)
        return iter(lambda: self._reader.timed(wait), None)

    def stats(self) -> Stats:
        """Return the counts and times so far. Printed, they name the bottleneck."""
        self._open_engine("stats")
        return self._reader.stats()

    def stats_reset(self) -> None:
        """Set the times and counts to zero, but for the caches' hits and misses and the gauges."""
        self._open_engine("stats_reset")
        self._reader.recorder.reset()

    def close(self) -> None:
        """Stop, and free everything but the batches and tensors that are still held."""
        self._reader.close()
        self._pull_error = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self._reader.explain(error)
        self.close()

    def _open_engine(self, what: str) -> Engine:
        if os.getpid() != self._reader.pid:
            raise ShutdownError(
                "this pipeline belongs to the process that forked this one, and its threads did not"
                " come along; use it there (with a DataLoader: num_workers=0)",
                what,
            )
        return self._reader.engine(what)

    def _wait_for_batch(self, asked_at: float, until_used_up: bool = False) -> Batch | None:
        reader, feed = self._reader, self._feed
        deadline, waited = reader.deadline(asked_at), False
        is_ready = reader.has_result
        self._open_engine("pop")
        reader.end_step()
        if self._pull_error:
            clear_callers(self._pull_error)
        if not is_ready and reader.in_flight > 0 and feed.iterators:
            time.sleep(_HEAD_START_S)
        while True:
            self._open_engine("pop")
            if self._failure:
                raise raised_again(self._failure, "pop")
            self._pull("pop")
            with reader.lock:
                if (result := reader.peek()) is not None:
                    return self._take(result, asked_at)
                if not self._puller:
                    if self._can_pull():
                        continue
                    idle = not reader.in_flight
                    if idle and until_used_up and not feed.iterators:
                        feed.drop_remainder()  # the next push may be of another split
                    if idle and self._pull_error:
                        raise self._take_pull_error()
                    if idle and not feed.count:
                        return None
                if not waited:
                    reader.read_ahead.deepen()
                waited = True
                bell = reader.new_bell(deadline, self._why_no_samples())
            reader.wait(bell, deadline)

    def _take(self, result: Result, asked_at: float) -> Batch:
        reader = self._reader
        reader.recorder.stage("pop_wait", time.perf_counter() - asked_at)
        if not isinstance(result, Finished):
            self._failure = result if isinstance(result, DamacyError) else result.error
            keep_record(self._failure, self._config, number=reader.taken)
            raise raised_again(self._failure, "pop")
        request, slot = result
        info = BatchInfo(slot.address, request.shape, self._dtype, slot.ready_stream, reader.taken)
        reader.note_emitted(asked_at)
        reader.engine().pace.start_step()
        reader.advance()
        return Batch(info, slot)

    def _take_pull_error(self) -> Exception:
        error, self._pull_error = self._pull_error, None
        assert error
        if isinstance(error, DamacyError) and error.what == "push":
            error.what = "pop"
        return error

    def _can_pull(self) -> bool:
        has_samples = bool(self._feed.iterators) and not self._pull_error
        return self._reader.has_room and (has_samples or self._remainder_is_due())

    def _remainder_is_due(self) -> bool:
        """Only when it is the very next batch: until then, a later push may still complete it."""
        is_next = not self._reader.in_flight and not self._feed.iterators
        return is_next and bool(self._feed.count) and not self._config.drop_last

    def _pull(self, what: str) -> None:
        """Submit batches while there is room, unless another thread is doing that."""
        if not self._can_pull():
            return
        reader, token, started = self._reader, object(), time.perf_counter()
        try:
            with reader.lock:
                self._puller = self._puller or token
            if self._puller is not token:
                return
            while reader.has_room and (
                self._fill(what) or (what == "pop" and self._remainder_is_due())
            ):
                self._open_engine(what)  # the iterable may have forked
                reader.submit(self._feed.take_request(), what)
        except KeyboardInterrupt as error:  # samples may be lost
            self._failure = interrupted(error)
            raise
        finally:
            if self._puller is token:
                self._puller = None
                with reader.lock:
                    reader.ring()
                reader.recorder.stage("sampling", time.perf_counter() - started)

    def _fill(self, what: str) -> bool:
        """`push` raises the error of its own iterable. Any other keeps its place among batches."""
        if self._pull_error:
            return False
        try:
            return self._feed.fill(what)
        except Exception as error:
            if what == "push" and not self._feed.iterators:
                raise
            self._pull_error = error
            return False

    def _why_no_samples(self) -> str:
        if self._reader.in_flight > 0:
            return ""
        if self._puller:
            return "another thread is waiting for the pushed iterable"
        return (
            f"the last batch is partial, with {self._feed.count} of"
            f" {self._config.samples_per_batch} samples; push more, or set drop_last=False"
        )

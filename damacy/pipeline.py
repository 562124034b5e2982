"""Samples in, batches out."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal, Self

from damacy.agent import AgentClosed
from damacy.batch import Batch, BatchInfo
from damacy.config import Config
from damacy.devices.choice import open_device
from damacy.devices.cuda.dead_context import explain_if_dead
from damacy.diagnostics.nvtx import traced
from damacy.diagnostics.replay.record import keep_record
from damacy.diagnostics.stats import Recorder, Stats
from damacy.dtype import ITEMSIZES, Dtype
from damacy.engine.front import clear_callers, closer, holdup, starved, stopped_on_failure
from damacy.engine.results import Failed, Finished, interrupted
from damacy.errors import DamacyError, PoolStarved, ShutdownError, TryAgain, raised_again
from damacy.sample import Sample

if TYPE_CHECKING:
    from damacy.engine.engine import Engine

# For the stage that fills a slot which has just come free: pulling samples will hold the GIL.
_HEAD_START_S = 1e-4


class _Mailbox:
    """Where the engine leaves its results. It does not refer to the Pipeline, which can so die."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.items: deque[Finished | Failed | DamacyError] = deque()
        self._bells: list[threading.Lock] = []

    def put(self, item: Finished | Failed | DamacyError) -> None:
        with self.lock:
            self.items.append(item)
            self.ring()

    def new_bell(self) -> threading.Lock:
        """Free at the next `ring`. Ctrl-C in a Condition's wait could leave its lock unheld."""
        bell = threading.Lock()
        bell.acquire()
        self._bells.append(bell)
        return bell

    def ring(self) -> None:
        """With `lock` held, as `new_bell` is."""
        while self._bells:
            self._bells.pop().release()


class Pipeline:
    """Reads the samples that are pushed, ahead of time, and hands them out as batches, in order.

    `push`, `pop` and `close` are safe from different threads.
    """

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"Pipeline takes a Config, not {type(config).__name__}")
        self._config = config
        self._dtype = Dtype.coerce(config.dtype)
        self._recorder = Recorder()
        self._mailbox = _Mailbox()
        size, shape = config.samples_per_batch, tuple(config.sample_shape)
        batch_bytes = size * math.prod(shape) * ITEMSIZES[self._dtype]
        device = open_device(config, batch_bytes, self._recorder)
        with stopped_on_failure(device):
            # Imported here, so that `import damacy` does not wait for them.
            from damacy.engine.engine import Engine
            from damacy.engine.feed import Feed

            self._feed = Feed(size, shape, self._dtype)
            self._engine: Engine | None = Engine(config, device, self._recorder, self._mailbox.put)
            self._finalizer = closer(self, self._engine)
        self._pid = os.getpid()
        self._slots = self._engine.slots

        self._puller: object = None  # a token of the call that is pulling samples
        self._depth = math.ceil((config.lookahead_samples or size) / size) + 2  # in batches
        self._submitted = self._emitted = 0
        self._failure: DamacyError | None = None
        self._pull_error: Exception | None = None  # waits for the batches before it

    @property
    def config(self) -> Config:
        return self._config

    @property
    def device(self) -> int | Literal["cpu"]:
        """The GPU's index, or "cpu"."""
        return self._open_engine("device").device.label

    @property
    def pending(self) -> bool:
        """Whether a pushed iterable may hold more samples."""
        return self._engine is not None and bool(self._feed.iterators or self._pull_error)

    def push(self, samples: Iterable[Sample]) -> None:
        """Queue an iterable, which may be endless. It is pulled only within `push` and `pop`."""
        engine = self._open_engine("push")
        if self._failure:
            raise ShutdownError(f"the pipeline stopped at an error: {self._failure}", "push")
        # Programs shuffle or refill a list while its samples are still queued.
        iterator = iter(tuple(samples) if type(samples) is list else samples)
        engine.look_again()
        with self._mailbox.lock:
            self._feed.iterators.append(iterator)
            self._mailbox.ring()
        self._pull("push")

    def pop(self) -> Batch:
        """Wait for the next batch."""
        batch = self._pop(until_used_up=False)
        if batch is None:
            raise TryAgain("no samples are pushed or in flight; push some first")
        return batch

    def batches(self, n: int) -> Iterator[Batch]:
        for _ in range(n):
            yield self.pop()

    def __iter__(self) -> Iterator[Batch]:
        """Batches, until what was pushed is used up. With `drop_last`, a remainder is dropped."""
        return iter(lambda: self._pop(until_used_up=True), None)

    def stats(self) -> Stats:
        self._open_engine("stats")
        return self._recorder.snapshot(self._holdup())

    def stats_reset(self) -> None:
        self._open_engine("stats_reset")
        self._recorder.reset()

    def close(self) -> None:
        """Stop, and free everything but the batches and tensors that are still held."""
        if os.getpid() != self._pid:
            return
        with self._mailbox.lock:
            self._engine = None
            self._mailbox.ring()
        self._finalizer()
        self._mailbox.items.clear()
        self._pull_error = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and (engine := self._engine) and os.getpid() == self._pid:
            explain_if_dead(error, engine.device, range(self._emitted, self._submitted))
        self.close()

    def _open_engine(self, what: str) -> Engine:
        if os.getpid() != self._pid:
            raise ShutdownError(
                "this pipeline belongs to the process that forked this one, and its threads did not"
                " come along; use it there (with a DataLoader: num_workers=0)",
                what,
            )
        if engine := self._engine:
            return engine
        raise ShutdownError("the pipeline is closed", what)

    @traced("pop")
    def _pop(self, until_used_up: bool) -> Batch | None:
        started = self._recorder.asked_at = time.perf_counter()
        try:
            return self._wait_for_batch(started, until_used_up)
        except (PoolStarved, KeyboardInterrupt):
            self._recorder.gave_up(started, self._holdup())
            raise
        finally:
            self._recorder.asked_at = 0.0

    def _wait_for_batch(self, started: float, until_used_up: bool) -> Batch | None:
        timeout = self._config.pop_timeout_s
        deadline = math.inf if timeout is None else started + timeout
        mailbox, feed = self._mailbox, self._feed
        waited = False
        self._open_engine("pop").pace.end_step(bool(mailbox.items))
        if self._pull_error:
            clear_callers(self._pull_error)
        if not mailbox.items and self._submitted > self._emitted and feed.iterators:
            time.sleep(_HEAD_START_S)
        while True:
            self._open_engine("pop")
            if self._failure:
                raise raised_again(self._failure, "pop")
            self._pull("pop")
            with mailbox.lock:
                engine = self._open_engine("pop")
                if mailbox.items:
                    self._recorder.stage("pop_wait", time.perf_counter() - started)
                    return self._take(engine, started)
                if not self._puller:
                    if self._can_pull():
                        continue
                    idle = self._submitted == self._emitted
                    if idle and until_used_up and not feed.iterators:
                        feed.drop_remainder()  # the next push may be of another split
                    if idle and self._pull_error:
                        raise self._take_pull_error()
                    if idle and not feed.uris:
                        return None
                if not waited:
                    self._depth = engine.deeper(self._depth)
                waited = True
                left = deadline - time.perf_counter()
                if left <= 0:
                    raise starved(timeout, self._slots, self._why_no_samples())
                bell = mailbox.new_bell()
            bell.acquire(timeout=min(left, threading.TIMEOUT_MAX))

    def _take(self, engine: Engine, asked_at: float) -> Batch:
        item = self._mailbox.items[0]
        in_flight = range(self._emitted, self._submitted)
        item = engine.fatal_error(in_flight, not isinstance(item, Finished)) or item
        if not isinstance(item, Finished):
            self._failure = item if isinstance(item, DamacyError) else item.error
            keep_record(self._failure, self._config, number=self._emitted)
            raise raised_again(self._failure, "pop")
        slot = item.slot
        shape = item.request.shape
        info = BatchInfo(slot.address, shape, self._dtype, slot.ready_stream, self._emitted)
        self._recorder.emitted(asked_at)
        engine.pace.start_step()
        del self._mailbox.items[0]  # no call, since Ctrl-C could then come between these two
        self._emitted += 1
        return Batch(info, slot)

    def _take_pull_error(self) -> Exception:
        error, self._pull_error = self._pull_error, None
        assert error
        if isinstance(error, DamacyError) and error.what == "push":
            error.what = "pop"
        return error

    def _has_room(self) -> bool:
        return self._submitted - self._emitted < self._depth

    def _can_pull(self) -> bool:
        has_samples = bool(self._feed.iterators) and not self._pull_error
        return self._has_room() and (has_samples or self._remainder_is_due())

    def _remainder_is_due(self) -> bool:
        """Only when it is the very next batch: until then, a later push may still complete it."""
        is_next = self._submitted == self._emitted and not self._feed.iterators
        return is_next and bool(self._feed.uris) and not self._config.drop_last

    def _pull(self, what: str) -> None:
        """Submit batches while there is room, unless another thread is doing that."""
        if not self._can_pull():
            return
        token, started = object(), time.perf_counter()
        try:
            with self._mailbox.lock:
                self._puller = self._puller or token
            if self._puller is not token:
                return
            while self._has_room() and (
                self._fill(what) or (what == "pop" and self._remainder_is_due())
            ):
                self._open_engine(what).submit(self._feed.take_request())
                self._submitted += 1
        except AgentClosed:
            self._open_engine(what)
            raise
        except KeyboardInterrupt as error:  # samples may be lost
            self._failure = interrupted(error)
            raise
        finally:
            if self._puller is token:
                self._puller = None
                with self._mailbox.lock:
                    self._mailbox.ring()
                self._recorder.stage("sampling", time.perf_counter() - started)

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

    def _holdup(self) -> str:
        return holdup(self._slots, self._submitted - self._emitted, bool(self._mailbox.items))

    def _why_no_samples(self) -> str:
        if self._submitted > self._emitted:
            return ""
        if self._puller:
            return "another thread is waiting for the pushed iterable"
        return (
            f"the last batch is partial, with {len(self._feed.uris)} of"
            f" {self._config.samples_per_batch} samples; push more, or set drop_last=False"
        )

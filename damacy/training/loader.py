"""Batches of named tensors, epoch by epoch, for one rank."""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from damacy.config import Config
from damacy.cuda.context import gpu_count
from damacy.errors import DamacyError, InvalidArgument, PoolStarved, ShutdownError
from damacy.log import log
from damacy.nvtx import traced
from damacy.replay.record import keep_record
from damacy.sample import Sample
from damacy.stats import Stats
from damacy.training import outputs
from damacy.training.field import Field
from damacy.training.field_batch import FieldBatch
from damacy.training.ranks import Schedule, find_rank
from damacy.training.samplers import RandomCrops, Tiles, checked_count
from damacy.training.state import Place, restored

if TYPE_CHECKING:
    from damacy.engine.reader import Reader
    from damacy.plugins.seats import Seat
    from damacy.training.steps import Pass

_NOT_SETTINGS = {"samples_per_batch", "sample_shape", "dtype"}


class Loader:
    """Iterating over it gives this rank's batches of one epoch. docs/training.md is the guide.

    `settings` are further fields of Config, such as `max_gpu_memory_bytes` and `storage_options`.
    """

    def __init__(
        self,
        sampler: RandomCrops | Tiles | Iterable[Sample],
        batch_size: int,
        *,
        fields: Mapping[str, Field] | None = None,
        sources: Any = None,
        device: int | str | None = "auto",
        output: Literal["torch", "cupy", "jax", "numpy"] = "torch",
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        **settings: Any,
    ) -> None:
        self._reader: Reader | None = None
        self._check_process("create")
        if on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}')
        known = {field.name for field in dataclasses.fields(Config)} - _NOT_SETTINGS
        if unknown := sorted(settings.keys() - known):
            raise TypeError(f"Loader has no option {unknown[0]!r}; docs/training-api.md lists them")
        self._config = Config(
            samples_per_batch=checked_count("batch_size", batch_size, 1, 2**31),
            sample_shape=(1,),
            device=device,
            drop_last=drop_last,
            pop_timeout_s=settings.pop("pop_timeout_s", None),
            **settings,
        )
        outputs.load_framework(output)
        self._output, self._skip = output, on_error == "skip"
        self._given_rank = _checked_rank(rank, world_size)
        self._seat = self._seat_in_group()  # first, since sources may be on other ranks' nodes
        from damacy.training.binding import bind  # loads compiled code

        size, options = self._config.samples_per_batch, self._config.storage_options
        try:
            self._layout, self._draws, self._identity, options = bind(
                sampler, sources, fields, size, options
            )
            outputs.check_dtypes(output, self._layout.outputs)
        except BaseException:
            self.close()
            raise
        self._config = dataclasses.replace(self._config, storage_options=options)
        if self._seat:
            uris = [array.uri for source in self._layout.sources for array in source.values()]
            self._seat.declare(uris, options or {})
        self._has_sampler = isinstance(sampler, RandomCrops | Tiles)
        self._place = Place()
        self._closed = False

    @property
    def epoch(self) -> int:
        """That of the latest pass, or as `set_epoch` or `load_state_dict` left it."""
        return self._place.epoch

    @property
    def device(self) -> int | Literal["cpu"]:
        """The GPU's index, or "cpu"."""
        return self._open("device").device

    @property
    def sampler(self) -> Self:
        """Lightning, and scripts written for a DataLoader, call `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """The next pass is this epoch, from its start unless a state of it was just loaded."""
        self._move_to(self._place.with_epoch(checked_count("epoch", epoch, 0)))

    def state_dict(self) -> dict[str, Any]:
        """Small JSON, and the same on all ranks that have taken the same number of batches."""
        return self._place.saved(self._identity)

    def load_state_dict(self, state: Mapping[str, Any], *, moved: bool = False) -> None:
        """The next pass goes on after the state's last batch. `moved` accepts other URIs."""
        self._place = restored(state, self._identity, self._draws.total, moved)

    def stats(self) -> Stats:
        self._check_process("stats")
        # Ctrl-C closes the reader, and its stats say what it was waiting for.
        reader = self._reader if self._reader and not self._closed else self._open("stats")
        return reader.recorder.snapshot(reader.holdup())

    def close(self) -> None:
        """Stop, and free everything but the tensors that are still held."""
        self._closed = True
        if self._reader and self._reader.pid == os.getpid():
            self._reader.close()
        if self._seat:
            self._seat.close()

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        if self._draws.total is None:
            raise TypeError("this Loader has no length, since its iterable of samples has none")
        return self._schedule().steps(self._draws.total)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[FieldBatch]:
        from damacy.training.steps import Pass, steps_from

        reader, schedule = self._open("pop"), self._schedule()
        self._move_to(self._place.next_pass())
        place = self._place
        self._draws.begin(place.epoch, place.position)
        left = (self._draws.total or 0) - place.position
        if 0 < left < schedule.world_size and schedule.equal_steps and not schedule.drop_last:
            log.warning("leaving out the epoch's last %d samples: there are more ranks", left)
        steps = steps_from(self._draws, schedule, place.epoch, place.position)
        current = Pass(steps, reader, self._layout, self._draws, place.epoch)
        while not place.finished:
            # No local name keeps a batch, and with it a slot, while the next one is awaited.
            try:
                held = self._next(current, place)
            except DamacyError:
                raise
            except BaseException:  # Ctrl-C, or from another signal's handler
                reader.close()  # its results may be out of step; the next pass opens another
                raise
            if held:
                yield held.pop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and self._reader:
            self._reader.explain(error)
        self.close()

    @traced("pop")
    def _next(self, current: Pass, place: Place) -> list[FieldBatch]:
        reader = self._open("pop")
        if place is not self._place:
            raise InvalidArgument(
                "this pass was ended by a later one, by set_epoch or by load_state_dict;"
                " iterate over the loader again, or make a Loader for each loop"
            )
        asked_at = reader.recorder.asked_at = time.perf_counter()
        try:
            return self._take(current, place, reader, asked_at)
        except KeyboardInterrupt:
            reader.recorder.gave_up(asked_at, reader.holdup())
            raise
        except DamacyError as error:
            if isinstance(error, PoolStarved):
                reader.recorder.gave_up(asked_at, reader.holdup())
            starts = {field.name: field.start for field in self._layout.outputs}
            keep_record(
                error, self._config, epoch=place.epoch, position=place.position, fields=starts
            )
            raise
        finally:
            reader.recorder.asked_at = 0.0

    def _take(
        self, current: Pass, place: Place, reader: Reader, asked_at: float
    ) -> list[FieldBatch]:
        found = current.next(self._skip)
        if found is None:
            place.finished = True
            return []
        step, slot, skipped = found
        drawn = step.drawn
        try:
            batch = FieldBatch(self._lender.tensors(slot, self._layout.outputs, len(drawn.source)))
        except RuntimeError:  # ours, or the framework's
            reader.raise_if_dead()
            raise
        batch.index, batch.source = drawn.indices.copy(), drawn.source.copy()
        batch.origin = drawn.origin.copy()
        batch.flips, batch.turns = drawn.flips.copy(), drawn.turns.copy()
        batch.skipped = skipped
        place.position, place.finished = step.end, step.is_last
        self._draws.passed(step.end)
        reader.recorder.emitted(asked_at)
        return [batch]

    def _move_to(self, place: Place) -> None:
        if not self._draws.restarts:
            place.position = self._place.position
        self._place = place

    def _seat_in_group(self) -> Seat | None:
        """A rank that was given to only one of the loader and the group holds for both."""
        if not (group := self._config.group):
            return None
        from damacy.sharing import seat_for

        if self._given_rank and group.rank is None and group.world_size is None:
            rank, world_size = self._given_rank
            group = dataclasses.replace(group, rank=rank, world_size=world_size)
            self._config = dataclasses.replace(self._config, group=group)
        elif group.rank is not None and group.world_size is not None:
            self._given_rank = self._given_rank or (group.rank, group.world_size)
        return seat_for(self._config)

    def _schedule(self) -> Schedule:
        """Asked late: Lightning starts torch.distributed after the script has made its loaders."""
        config, (rank, world_size) = self._config, self._given_rank or find_rank()
        size, equal_steps = config.samples_per_batch, self._draws.equal_steps
        return Schedule(rank, world_size, size, config.drop_last, equal_steps)

    def _open(self, what: str) -> Reader:
        """On first use, when the program has chosen its GPU."""
        self._check_process(what)
        if self._closed:
            raise ShutdownError("the loader is closed", what)
        if self._reader is None or self._reader.closed:
            from damacy.engine.reader import Reader

            if self._seat:
                from damacy.sharing import join

                join(self._seat)
            config = self._config
            if config.device == "auto" and not outputs.can_use_gpu(self._output):
                config = dataclasses.replace(config, device="cpu")
                if self._output != "numpy" and gpu_count():
                    log.warning(
                        'device="auto" uses the CPU, since %s cannot use the GPU; install a build'
                        " of it for this driver's CUDA version",
                        self._output,
                    )
            reader = Reader(config, self._layout.nbytes)
            reader.recorder.setup = reader.recorder.setup._replace(
                samples="sampler" if self._has_sampler else "iterable"
            )
            self._lender = outputs.Lender(
                self._output, reader.device, reader.slots, reader.give_back
            )
            self._reader = reader
        return self._reader

    def _check_process(self, what: str) -> None:
        data = sys.modules.get("torch.utils.data")
        if (data and data.get_worker_info()) or (self._reader and self._reader.pid != os.getpid()):
            raise ShutdownError(
                "a Loader cannot be used in a DataLoader worker, or in a fork of the process that"
                " started it. It reads ahead on threads of its own: iterate over it directly, or"
                " set num_workers=0",
                what,
            )


def _checked_rank(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise ValueError("give both rank and world_size, or neither")
    size = checked_count("world_size", world_size, 1, 2**31)
    return checked_count("rank", rank or 0, 0, size - 1), size

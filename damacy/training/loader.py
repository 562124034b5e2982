"""Batches of named tensors, epoch by epoch, for one rank."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from damacy.agent.arguments import checked_integer
from damacy.config import Config
from damacy.devices.choice import budget_of
from damacy.devices.cuda.context import gpu_count
from damacy.diagnostics.log import log
from damacy.diagnostics.stats import Stats
from damacy.distributed.ranks import Schedule, find_rank
from damacy.distributed.snapshots import SnapshotAgreement, post_to_torch
from damacy.engine.reader import Reader
from damacy.errors import InvalidArgument, ShutdownError
from damacy.plugins.disk.results import KeptResults
from damacy.sample import Sample
from damacy.training import outputs
from damacy.training.binding import bind
from damacy.training.epochs import Epochs, PassProgress
from damacy.training.field_batch import FieldBatch, register_with_jax
from damacy.training.fields.field import Field
from damacy.training.iteration import Iteration
from damacy.training.lightning import find_prefetch, find_unloaded_state
from damacy.training.preview.panels import choose_panels
from damacy.training.preview.reading import read_samples
from damacy.training.sampling.listed import ListedDraws
from damacy.training.sampling.samplers import MAX_COUNT, Sampler
from damacy.training.state import restored, saved
from damacy.training.steps import Pass, steps_from

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from damacy.plugins.cluster.handles import GroupHandle

MAX_PREVIEW_SAMPLES = 48

_NOT_SETTINGS = {"samples_per_batch", "sample_shape", "dtype"}
_ENDED = (
    "this pass was ended by a later one, by set_epoch or by load_state_dict;"
    " iterate over the loader again, or make a Loader for each loop"
)


class Loader:
    """Iterating over it gives this rank's batches of one epoch, each a FieldBatch.

    It opens its sources at once, and takes the device and its memory at the first pass. A new pass
    ends the one before. A `with` block closes it. docs/training.md is the guide.

    Args:
        sampler: A RandomCrops, Windows or Tiles, or an iterable of Sample.
        batch_size: The samples in a batch of one rank.
        fields: A Field for each tensor, by name. By default a plain one for each array of the
            first source.
        sources: For an iterable of Sample, unless it is a list whose URIs are the sources. A
            sampler has its own.
        device: A GPU's index, "cpu", or as for Config. The default, "auto", takes the CPU if the
            output's framework has no GPU.
        output: "torch" (the default), "cupy", "jax" or "numpy", which is always in host memory.
        rank: This process's rank; by default the launcher's.
        world_size: The number of ranks; by default the launcher's. 1 gives this rank everything.
        drop_last: Whether to give only whole batches; by default False.
        pad_last: Whether to fill the last batches up with repeats, so that all ranks have equal
            steps and shapes. `batch.valid` marks the real rows. By default False.
        on_error: "raise" (the default), or "skip" to replace samples that cannot be read.
        **settings: Further fields of Config, such as `max_gpu_memory_bytes`. `storage_options`
            defaults to those given to `open`, and `pop_timeout_s` to None.

    Raises:
        ValueError, TypeError: An option is not valid.
        DamacyError: A source cannot be opened, or an option does not fit the data.
    """

    def __init__(
        self,
        sampler: Sampler | Iterable[Sample],
        batch_size: int,
        *,
        fields: Mapping[str, Field] | None = None,
        sources: Any = None,
        device: int | str | None = "auto",
        output: Literal["torch", "cupy", "jax", "numpy"] = "torch",
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        pad_last: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        **settings: Any,
    ) -> None:
        self._reader: Reader | None = None
        self._pid: int | None = None  # of the process that started it
        self._check_process("create")
        if on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}')
        if drop_last and pad_last:
            raise ValueError("drop_last leaves out the samples that pad_last keeps; set one")
        known = {field.name for field in dataclasses.fields(Config)} - _NOT_SETTINGS
        if unknown := sorted(settings.keys() - known):
            raise TypeError(f"Loader has no option {unknown[0]!r}; docs/training-api.md lists them")
        self._config = Config(
            samples_per_batch=checked_integer("batch_size", batch_size, 1, 2**31),
            sample_shape=(1,),
            device=device,
            drop_last=drop_last,
            pop_timeout_s=settings.pop("pop_timeout_s", None),
            **settings,
        )
        outputs.load_framework(output)
        self._output, self._skip = output, on_error == "skip"
        self._pad_last = bool(pad_last)
        self._given_rank = _checked_rank(rank, world_size)
        self._group = self._open_group()  # first, since sources may be on other ranks' nodes
        size, options = self._config.samples_per_batch, self._config.storage_options
        try:
            self._layout, self._draws, self._identity, options = bind(
                sampler, sources, fields, size, options, self._kept_results()
            )
            outputs.check_dtypes(output, self._layout.outputs)
            if box_bytes := self._layout.box_bytes(size):
                budget_of(self._config, self._layout.nbytes, box_bytes)  # refuses what cannot fit
        except BaseException:
            self.close()
            raise
        self._config = dataclasses.replace(self._config, storage_options=options)
        if self._group:
            uris = [array.uri for source in self._layout.sources for array in source.values()]
            self._group.declare(uris, options or {})
        self._agreement = SnapshotAgreement()
        self._listed = self._draws if isinstance(self._draws, ListedDraws) else None
        self._epochs = Epochs(self._draws.restarts)
        self._lock = threading.RLock()  # over the reader and the draws, which all passes share
        self._iterators_made = self._newest_started = 0
        self._closed = False

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass, or as `set_epoch` or `load_state_dict` left it."""
        return self._epochs.latest.place.epoch

    @property
    def device(self) -> int | Literal["cpu"]:
        """The GPU's index, or "cpu"."""
        return self._open("device").device

    @property
    def sampler(self) -> Self:
        """The loader itself: code written for a DataLoader calls `loader.sampler.set_epoch`."""
        return self

    @property
    def batch_sampler(self) -> Self:
        """The loader itself: Lightning expects this beside `sampler`."""
        return self

    @property
    def batch_size(self) -> int:
        """The samples in a batch of one rank."""
        return self._config.samples_per_batch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this, each pass is the next epoch.

        Args:
            epoch: From 0. It begins at its start, or where a loaded state left it.
        """
        before = self._epochs.latest
        self._epochs.set_epoch(checked_integer("epoch", epoch, 0, MAX_COUNT))
        if self._listed and self._epochs.latest is not before:  # no pass is using the iterable
            self._listed.set_epoch(self.epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's place, for a checkpoint.

        Returns:
            A small dict of JSON values, the same on all ranks that have taken as many batches.
        """
        place = self._epochs.latest.place
        order = self._listed.order(place.position) if self._listed and place.position else None
        return saved(place, self._identity, order)

    def load_state_dict(self, state: Mapping[str, Any], *, moved: bool = False) -> None:
        """Make the next pass go on after the state's last batch.

        Args:
            state: What `state_dict` returned.
            moved: Whether to accept the same arrays at other URIs; by default False.

        Raises:
            InvalidArgument: The state is damaged, or from other data or another sampler.
        """
        listed = self._listed
        total = None if listed else self._draws.total  # a list may be refilled before its pass
        place, order = restored(
            state, self._identity, total, moved, lambda: listed and listed.order_now()
        )
        self._epochs.load(place)
        if listed:
            listed.expect_order(order)

    def preview(self, count: int = 6) -> Figure:
        """Draw the next few samples as the loop will get them, with labels laid over the image.

        They are read on the CPU. The loader's state and its present pass stay as they are.

        Args:
            count: How many; by default 6.

        Returns:
            A matplotlib Figure, which a notebook shows. `savefig("crops.png")` writes it.

        Raises:
            InvalidArgument: matplotlib is not installed.
            DamacyError: A sample cannot be read.
        """
        count = checked_integer("count", count, 1, MAX_PREVIEW_SAMPLES)
        self._check_open("preview")
        try:
            from damacy.training.preview.figure import draw_figure
        except ImportError as error:
            raise InvalidArgument(
                f"a preview needs matplotlib ({error}): pip install 'damacy[preview]'", "preview"
            ) from error
        with self._lock:
            epoch, position, _ = self._epochs.coming
            drawn = self._draws.draw(epoch, self._draws.near(position, count))
        layout = self._layout.with_batch_size(1)
        samples = read_samples(layout, drawn, self._config.storage_options)
        return draw_figure(choose_panels(layout, drawn, samples))

    def stats(self) -> Stats:
        """Return the counts and times so far. Printed, they name the bottleneck."""
        self._check_process("stats")
        # Ctrl-C closes the reader, and its stats say what it was waiting for.
        reader = self._reader if self._reader and not self._closed else self._open("stats")
        return reader.stats()

    def close(self) -> None:
        """Stop, and free everything but the tensors that are still held."""
        self._closed = True
        if self._reader:
            self._reader.close()
        if self._group:
            self._group.close()

    def __len__(self) -> int:
        """Count this rank's batches in a whole epoch. TypeError if the samples have no length."""
        if self._draws.total is None:
            raise TypeError("this Loader has no length, since its iterable of samples has none")
        return self._schedule().steps(self._draws.total)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[FieldBatch]:
        """Make a pass. It begins at its first batch, since Lightning leaves iterators unused."""
        if not self._draws.restarts and (state := find_unloaded_state(self)):
            with contextlib.suppress(InvalidArgument):  # the run goes on with other data
                self.load_state_dict(state)
        self._iterators_made += 1
        return self._batches(self._iterators_made)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the reader: a copy, as in a spawned process, starts its own."""
        return vars(self) | dict.fromkeys(["_lock", "_reader", "_lender", "_pid"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and self._reader:
            self._reader.explain(error)
        self.close()

    def _batches(self, number: int) -> Iterator[FieldBatch]:
        iteration = self._begin(number)
        # No local name keeps a batch, and with it a slot, while the next one is awaited.
        while not iteration.end.finished and (held := self._next(iteration)):
            yield held.pop()
        iteration.progress.place = iteration.end._replace(finished=True)
        iteration.progress.exhausted = True

    def _begin(self, number: int) -> Iteration:
        self._open("pop")
        register_with_jax()
        prefetch = find_prefetch()
        # Before the lock, so that an older pass on another thread stops asking for it.
        self._newest_started = max(self._newest_started, number)
        with self._lock:
            if number != self._newest_started:
                raise InvalidArgument(_ENDED)
            reader, schedule, draws = self._open("pop"), self._schedule(), self._draws
            if (snapshots := self._identity.snapshots) and schedule.world_size > 1:
                post = self._group.session().post if self._group else post_to_torch
                self._agreement.check(self._identity.locations, snapshots, post)
            if prefetch and (coming := prefetch.epoch_to_set(self.epoch)) is not None:
                self.set_epoch(coming)
            progress = self._epochs.begin()
            epoch, position, finished = progress.start
            if not finished:
                draws.begin(epoch, position)
            steps = steps_from(draws, schedule, epoch, position)
            return Iteration(
                config=self._config,
                layout=self._layout,
                draws=draws,
                reader=reader,
                lender=self._lender,
                steps=Pass(steps, reader, self._layout, draws, epoch, self._skip),
                progress=progress,
                end=progress.start,
                is_one_ahead=bool(prefetch),
                lock=self._lock,
                is_latest=partial(self._is_latest, progress, number),
            )

    def _is_latest(self, progress: PassProgress, number: int) -> bool:
        return progress is self._epochs.latest and number == self._newest_started

    def _next(self, iteration: Iteration) -> list[FieldBatch]:
        self._check_open("pop")
        with self._lock:
            if not iteration.is_latest():
                raise InvalidArgument(_ENDED)
            return iteration.next()

    def _open_group(self) -> GroupHandle | None:
        """Take a handle on the group. A rank given to the loader or the group holds for both."""
        if not (group := self._config.group):
            return None
        from damacy.engine.sharing import group_handle

        if self._given_rank and group.rank is None and group.world_size is None:
            rank, world_size = self._given_rank
            group = dataclasses.replace(group, rank=rank, world_size=world_size)
            self._config = dataclasses.replace(self._config, group=group)
        elif group.rank is not None and group.world_size is not None:
            self._given_rank = self._given_rank or (group.rank, group.world_size)
        return group_handle(self._config)

    def _kept_results(self) -> KeptResults | None:
        folder, nbytes = self._config.disk_cache, self._config.disk_cache_bytes
        return KeptResults(os.fspath(folder), nbytes) if folder else None

    def _schedule(self) -> Schedule:
        """Find the rank, late: Lightning starts torch.distributed after the loaders are made."""
        config, (rank, world_size) = self._config, self._given_rank or find_rank()
        size, equal_steps = config.samples_per_batch, self._draws.equal_steps
        return Schedule(rank, world_size, size, config.drop_last, equal_steps, self._pad_last)

    def _open(self, what: str) -> Reader:
        """Return the reader. It is made on first use, when the program has chosen its GPU."""
        self._check_open(what)
        if self._reader is None or self._reader.closed:
            self._pid = os.getpid()
            with self._lock:
                if self._reader is None or self._reader.closed:
                    self._reader = self._new_reader()
            if self._closed:  # by another thread, meanwhile
                self._reader.close()
        return self._reader

    def _new_reader(self) -> Reader:
        if self._group:
            from damacy.engine.sharing import join

            join(self._group)
        config = self._config
        if config.device == "auto" and not outputs.can_use_gpu(self._output):
            config = dataclasses.replace(config, device="cpu")
            if self._output != "numpy" and gpu_count():
                log.warning(
                    'device="auto" uses the CPU, since %s cannot use the GPU; install a build'
                    " of it for this driver's CUDA version",
                    self._output,
                )
        reader = Reader(
            config, self._layout.nbytes, box_bytes=self._layout.box_bytes(self.batch_size)
        )
        try:
            reader.recorder.setup = reader.recorder.setup._replace(
                samples="iterable" if self._listed else "sampler"
            )
            self._lender = outputs.Lender(self._output, reader.device, reader.slots.count)
        except BaseException:  # else its threads would last as long as the traceback
            reader.close()
            raise
        return reader

    def _check_open(self, what: str) -> None:
        self._check_process(what)
        if self._closed:
            raise ShutdownError("the loader is closed", what)

    def _check_process(self, what: str) -> None:
        data = sys.modules.get("torch.utils.data")
        if (data and data.get_worker_info()) or self._pid not in (None, os.getpid()):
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
    size = checked_integer("world_size", world_size, 1, 2**31)
    return checked_integer("rank", rank or 0, 0, size - 1), size

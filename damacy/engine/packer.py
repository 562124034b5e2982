"""Packs fetched chunks into waves, and decides when one goes although it is not full.

A wave costs a GPU a few milliseconds however little it holds. So while the GPU has others to work
on, a wave stays open for more.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from damacy.agent.memory import Pool
from damacy.devices.interface import WAVES_AHEAD, Device
from damacy.engine.chunk_store import allocate
from damacy.engine.fetch import Fetched
from damacy.engine.host_stage import HostJob
from damacy.engine.wave import Wave
from damacy.plan.waves import WaveRules

_WAVES_FOR_A_BUSY_GPU = 2  # one is decoded while the next is uploaded
_MAX_TABLE_BYTES = 16 << 20  # of a wave: about 30,000 chunks
_NEARLY_FULL = 0.75  # the rest is not worth cutting a batch in two, which costs each stage a step
_PATIENCE_S = 0.05  # that an idle device may wait for reads which would fill a wave further


class Packer:
    """One thread adds chunks, and so calls `send` with each wave. Another notes their ends."""

    def __init__(self, device: Device) -> None:
        table_bytes = min(device.limits.input_bytes, _MAX_TABLE_BYTES)
        tables = allocate(device, WAVES_AHEAD * table_bytes, "max_gpu_memory_bytes")
        self.tables = Pool(tables, WAVES_AHEAD)
        self._limits = device.limits
        self._rules = WaveRules(table_bytes, lists_moves=device.label != "cpu")
        self._wave: Wave | None = None
        self._due_at = 0.0
        self._sent = self._ended = 0

    @property
    def has_open_wave(self) -> bool:
        return self._wave is not None

    @property
    def device_needs_work(self) -> bool:
        return not self._rules.lists_moves or self._sent - self._ended < _WAVES_FOR_A_BUSY_GPU

    def add(self, fetched: Fetched, on_host: HostJob | None, send: Callable[[Wave], None]) -> None:
        """Wait for these chunks and the host stage, and pack them. The last wave may stay open."""
        if not self.device_needs_work:
            self._due_at = time.monotonic() + _PATIENCE_S
        if self._wave and not fetched.lands_by(self._due_at):
            self.flush(send)
        fetched.wait()
        if on_host:
            if not on_host.has_ended():  # the device works meanwhile
                self.flush(send)
            on_host.wait()
        first = fetched.rows.start
        while first < fetched.rows.stop:
            if not self._wave:  # during the wait more chunks land, which fill it
                lease = self.tables.lease(self._rules.table_bytes)
                self._wave = Wave(lease, self._limits, self._rules)
                self._due_at = time.monotonic() + _PATIENCE_S
            first = self._wave.take(fetched, first)
            if first < fetched.rows.stop:
                self.flush(send)
        fetched.release()
        if (
            self._wave
            and self._wave.segments[-1].ends_batch
            and self._wave.fullness >= _NEARLY_FULL
        ):
            self.flush(send)

    def flush(self, send: Callable[[Wave], None]) -> None:
        """Send the open wave, if there is one."""
        wave, self._wave = self._wave, None
        if wave:
            self._sent += 1
            send(wave)

    def note_wave_ended(self) -> None:
        self._ended += 1

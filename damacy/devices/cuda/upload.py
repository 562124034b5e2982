"""Takes a wave's fetched bytes to the GPU, from wherever the chunk store has them."""

from __future__ import annotations

from damacy.agent.arrays import Ints2
from damacy.devices.cuda.compiled import list_gathers
from damacy.devices.cuda.driver import Stream
from damacy.devices.interface import StagedWave
from damacy.plan.waves import LONGEST_MOVE, MOVE_ON_GPU

_MAX_COPIES = 32  # each costs a call; but the copy engine takes nothing from the GPU's cores
_GATHER_GRID, _GATHER_THREADS = (20, 1), 256  # fills PCIe; more would slow the decoder


def gather_rows(wave: StagedWave) -> int:
    """Return the most rows that the kernel's table can have."""
    moved = wave.fetched_bytes - sum(len(voxels) for _, voxels in wave.unpinned)
    return sum(map(len, wave.moves)) + moved // LONGEST_MOVE


class WaveUpload:
    """A few moves are copies. Many are the rows of a kernel's `table`, which this fills."""

    def __init__(self, wave: StagedWave, pinned: Ints2, table: Ints2) -> None:
        moves = wave.moves
        self._copies: list[list[int]] = []
        if sum(map(len, moves)) <= _MAX_COPIES:
            listed = [move for some in moves for move in some.tolist()]
            if not any(move[MOVE_ON_GPU] for move in listed):
                self._copies, moves = listed, []
        self._rows = 0
        for some in moves:
            self._rows = list_gathers(some, pinned, table, self._rows)

    def queue(self, stream: Stream, kernel: int, table: int, target: int) -> None:
        """Queue them, once the `table` is on its way to the GPU. The wave starts at `target`."""
        for source, offset, nbytes, _ in self._copies:
            if nbytes:
                stream.upload(target + offset, source, nbytes)
        if self._rows:
            stream.launch(kernel, _GATHER_GRID, _GATHER_THREADS, table, self._rows, target)

"""Large tables, whose memory is used again.

`malloc` gives such blocks back to the kernel, which it does with the GIL held. Each plan then has
fresh pages cleared, which takes as long as the planning.
"""

import numpy as np
from cython import NULL, cast, cclass, cfunc, declare, final, no_gc, p_void, pointer, void
from cython.cimports.cpython.buffer import PyBuffer_FillInfo
from cython.cimports.damacy.agent.arrays import i64
from cython.cimports.libc.stdlib import free, malloc

_LEAST_LOG = declare(i64, 17)  # of a block's bytes; `malloc` keeps smaller ones itself
_MOST_SPARE_BYTES = declare(i64, 64 << 20)
# For each power of two, a list of blocks. Each starts with the address of the next.
_spare = declare(p_void[64])
_spare_bytes = declare(i64, 0)


@cfunc
def _free_spares() -> void:
    global _spare_bytes
    for log in range(64):
        while _spare[log]:
            block = _spare[log]
            _spare[log] = cast(pointer[p_void], block)[0]
            free(block)
    _spare_bytes = 0


@final
@no_gc
@cclass
class _Block:
    memory: p_void
    log: i64

    def __init__(self, log: i64):
        global _spare_bytes
        self.log, self.memory = log, _spare[log]
        if self.memory:
            _spare[log] = cast(pointer[p_void], self.memory)[0]
            _spare_bytes -= self._nbytes()
        else:
            self.memory = malloc(self._nbytes())
        if self.memory == NULL:
            raise MemoryError

    def __dealloc__(self):
        global _spare_bytes
        if not self.memory:
            return
        if _spare_bytes + self._nbytes() > _MOST_SPARE_BYTES:  # they may be of sizes now unused
            _free_spares()
        cast(pointer[p_void], self.memory)[0] = _spare[self.log]
        _spare[self.log] = self.memory
        _spare_bytes += self._nbytes()

    def __getbuffer__(self, view: pointer[Py_buffer], flags):  # noqa: F821
        PyBuffer_FillInfo(view, self, self.memory, self._nbytes(), False, flags)

    @cfunc
    def _nbytes(self) -> i64:
        return cast(i64, 1) << self.log


@cfunc
def recycled(count: i64, dtype):
    """As `np.empty`."""
    nbytes: i64 = count * dtype.itemsize
    if not 1 << _LEAST_LOG <= nbytes <= _MOST_SPARE_BYTES // 4:
        return np.empty(count, dtype)
    log: i64 = _LEAST_LOG
    while 1 << log < nbytes:
        log += 1
    return np.frombuffer(_Block(log), dtype, count)

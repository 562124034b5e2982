"""`Config.debug_sync`: one stage at a time on the GPU, so that a fault shows where it arises."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from damacy.devices.cuda import dead_context
from damacy.devices.cuda.driver import Context, call
from damacy.errors import NativeCudaError

_turn = threading.RLock()  # all pipelines take turns, since each waits for the whole context


class SynchronousContext(Context):
    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        with _turn:
            placing = (
                f"debug_sync: the context was dead before the {name} stage began, and damacy's"
                " earlier stages had ended well, so the fault is outside damacy."
            )
            try:
                with self:
                    call("cuCtxSynchronize", waits=True)
                    placing = (
                        f"debug_sync: the context died during the {name} stage, so the fault is in"
                        " that stage, or in a kernel that your program started meanwhile."
                    )
                    try:
                        yield
                    finally:  # also when nvCOMP has failed, which does not say why
                        call("cuCtxSynchronize", waits=True)
            except NativeCudaError:
                dead_context.place(placing)
                raise

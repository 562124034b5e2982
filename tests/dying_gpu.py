"""A CUDA driver whose context can die, around the emulated one."""

import threading

from emulator.driver import c_function

ILLEGAL_ADDRESS = 700
ALWAYS_WORK = ("cuInit", "cuGetErrorName", "cuDevice", "cuCtxGet", "cuThread")
CONTEXT_STACK = ("cuCtxPush", "cuCtxPop")


class DyingDriver:
    """Once `dead`, every call fails. `dies_after(name, arguments)` is asked at each call.

    With `only_for`, that thread is sure to be the first whose call fails.
    """

    def __init__(self, driver, stack_fails=False):
        self.dead = False
        self.only_for = None
        self.dies_after = lambda name, arguments: False
        self._driver = driver
        self._callbacks = {}
        self._spared = ALWAYS_WORK if stack_fails else ALWAYS_WORK + CONTEXT_STACK

    def __getitem__(self, name):
        return self._callbacks.setdefault(name, c_function(self, name))

    def __getattr__(self, name):
        real = getattr(self._driver, name)

        def call(*arguments):
            is_for_this_thread = self.only_for in (None, threading.current_thread())
            if self.dead and is_for_this_thread and not name.startswith(self._spared):
                if name.startswith("cuCtxPop") or "Free" in name or "Unregister" in name:
                    real(*arguments)  # the emulator is shared with later tests
                return ILLEGAL_ADDRESS
            status = real(*arguments)
            self.dead = self.dead or self.dies_after(name, arguments)
            return status

        return call

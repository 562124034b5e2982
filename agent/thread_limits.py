"""Whether the limits of the process (`ulimit -v`, `-d`, `-u`, a cgroup's) allow more threads."""

from __future__ import annotations

import ctypes
import math
import resource

# glibc reserves a stack for each thread, and a malloc arena for most.
STACK_BYTES, ARENA_BYTES = 8 << 20, 64 << 20
# Left by threads that only add speed. Native libraries abort when an allocation fails.
RESERVED_BYTES = 512 << 20
_COLUMNS_OF_STATM = {resource.RLIMIT_AS: 0, resource.RLIMIT_DATA: 5}


def spare_bytes() -> float:
    """How much more memory may be mapped; infinite if there is no limit."""
    spare = math.inf
    for kind, column in _COLUMNS_OF_STATM.items():
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            with open("/proc/self/statm") as file:
                used = int(file.read().split()[column]) * resource.getpagesize()
            spare = min(spare, limit - used)
    return spare


def has_room_for_threads(count: int) -> bool:
    fits = spare_bytes() >= RESERVED_BYTES + count * (STACK_BYTES + ARENA_BYTES)
    return fits and can_start_threads(count)


def can_start_threads(count: int) -> bool:
    """Starts that many and ends them, since a container does not show every limit on threads.

    They run no Python, so that a busy interpreter does not slow this down.
    """
    libc, semaphore = ctypes.PyDLL(None), (ctypes.c_long * 8)()
    libc.sem_init(semaphore, 0, 0)
    started: list[ctypes.c_ulong] = []
    try:
        while len(started) < count:
            thread = ctypes.c_ulong()
            if libc.pthread_create(ctypes.byref(thread), None, libc.sem_wait, semaphore):
                return False
            started.append(thread)
        return True
    finally:
        for _ in range(count):
            libc.sem_post(semaphore)
        for thread in started:
            libc.pthread_join(thread, None)

"""Starts, polls and checks the requests of one NIXL object client, without the GIL.

A request has one range. Of several, NIXL would report the first failure at once, and never tell
when the others have stopped writing. It reports a short body as a success, so marks are put where
the bytes should arrive.
"""

import cython
from cython import address as ref
from cython import (
    bint,
    cast,
    cclass,
    cfunc,
    declare,
    double,
    final,
    nogil,
    p_char,
    p_void,
    pointer,
    struct,
    void,
)
from cython.cimports.damacy.agent.arrays import (
    byte_at,
    bytes_at,
    call_c,
    call_c_int,
    fetch_and_add,
    i64,
    ints_at,
)
from cython.cimports.damacy.agent.backend import BLOB, LENGTH, OFFSET
from cython.cimports.damacy.agent.nixl.capi import IN_PROGRESS, READ
from cython.cimports.damacy.plugins.objects.tables import (
    CLIENT_REQUESTS,
    HEAD_BYTES,
    ObjectHandles,
    RowEvent,
)
from cython.cimports.damacy.plugins.system import (
    memmem,
    pthread_cond_signal,
    pthread_cond_wait,
    pthread_mutex_lock,
    pthread_mutex_unlock,
)
from cython.cimports.libc.string import memcmp, strlen
from cython.cimports.posix.time import CLOCK_MONOTONIC, clock_gettime, timespec
from cython.cimports.posix.unistd import usleep

if not cython.compiled:
    from .object_queue import ObjectQueue
    from .object_rows import claim_and_copy, end_row, is_claimed, object_range, reads_at

ObjectRequest = struct(
    job=i64,  # 0 for a free place
    row=i64,
    length=i64,
    buffer=i64,
    handle=i64,  # 0 until it has started, and after it has ended
    mark=i64,
    marks_left=i64,
    started_at=double,
    progress_at=double,
    marks_counted_at=double,
    seconds=double,  # that it took, if it succeeded
    is_slow=bint,
    is_given_up=bint,
    counts_as_in_flight=bint,
    has_ended=bint,
)
RowReport = struct(job_number=i64, row=i64, event=i64, status=i64)

_MARK_STRIDE = declare(i64, 1 << 16)
_POLLS_PER_REQUEST = declare(double, 16)
_SHORTEST_PAUSE_S = declare(double, 2e-4)
_LONGEST_PAUSE_S = declare(double, 2e-2)


@cfunc
@nogil
def _monotonic_s() -> double:
    now = declare(timespec)
    clock_gettime(CLOCK_MONOTONIC, ref(now))
    return now.tv_sec + now.tv_nsec * 1e-9


@final
@cclass
class ObjectPoller:
    """For one thread. It must outlive its requests."""

    queue: ObjectQueue
    nixl: ObjectHandles
    width: i64
    requests: ObjectRequest[25]
    reports: RowReport[25]  # one for a request in a turn
    n_reports: i64
    random: cython.uint
    is_retired: bint

    def __init__(self, queue: ObjectQueue, handles, width: i64, seed: cython.uint):
        self.queue, self.nixl, self.random = queue, handles._asdict(), seed
        self.width = min(width, CLIENT_REQUESTS)

    def retire(self):
        """It starts no more requests. Any thread may call this."""
        self.is_retired = True
        self.queue.wake_all()

    def serve(self):
        """Returns (job's number, row, RowEvent, NIXL's status) for some rows.

        That list is empty once it is retired, and NIXL has ended all its requests.
        """
        self.n_reports = 0
        with nogil:
            while True:
                pause = self._poll()
                if not self._exchange():
                    break
                self._start_new()
                if self.n_reports:
                    break
                usleep(cast(i64, pause * 1e6))
        return [
            (each.job_number, each.row, each.event, each.status)
            for each in self.reports[: self.n_reports]
        ]

    @cfunc
    @nogil
    def _poll(self) -> double:
        """Returns the pause until the next turn. NIXL has no call that waits."""
        now = _monotonic_s()
        youngest_s: double = _POLLS_PER_REQUEST * _LONGEST_PAUSE_S
        has_old_ones: bint = False
        for place in range(self.width):
            request = ref(self.requests[place])
            if not request.handle:
                continue
            status = call_c_int(self.nixl.get_xfer_status, self.nixl.agent, request.handle)
            if status == IN_PROGRESS:
                has_old_ones = True
                youngest_s = min(youngest_s, now - request.started_at)
                if not request.is_given_up:
                    self._watch(request, now)
                continue
            youngest_s = 0
            self._release(place)
            if request.is_given_up:
                continue
            if status:
                self._report(request, RowEvent.REFUSED, status)
            else:
                request.seconds = now - request.started_at
                self._land(request)
        awaited_s = max(self.queue.usual_s, youngest_s if has_old_ones else 0)
        return min(max(awaited_s / _POLLS_PER_REQUEST, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)

    @cfunc
    @nogil
    def _watch(self, request: pointer[ObjectRequest], now: double) -> void:
        """One that is given up keeps its buffer and its place, until NIXL gives up too."""
        age = now - request.started_at
        if now > request.marks_counted_at + self.queue.stall_s / 8:
            request.marks_counted_at = now
            left = _marks_left(request)
            if left != request.marks_left:
                request.marks_left, request.progress_at = left, now
        if is_claimed(request.job, request.row):
            request.is_given_up = True
        elif now > request.progress_at + self.queue.stall_s or age > self.queue.deadline_s:
            request.is_given_up = True
            self._report(request, RowEvent.REFUSED, IN_PROGRESS)
        elif age > self.queue.slow_s + self.queue.slow_s_per_byte * request.length:
            if not request.is_slow:
                self._report(request, RowEvent.SLOW, 0)
            request.is_slow = True

    @cfunc
    @nogil
    def _land(self, request: pointer[ObjectRequest]) -> void:
        """One whole range in 256 ends in its mark by chance."""
        job, row = request.job, request.row
        may_be_short: bint = byte_at(request.buffer + request.length - 1) == request.mark
        if may_be_short or _may_hold_start(request):
            self._report(request, RowEvent.DOUBTFUL, 0)
        elif claim_and_copy(job, row, request.buffer):
            bytes_at(reads_at(job).unconfirmed)[object_range(job, row)[BLOB]] = 1
            if end_row(job):
                self._report(request, RowEvent.WAS_LAST, 0)

    @cfunc
    @nogil
    def _exchange(self) -> bint:
        """Give back what has ended, and take new rows. False if there is nothing left to poll."""
        pthread_mutex_lock(ref(self.queue.mutex))
        busy: i64 = 0
        for place in range(self.width):
            if self.requests[place].job:
                self._account_for(ref(self.requests[place]))
                busy += self.requests[place].job != 0
        while True:
            for place in range(self.width):
                request = ref(self.requests[place])
                while not (request.job or self.is_retired) and self.queue.can_start():
                    request.job, request.row = self.queue.take_row()
                    if request.job:
                        self._prepare(request)
                        busy += 1
            if busy or self.n_reports or self.is_retired:
                break
            pthread_cond_wait(ref(self.queue.condition), ref(self.queue.mutex))
        more = self.queue.can_start()
        pthread_mutex_unlock(ref(self.queue.mutex))
        if more:  # each client wakes the next
            pthread_cond_signal(ref(self.queue.condition))
        return busy != 0

    @cfunc
    @nogil
    def _account_for(self, request: pointer[ObjectRequest]) -> void:
        if request.counts_as_in_flight and (request.has_ended or request.is_given_up):
            request.counts_as_in_flight = False
            self.queue.in_flight -= 1
            self.queue.bytes_in_flight -= request.length
            self.queue.given_up += 1
        if request.has_ended:
            self.queue.given_up -= 1
            if request.seconds:
                self.queue.count_success(request.length, request.seconds)
            if request.buffer:
                self.queue.return_buffer(request.buffer, request.length)
            fetch_and_add(ref(reads_at(request.job).holders), -1)
            request.job = 0

    @cfunc
    @nogil
    def _prepare(self, request: pointer[ObjectRequest]) -> void:
        request.length = object_range(request.job, request.row)[LENGTH]
        request.buffer = self.queue.take_buffer(request.length)
        request.is_slow = request.is_given_up = request.has_ended = False
        request.counts_as_in_flight = True
        request.seconds = 0

    @cfunc
    @nogil
    def _start_new(self) -> void:
        """Stops short of more reports than fit; the rest start in the next turn."""
        for place in range(self.width):
            request = ref(self.requests[place])
            if not request.job or request.handle or self.n_reports == self.width:
                continue
            if not request.buffer:
                request.has_ended = True
                self._report(request, RowEvent.DOUBTFUL, 0)
                continue
            self.random = self.random * 1664525 + 1013904223
            request.mark = 1 + (self.random >> 16) % 254  # much data ends in 0 or 255
            _put_marks(request)
            request.started_at = request.progress_at = request.marks_counted_at = _monotonic_s()
            status = self._post(place)
            if status < 0:
                self._release(place)
                self._report(request, RowEvent.REFUSED, status)

    @cfunc
    @nogil
    def _post(self, place: i64) -> i64:
        nixl, request = ref(self.nixl), ref(self.requests[place])
        status = self._change_registration(nixl.register_mem, place)
        if status:
            return status
        offset = object_range(request.job, request.row)[OFFSET]
        call_c(nixl.xfer_dlist_clear, nixl.local)
        call_c(nixl.xfer_dlist_clear, nixl.remote)
        call_c(nixl.xfer_dlist_add_desc, nixl.local, request.buffer, request.length, 0)
        call_c(nixl.xfer_dlist_add_desc, nixl.remote, offset, request.length, place)
        answer = cast(i64, ref(request.handle))
        status = call_c_int(
            nixl.create_xfer_req, nixl.agent, READ, nixl.local, nixl.remote, nixl.name, answer, 0
        )
        if status:
            request.handle = 0
            return status
        return call_c_int(nixl.post_xfer_req, nixl.agent, request.handle, 0)

    @cfunc
    @nogil
    def _release(self, place: i64) -> void:
        """Only once it has ended: this cancels nothing."""
        nixl, request = ref(self.nixl), ref(self.requests[place])
        if request.handle:
            call_c(nixl.release_xfer_req, nixl.agent, request.handle)
            call_c(nixl.destroy_xfer_req, request.handle)
        self._change_registration(nixl.deregister_mem, place)
        request.handle, request.has_ended = 0, True

    @cfunc
    @nogil
    def _change_registration(self, function: i64, place: i64) -> i64:
        """Of a request's buffer and key. The key's number is the place, so no two share one."""
        nixl, request = ref(self.nixl), ref(self.requests[place])
        blob = object_range(request.job, request.row)[BLOB]
        key = ints_at(reads_at(request.job).keys)[blob]
        call_c(nixl.reg_dlist_clear, nixl.buffers)
        call_c(nixl.reg_dlist_clear, nixl.objects)
        call_c(nixl.reg_dlist_add_desc, nixl.buffers, request.buffer, request.length, 0, 0, 0)
        key_bytes: i64 = strlen(cast(p_char, key))
        call_c(nixl.reg_dlist_add_desc, nixl.objects, 0, 0, place, key, key_bytes)
        of_buffer = call_c_int(function, nixl.agent, nixl.buffers, 0)
        of_key = call_c_int(function, nixl.agent, nixl.objects, 0)
        return of_buffer or of_key

    @cfunc
    @nogil
    def _report(self, request: pointer[ObjectRequest], event: i64, status: i64) -> void:
        number = reads_at(request.job).number
        self.reports[self.n_reports] = RowReport(number, request.row, event, status)
        self.n_reports += 1


@cfunc
@nogil
def _put_marks(request: pointer[ObjectRequest]) -> void:
    request.marks_left = (request.length - 1) // _MARK_STRIDE + 1
    for number in range(request.marks_left):
        bytes_at(request.buffer)[request.length - 1 - number * _MARK_STRIDE] = request.mark


@cfunc
@nogil
def _marks_left(request: pointer[ObjectRequest]) -> i64:
    left: i64 = 0
    for number in range((request.length - 1) // _MARK_STRIDE + 1):
        left += byte_at(request.buffer + request.length - 1 - number * _MARK_STRIDE) == request.mark
    return left


@cfunc
@nogil
def _may_hold_start(request: pointer[ObjectRequest]) -> bint:
    """Whether the object's first bytes lie where they should not.

    A server that ignores Range sends those. They may turn up anywhere in a range, since the client
    resumes a cut body with a new request.
    """
    heads = reads_at(request.job).heads
    if not heads:
        return False
    span, body, length = object_range(request.job, request.row), request.buffer, request.length
    if span[OFFSET]:
        head = heads + span[BLOB] * (1 + HEAD_BYTES)
        return _find_start(head + 1, byte_at(head), body, length, 0) < length
    first_bytes: i64 = min(length, HEAD_BYTES)
    sure_bytes = _find_start(body, first_bytes, body, first_bytes, 1)  # it may have started again
    return _find_start(body, sure_bytes, body, length, 1) < length


@cfunc
@nogil
def _find_start(head: i64, head_bytes: i64, body: i64, length: i64, first: i64) -> i64:
    """Where `head` lies in `body`, perhaps cut short by its end; else `length`."""
    found = memmem(cast(p_void, body + first), length - first, cast(p_void, head), head_bytes)
    if found:
        return cast(i64, found) - body
    for at in range(max(first, length - head_bytes), length):
        if memcmp(cast(p_void, head), cast(p_void, body + at), length - at) == 0:
            return at
    return length

"""As much of an event loop, and of a future, as obstore's asynchronous calls use.

obstore ends a call on a thread of its own, with a new Python thread state. A Python function
there would map and unmap a stack each time, and asyncio would also write to a socket: together,
a third of a request's processor time. Here a body is copied to its row on that thread, and the
call is put in a queue.
"""

import cython
from cython import bint, cclass, declare, final
from cython.cimports.damacy.agent.arrays import i64

if not cython.compiled:
    from .object_rows import land_row


@final
@cclass
class ObstoreCall:
    request = declare(object, visibility="readonly")
    value = declare(object, visibility="readonly")
    error = declare(object, visibility="readonly")
    has_landed = declare(bint, visibility="readonly")
    on_end: object
    on_cancel: object
    is_cancelling: bint
    job: i64
    row: i64

    def cancel(self):
        """It still ends, with an error unless it was just about to."""
        if self.on_cancel is not None:
            on_cancel, self.on_cancel = self.on_cancel, None
            self.is_cancelling = True
            on_cancel(self)
            self.is_cancelling = False

    def cancelled(self):
        """Only `cancel`'s callback hears so: obstore would not end a cancelled call."""
        was_cancelling, self.is_cancelling = self.is_cancelling, False
        return was_cancelling

    def add_done_callback(self, callback):
        self.on_cancel = callback

    def set_result(self, value):
        self.value, self.on_cancel = value, None
        if self.job:
            self.has_landed = land_row(self.job, self.row, value)
        self.on_end(self)

    def set_exception(self, error):
        self.error, self.on_cancel = error, None
        self.on_end(self)


@final
@cclass
class ObstoreLoop:
    """For the thread on which it is the running loop. `on_end` gets each call, on any thread."""

    on_end: object
    next_call: ObstoreCall

    def __init__(self, on_end):
        self.on_end = on_end

    def expect(self, request, job: i64 = 0, row: i64 = 0):
        """The next call is for `request`. With a job, it gives the bytes of that row."""
        call: ObstoreCall = ObstoreCall()
        call.request, call.on_end, call.job, call.row = request, self.on_end, job, row
        self.next_call = call

    def create_future(self):
        call, self.next_call = self.next_call, None
        return call

    def call_soon_threadsafe(self, callback, *arguments, context=None):
        callback(*arguments)

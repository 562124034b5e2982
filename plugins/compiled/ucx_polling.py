"""The loops of a `NixlLink`. It polls without the GIL, and ever more slowly."""

from cython import NULL, bint, cast, cclass, declare, final, nogil
from cython import address as ref
from cython.cimports.damacy.agent.arrays import Ints, Ints2, call_c, call_c_int, i64, new_ints, u64
from cython.cimports.damacy.agent.nixl.capi import IN_PROGRESS
from cython.cimports.damacy.plugins.cluster.ucx import HANDLE, NEW, STATUS, LinkCalls
from cython.cimports.damacy.plugins.system import POLLIN, eventfd_read, eventfd_write, pollfd, ppoll
from cython.cimports.posix.time import timespec

_SHORTEST_PAUSE_NS = declare(i64, 50_000)
_LONGEST_PAUSE_NS = declare(i64, 8_000_000)


@final
@cclass
class LinkPoller:
    """`reads` has a row for each read that may be in flight. `bell` is an eventfd."""

    nixl: LinkCalls
    reads: Ints2
    bell: i64
    pause: timespec

    def __init__(self, calls, reads: Ints2, bell: i64):
        self.nixl, self.reads, self.bell = calls._asdict(), reads, bell

    def describe(self, spans: Ints2, base: i64):
        """Fills the lists of descriptors. Returns a free row of `reads`."""
        nixl = ref(self.nixl)
        call_c(nixl.xfer_dlist_clear, nixl.local)
        call_c(nixl.xfer_dlist_clear, nixl.remote)
        for row in range(len(spans)):
            call_c(nixl.xfer_dlist_add_desc, nixl.local, base + spans[row, 2], spans[row, 1], 0)
            call_c(nixl.xfer_dlist_add_desc, nixl.remote, spans[row, 0], spans[row, 1], 0)
        for row in range(len(self.reads)):
            if not self.reads[row, HANDLE]:
                return row
        raise AssertionError("the caller keeps to MAX_READS")

    def poll(self, timeout_ns: i64):
        """Until something happens. Returns the rows of the reads that have ended."""
        nixl = ref(self.nixl)
        ended: Ints = new_ints(len(self.reads))
        count: i64 = 0
        senders: i64 = 0
        waited: i64 = 0
        rings: u64 = 0
        rung: bint = False
        bell = pollfd(self.bell, POLLIN, 0)
        with nogil:
            while True:
                for row in range(len(self.reads)):
                    read = ref(self.reads[row, 0])
                    if not read[HANDLE]:
                        continue
                    ask = nixl.post_xfer_req if read[STATUS] == NEW else nixl.get_xfer_status
                    read[STATUS] = call_c_int(ask, nixl.agent, read[HANDLE], 0)
                    if read[STATUS] != IN_PROGRESS:
                        ended[count] = row
                        count += 1
                call_c(nixl.get_notifs, nixl.agent, nixl.notifications, 0)
                call_c(nixl.notif_map_size, nixl.notifications, cast(i64, ref(senders)))
                if count or senders or rung:
                    self.pause.tv_nsec = _SHORTEST_PAUSE_NS
                    break
                if waited >= timeout_ns:
                    break
                longer: i64 = self.pause.tv_nsec + self.pause.tv_nsec // 8
                self.pause.tv_nsec = min(max(longer, _SHORTEST_PAUSE_NS), _LONGEST_PAUSE_NS)
                rung = ppoll(ref(bell), 1, ref(self.pause), NULL) > 0
                waited += self.pause.tv_nsec
            eventfd_read(self.bell, ref(rings))
        return ended.base[:count]

    def ring(self):
        """Ends a `poll`. Unlike `os.eventfd_write`, it keeps the GIL."""
        eventfd_write(self.bell, 1)

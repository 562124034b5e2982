"""cuFile reads a file only if udev has a record of its disk, and most containers have none."""

import ctypes
import os

from damacy.cli.doctor.gpu import UDEV
from damacy.cli.doctor.machine import filesystem_of

CLONE_NEWNS = 0x20000
MS_REC, MS_SLAVE = 0x4000, 0x80000


def record_of(path):
    disk = os.stat(path).st_dev
    return UDEV / f"b{os.major(disk)}:{os.minor(disk)}"


def make_record(path):
    """Only this thread sees it, and the threads and processes that it starts. Raises OSError."""
    libc = ctypes.CDLL(None, use_errno=True)

    def check(status):
        if status:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    check(libc.unshare(CLONE_NEWNS))
    check(libc.mount(None, b"/", None, ctypes.c_ulong(MS_REC | MS_SLAVE), None))
    UDEV.parent.mkdir(exist_ok=True)
    check(libc.mount(b"tmpfs", bytes(UDEV.parent), b"tmpfs", ctypes.c_ulong(0), None))
    UDEV.mkdir()
    kind = filesystem_of(path).split()[0]
    lines = "E:ID_FS_USAGE=filesystem", f"E:ID_FS_TYPE={kind}", "E:ID_FS_UUID=0", ""
    record_of(path).write_text("\n".join(lines))

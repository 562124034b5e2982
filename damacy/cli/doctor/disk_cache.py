"""Whether a folder can hold the disk cache, and is a good place for it."""

from __future__ import annotations

import shutil
from collections.abc import Iterator

from damacy.agent import AgentError
from damacy.agent.checksums import crc32
from damacy.cli.doctor.check import Case, Check, Severity, failure
from damacy.cli.doctor.machine import filesystem_of
from damacy.cli.terminal import bytes_text
from damacy.plugins.disk.folder import CacheFolder
from damacy.plugins.disk.space import default_bytes

NAME = "disk cache"
_LITTLE_BYTES = 1 << 30
_IN_MEMORY = "tmpfs", "ramfs"
_ON_A_NETWORK = "nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "9p", "fuse."
_LOCAL_DRIVE = "give a folder on a local drive"


def folder(case: Case) -> Iterator[Check]:
    if not case.disk_cache:
        yield Check(NAME, Severity.UNUSED, "no folder was given", "add --disk-cache PATH")
        return
    own = CacheFolder(case.disk_cache)
    try:
        crc32()
        own.create()
        with own.locked():
            own.now()
        held, most = sum(each.nbytes for each in own.sizes()), default_bytes(own)
        free = shutil.disk_usage(own.path).free
    except TimeoutError as error:
        yield Check(NAME, Severity.WARNING, str(error), "resume or end that process")
        return
    except (AgentError, OSError) as error:
        yield failure(NAME, error, "give a folder that you may write to, on a local drive")
        return
    where = filesystem_of(own.path)
    if where.startswith(_IN_MEMORY):
        detail = f"{where} is memory, of which it may take {bytes_text(most)}"
        yield Check(NAME, Severity.WARNING, detail, f"{_LOCAL_DRIVE}, or set disk_cache_bytes")
    elif where.startswith(_ON_A_NETWORK):
        detail = f"{where} may be remote, and all its nodes would write one at a time"
        yield Check(NAME, Severity.WARNING, detail, _LOCAL_DRIVE)
    elif free < _LITTLE_BYTES:
        detail = f"{where} has only {bytes_text(free)} free"
        yield Check(NAME, Severity.WARNING, detail, "make room, or give another drive")
    else:
        detail = f"{bytes_text(held)} on {where}, and by default up to {bytes_text(most)}"
        yield Check(NAME, Severity.OK, detail)

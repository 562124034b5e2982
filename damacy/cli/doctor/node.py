"""What the ranks of a node divide, and whether they can share one cache."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack

from damacy.agent import AgentError
from damacy.agent.fair_share import core_share, memory_share, ranks_on_node
from damacy.cli.doctor.check import Case, Check, Severity
from damacy.cli.doctor.transfer import has_group
from damacy.cli.terminal import bytes_text, counted

_TRIAL_BYTES = 1 << 16


def fair_share(case: Case) -> Iterator[Check]:
    share = f"{counted(core_share(), 'core')} and {bytes_text(memory_share())}"
    if ranks := ranks_on_node():
        yield Check("fair share", Severity.OK, f"{share}, for each of {counted(ranks, 'rank')}")
    elif os.environ.get("WORLD_SIZE", "1").strip() == "1":
        yield Check("fair share", Severity.OK, f"{share}, for the only rank")
    else:
        detail = f"{share} for each rank, since nothing says how many are on this node"
        yield Check("fair share", Severity.WARNING, detail, "set LOCAL_WORLD_SIZE")


def shared_cache(case: Case) -> Iterator[Check]:
    try:
        _meet_and_share()
    except (AgentError, OSError) as error:
        level = Severity.FAILED if has_group(case) else Severity.WARNING
        fix = "mount /proc, and let the sandbox allow memfd_create, Unix sockets and OFD locks"
        yield Check("node cache", level, f"ranks cannot share memory: {error}", fix)
    else:
        yield Check("node cache", Severity.OK, "ranks can share memory, whatever /dev/shm holds")


def _meet_and_share() -> None:
    """As two ranks would, but both in this process."""
    from damacy.agent.group.node.mapping import map_shared
    from damacy.agent.group.node.ranks import NodeRanks
    from damacy.agent.group.settings import GroupSettings

    name = f"doctor-{secrets.token_hex(8)}"
    with ExitStack() as stack:
        ranks = []
        for rank in range(2):
            settings = GroupSettings(name=name, rank=rank, world_size=2, join_timeout_s=5)
            ranks.append(NodeRanks(settings, _TRIAL_BYTES, lambda: True))
            stack.callback(lambda each: each.close(time.monotonic() + 1), ranks[-1])
        _, nbytes = ranks[0].table.settle(ranks[0].await_all(lambda: True))
        first, second = (map_shared(each.files.chunks, nbytes).bytes(0, 1) for each in ranks)
        first[0] = 1
        if not second[0]:
            raise AgentError("what one writes, the other does not see")

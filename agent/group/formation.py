"""What a process remembers of a group that it was in, for when it joins that again.

It does not wait for all ranks then: a faster one may have come and gone.
"""

from __future__ import annotations

from typing import NamedTuple

from damacy.agent.group.settings import GroupSettings


class Formation(NamedTuple):
    settings: GroupSettings
    parts: dict[int, int]  # the cache bytes of each rank of this node
    exporters: set[int]  # ranks

    @property
    def excused(self) -> set[int]:
        """The ranks that nobody needs in order to read."""
        return set(range(self.settings.world_size)) - self.exporters - {self.settings.rank}

    def expected_parts(self, own_bytes: int) -> dict[int, int]:
        """If this rank gives another part now, the others run the same program and will too."""
        is_same = own_bytes == self.parts[self.settings.rank]
        return self.parts if is_same else dict.fromkeys(self.parts, own_bytes)

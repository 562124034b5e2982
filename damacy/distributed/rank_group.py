"""The settings of a group of ranks."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any
from urllib.parse import urlsplit

from damacy.agent import AgentError
from damacy.agent.arguments import checked_integer, is_positive, set_fields
from damacy.agent.fair_share import ranks_on_node
from damacy.agent.group.settings import MAX_WORLD_SIZE, TRANSPORTS, GroupError, GroupSettings
from damacy.agent.uris import normalize, with_scheme
from damacy.distributed.ranks import find_rank

Location = str | os.PathLike[str]

SET_ENDPOINTS = "set NIXL_ETCD_ENDPOINTS, as in http://host:2379, or give endpoints"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_MAX_ENTRIES = 256  # of `data` and of `exports`, which every rank gets to see
_TIMES = "join_timeout_s", "peer_timeout_s", "lease_s", "linger_s"


@dataclass(frozen=True)
class RankGroup:
    """Makes the host caches of all ranks with this name one cache. See docs/distributed.md.

    Args:
        name: 1 to 128 letters, digits, ".", "_" or "-".
        rank, world_size: Default: from torch.distributed or the launcher's variables.
        endpoints: etcd's URLs, as a list or with commas. Default: NIXL_ETCD_ENDPOINTS. A group
            whose ranks are all on one node needs none.
        job: Keeps jobs with one name apart. Default: SLURM_JOB_ID, else torchrun's run id.
        data: Folders or URIs whose arrays peers may ask for. A Loader needs none.
        exports: Folders that only this node has, by name; others read `node://<name>/<path>`.
        transport: The NIXL backend between nodes: "UCX" (the default) or "LIBFABRIC".
        join_timeout_s: For etcd to answer, and for all ranks to come. Default: 300.
        peer_timeout_s: A peer that is silent for so long is passed over. Default: 2.
        lease_s: A dead rank's entry lasts so long. Default: 10.
        linger_s: A finished rank keeps up exports that nobody reads for so long. Default: 60.

    Raises:
        ValueError: A value is not allowed.
    """

    name: str
    rank: int | None = None
    world_size: int | None = None
    endpoints: str | Sequence[str] | None = None
    _: KW_ONLY
    job: str | None = None
    data: Location | Sequence[Location] = ()
    exports: Mapping[str, Location] = field(default_factory=dict, hash=False)
    transport: str = GroupSettings.transport
    join_timeout_s: float = GroupSettings.join_timeout_s
    peer_timeout_s: float = GroupSettings.peer_timeout_s
    lease_s: float = float(GroupSettings.lease_s)
    linger_s: float = GroupSettings.linger_s

    def __post_init__(self) -> None:
        check_name("the group's name", self.name)
        checked: dict[str, Any] = {
            "endpoints": None if self.endpoints is None else parse_endpoints(self.endpoints),
            "job": None if self.job is None else str(self.job),
            "data": _data(self.data),
            "exports": _exports(self.exports),
            "transport": str(self.transport).upper(),
            **_place(self.rank, self.world_size),
        }
        if checked["transport"] not in TRANSPORTS:
            raise ValueError(f'transport must be "UCX" or "LIBFABRIC", not {self.transport!r}')
        for name in _TIMES:
            value = getattr(self, name)
            if not (is_positive(value) and value < 1e7):
                raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")
            checked[name] = float(value)
        set_fields(self, **checked)


def settings_of(group: RankGroup) -> GroupSettings:
    """Asked late, since a launcher may set its variables after the script has made its loaders."""
    rank, world_size = group.rank, group.world_size
    if rank is None or world_size is None:
        found = find_rank()
        rank, world_size = found[0] if rank is None else rank, world_size or found[1]
    if not rank < world_size <= MAX_WORLD_SIZE:
        raise GroupError(
            f"there is no rank {rank} in a group of {world_size}; give RankGroup both rank and"
            " world_size, or neither"
        )
    exports = {name: os.fspath(folder) for name, folder in group.exports.items()}
    for name, folder in exports.items():
        if not os.path.isdir(folder):
            raise GroupError(f"cannot export {folder} as {name!r}: it is no folder on this node")
    endpoints = find_endpoints(group.endpoints)
    if not endpoints and exports:
        raise GroupError(f"a group with exports needs etcd: {SET_ENDPOINTS}")
    if not endpoints and world_size > (ranks_on_node() or 1):
        raise GroupError(
            f"a group on several nodes needs etcd: {SET_ENDPOINTS}. If all {world_size} ranks are"
            f" on this one, set LOCAL_WORLD_SIZE={world_size}"
        )
    return GroupSettings(
        name=group.name,
        job=_job() if group.job is None else group.job,
        rank=rank,
        world_size=world_size,
        endpoints=endpoints,
        namespace=find_namespace(),
        data=_data(group.data),
        exports=exports,
        transport=group.transport,
        join_timeout_s=group.join_timeout_s,
        peer_timeout_s=group.peer_timeout_s,
        lease_s=math.ceil(group.lease_s),
        linger_s=group.linger_s,
    )


def find_namespace() -> str:
    return os.environ.get("NIXL_ETCD_NAMESPACE", "").strip() or GroupSettings.namespace


def find_endpoints(given: str | Sequence[str] | None) -> tuple[str, ...]:
    given = given or os.environ.get("NIXL_ETCD_ENDPOINTS", "").strip()
    try:
        return parse_endpoints(given) if given else ()
    except ValueError as error:
        raise GroupError(str(error)) from None


def parse_endpoints(given: object) -> tuple[str, ...]:
    """A list, or text with commas. No message quotes one, since it may hold a password."""
    texts: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("etcd's endpoints must be a string, or a list of strings")
    endpoints = tuple(re.findall(r"[^\s,;]+", " ".join(texts)))
    if any("@" in endpoint for endpoint in endpoints):
        raise ValueError("an endpoint of etcd has a user in it; set ETCDCTL_USER in its place")
    if not endpoints or not all(map(_is_endpoint, endpoints)):
        raise ValueError("each of etcd's endpoints must be written as http://host:2379 is")
    return endpoints


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"{what} must be 1 to 128 letters, digits, '.', '_' or '-', not {name!r}")


def _is_endpoint(text: str) -> bool:
    try:
        url = urlsplit(with_scheme(text, "http"))
        is_bare = url.path in ("", "/") and not url.query and not url.fragment
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and is_bare
    except ValueError:
        return False


def _job() -> str:
    """torchrun's run id is "none" unless it is given one."""
    ids = (os.environ.get(name, "").strip() for name in ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"))
    return next((each for each in ids if each not in ("", "none")), "")


def _place(rank: Any, world_size: Any) -> dict[str, int]:
    place = {}
    if rank is not None:
        place["rank"] = checked_integer("rank", rank, 0, MAX_WORLD_SIZE)
    if world_size is not None:
        place["world_size"] = checked_integer("world_size", world_size, 1, MAX_WORLD_SIZE)
    if len(place) == 2 and rank >= world_size:
        raise ValueError(f"rank must be less than world_size={world_size}, not {rank}")
    return place


def _location(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} takes paths and URIs, not {type(value).__name__}")
    try:
        return normalize(value)
    except AgentError as error:
        raise ValueError(f"{name}: {error}") from None


def _data(given: object) -> tuple[str, ...]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if len(listed) > _MAX_ENTRIES:
        raise ValueError(f"data takes up to {_MAX_ENTRIES} entries; name the folders above them")
    return tuple(_location("data", each) for each in listed)


def _exports(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping) or len(given) > _MAX_ENTRIES:
        raise ValueError(
            f'exports must name up to {_MAX_ENTRIES} folders, as in {{"node0": "/nvme/data"}}'
        )
    folders = {name: _location("exports", folder) for name, folder in given.items()}
    for name, folder in folders.items():
        check_name("the name of an export", name)
        if not folder.startswith("/"):
            raise ValueError(f"only a folder can be exported, and not {folder}")
    return folders

"""Defaults follow the cgroup's limits, and the ranks on the node."""

import os

import pytest
from pipeline_helpers import CPU, pipeline_for

import damacy
from damacy.agent import fair_share
from damacy.agent.fair_share import core_share, memory_share, ranks_on_node
from damacy.agent.workers import Workers

GiB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One of 64 cores. Takes the lines of /proc/self/cgroup, and the files of its cgroups."""
    for name in list(os.environ):
        if "LOCAL" in name or name.startswith("SLURM_"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(fair_share, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(fair_share, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)

    def machine(own="0::/", files=None, affinity=64, **variables):
        for name, content in {"own": own, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(affinity)))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return machine


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({}, None),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": " 4"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3,1", "SLURM_NODEID": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3,1", "SLURM_NODEID": "2"}, 3),
        ({"SLURM_TASKS_PER_NODE": "8"}, None),  # a batch script is one process
        ({"LOCAL_WORLD_SIZE": "-1", "MPI_LOCALNRANKS": "0"}, None),
    ],
)
def test_launcher_says_how_many_ranks_share_the_node(machine, variables, ranks):
    machine(**variables)
    assert ranks_on_node() == ranks


def test_ranks_divide_the_cores_unless_each_is_bound_to_its_own(machine):
    machine()
    assert (core_share(), core_share(frozenset(range(32)))) == (64, 32)
    machine(LOCAL_WORLD_SIZE="8")
    assert core_share() == core_share(frozenset(range(32))) == 8
    machine(affinity=6)
    assert core_share() == 6
    machine("0::/job/step", {"job/cpuset.cpus.effective": "0-7,32-38,63"}, affinity=16)
    assert core_share() == 2


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/cpu.max": "650000 100000",
                "pod/box/cpu.max": "max 100000",
                "pod/memory.max": GiB,
                "pod/box/memory.max": "max",
            },
        ),
        (  # Docker with version 1, which mounts the container's own cgroup at the root
            "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n0::/",
            {
                "cpu/cpu.cfs_quota_us": 650000,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": GiB,
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_ranks_divide_what_the_cgroup_allows(machine, own, files):
    machine(own, files)
    assert (damacy.max_concurrency(), core_share(), memory_share()) == (7, 7, GiB)
    machine(own, LOCAL_WORLD_SIZE="8")
    assert (damacy.max_concurrency(), core_share(), memory_share()) == (7, 1, GiB // 8)


def test_each_of_many_ranks_starts_threads_for_its_share_alone(machine, monkeypatch):
    sizes, start = [], Workers.__init__

    def note_size(self, name, count, *cpus):
        sizes.append(count)
        start(self, name, count, *cpus)

    monkeypatch.setattr(Workers, "__init__", note_size)
    machine(affinity=61, LOCAL_WORLD_SIZE="10")
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cpus: None)
    pipeline_for(CPU, (8, 8), 4).close()
    assert 7 in sizes
    assert max(sizes) < 61

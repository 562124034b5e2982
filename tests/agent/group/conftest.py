import itertools
import os
import socket
import subprocess
from pathlib import Path

import pytest
from pipeline_helpers import volume, write
from ranks import CHUNK, Rank, eventually, join, members
from stores import program

from damacy.cli.group.etcd_server import etcd_command, free_ports, without_etcd_settings

_names = itertools.count()


class EtcdServer:
    def __init__(self, folder, *options, scheme="http"):
        self.folder = folder
        self.port, peer_port = free_ports(2)
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self._command = [*etcd_command(program("etcd", "conda/bin"), self.url, peer_port), *options]
        self.start()

    def start(self):
        with (self.folder / "etcd.log").open("ab") as log:
            variables = without_etcd_settings()
            self.process = subprocess.Popen(
                self._command, cwd=self.folder, env=variables, stderr=log
            )
        eventually(self._listens)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ctl(self, *arguments):
        command = [program("etcdctl", "conda/bin"), f"--endpoints={self.url}", *arguments]
        finished = subprocess.run(command, capture_output=True, errors="replace")
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    def _listens(self):
        assert self.process.poll() is None, (self.folder / "etcd.log").read_text()
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    server = EtcdServer(tmp_path_factory.mktemp("etcd"))
    yield server
    server.kill()


@pytest.fixture
def own_etcd(tmp_path_factory):
    """Starts one that the test may harm."""
    servers = []

    def start(*options, **keywords):
        servers.append(EtcdServer(tmp_path_factory.mktemp("etcd"), *options, **keywords))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("NIXL_ETCD", "ETCD", "UCX_", "SLURM_", "TORCHELASTIC_", "AWS_")):
            monkeypatch.delenv(name)
    for name in "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def name():
    return f"g{os.getpid()}-{next(_names)}"  # groups without etcd meet machine-wide


@pytest.fixture
def start_rank():
    started = []

    def start_rank(**variables):
        started.append(Rank(**variables))
        return started[-1]

    yield start_rank
    for rank in started:
        rank.kill()


@pytest.fixture
def spawn(etcd, start_rank, monkeypatch):
    """Starts a rank that has etcd."""
    monkeypatch.setenv("NIXL_ETCD_ENDPOINTS", etcd.url)
    return start_rank


@pytest.fixture
def form(spawn, name):
    """A group in which all know each other. `each` has more arguments for each rank."""

    def form(count, each=None, variables=None, **arguments):
        listed = variables if isinstance(variables, list) else [variables or {}] * count
        ranks = [spawn(**its_own) for its_own in listed]
        for number, rank in enumerate(ranks):
            rank.start(join, name, number, count, **arguments | (each[number] if each else {}))
        for rank in ranks:
            rank.result()
        eventually(lambda: all(len(rank(members)) == count for rank in ranks))
        return ranks

    return form


@pytest.fixture(scope="session")
def array(tmp_path_factory):
    """The path and the values of 64 chunks in 4 shards."""
    path = Path(tmp_path_factory.mktemp("data"), "a.zarr")
    return str(path), write(path, volume((512, 512)), CHUNK, shards=(256, 256))

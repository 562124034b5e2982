"""etcd on loopback, for a group on one machine."""

from __future__ import annotations

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from damacy.cli.server_process import running
from damacy.cli.terminal import CommandError

_INSTALLED_BY_MAKE = Path(__file__).parents[3] / ".servers/conda/bin"


def installed_server(name: str) -> str | None:
    return shutil.which(name, path=_INSTALLED_BY_MAKE) or shutil.which(name)


def find_server(name: str) -> str:
    if found := installed_server(name):
        return found
    raise CommandError(f"{name} is not installed; run `make servers`, or put it on PATH")


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def etcd_command(program: str, url: str, peer_port: int) -> list[str]:
    """It keeps its data in the working directory, and elects itself sooner than by default."""
    peer = f"http://127.0.0.1:{peer_port}"
    options = f"""--data-dir=etcd --listen-client-urls={url} --advertise-client-urls={url}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}
        --initial-cluster=default={peer} --heartbeat-interval=50 --election-timeout=250"""
    return [program, *options.split()]


def without_etcd_settings() -> dict[str, str]:
    """Those of the user are for another etcd."""
    return {name: value for name, value in os.environ.items() if not name.startswith("ETCD")}


@contextmanager
def local_etcd(program: str, folder: Path) -> Iterator[str]:
    """Yields its endpoint."""
    port, peer_port = free_ports(2)
    url = f"http://127.0.0.1:{port}"

    def connect() -> None:
        socket.create_connection(("127.0.0.1", port)).close()

    with running(etcd_command(program, url, peer_port), folder, connect, without_etcd_settings()):
        yield url

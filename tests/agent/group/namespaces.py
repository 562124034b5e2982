"""Networks of their own for ranks, which run these functions. Each ends with its processes."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from ranks import eventually, here, on_all
from stores import program

from damacy.cli.group.etcd_server import etcd_command

NEEDS_ROOT = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="needs root, and ip"
)
ETCD = "http://10.77.0.1:2379"
# The network is all that tells these nodes apart.
VARIABLES = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "wire", "NIXL_ETCD_ENDPOINTS": ETCD}
VARIABLES |= {"NODE": ""}
_NEW_NETWORK, _NEW_MOUNTS = 0x40000000, 0x20000


def isolate(beside=None):
    """In a new network, or in that of this process. UCX finds devices in /sys."""
    libc = ctypes.CDLL(None)
    if beside:
        with open(f"/proc/{beside}/ns/net") as network:
            assert not libc.setns(network.fileno(), _NEW_NETWORK)
    if libc.unshare(_NEW_MOUNTS if beside else _NEW_MOUNTS | _NEW_NETWORK):
        return False
    return not os.system("mount --make-rprivate / && mount -t sysfs sysfs /sys")


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def wire_is_up():
    return Path("/sys/class/net/wire/operstate").read_text() == "up\n"


def start_etcd(command, folder):
    here.etcd = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
    return here.etcd.pid


def connect(near, far, folder):
    """Puts two ranks on a wire, with etcd at the near end. Returns the process of that."""
    if not all(on_all([near, far], isolate)):
        pytest.skip("this root may not make network namespaces")
    near(ip, f"link add wire type veth peer name wire netns {far.pid}")
    for number, rank in enumerate([near, far], 1):
        rank(ip, f"address add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up")
    eventually(lambda: all(on_all([near, far], wire_is_up)))
    return near(start_etcd, etcd_command(program("etcd", "conda/bin"), ETCD, 2380), folder)

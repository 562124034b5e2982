"""The soak's arrays, and an S3 and an Azure server that serve them badly."""

import ctypes
import multiprocessing
import os
import random
import uuid
from collections import Counter, deque
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec

SHAPE, CHUNK, SHARD, CROP = (32, 96, 128), (8, 32, 32), (16, 96, 64), (8, 40, 40)
FAULT_SHARE = 0.03  # of requests
LAYOUTS = {
    "zstd": {"compressors": [ZstdCodec()], "shards": SHARD},
    "checked": {"compressors": [ZstdCodec(), Crc32cCodec()], "shards": SHARD},
    "blosc": {"compressors": [BloscCodec(cname="lz4", shuffle="shuffle")]},
    "gzip": {"compressors": [GzipCodec(level=1)], "shards": SHARD},
    "twice": {"compressors": [GzipCodec(level=1), ZstdCodec()], "shards": SHARD},  # the host stage
    "raw": {"compressors": None, "shards": SHARD},
}


def write_arrays(folder):
    """Their voxels, by path. Beside them lies "damaged"."""
    rng, arrays = np.random.default_rng(0), {}
    for name, layout in LAYOUTS.items():
        values = arrays[str(folder / name)] = rng.integers(0, 700, SHAPE, np.uint16)
        zarr.create_array(str(folder / name), data=values, chunks=CHUNK, **layout)
    zarr.create_array(str(folder / "damaged"), data=np.ones(CROP, np.uint16), chunks=CROP)
    (folder / "damaged/c/0/0/0").write_bytes(b"no zstd frame")
    return arrays


@contextmanager
def faulty_stores(folder, arrays, s3_port):
    """Yields the same voxels by their S3, HTTP and Azure URIs, and the storage options."""
    from benchmarks.s3_server import PUBLIC_BUCKET, S3Server, seaweedfs
    from stores import CUOBJ_LIBRARY, azure_store, azurite, connection_string, program

    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NIXL_LOG_LEVEL="FATAL")
    with suppress(OSError):
        ctypes.CDLL(CUOBJ_LIBRARY)

    with ExitStack() as stack:
        server = S3Server(s3_port)
        if s3_port is None:
            (home := folder / "server").mkdir()
            server = stack.enter_context(seaweedfs(program("weed", "conda/bin"), home))
        (home := folder / "azurite").mkdir()
        azure_port, prefix = stack.enter_context(azurite(home)), uuid.uuid4().hex
        for bucket in server.store(PUBLIC_BUCKET), azure_store(azure_port, PUBLIC_BUCKET):
            for file in (file for path in arrays for file in Path(path).rglob("*")):
                if file.is_file():
                    bucket.put(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())
        url, azure_url = stack.enter_context(_proxies([server.port, azure_port], folder, prefix))
        remote = {
            f"{root}/{PUBLIC_BUCKET}/{prefix}/{Path(path).name}": values
            for root in ("s3:/", url, "az:/")
            for path, values in arrays.items()
        }
        keys = {"access_key_id": server.access_key, "secret_access_key": server.secret_key}
        options = {
            "max_requests": 4,
            "stall_timeout_s": 0.4,  # after a hedge, and before the proxy's stall ends
            f"s3://{PUBLIC_BUCKET}": {"endpoint_url": url, "region": server.region, **keys},
            f"az://{PUBLIC_BUCKET}": {"connection_string": connection_string(azure_url)},
        }
        yield remote, options


def loopback_etcd(folder):
    from stores import program

    from damacy.cli.group.etcd_server import local_etcd

    for name in [name for name in os.environ if name.startswith(("ETCD", "UCX_", "NIXL_ETCD"))]:
        del os.environ[name]
    os.environ["UCX_NET_DEVICES"] = "lo"
    return local_etcd(program("etcd", "conda/bin"), folder)


@contextmanager
def _proxies(ports, folder, prefix):
    """In a process apart, so that their threads and sockets are not counted as damacy's."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=_serve, args=(theirs, ports, folder, prefix), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
        ours.send("stop")
        injected = ours.recv()
        print(f"{sum(injected.values())} faults injected: {injected}")
    finally:
        process.kill()
        process.join()


def _serve(parent, ports, folder, prefix):
    from loopback_http import PASSING_FAULTS, FaultProxy

    def whole_object(path):
        return (folder / path.partition(f"{prefix}/")[2]).read_bytes()

    def choose(request):
        return chance.choice(PASSING_FAULTS) if chance.random() < FAULT_SHARE else None

    chance = random.Random(0)
    with ExitStack() as stack:
        proxies = [stack.enter_context(FaultProxy(port, whole_object)) for port in ports]
        for proxy in proxies:
            proxy.choose, proxy.stall_s, proxy.requests = choose, 0.5, deque(maxlen=0)
        parent.send([proxy.url for proxy in proxies])
        with suppress(EOFError):
            parent.recv()
            parent.send(dict(sum((proxy.injected for proxy in proxies), Counter())))

"""The soak's arrays, and an S3 server that serves them badly."""

import ctypes
import multiprocessing
import os
import random
import uuid
from collections import deque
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
def faulty_s3(folder, arrays, port):
    """Yields the same voxels by their S3 and HTTP URIs, and the storage options."""
    from benchmarks.s3_server import PUBLIC_BUCKET, S3Server, seaweedfs
    from stores import CUOBJ_LIBRARY, program

    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NIXL_LOG_LEVEL="FATAL")
    with suppress(OSError):
        ctypes.CDLL(CUOBJ_LIBRARY)

    with ExitStack() as stack:
        server = S3Server(port)
        if port is None:
            (home := folder / "server").mkdir()
            server = stack.enter_context(seaweedfs(program("weed", "conda/bin"), home))
        bucket, prefix = server.store(PUBLIC_BUCKET), uuid.uuid4().hex
        for path in arrays:
            for file in filter(Path.is_file, Path(path).rglob("*")):
                bucket.put(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())
        url = stack.enter_context(_proxy_process(server.port, folder))
        remote = {
            f"{root}/{PUBLIC_BUCKET}/{prefix}/{Path(path).name}": values
            for root in ("s3:/", url)
            for path, values in arrays.items()
        }
        keys = {"access_key_id": server.access_key, "secret_access_key": server.secret_key}
        s3 = {"endpoint_url": url, "region": server.region, "nixl": True, **keys}
        yield remote, {"max_requests": 4, "stall_timeout_s": 0.3, f"s3://{PUBLIC_BUCKET}": s3}


def loopback_etcd(folder):
    from stores import program

    from damacy.cli.group.etcd_server import local_etcd

    for name in [name for name in os.environ if name.startswith(("ETCD", "UCX_", "NIXL_ETCD"))]:
        del os.environ[name]
    os.environ["UCX_NET_DEVICES"] = "lo"
    return local_etcd(program("etcd", "conda/bin"), folder)


@contextmanager
def _proxy_process(port, folder):
    """Apart, so that its threads and sockets are not counted as damacy's."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=_serve, args=(theirs, port, folder), daemon=True)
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


def _serve(parent, port, folder):
    from loopback_http import PASSING_FAULTS, FaultProxy

    def whole_object(path):
        return (folder / path.split("/", 3)[3]).read_bytes()

    def choose(request):
        return chance.choice(PASSING_FAULTS) if chance.random() < FAULT_SHARE else None

    chance = random.Random(0)
    with FaultProxy(port, whole_object) as proxy:
        proxy.choose, proxy.stall_s, proxy.requests = choose, 0.5, deque(maxlen=0)
        parent.send(proxy.url)
        with suppress(EOFError):
            parent.recv()
            parent.send(dict(proxy.injected))

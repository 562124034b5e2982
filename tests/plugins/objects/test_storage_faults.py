"""Servers that fail, through a proxy in front of real ones."""

import itertools
import random
import socket
import time

import numpy as np
import pytest
from format_helpers import LITTLE, assert_same_bits
from loopback_http import PASSING_FAULTS
from pipeline_helpers import (
    CPU,
    crops_of,
    drain,
    pipeline_for,
    random_boxes,
    run_script,
    volume,
    write,
)
from stores import CUOBJ_LIBRARY, UNTOUCHED

import damacy
from damacy.agent import AgentClosed, TransferError

CONTENT = np.random.default_rng(0).integers(0, 256, 100_000, np.uint8)
RANGES = [(1 + 9000 * i, 9000, 9000 * i) for i in range(4)]


def first(count, fault):
    numbers = itertools.count()
    return lambda request: fault if next(numbers) < count else None


def start_read(remote, agent, choose):
    """Faults start after the blob was looked up. Gives the transfer and the destination."""
    blob = agent.stat(remote.put("blob", CONTENT))
    region, content = remote.destination(agent, 36_000)
    if remote.mover == "AZURE_BLOB":  # the first read of a blob also asks for its head
        agent.gather([blob], [(0, 1, 1, 0)], agent.register(bytearray(1))).wait()
    remote.proxy.choose = choose
    return agent.gather([blob], [(0, *each) for each in RANGES], region), content()


def test_200_batches_are_right_with_a_tenth_of_requests_failing(remote, tmp_path):
    # Raw chunks: no decoder would notice a wrong byte.
    arrays = {}
    for seed, shards in enumerate([(32, 64), None]):
        folder = tmp_path / str(seed)
        values = write(
            folder, volume((64, 128), seed=seed), (16, 32), (LITTLE,), shards, np.s_[:, :96]
        )
        arrays[remote.upload(folder, str(seed))] = values
    boxes = random_boxes(np.random.default_rng(0), (64, 128), 400, (12, 20))
    crops = list(zip(itertools.cycle(arrays), boxes))
    chance, faults = random.Random(0), itertools.cycle(PASSING_FAULTS)
    remote.proxy.choose = lambda request: next(faults) if chance.random() < 0.1 else None
    remote.proxy.stall_s = 1.5

    options = remote.options | {"stall_timeout_s": 0.5}
    with pipeline_for(CPU, (12, 20), 2, dtype="u16", storage_options=options) as pipeline:
        pipeline.push(itertools.starmap(damacy.Sample, crops))
        delivered, stats = drain(CPU, pipeline), pipeline.stats()
    expected = np.concatenate([crops_of(arrays[uri], [box]) for uri, box in crops])
    assert_same_bits(delivered, expected)
    assert stats.batches_emitted == 200
    assert stats.bytes_by_backend[remote.mover]
    assert min(remote.proxy.injected[fault] for fault in PASSING_FAULTS) >= 3


@pytest.mark.parametrize("offset", [0, 3000])
@pytest.mark.parametrize("length", [2, 100, 2000])
@pytest.mark.parametrize("sound_requests", [0, 1], ids=["first request", "second"])
def test_resumed_body_that_ignores_its_range_gives_the_right_bytes(
    remote, offset, length, sound_requests
):
    """Azure's client resumes by itself, and takes the object's start for the rest."""
    content = np.random.default_rng(0).bytes(6000)
    uri, buffer = remote.put("blob", content), bytearray(length)
    with remote.agent() as agent:
        blob, region = agent.stat(uri), agent.register(buffer)
        faults = iter([*[None] * sound_requests, "cut", "no range", None, "no range"])
        remote.proxy.choose = lambda request: next(faults, None)
        for _ in range(2):
            agent.gather([blob], [(0, offset, length, 0)], region).wait()
            assert buffer == content[offset : offset + length]


@pytest.mark.parametrize("fault", ["503", "reset", "cut", "short", "no range"])
def test_fault_is_retried(remote, fault):
    with remote.agent(stall_timeout_s=0.4) as agent:
        transfer, content = start_read(remote, agent, first(3, fault))
        transfer.wait()
    assert remote.proxy.injected[fault] == 3
    if remote.mover == "OBJ":  # whose own retries would not rewind the buffer
        assert sum(request.by_nixl for request in remote.proxy.requests) == len(RANGES)
    assert (content == CONTENT[1:36_001]).all()


def test_read_that_was_given_up_writes_nowhere(remote):
    with remote.agent(stall_timeout_s=0.2) as agent:
        transfer, content = start_read(remote, agent, first(2, "late"))
        transfer.wait()
        assert (content == CONTENT[1:36_001]).all()
        assert transfer.bytes_by_backend["obstore"]
        content[:] = UNTOUCHED
        remote.proxy.resume.set()
        again, other = start_read(remote, agent, lambda request: None)
        again.wait()
    assert (content == UNTOUCHED).all()
    assert (other == CONTENT[1:36_001]).all()


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        ("403", {}, r"403 Forbidden \(AccessDenied\); .*storage_options"),
        ("short", {"retries": 1}, r"8999 bytes in place of 9000 \(attempt 2"),
        ("500", {"deadline_s": 1.5}, "500 Internal Server Error .* raise deadline_s"),
        ("no range", {"retries": 1}, "ignores the Range header"),
        ("stall", {"retries": 0, "stall_timeout_s": 0.1}, "stalled"),
    ],
)
def test_lasting_fault_is_an_error_and_writes_nothing(remote, fault, options, message):
    with remote.agent(**options) as agent:
        transfer, content = start_read(remote, agent, lambda request: fault)
        with pytest.raises(TransferError, match=f"cannot read {remote.uri('blob')}: .*{message}"):
            transfer.wait()
        assert len(transfer.failures()) == len(RANGES)
    assert (content == UNTOUCHED).all()


@pytest.mark.parametrize("shards", [None, (32, 48)])
def test_refused_chunk_is_not_fill(remote, tmp_path, shards):
    write(tmp_path / "array", volume(), (8, 8), shards=shards)
    uri = remote.upload(tmp_path / "array", "array")
    remote.proxy.choose = lambda request: None if "zarr.json" in request.path else "403"
    with pipeline_for(CPU, (32, 48), storage_options=remote.options) as pipeline:
        pipeline.push([damacy.Sample(uri, [(0, 32), (0, 48)])])
        with pytest.raises(damacy.StorageError, match="403"):
            pipeline.pop()


@pytest.mark.parametrize("kind", ["s3-obstore", "azure"])
def test_missing_bucket_is_not_absence(open_store, kind):
    place = open_store(kind, "missing")
    with place.agent() as agent:
        backend = agent.backend(place.root)
        for count in 1, 20:
            found = backend.stat([place.uri(str(i)) for i in range(count)])
            assert all("check the name of the bucket" in str(each) for each in found)
        for span in slice(10), slice(-10, None):
            with pytest.raises(TransferError, match=r"NoSuchBucket|ContainerNotFound"):
                backend.fetch(place.uri("0"), span)


@pytest.mark.parametrize("kind", ["s3-obstore", "azure", "http", "gcs"])
def test_obstore_notices_a_replaced_object(open_store, kind):
    place = open_store(kind)
    with place.agent(nixl=False) as agent:
        blob = agent.stat(place.put("shard", CONTENT))
        place.put("shard", CONTENT[::-1].copy())
        region, content = place.destination(agent, 100)
        with pytest.raises(TransferError, match="changed while in use"):
            agent.gather([blob], [(0, 5, 100, 0)], region).wait()
    assert (content() == UNTOUCHED).all()


def test_server_without_head_or_ranges_serves_whole_chunks(open_store, tmp_path):
    place = open_store("http")
    values = write(tmp_path / "array", volume(), (16, 16), box=np.s_[:16])
    uri = place.upload(tmp_path / "array", "array")
    place.proxy.choose = lambda request: "405" if request.method == "HEAD" else "no range"
    with pipeline_for(CPU, (32, 48), dtype="u16") as pipeline:
        pipeline.push([damacy.Sample(uri, [(0, 32), (0, 48)])])
        assert_same_bits(drain(CPU, pipeline)[0], values)


def test_wrong_address_does_not_wait_for_the_deadline(open_store, tmp_path):
    with socket.socket() as unheard, open_store("posix").agent() as agent:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(TransferError, match="Connection refused; check the address"):
            agent.stat(f"http://127.0.0.1:{unheard.getsockname()[1]}/blob")


def test_nixl_gives_way_when_only_it_fails(open_store, caplog):
    place = open_store("s3-nixl")
    with place.agent() as agent:
        for _ in range(12):
            transfer, content = start_read(place, agent, lambda r: "403" if r.by_nixl else None)
            transfer.wait()
            assert (content == CONTENT[1:36_001]).all()
            assert transfer.bytes_by_backend == {"obstore": 36_000}
    assert place.proxy.injected["403"] < 12 * len(RANGES)
    assert caplog.text.count("OBJ backend keeps failing") == 1


def test_close_ends_a_stalled_transfer(remote):
    agent = remote.agent()
    transfer, content = start_read(remote, agent, lambda request: "late")
    remote.proxy.stalling.wait()
    started = time.monotonic()
    assert agent.close()
    assert time.monotonic() - started < 5
    with pytest.raises(AgentClosed):
        transfer.wait()
    assert (content == UNTOUCHED).all()


def test_pipeline_closes_with_stalled_metadata(remote, caplog):
    remote.proxy.choose = lambda request: "stall"
    with pipeline_for(CPU, (4,), storage_options=remote.options) as pipeline:
        pipeline.push([damacy.Sample(remote.uri("array"), [(0, 4)])])
        remote.proxy.stalling.wait()
        started = time.monotonic()
    assert time.monotonic() - started < 5
    assert "stuck" not in caplog.text


@pytest.mark.parametrize("kind", ["s3-nixl", "azure", "http"])
def test_program_exits_with_reads_in_flight(open_store, kind):
    place = open_store(kind)
    script = """
        import ast, contextlib, ctypes, sys, time
        from damacy.agent import Agent, Settings
        from damacy.plugins import select_backend
        with contextlib.suppress(OSError):
            ctypes.CDLL(sys.argv[3])
        agent = Agent(select_backend, Settings(storage_options=ast.literal_eval(sys.argv[2])))
        region = agent.register(bytearray(9))
        agent.read(sys.argv[1], [(0, 9, 0)], region).wait()
        agent.read(sys.argv[1], [(7, 9, 0)] + [(1, 9, 0)] * 2000, region)
        time.sleep(0.2)
    """
    place.proxy.choose = lambda request: (
        "stall" if "bytes=7-15" in request.headers.values() else None
    )
    place.proxy.stall_s = 300
    finished = run_script(
        script, place.put("blob", CONTENT), place.options, CUOBJ_LIBRARY, timeout=40
    )
    assert finished.returncode == 0, finished.stderr
    assert place.proxy.injected["stall"]

"""Requests in flight, hedges and the cost of lookups, through a proxy in front of real servers."""

import itertools
import threading
from urllib.parse import unquote

import numpy as np
import pytest
from format_helpers import LITTLE, ZSTD
from loopback_http import RangeServer
from pipeline_helpers import CPU, check_crops, store, volume, write
from stores import UNTOUCHED

from damacy.agent import Agent, Settings
from damacy.agent.errors import BlobChanged, NixlStatus, Refusal
from damacy.plugins import select_backend
from damacy.plugins.objects import backend, confirm, early_reads, hedging
from damacy.plugins.objects.tables import RowEvent

CONTENT = np.random.default_rng(0).integers(0, 256, 40_000, np.uint8)
LONGER_THAN_ANY_TEST = {"stall_timeout_s": 1000, "deadline_s": 1000}


def read_in_parts(place, agent, blob, count):
    """Gives the transfer, once it has ended with the right bytes, and the destination."""
    length = len(CONTENT) // count
    region, content = place.destination(agent, len(CONTENT))
    ranges = [(0, at, length, at) for at in range(0, len(CONTENT), length)]
    transfer = agent.gather([blob], ranges, region)
    transfer.wait()
    assert (content() == CONTENT).all()
    return transfer, content()


def flow_of(agent, place):
    (opened,) = agent.backend(place.root)._buckets.values()
    return opened.flow


def once(fault, is_chosen):
    numbers = itertools.count()
    return lambda request: fault if is_chosen(request) and not next(numbers) else None


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(hedging, "_SOONEST_UNMEASURED_S", 0.1)
    monkeypatch.setattr(hedging, "_PERIOD_WITHOUT_CREDIT_S", 0.2)


@pytest.mark.parametrize("fault", ["stall", "late"])
def test_straggler_is_hedged_and_then_writes_nowhere(remote, fault):
    """The proxy never answers it, so only a hedge can end the transfer."""
    remote.proxy.stall_s = 1000
    with remote.agent(max_requests=8, **LONGER_THAN_ANY_TEST) as agent:
        blob = agent.stat(remote.put("blob", CONTENT))
        remote.proxy.choose = once(fault, lambda r: "bytes=4000-4199" in r.headers.values())
        transfer, content = read_in_parts(remote, agent, blob, 200)
        assert transfer.bytes_by_backend["obstore"]  # Azure's client would give up after a minute
        assert remote.proxy.injected[fault] == 1
        assert len(remote.proxy.requests) < 1.1 * 200  # with lookups, and NIXL's doubtful ranges
        content[:] = UNTOUCHED
        remote.proxy.resume.set()
        read_in_parts(remote, agent, blob, 4)
    assert (content == UNTOUCHED).all()


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("straggler", ["document", "index", "HEAD", "listing"])
def test_straggling_lookup_is_hedged(open_store, tmp_path, straggler):
    place = open_store("s3-nixl")
    shards = None if straggler == "listing" else (32, 48)
    values = write(tmp_path / "array", volume(), (8, 8), shards=shards)
    uri = place.upload(tmp_path / "array", "array")
    is_chosen = {
        "document": lambda request: "zarr.json" in request.path,
        "index": lambda request: request.headers.get("range", "").startswith("bytes=-"),
        "HEAD": lambda request: request.method == "HEAD",
        "listing": lambda request: "prefix=" in request.path,
    }[straggler]
    place.proxy.choose, place.proxy.stall_s = once("stall", is_chosen), 1000
    options = place.options | LONGER_THAN_ANY_TEST
    check_crops(CPU, uri, values, [[(0, 32), (0, 48)]], storage_options=options)
    assert place.proxy.injected["stall"] == 1


@pytest.mark.parametrize("kind", ["s3-nixl", "s3-obstore"])
def test_store_that_stalls_altogether_gets_few_hedges(open_store, monkeypatch, kind):
    monkeypatch.setattr(hedging, "_PERIOD_WITHOUT_CREDIT_S", 1000)
    place, answered = open_store(kind), threading.Event()
    with place.agent(max_requests=20) as agent:
        blob = agent.stat(place.put("blob", CONTENT))
        place.proxy.requests.clear()

        def hold(request):
            if len(place.proxy.requests) > 20:
                threading.Timer(0.3, answered.set).start()  # for any that should not come
            if not answered.is_set():
                held.append(request)
            answered.wait(20)

        place.proxy.choose, held = hold, []
        read_in_parts(place, agent, blob, 20)
    assert 20 < len(held) <= 20 + 2


@pytest.mark.parametrize("kind", ["s3-nixl", "s3-obstore", "azure"])
def test_requests_in_flight_grow_while_the_store_keeps_up(open_store, monkeypatch, kind):
    """Each is held until 16 have come, or for far longer than the server takes."""
    monkeypatch.setattr(backend, "FIRST_REQUESTS", 4)
    place, held, crowded = open_store(kind), [], threading.Event()

    def hold(request):
        held.append(request)
        if len(held) >= 16:
            crowded.set()
        crowded.wait(0.1)
        held.pop()

    with place.agent() as agent:
        blob = agent.stat(place.put("blob", CONTENT))
        place.proxy.choose = hold
        read_in_parts(place, agent, blob, 200)
    assert crowded.is_set()


@pytest.mark.parametrize(
    ("kind", "status"),
    [("s3-nixl", "503"), ("s3-obstore", "503"), ("azure", "503"), ("http", "429")],
)
def test_requests_in_flight_fall_when_the_store_throttles(open_store, caplog, kind, status):
    place, places, limits = open_store(kind), threading.Semaphore(6), []

    def admit(request):
        limits.append(flow_of(agent, place).limit)
        if not places.acquire(blocking=False):
            return status
        threading.Event().wait(0.02)
        return places.release()

    with place.agent(max_requests=48) as agent:
        blob = agent.stat(place.put("blob", CONTENT))
        place.proxy.choose = admit
        read_in_parts(place, agent, blob, 200)
        assert place.proxy.injected[status]
        assert min(limits) <= 24
    assert "keeps failing" not in caplog.text


@pytest.mark.parametrize("has_read_since", [True, False])
def test_a_burst_of_refusals_rests_nixl_only_if_it_has_read_nothing_since(
    open_store, monkeypatch, has_read_since
):
    place, refusal = open_store("s3-nixl"), Refusal("OBJ", NixlStatus.BACKEND)
    with place.agent(**LONGER_THAN_ANY_TEST) as agent:
        blob = agent.stat(place.put("blob", CONTENT))
        read_in_parts(place, agent, blob, 1)
        (opened,) = agent.backend(place.root)._buckets.values()
        route = opened._traffic.route
        monkeypatch.setattr(opened._traffic, "read_again", lambda job, row, refusal: None)
        for row in range(20):
            route._pass_on(None, row, RowEvent.REFUSED, refusal)
        if has_read_since:
            read_in_parts(place, agent, blob, 1)
        for _ in range(20):
            route.note_needless_refusal(refusal)
        assert route.is_usable == has_read_since


@pytest.mark.parametrize("kind", ["s3-obstore", "azure", "http"])
def test_obstore_takes_no_thread_of_ours_for_a_request(open_store, kind):
    place, before = open_store(kind), set(threading.enumerate())
    with place.agent(nixl=False, retries=0) as agent:
        read_in_parts(place, agent, agent.stat(place.put("blob", CONTENT)), 100)
        names = [thread.name for thread in set(threading.enumerate()) - before]
    ours = {name for name in names if name.startswith("damacy")} - {"damacy-obstore-probe"}
    assert ours == {"damacy-dispatch"}


@pytest.mark.parametrize("nixl", [None, True])
def test_obstore_takes_over_where_each_read_would_need_a_lookup(
    obj_plugin, tmp_path, monkeypatch, nixl
):
    """The server has no listings."""
    monkeypatch.setattr(confirm, "_FIRST_CREDIT", 12)
    store(tmp_path, {f"bucket/{n}": bytes([n, 0]) for n in range(10)})
    with RangeServer(tmp_path) as server:
        options = {"endpoint_url": server.url, "access_key_id": "a", "secret_access_key": "b"}
        with Agent(select_backend, Settings(storage_options=options | {"nixl": nixl})) as agent:
            blobs = agent.backend("s3://").stat([f"s3://bucket/{n}" for n in range(10)])
            region, movers = agent.register(buffer := bytearray(20)), []
            for _ in range(6):
                server.requests.clear()
                transfer = agent.gather(blobs, [(n, 0, 2, 2 * n) for n in range(10)], region)
                transfer.wait()
                movers += transfer.bytes_by_backend
    assert list(buffer[::2]) == list(range(10))
    assert movers == (["OBJ"] * 6 if nixl else ["OBJ"] * 2 + ["obstore"] * 4)
    if not nixl:
        assert ["if-match" in request.headers for request in server.requests] == [True] * 10


def test_jobs_that_start_together_do_not_overspend_on_lookups(obj_plugin, tmp_path):
    store(tmp_path, {f"bucket/{n}": bytes([n, 0]) for n in range(10)})
    with RangeServer(tmp_path) as server:
        options = {"endpoint_url": server.url, "access_key_id": "a", "secret_access_key": "b"}
        with Agent(select_backend, Settings(storage_options=options)) as agent:
            blobs = agent.backend("s3://").stat([f"s3://bucket/{n}" for n in range(10)])
            region, ranges = agent.register(bytearray(20)), [(n, 0, 2, 2 * n) for n in range(10)]
            server.alter = lambda request, reply: server.resume.wait() and None
            transfers = [agent.gather(blobs, ranges, region) for _ in range(20)]
            server.resume.set()
            assert not any(transfer.failures() for transfer in transfers)
    assert ["OBJ" in each.bytes_by_backend for each in transfers] == [True] * 9 + [False] * 11


@pytest.mark.parametrize("kind", ["s3-nixl", "azure", "http", "gcs"])
def test_size_of_a_small_chunk_comes_with_its_read(open_store, tmp_path, kind):
    place = open_store(kind)
    values = write(tmp_path / "array", volume(), (16, 16), (LITTLE, ZSTD), box=np.s_[:, :32])
    uri, options = place.upload(tmp_path / "array", "array"), place.options | {"nixl": None}
    check_crops(CPU, uri, values, [[(0, 32), (0, 48)]], storage_options=options)
    of_chunks = [request for request in place.proxy.requests if "/c/" in unquote(request.path)]
    assert [request.method for request in of_chunks] == ["GET"] * 6
    assert len({request.path for request in of_chunks}) == 6


def test_chunk_in_the_disk_cache_is_not_read_for_its_size(open_store, tmp_path):
    place = open_store("http")
    values = write(tmp_path / "array", volume(), (16, 16), (LITTLE, ZSTD))
    uri = place.upload(tmp_path / "array", "array")
    for _ in range(2):
        place.proxy.requests.clear()
        check_crops(CPU, uri, values, [[(0, 32), (0, 48)]], disk_cache=tmp_path / "cache")
    assert {each.method for each in place.proxy.requests if "/c/" in each.path} == {"HEAD"}


def test_object_that_was_read_early_serves_one_read_of_its_version(open_store):
    place = open_store("http")
    uris = [place.put("small", CONTENT), place.put("large", np.tile(CONTENT, 2))]
    with place.agent() as agent:
        reader = agent.backend(place.root)
        small, large = reader.stat_to_read(uris, len(CONTENT))
        assert (small.size, large.size) == (len(CONTENT), 2 * len(CONTENT))
        for blob, requests in (small, 0), (small, 4), (large, 4):
            place.proxy.requests.clear()
            read_in_parts(place, agent, blob, 4)
            assert len(place.proxy.requests) == requests

        place.put("small", CONTENT[::-1].copy())
        reader.stat_to_read(uris[:1], len(CONTENT))
        with pytest.raises(BlobChanged):
            read_in_parts(place, agent, small, 4)


def test_early_reads_keep_to_their_memory_and_their_time(open_store, monkeypatch):
    monkeypatch.setattr(backend, "_MOST_BYTES_IN_FLIGHT", 5 * len(CONTENT))  # half is theirs
    place = open_store("http")
    uris = [place.put(str(n), CONTENT) for n in range(4)]

    def methods():
        place.proxy.requests.clear()
        agent.backend(place.root).stat_to_read(uris, len(CONTENT))
        return sorted(request.method for request in place.proxy.requests)

    with place.agent(retries=0) as agent:
        monkeypatch.setattr(early_reads, "_LONGEST_KEPT_S", 0)
        assert methods() == ["GET", "GET", "HEAD", "HEAD"]
        monkeypatch.setattr(early_reads, "_LONGEST_KEPT_S", 1000)
        assert methods() == ["GET", "GET", "HEAD", "HEAD"]
        assert methods() == ["HEAD"] * 4

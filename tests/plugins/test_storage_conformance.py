"""What every backend does, whatever it reads from."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest
from format_helpers import LITTLE, ZSTD, assert_same_bits
from pipeline_helpers import (
    CPU,
    GPU,
    blosc,
    crops_of,
    drain,
    pipeline_for,
    random_boxes,
    volume,
    write,
)
from stores import UNTOUCHED

import damacy
from damacy.agent import AgentClosed, Blob
from damacy.agent.backend import NO_VERSION

CONTENT = np.random.default_rng(0).integers(0, 256, 300_001, np.uint8)


def pipeline_over(place, shape, batch):
    device = GPU if place.gds else CPU
    fields = {"enable_gds": place.gds, "storage_options": place.options, "dtype": "u16"}
    return device, pipeline_for(device, shape, batch, **fields)


def assert_moved_by(place, moved, more_than=0.5):
    """NIXL's object backends leave a range in doubt, about one in 256, to obstore."""
    assert {name for name in moved if not name.startswith(place.mover)} <= {"obstore"}
    own = sum(nbytes for name, nbytes in moved.items() if name.startswith(place.mover))
    assert own > more_than * sum(moved.values())


@pytest.mark.parametrize("longest", [5000, 1 << 20])
def test_ranges_land_where_asked_and_nowhere_else(place, longest):
    uris = [place.put(f"blob-{i}", np.roll(CONTENT, i)) for i in range(3)]
    rng, size = np.random.default_rng(1), len(CONTENT)
    spans = [(0, size), (0, 1), (size - 1, 1), (4096, 4096), (7, 0)]
    spans += zip(rng.integers(0, 200_000, 40), rng.integers(1, 30_000, 40), strict=True)
    ranges, expected = [], []
    for offset, length in spans:
        index, gap = rng.integers(3), np.full(rng.integers(3), UNTOUCHED, np.uint8)
        ranges.append((index, offset, length, sum(map(len, expected))))
        expected += [np.roll(CONTENT, index)[offset : offset + length], gap]
    expected = np.concatenate(expected)
    with place.agent(longest) as agent:
        region, content = place.destination(agent, len(expected))
        transfer = agent.gather([agent.stat(uri) for uri in uris], ranges, region)
        transfer.wait()
        assert (content() == expected).all()
    assert sum(transfer.bytes_by_backend.values()) == sum(length for _, length in spans)
    assert any(name.startswith(place.mover) for name in transfer.bytes_by_backend)


def test_deregistered_buffer_is_let_go(place):
    uri, alive = place.put("blob", CONTENT), []
    with place.agent() as agent:
        for start in range(3):
            buffer = np.zeros(1000, np.uint8)
            region = agent.register(buffer)
            agent.read(uri, [(start, 1000, 0)], region).wait()
            agent.deregister(region)
            assert (buffer == CONTENT[start:][:1000]).all()
            alive.append(weakref.ref(buffer))
        del buffer, region
        deadline = time.monotonic() + 10  # a backend's thread may be just done with the last
        while any(each() is not None for each in alive) and time.monotonic() < deadline:
            gc.collect()
        assert [each() for each in alive] == [None] * 3


@pytest.mark.parametrize("count", [1, 12])
def test_stat_gives_sizes_and_none_for_what_is_absent(place, count):
    present = {place.put(f"a/c/{i}/0", bytes(i)): i for i in range(count)}
    absent = [place.uri(key) for key in ("a/c/0/1", "a/c/77/0", "b/0")]
    with place.agent() as agent:
        backend = agent.backend(place.root)
        found = backend.stat([*present, *absent])
        assert [each and (each.uri, each.size) for each in found] == [*present.items(), *[None] * 3]
        assert backend.stat(absent) == [None] * 3
        assert found[0] == agent.stat(found[0].uri)


def test_fetch_gives_what_slicing_would(place):
    spans = slice(100), slice(10), slice(-10, None), slice(-100, None), slice(3, 9), slice(None)
    with place.agent() as agent:
        backend = agent.backend(place.root)
        for content in bytes(range(50)), b"":
            uri = place.put(f"length-{len(content)}", content)
            while uri.startswith("/") and agent.stat(uri).version.is_weak:  # for a clock's tick
                time.sleep(0.01)
            for span in spans:
                assert backend.fetch(uri, span) == (agent.stat(uri), content[span])
        assert [backend.fetch(place.uri("absent"), span) for span in spans] == [None] * len(spans)


def test_children_are_the_folders(place):
    for key in "g/b/0", "g/a/x/0", "g/a/1", "g/file", "gg/c/0":
        place.put(key, b"x")
    with place.agent() as agent:
        backend = agent.backend(place.root)
        assert backend.children(place.uri("g"), 9) == (["a", "b"] if place.has_listings else [])
        assert len(backend.children(place.uri("g"), 1)) == place.has_listings
        assert backend.children(place.uri("absent"), 9) == []


def test_names_stay_text(place):
    names = ["a b", "a%20b", "a+b", "größe #1?", "a&b=c;d", "50%", "[x]*~'"]
    uris = [place.put(f"{name}/0", CONTENT[i * 50 :][:50]) for i, name in enumerate(names)]
    with place.agent() as agent:
        region, content = place.destination(agent, 50 * len(names))
        ranges = [(i, 0, 50, 50 * i) for i in range(len(names))]
        blobs = agent.backend(place.root).stat(uris * 2)[: len(uris)]
        transfer = agent.gather(blobs, ranges, region)
        transfer.wait()
        assert (content() == CONTENT[: region.nbytes]).all()
    assert_moved_by(place, transfer.bytes_by_backend)


@pytest.mark.parametrize("mishap", ["past the end", "removed", "shortened"])
def test_bad_range_fails_alone(place, mishap):
    uris = [place.put(name, CONTENT[:20_000]) for name in ("sound", "other")]
    with place.agent() as agent:
        region, content = place.destination(agent, 30_000)
        blobs = [agent.stat(uri) for uri in uris]
        if mishap == "removed":
            place.remove("other")
        elif mishap == "shortened":
            place.put("other", CONTENT[:19_999])
        offset = 10_001 if mishap == "past the end" else 10_000
        ranges = [(0, 0, 10_000, 0), (1, offset, 10_000, 20_000), (0, 10_000, 10_000, 10_000)]
        failures = agent.gather(blobs, ranges, region).failures()
        assert list(failures) == [1]
        assert uris[1] in str(failures[1])
        assert (content()[:20_000] == CONTENT[:20_000]).all()
        agent.read(uris[0], [(5, 100, 0)], region).wait()
        assert (content()[:100] == CONTENT[5:105]).all()


def test_threads_share_an_agent(place):
    uri = place.put("blob", CONTENT)
    with place.agent() as agent:
        region, content = place.destination(agent, 8 * 20_000)
        blob = agent.stat(uri)

        def read(start):
            ranges = [(0, at, 4000, at) for at in range(start, start + 20_000, 4000)]
            agent.gather([blob], ranges, region).wait()

        threads = [threading.Thread(target=read, args=(i * 20_000,)) for i in range(8)]
        for step in threading.Thread.start, threading.Thread.join:
            for thread in threads:
                step(thread)
        assert (content() == CONTENT[: region.nbytes]).all()
    with pytest.raises(AgentClosed):
        agent.gather([Blob(uri, 1, NO_VERSION)], [(0, 0, 1, 0)], region)


LAYOUTS = {
    "chunks": {"codecs": (LITTLE, ZSTD)},
    "shards": {"codecs": (LITTLE, blosc()), "shards": (32, 48)},
    "raw shards": {"codecs": (LITTLE,), "shards": (32, 48)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_crops_have_fill_where_chunks_are_absent(place, tmp_path, layout):
    written = np.s_[:32, :80]
    values = write(
        tmp_path / "array", volume((64, 96)), (16, 16), box=written, fill_value=7, **LAYOUTS[layout]
    )
    uri = place.upload(tmp_path / "array", "my array")
    boxes = random_boxes(np.random.default_rng(0), values.shape, 48, (20, 30))
    device, pipeline = pipeline_over(place, (20, 30), 4)
    with pipeline:
        pipeline.push(damacy.Sample(uri, box) for box in boxes)
        assert_same_bits(drain(device, pipeline), crops_of(values, boxes))
        assert_moved_by(place, pipeline.stats().bytes_by_backend, 0)  # one range may be half
    assert (values[32:] == 7).all()


def test_absent_array_is_not_found(place):
    place.put("other", b"x")
    _, pipeline = pipeline_over(place, (4,), 1)
    with pipeline, pytest.raises(damacy.NotFound, match=r"holds no zarr\.json"):
        pipeline.push([damacy.Sample(place.uri("absent"), [(0, 4)])])
        pipeline.pop()

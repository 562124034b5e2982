"""What a loop over a Pipeline gets at the end of its samples, and before an error."""

import weakref

import numpy as np
import pytest
from pipeline_helpers import CPU, drain, pipeline_for, write

import damacy
from damacy import Sample


@pytest.fixture
def points(tmp_path):
    write(tmp_path, np.arange(512, dtype=np.uint16), (16,))
    return lambda *span: [Sample(tmp_path, [(n, n + 1)]) for n in range(*span)]


def values_of(batch):
    return np.from_dlpack(batch).ravel().tolist()


def test_the_end_of_a_loop_drops_the_remainder(points):
    with pipeline_for(CPU, [1], 4) as pipeline:
        for first, stop, whole in (0, 7, 4), (100, 109, 108):
            pipeline.push(points(first, stop))
            assert drain(CPU, pipeline).ravel().tolist() == list(range(first, whole))
        with pytest.raises(damacy.TryAgain):
            pipeline.pop()


def test_pop_keeps_the_remainder_for_the_next_push(points):
    with pipeline_for(CPU, [1], 4) as pipeline:
        pipeline.push(points(6))
        pipeline.pop()
        pipeline.push(points(100, 102))
        assert values_of(pipeline.pop()) == [4, 5, 100, 101]


@pytest.mark.parametrize(("drop_last", "count"), [(True, 400), (False, 402)])
@pytest.mark.parametrize("error", [KeyError, damacy.RankMismatch, TypeError])
def test_every_batch_before_an_error_comes(points, drop_last, count, error):
    def samples():
        yield from points(402)
        yield {damacy.RankMismatch: Sample("a", [(0, 1)] * 2), TypeError: 7}[error]

    with pipeline_for(CPU, [1], 4, drop_last=drop_last) as pipeline:
        pipeline.push(samples())
        seen = []
        with pytest.raises(error):
            for values in map(values_of, pipeline):
                seen += values
        assert seen == list(range(count))
        pipeline.push(points(500, 504))
        assert drain(CPU, pipeline).ravel().tolist() == [500, 501, 502, 503]


def test_an_error_that_waits_its_turn_holds_no_batch(points):
    def step():
        batch = pipeline.pop()
        popped.append(weakref.ref(batch))

    with pipeline_for(CPU, [1]) as pipeline:
        pipeline.push([*points(200), Sample("a", [(0, 2)])])
        popped = []
        for _ in range(200):
            step()
            assert not any(batch() for batch in popped[:-1])


def test_push_does_not_raise_the_error_of_an_earlier_iterable(points):
    with pipeline_for(CPU, [1]) as pipeline:
        pipeline.push([*points(200), Sample("a", [(0, 2)])])
        for number in range(200):
            assert values_of(pipeline.pop()) == [number]
            pipeline.push(points(300, 301))
        with pytest.raises(damacy.InvalidArgument, match="extent") as caught:
            pipeline.pop()
        assert caught.value.what == "pop"
        assert drain(CPU, pipeline).ravel().tolist() == [300] * 200


def test_a_push_sees_chunks_that_were_written_since_the_last(points, tmp_path):
    (tmp_path / "c/1").rename(tmp_path / "later")
    with pipeline_for(CPU, [1]) as pipeline:
        pipeline.push(points(20, 21))
        assert values_of(pipeline.pop()) != [20]
        (tmp_path / "later").rename(tmp_path / "c/1")
        pipeline.push(points(20, 21))
        assert values_of(pipeline.pop()) == [20]

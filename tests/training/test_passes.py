"""Loops as people write them: breaks, looks, threads, lists that change, and errors."""

import itertools
import pickle
import random
import threading
from collections import deque

import numpy as np
import pytest
from loopback_http import RangeServer, refusal
from training_data import loader_for, numbered, ome_image, places

import damacy
from damacy import RandomCrops, Sample


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("passes"), (300, 8), chunks=(50, 8))


@pytest.fixture
def crops(stored):
    return RandomCrops(stored[0], (2, 2), n=24)


def row(uri, number):
    return Sample(uri, [(number, number + 1), (0, 2)])


def rows_of(batches):
    return [y for batch in batches for y in batch.origin[:, 0].tolist()]


def play(loader, script):
    """A number takes so many batches, "all" a whole pass, and "=3" is set_epoch(3).

    Gives the epoch and the first sample of each pass.
    """
    seen = []
    for word in script.split():
        if word.startswith("="):
            loader.set_epoch(int(word[1:]))
        elif word == "iter":
            iter(loader)
        else:
            batches = list(itertools.islice(loader, None if word == "all" else int(word)))
            seen.append(f"{loader.epoch}:{batches[0].index[0] if batches else '-'}")
    return " ".join(seen)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("2 2 1 1 all 6", "0:0 1:0 2:0 3:0 4:0 5:0"),
        ("2 =0 2 2 =7 1 all =9 1 1 1", "0:0 0:0 1:0 7:0 7:0 9:0 9:0 10:0"),
        ("iter all iter iter 2 =1 iter all =1 1", "0:0 1:0 1:0 1:0"),
    ],
)
def test_each_pass_takes_the_next_epoch_unless_one_is_named(crops, script, expected):
    assert play(loader_for(crops), script) == expected


def test_the_pass_after_a_break_has_the_next_epochs_samples(crops):
    broken, named = loader_for(crops), loader_for(crops)
    next(iter(broken))
    named.set_epoch(1)
    assert places(broken) == places(named)


@pytest.mark.parametrize(
    ("saved_after", "script", "expected"),
    [
        ("=3 2", "1 all all", "3:8 3:8 4:0"),
        ("=3 2", "1 =3 all =3 1", "3:8 3:8 3:0"),
        ("=3 2", "=3 1 all", "3:8 3:8"),
        ("=3 2", "1 1 1 1 =3 2", "3:8 3:8 3:12 3:16 3:8"),
        ("=3 2", "1 1 1 1 1 1", "3:8 3:8 3:12 3:16 3:20 4:0"),
        ("=3 2", "3 =3 2 2 =3 1", "3:8 3:8 4:0 3:0"),
        ("=3 2", "4 =3 1", "3:8 3:0"),
        ("=3 2", "=4 2 1 =3 1", "4:0 5:0 3:0"),
        ("=3 5", "1 =3 all all", "3:20 3:20 4:0"),
        ("=3 all", "1 all", "4:0 4:0"),
        ("=3 all", "1 =3 all =4 1", "4:0 3:- 4:0"),
        ("=3 all", "=4 1 all", "4:0 4:0"),
    ],
)
def test_a_resume_outlasts_a_look(crops, saved_after, script, expected):
    before, after = loader_for(crops), loader_for(crops)
    play(before, saved_after)
    after.load_state_dict(before.state_dict())
    assert after.state_dict() == before.state_dict()
    assert play(after, script) == expected


@pytest.mark.parametrize("script", ["1 2 1", "1 =0 2 1"])
def test_a_look_at_a_resumed_generator_loses_no_sample(stored, script):
    def make():
        samples = (row(stored[0], n % 300) for n in itertools.count())
        return loader_for(samples, 100, sources=stored[0])

    before, after = make(), make()
    play(before, "2")
    after.load_state_dict(before.state_dict())
    assert play(after, script) == "0:200 0:200 1:400"


def test_one_resumed_batch_of_a_generator_does_not_come_again_in_the_next_epoch(stored):
    loader = loader_for((row(stored[0], n) for n in range(99)), sources=stored[0])
    loader.load_state_dict(loader.state_dict())
    assert play(loader, "=0 1 =1 1") == "0:0 1:4"


def test_a_generator_gets_on_by_one_batch_an_epoch(stored):
    loader = loader_for((row(stored[0], n) for n in range(99)), sources=stored[0])
    assert play(loader, "=0 1 =0 1 =1 1 1") == "0:0 0:4 1:8 2:12"


def test_naming_its_own_epoch_does_not_end_a_pass(crops):
    loader = loader_for(crops)
    batches = iter(loader)
    first = next(batches)
    loader.set_epoch(0)
    assert loader.state_dict()["position"] == 0
    assert places([first, *batches]) == places(loader_for(crops))
    batches = iter(loader)
    next(batches)
    loader.set_epoch(5)
    with pytest.raises(damacy.InvalidArgument, match="ended"):
        next(batches)


def test_an_older_iterator_cannot_begin_over_a_newer(crops):
    loader = loader_for(crops)
    older, newer = iter(loader), iter(loader)
    first = next(newer)
    with pytest.raises(damacy.InvalidArgument, match="ended"):
        next(older)
    assert places([first, *newer]) == places(loader_for(crops))


def test_a_thread_in_mid_batch_leaves_the_new_pass_alone(stored):
    """The old pass is held within its iterable until the new one has been asked for."""
    uri, values = stored
    inside, go_on, errors = threading.Event(), threading.Event(), []

    class Samples:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            epoch = self.epoch
            for number in range(290):
                if (epoch, number) == (0, 200):
                    inside.set()
                    go_on.wait(30)
                yield row(uri, number + epoch)

    def prefetch():
        with pytest.raises(damacy.InvalidArgument, match="ended") as caught:
            deque(loader, maxlen=0)
        errors.append(caught.value)

    loader = loader_for(Samples(), 2, sources=uri)
    (thread := threading.Thread(target=prefetch)).start()
    assert inside.wait(30)
    loader.set_epoch(1)
    threading.Timer(0.2, go_on.set).start()
    batches = list(loader)
    thread.join()
    assert rows_of(batches) == list(range(1, 291)) and len(errors) == 1
    voxels = np.concatenate([batch["image"][:, 0] for batch in batches])
    np.testing.assert_array_equal(voxels, values[1:291, :2])


@pytest.mark.parametrize("kind", [list, deque])
def test_a_resume_needs_the_order_of_its_pass(stored, kind):
    def start():
        samples = kind(row(stored[0], n) for n in range(24))
        return samples, loader_for(samples)

    samples, before = start()
    random.Random(0).shuffle(samples)
    batches = iter(before)
    seen = rows_of(itertools.islice(batches, 2))
    samples.reverse()  # neither the pass nor its state follows this
    state, rest = before.state_dict(), rows_of(batches)
    assert sorted(seen + rest) == list(range(24))

    samples, after = start()
    after.load_state_dict(state)
    for _ in range(2):
        with pytest.raises(damacy.InvalidArgument, match="not as it was"):
            next(iter(after))
    random.Random(0).shuffle(samples)
    assert rows_of(after) == rest

    shuffled_first = loader_for(samples)
    shuffled_first.load_state_dict(state)
    assert rows_of(shuffled_first) == rest


def test_the_order_tells_equal_boxes_of_two_sources_apart(stored, tmp_path):
    other, _ = numbered(tmp_path, (300, 8))
    samples = [row(stored[0], 0), row(other, 0)]
    loader = loader_for(samples, 1)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    samples.reverse()
    with pytest.raises(damacy.InvalidArgument, match="not as it was"):
        next(iter(loader))


def test_a_state_of_version_1_opens(stored):
    loader = loader_for([row(stored[0], n) for n in range(24)])
    state = {"version": 1, "epoch": 2, "position": 16, "finished": False}
    loader.load_state_dict(state | {"sampling": "7220055fce645da4", "locations": ""}, moved=True)
    assert (rows_of(loader), loader.epoch) == (list(range(16, 24)), 2)


def test_length_and_resume_follow_a_refilled_list(stored):
    samples = [row(stored[0], 0)]
    before, after = loader_for(samples), loader_for(samples)
    samples[:] = [row(stored[0], n) for n in range(24)]
    assert len(before) == 6
    play(before, "4")
    state = before.state_dict()
    del samples[1:]
    after.load_state_dict(state)
    samples[:] = [row(stored[0], n) for n in range(24)]
    assert rows_of(after) == list(range(16, 24))


def test_an_iterable_hears_of_the_epoch_before_it_is_used(stored):
    class Growing:
        def set_epoch(self, epoch):
            self.rows = range(4 * (epoch + 1))

        def __len__(self):
            return len(self.rows)

        def __iter__(self):
            return (row(stored[0], n) for n in self.rows)

    loader = loader_for(Growing(), sources=stored[0])
    assert (len(loader), len(list(loader)), len(list(loader))) == (1, 1, 2)
    loader.set_epoch(4)
    assert (len(loader), len(list(loader))) == (5, 5)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("fault", ["extent", "source", "outside", "type", "raises"])
def test_every_batch_before_an_error_comes(stored, fault, world_size):
    uri = stored[0]
    bad, error = {
        "extent": (Sample(uri, [(0, 2), (0, 2)]), damacy.InvalidArgument),
        "source": (row(uri + "-other", 0), damacy.InvalidArgument),
        "outside": (row(uri, 300), damacy.InvalidArgument),
        "type": ((0, 2), TypeError),
        "raises": (None, KeyError),
    }[fault]

    def samples():
        yield from (row(uri, n) for n in range(201))
        yield bad or {}["mine"]
        yield from (row(uri, n) for n in range(50))

    loader, batches = loader_for(samples(), sources=uri, rank=0, world_size=world_size), []
    with pytest.raises(error):
        batches += loader
    assert rows_of(batches) == [n for n in range(200) if n // 4 % world_size == 0]


def test_an_error_that_was_read_ahead_outlasts_a_break(stored):
    def samples():
        yield from (row(stored[0], n) for n in range(12))
        raise KeyError("mine")

    loader, batches = loader_for(samples(), sources=stored[0]), []
    next(iter(loader))
    with pytest.raises(KeyError, match="mine"):
        batches += loader
    assert rows_of(batches) == list(range(4, 12))
    assert list(loader) == []


def test_ctrl_c_while_a_resume_skips_loses_no_sample(stored):
    class Rows:
        given, interrupts = 0, iter([True])

        def __iter__(self):
            return self

        def __next__(self):
            if self.given == 700 and next(self.interrupts, False):
                raise KeyboardInterrupt
            self.given += 1
            return row(stored[0], (self.given - 1) % 300)

    loader = loader_for(Rows(), sources=stored[0])
    loader.load_state_dict(loader.state_dict() | {"position": 1000})
    with pytest.raises(KeyboardInterrupt):
        next(iter(loader))
    assert rows_of(itertools.islice(loader, 1)) == [100, 101, 102, 103]


def test_skip_does_not_replace_samples_during_an_outage(tmp_path, caplog):
    numbered(tmp_path / "a", (40, 40), chunks=(4, 4))

    def down(request, reply):
        return refusal(503, "SlowDown") if "/c/" in request.path else None

    with RangeServer(tmp_path, down) as server:
        crops = RandomCrops(f"{server.url}/a", (2, 2), n=8)
        loader = loader_for(crops, on_error="skip", storage_options={"deadline_s": 0.1})
        with loader, pytest.raises(damacy.StorageError, match="503") as caught:
            list(loader)
    assert caught.value.is_outage and "replacing" not in caplog.text


def test_a_box_counts_in_the_shifted_array_that_it_names(tmp_path):
    values = np.arange(400, dtype=np.int32).reshape(20, 20)
    source = {
        "image": ome_image(tmp_path / "image", values, "yx", translation=[0, 0]) + "/0",
        "label": ome_image(tmp_path / "label", values[5:, 8:], "yx", translation=[5, 8]) + "/0",
    }
    for name, corner in ("label", (1, 2)), ("image", (6, 10)):
        samples = [Sample(source[name], [(start, start + 3) for start in corner])]
        (batch,) = loader_for(samples, sources=[source])
        for field in source:
            np.testing.assert_array_equal(batch[field][0], values[6:9, 10:13])


@pytest.mark.parametrize(("count", "warns"), [(5, True), (6, False)])
def test_each_rank_hears_of_unequal_steps(stored, caplog, count, warns):
    for rank in range(2):
        caplog.clear()
        samples = (row(stored[0], n) for n in range(count))
        loader = loader_for(samples, 1, sources=stored[0], rank=rank, world_size=2)
        assert rows_of(loader) == list(range(rank, count, 2))
        assert ("drop_last=True" in caplog.text) == warns


def test_a_pass_sees_chunks_that_were_written_since_the_last(tmp_path):
    uri, values = numbered(tmp_path, (4, 4), first=1, chunks=(2, 4))
    (tmp_path / "c/1/0").rename(tmp_path / "later")
    loader = loader_for(damacy.Tiles(uri, (4, 4)))
    assert not next(iter(loader))["image"][0, 2:].any()
    (tmp_path / "later").rename(tmp_path / "c/1/0")
    np.testing.assert_array_equal(next(iter(loader))["image"][0], values)


def test_a_loader_that_has_not_started_can_be_pickled(crops):
    assert places(pickle.loads(pickle.dumps(loader_for(crops)))) == places(loader_for(crops))


class FirstRows:
    def __init__(self, uri):
        self.uri = uri

    def __iter__(self):
        return (row(self.uri, n) for n in range(99))


def test_a_loader_can_be_pickled_after_a_look(stored):
    with loader_for(FirstRows(stored[0]), sources=stored[0]) as loader:
        next(iter(loader))
        with pickle.loads(pickle.dumps(loader)) as copy:
            assert rows_of(copy) == rows_of(loader) == list(range(99))


def test_an_error_in_the_first_batch_does_not_hold_the_loader_in_its_epoch(tmp_path):
    uri, _ = numbered(tmp_path, (4, 4), chunks=(4, 4))
    (tmp_path / "c/0/0").write_bytes(b"damaged")
    loader = loader_for(RandomCrops(uri, (2, 2), n=24))

    def epoch_of_failed_pass():
        with pytest.raises(damacy.DecodeError):
            next(iter(loader))
        return loader.epoch

    assert [epoch_of_failed_pass() for _ in range(3)] == [0, 1, 2]
    loader.load_state_dict(state := loader.state_dict() | {"position": 8})
    assert [epoch_of_failed_pass() for _ in range(3)] == [2, 2, 2]
    assert loader.state_dict() == state


class Dataset:
    """Sized, and no list. `rows()` gives those of a pass."""

    def __init__(self, uri, rows):
        self.uri, self.rows = uri, rows

    def __len__(self):
        return 100

    def __iter__(self):
        return (row(self.uri, number) for number in self.rows())


def resumed_rows(uri, before, after):
    first = loader_for(Dataset(uri, before), 4, sources=[uri])
    deque(itertools.islice(first, 20), maxlen=0)
    second = loader_for(Dataset(uri, after), 4, sources=[uri])
    second.load_state_dict(first.state_dict())
    assert second.state_dict() == first.state_dict()
    return rows_of(second)


def test_resume_is_refused_for_an_iterable_that_is_shuffled_anew(stored):
    with pytest.raises(damacy.InvalidArgument, match="lost or come twice"):
        resumed_rows(stored[0], lambda: range(100), lambda: reversed(range(100)))


@pytest.mark.parametrize("after", [range(100), range(100, 200)], ids=["same", "drawn afresh"])
def test_resume_of_an_iterable_that_loses_nothing_skips_what_was_handed_out(stored, after):
    assert resumed_rows(stored[0], lambda: range(100), lambda: after) == list(after[80:])

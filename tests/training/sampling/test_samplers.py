import itertools
import os
import subprocess
from collections import Counter

import numpy as np
import pytest
from training_data import loader_for, numbered, places, save

import damacy
from damacy import Field, RandomCrops, Sample, Tiles
from damacy.distributed.ranks import Schedule, find_rank
from damacy.training.binding import bind
from damacy.training.sampling.foreground import scan


@pytest.fixture(scope="module")
def uris(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samplers")
    shapes = (6, 9), (8, 12)
    return [numbered(folder / str(s), s, 1000 * n, chunks=(4, 4))[0] for n, s in enumerate(shapes)]


def drawn_from(crops, epoch=0):
    return bind(crops, None, None, 1, None).draws.draw(epoch, np.arange(crops.n))


def test_the_samples_of_a_seed_never_change(uris):
    """Saved states depend on it. A change needs a new version of the state."""
    loader = loader_for(RandomCrops(uris, (3, 3), n=4, seed=5))
    loader.set_epoch(2)
    assert places(loader) == [(0, 1, 5, 9), (1, 1, 3, 3), (2, 0, 1, 5), (3, 0, 3, 4)]


def test_a_sample_depends_on_seed_epoch_and_index_alone(uris):
    def epoch(number, seed=0, batch_size=4, n=20):
        loader = loader_for(RandomCrops(uris, (3, 3), n, seed=seed), batch_size)
        loader.set_epoch(number)
        return places(loader)[:20]

    assert epoch(1) == epoch(1, batch_size=7, n=50)
    assert epoch(0) != epoch(1) != epoch(0, seed=1)


@pytest.mark.parametrize("locality", [{}, {"crops_per_region": 4, "mix": 12}], ids=str)
def test_every_crop_is_equally_likely(uris, locality):
    drawn = drawn_from(RandomCrops(uris, (3, 3), n=264_000, **locality))
    counts = Counter(map(tuple, np.column_stack([drawn.source, drawn.origin]).tolist()))
    assert len(counts) == 4 * 7 + 6 * 10
    assert 2750 < min(counts.values()) and max(counts.values()) < 3250  # noqa: SIM300


def test_crops_of_a_region_share_chunks(uris):
    drawn = drawn_from(RandomCrops(uris, (3, 3), n=120, crops_per_region=4, mix=12))
    regions = np.column_stack([drawn.source, drawn.origin // 4]).reshape(10, 4, 3, 3)
    assert (regions == regions[:, :1]).all() and (regions != regions[:, :, :1]).any()
    origins = drawn.origin.reshape(10, 4, 3, 2)
    assert (origins != origins[:, :1]).any()


def test_weights_flips_and_turns_come_in_their_shares(uris):
    drawn = drawn_from(RandomCrops(uris, (3, 3), 20_000, weights=[3, 1], flip=1, turn=(0, 1)))
    np.testing.assert_allclose(drawn.source.mean(), 0.25, atol=0.02)
    np.testing.assert_allclose(drawn.flips.mean(axis=0), [0, 0.5], atol=0.02)
    np.testing.assert_allclose(np.bincount(drawn.turns), 5000, atol=300)
    assert drawn_from(RandomCrops(uris, (3, 3), 1000, weights=[0, 1])).source.all()


@pytest.mark.parametrize("coarser", [1, 4])
@pytest.mark.parametrize("thinned", [False, True])
def test_crops_hold_foreground_in_the_share_asked_for(tmp_path, monkeypatch, coarser, thinned):
    if thinned:
        monkeypatch.setattr(scan, "_VOXELS", 0)
        monkeypatch.setattr(scan, "_LEAST_VOXELS", 24)
    labels = np.zeros((3, 96, 128), np.uint8)
    labels[0, :4, 120:] = labels[0, 48:52, 8:16] = labels[2, 60:64, 60:68] = 1
    sources = [
        {"image": save(tmp_path / f"{n}", each), "mask": save(tmp_path / f"{n}m", mask)}
        for n, (each, mask) in enumerate(zip(labels, labels[:, ::coarser, ::coarser], strict=True))
    ]

    def sampled(share):
        crops = RandomCrops(sources, (8, 8), 600, foreground="mask", foreground_share=share)
        (batch,) = loader_for(crops, 600, fields={"image": Field()})
        return batch["image"].any(axis=(1, 2)).mean(), batch

    hits, batch = sampled(1)
    assert hits == 1 and len(set(map(tuple, batch.origin))) > 100
    np.testing.assert_allclose(np.bincount(batch.source), [400, 0, 200], atol=40)
    assert 0.43 < sampled(0.5)[0] < 0.58
    with pytest.raises(damacy.InvalidArgument, match="no foreground mask"):
        loader_for(RandomCrops(sources[1], (8, 8), 1, foreground="mask"), fields={"image": Field()})


@pytest.mark.parametrize("world_size", [1, 3, 14])
def test_each_tile_comes_once_and_they_stitch(uris, world_size):
    wholes = [damacy.open(uri).read() for uri in uris]
    stitched, seen = [np.full_like(whole, -1) for whole in wholes], []
    for rank in range(world_size):
        loader = loader_for(Tiles(uris, (4, 5), overlap=1), 2, rank=rank, world_size=world_size)
        batches = list(loader)
        assert len(batches) == len(loader)
        seen += places(batches)
        for batch in batches:
            for source, (y, x), tile in zip(
                batch.source, batch.origin, batch["image"], strict=True
            ):
                stitched[source][y : y + 4, x : x + 5] = tile
    assert len(seen) == len({place[1:] for place in seen}) == 2 * 2 + 3 * 3
    for actual, whole in zip(stitched, wholes, strict=True):
        np.testing.assert_array_equal(actual, whole)


def test_ranks_get_disjoint_samples_and_equal_steps():
    for total, ranks, size, drop_last, equal in itertools.product(
        range(1, 40), (1, 2, 3, 5), (1, 2, 4), (False, True), (False, True)
    ):
        seen, steps = [], []
        for rank in range(ranks):
            schedule, position, shares = Schedule(rank, ranks, size, drop_last, equal), 0, []
            while taken := schedule.take(min(total - position, schedule.horizon)):
                shares.append(schedule.share(position, taken))
                position += taken
            assert max(map(len, shares), default=0) <= size
            assert not drop_last or {len(share) for share in shares} <= {size}
            steps.append(sum(map(bool, shares)))
            assert steps[-1] == schedule.steps(total)
            seen += itertools.chain(*shares)
        assert sorted(seen) == list(range(len(seen)))
        can_be_even = total >= ranks and (size > 1 or total % ranks == 0)
        if drop_last:
            assert len(seen) == total - total % (ranks * size)
        else:
            assert len(seen) == total if can_be_even or not equal else total - len(seen) < ranks
        assert len(set(steps)) == 1 or not (equal or drop_last or can_be_even)


SHELL = "SLURM_JOB_ID=9 SLURM_STEP_ID=1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=6 SLURM_PTY_PORT=7"


@pytest.mark.parametrize("has_terminal", [False, True])
def test_an_srun_typed_into_an_interactive_shell_has_its_ranks(monkeypatch, has_terminal):
    """It inherits the shell's variables. Only the shell's task has a terminal."""
    ends = os.openpty()
    # The first terminal that a session's leader opens becomes its own.
    script = f"exec 3<>{os.ttyname(ends[1])}; " * has_terminal + "echo; read line"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], start_new_session=True, **pipes) as task:
        task.stdout.readline()
        variables = dict(each.split("=") for each in f"{SHELL} SLURM_TASK_PID={task.pid}".split())
        monkeypatch.setattr("os.environ", variables)
        assert find_rank() == (0, 1 if has_terminal else 6)
    for end in ends:
        os.close(end)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 SLURM_PROCID=1 SLURM_NTASKS=2", (5, 8)),
        ("SLURM_PROCID=3 SLURM_NTASKS=4", (3, 4)),
        (
            "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=2",
            (1, 2),
        ),
        ("SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=4", (0, 1)),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8 SLURM_PROCID=0 SLURM_NTASKS=2", (3, 8)),
        ("RANK=1 WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", (1, 4)),
        ("PMI_RANK=2 PMI_SIZE=3", (2, 3)),
        (f"{SHELL} PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=2", (2, 3)),
        (f"{SHELL} PMI_RANK=0 PMI_SIZE=6", (0, 1)),
        (SHELL, (0, 1)),
        (f"{SHELL} SLURM_PROCID=4", (4, 6)),
        ("SLURM_JOB_ID=9 SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=4", (0, 1)),
        ("WORLD_SIZE=8 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8", (3, 8)),
        ("WORLD_SIZE=4 SLURM_PROCID=3 SLURM_NTASKS=4", (3, 4)),
        ("WORLD_SIZE=16 SLURM_PROCID=1 SLURM_NTASKS=2", None),
        ("WORLD_SIZE=2 LOCAL_RANK=1", None),
        ("RANK=2 WORLD_SIZE=2", None),
    ],
)
def test_rank_comes_from_the_launcher(monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", dict(each.split("=") for each in variables.split()))
    if expected:
        assert find_rank() == expected
    else:
        with pytest.raises(damacy.InvalidArgument, match="WORLD_SIZE"):
            find_rank()


def own_samples(uris, count=200):
    return [Sample(uris[i % 2], [(i % 4, i % 4 + 2), (i % 7, i % 7 + 3)]) for i in range(count)]


def test_a_list_of_samples_is_divided_among_the_ranks(uris):
    loaders = [loader_for(own_samples(uris), 8, rank=rank, world_size=3) for rank in range(3)]
    assert [len(loader) for loader in loaders] == [9, 9, 9]
    for _ in range(2):
        batches = [batch for loader in loaders for batch in loader]
        assert sorted(places(batches)) == [(i, i % 2, i % 4, i % 7) for i in range(200)]
    (_, source, y, x), corner = places(batches)[-1], batches[-1]["image"][-1, 0, 0]
    assert corner == 1000 * source + y * (9, 12)[source] + x


def test_an_endless_generator_goes_on_after_a_break_and_resumes(uris):
    loader = loader_for(itertools.cycle(own_samples(uris, 28)), 50, sources=uris)
    first = places(itertools.islice(loader, 3))
    state = loader.state_dict()
    second = places(itertools.islice(loader, 2))
    assert first + second == [(i, i % 2, i % 4, i % 7) for i in range(250)]
    resumed = loader_for(itertools.cycle(own_samples(uris, 28)), 25, sources=uris)
    resumed.load_state_dict(state)
    assert places(itertools.islice(resumed, 4)) == second
    with pytest.raises(TypeError, match="no length"):
        len(loader)


def test_bad_samples_are_refused(uris):
    good = own_samples(uris, 1)
    with pytest.raises(TypeError, match="sources="):
        loader_for(iter(good))
    for bad, message in [
        (Sample(uris[0], [(0, 2), (0, 4)]), "one extent"),
        (Sample(uris[0], [(5, 7), (0, 3)]), "lies outside"),
        (Sample(uris[1], [(0, 2), (0, 3)]), "not an array of exactly one"),
    ]:
        with pytest.raises(damacy.InvalidArgument, match=message):
            list(loader_for([*good, bad], sources=uris[0]))


@pytest.mark.parametrize(
    "options",
    [
        {"sources": []},
        {"shape": (0, 1)},
        {"n": 0},
        {"seed": -1},
        {"weights": [1]},
        {"weights": [0, 0]},
        {"turn": 0},
        {"foreground_share": 2},
        {"mix": 6, "crops_per_region": 4},
    ],
    ids=str,
)
def test_a_bad_option_is_named(uris, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RandomCrops(**{"sources": uris, "shape": (1, 1), "n": 1} | options)


def test_a_box_is_never_read_on_another_arrays_axes(tmp_path):
    image, values = numbered(tmp_path / "image", (20, 20), dims=["y", "x"])
    label = save(tmp_path / "label", values.T, dims=["x", "y"])

    def first_batch(named, *order):
        samples, fields = [Sample(named, np.s_[:4, 16:20])], dict.fromkeys(order, damacy.Field())
        with loader_for(samples, fields=fields, sources=[{"image": image, "label": label}]) as each:
            return next(iter(each))

    np.testing.assert_array_equal(first_batch(image, "image", "label")["image"][0], values[:4, 16:])
    for crop in first_batch(label, "label", "image").values():
        np.testing.assert_array_equal(crop[0], values.T[:4, 16:])
    for named in label, f"{label}/":
        with pytest.raises(damacy.InvalidArgument, match="boxes count on the axes"):
            first_batch(named, "image", "label")


def test_a_used_up_iterator_warns(tmp_path, caplog):
    uri, _ = numbered(tmp_path)
    with loader_for(iter([Sample(uri, np.s_[:2, :2])]), sources=[uri]) as loader:
        assert (len(list(loader)), caplog.text) == (1, "")
        assert list(loader) == []
    assert "used up" in caplog.text

"""Epochs, resuming, outputs, unreadable samples and lifetimes."""

import dataclasses
import gc
import itertools
import json
import shutil
import threading

import numpy as np
import pytest
from pipeline_helpers import CPU, GPU, MiB, run_script
from training_data import loader_for, numbered, places, save

import damacy
from damacy import Field, RandomCrops, Tiles


@pytest.fixture
def stored(tmp_path):
    return numbered(tmp_path / "a", (40, 60), chunks=(10, 10))


def check_voxels(batches, values, convert=np.asarray):
    for batch in batches:
        expected = [values[y : y + 5, x : x + 6] for y, x in batch.origin]
        np.testing.assert_array_equal(convert(batch["image"]), expected)


def test_epochs_differ_and_a_named_one_starts_over_after_a_break(device, stored):
    uri, values = stored
    loader = loader_for(RandomCrops(uri, (5, 6), n=42), 4, device)
    start = places(itertools.islice(loader, 2))
    loader.set_epoch(0)
    epochs = [list(loader), list(loader)]
    assert places(epochs[0])[:8] == start and places(epochs[0]) != places(epochs[1])
    assert (loader.epoch, len(loader), len(epochs[1])) == (1, 11, 11)
    loader.sampler.set_epoch(1)
    older = iter(loader)
    next(older)
    assert places(loader) == places(epochs[1])
    with pytest.raises(damacy.InvalidArgument, match="ended by a later one"):
        next(older)
    check_voxels(epochs[0] + epochs[1], values)
    assert loader.stats().batches_emitted == 2 + 11 + 11 + 1 + 11


@pytest.mark.parametrize("locality", [{}, {"crops_per_region": 3, "mix": 15}], ids=str)
def test_a_state_resumes_at_another_world_size(stored, locality):
    crops = RandomCrops(stored[0], (5, 6), n=53, seed=3, **locality)

    def run(world_size, batch_size, state, steps):
        seen, states = [], []
        for rank in range(world_size):
            with loader_for(crops, batch_size, rank=rank, world_size=world_size) as loader:
                if state:
                    loader.load_state_dict(json.loads(json.dumps(state)))
                loader.set_epoch(4)
                seen += places(itertools.islice(loader, steps))
                states.append(loader.state_dict())
        assert all(each == states[0] for each in states) and len(json.dumps(states[0])) < 200
        return sorted(seen), states[0]

    whole, end = run(1, 8, None, None)
    first, state = run(2, 4, None, 2)
    second, state = run(3, 2, state, 1)
    third, state = run(2, 5, state, None)
    assert (len(first), len(second)) == (16, 6)
    assert first + second + third == whole and state == end
    assert run(1, 8, end, None)[0] == []

    loader = loader_for(crops)
    loader.load_state_dict(end)
    assert len(places(loader)) == 53 and loader.epoch == 5


def test_a_foreign_or_damaged_state_is_refused(stored, tmp_path):
    uri, values = stored
    loader = loader_for(RandomCrops(uri, (5, 6), n=20))
    next(iter(loader))
    state = loader.state_dict()
    copy = shutil.copytree(uri, tmp_path / "copy")
    smaller = save(tmp_path / "smaller", values[1:])
    for crops in [
        RandomCrops(uri, (5, 6), n=20, seed=1),
        RandomCrops(uri, (5, 6), n=21),
        RandomCrops(smaller, (5, 6), n=20),
        Tiles(uri, (5, 6)),
    ]:
        with pytest.raises(damacy.InvalidArgument, match="another data set or sampler"):
            loader_for(crops).load_state_dict(state, moved=True)
    elsewhere = loader_for(RandomCrops(copy, (5, 6), n=20))
    with pytest.raises(damacy.InvalidArgument, match="moved=True"):
        elsewhere.load_state_dict(state)
    elsewhere.load_state_dict(state, moved=True)
    assert places(elsewhere)[0][0] == 4
    for change in {"version": 3}, {"version": None}, {"position": 21}, {"epoch": "1"}:
        with pytest.raises(damacy.InvalidArgument, match=next(iter(change))):
            loader.load_state_dict(state | change)


@pytest.mark.parametrize(
    "output", ["torch", "cupy", pytest.param("jax", marks=pytest.mark.jax), "numpy"]
)
@pytest.mark.parametrize("budget", [(256 + 3) << 10, 32 * MiB], ids=["tight", "ample"])
def test_tensors_belong_to_the_user(real_device, stored, output, budget):
    uri, values = stored
    fields = {"image": Field(), "half": Field("image", dtype="f16", std=64)}
    crops = RandomCrops(uri, (5, 6), n=120)
    if real_device is GPU and budget < MiB:
        pytest.skip("a GPU needs more memory for decoding")
    if output == "cupy" and real_device is CPU:
        with pytest.raises(damacy.InvalidArgument, match="cupy"):
            next(iter(loader_for(crops, output=output)))
        return
    if output == "jax" and real_device is GPU and __import__("jax").default_backend() != "gpu":
        pytest.skip("this JAX has no GPU backend")
    options = {"fields": fields, "output": output, "max_gpu_memory_bytes": budget}
    with loader_for(crops, 4, real_device, **options) as loader:
        kept = list(loader)
        halves = [(batch["half"], batch.origin) for batch in loader]
    del loader
    gc.collect()
    convert = {"torch": lambda x: x.cpu().numpy(), "cupy": lambda x: x.get()}.get(
        output, np.asarray
    )
    assert type(kept[0]["image"]).__module__.startswith(output) and len(kept) == 30
    check_voxels(kept, values, convert)
    for half, origin in halves:
        expected = (values[tuple(origin.T)] / 64).astype(np.float16)
        np.testing.assert_array_equal(convert(half)[:, 0, 0], expected, strict=True)


def test_a_plain_loop_copies_nothing(real_device, stored):
    loader = loader_for(RandomCrops(stored[0], (5, 6), n=200), 4, real_device, output="torch")
    # A copy's storage is torch's own, and so can be resized.
    assert not any(batch["image"].untyped_storage().resizable() for batch in loader)
    assert any(batch["image"].untyped_storage().resizable() for batch in list(loader))


@pytest.mark.gpu
def test_a_tensor_outlasts_work_on_a_side_stream(stored):
    import torch

    uri, values = stored
    side, late = torch.cuda.Stream(), []
    for batch in loader_for(RandomCrops(uri, (5, 6), n=120), 4, GPU, output="torch"):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            batch["image"] = batch["image"].clone()
        late.append(batch)
    side.synchronize()
    check_voxels(late, values, lambda x: x.cpu().numpy())


def test_jax_never_narrows_in_silence(stored):
    with pytest.raises(damacy.DtypeMismatch, match="jax_enable_x64"):
        loader_for(Tiles(stored[0], (5, 6)), fields={"image": Field(dtype="i64")}, output="jax")


@pytest.mark.parametrize("kind", ["random", "regions", "tiles", "listed"])
def test_skip_replaces_the_unreadable_samples_alone(safe_device, stored, tmp_path, kind, caplog):
    uri, values = stored
    sampler = {
        "random": RandomCrops(uri, (5, 6), n=60),
        "regions": RandomCrops(uri, (5, 6), n=60, crops_per_region=3),
        "tiles": Tiles(uri, (5, 6)),
        "listed": [damacy.Sample(uri, [(i // 2, i // 2 + 5), (i, i + 6)]) for i in range(50)],
    }[kind]
    sound = places(loader_for(sampler))
    for key in "1/2", "3/4":
        (tmp_path / "a/c" / key).write_bytes(b"not zstd")
    values[10:20, 20:30] = values[30:40, 40:50] = -1
    lost = [(i, y, x) for i, _, y, x in sound if (values[y : y + 5, x : x + 6] < 0).any()]
    assert lost

    with pytest.raises(damacy.DecodeError, match=r"a/c/\d/\d"):
        list(loader_for(sampler, 4, safe_device))
    batches = list(loader_for(sampler, 4, safe_device, on_error="skip"))
    check_voxels(batches, values)
    assert places(batches) == places(loader_for(sampler, 9, safe_device, on_error="skip"))
    changed = [new[0] for old, new in zip(sound, places(batches), strict=True) if old != new]
    assert changed == [index for index, _, _ in lost]
    reports = {(b.index[each.row], *each.origin): each.error for b in batches for each in b.skipped}
    assert all(isinstance(reports[each], damacy.DecodeError) for each in lost)
    assert f"replacing sample {lost[0][0]}" in caplog.text


def test_skip_gives_up_when_nothing_can_be_read(tmp_path):
    uri, _ = numbered(tmp_path, chunks=(20, 30))
    (tmp_path / "c/0/0").write_bytes(b"not zstd")
    with pytest.raises(damacy.DecodeError, match="stand-ins"):
        list(loader_for(RandomCrops(uri, (5, 6), n=2), on_error="skip"))


def test_closing_or_dropping_ends_the_threads(stored):
    gc.collect()
    before = set(threading.enumerate())
    gc.disable()
    try:
        loader = loader_for(RandomCrops(stored[0], (5, 6), n=100))
        batch = next(iter(loader))
        assert set(threading.enumerate()) - before
        del loader
        assert not set(threading.enumerate()) - before
    finally:
        gc.enable()
    check_voxels([batch], stored[1])
    with loader_for(Tiles(stored[0], (5, 6))) as loader:
        batches = iter(loader)
        next(batches)
    with pytest.raises(damacy.ShutdownError, match="closed"):
        next(batches)


def test_a_dataloader_worker_gets_a_clear_error(stored):
    script = """
        import sys, damacy
        from torch.utils.data import DataLoader, IterableDataset

        def make():
            return damacy.Loader(damacy.Tiles(sys.argv[1], (5, 6)), 2, device="cpu")

        class Wrapper(IterableDataset):
            def __init__(self, get):
                self.get = get
            def __iter__(self):
                yield from self.get()

        started = make()
        next(iter(started))
        for get in make, lambda: started:
            try:
                next(iter(DataLoader(Wrapper(get), num_workers=1, timeout=60)))
            except damacy.ShutdownError as error:
                print("num_workers=0" in str(error))
        print(len(list(started)))
    """
    finished = run_script(script, stored[0])
    assert finished.stdout.split() == ["True", "True", "40"], finished.stderr


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"output": "tf"}, {"on_error": "ignore"}, {"rank": 1}, {"num_workers": 2}],
    ids=str,
)
def test_a_bad_option_is_named(stored, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        loader_for(Tiles(stored[0], (5, 6)), **options)


def corners(uri, points):
    return [damacy.Sample(uri, [(y, y + 2), (x, x + 2)]) for y, x in points]


@pytest.mark.parametrize("cache", ["host_cache", "gpu_cache"])
def test_a_skipped_chunk_does_not_spoil_the_cache(safe_device, stored, tmp_path, cache):
    uri, _ = stored
    (tmp_path / "a/c/1/2").write_bytes(b"not zstd")
    options = {"on_error": "skip", f"{cache}_bytes": MiB}
    with loader_for(Tiles(uri, (10, 10)), 24, safe_device, **options) as loader:
        list(loader)
        before = getattr(loader.stats(), f"{cache}_misses")
        list(loader)
        assert getattr(loader.stats(), f"{cache}_misses") == before


def test_skip_finds_stand_ins_in_a_sorted_list(stored, tmp_path):
    uri, _ = stored
    (tmp_path / "a/c/0/0").write_bytes(b"not zstd")
    samples = corners(uri, [(y, x + left) for left in (0, 10) for y in range(8) for x in range(8)])
    batches = list(loader_for(samples, 16, on_error="skip"))
    assert sum(len({each.row for each in batch.skipped}) for batch in batches) == 64
    assert min(batch.origin[:, 1].min() for batch in batches) == 10


def test_a_list_is_known_by_its_boxes_and_their_order(stored):
    samples = corners(stored[0], [(y, 0) for y in range(9)])
    state = loader_for(samples).state_dict()
    loader_for(list(samples)).load_state_dict(state)
    with pytest.raises(damacy.InvalidArgument):
        loader_for(samples[::-1]).load_state_dict(state)
    with pytest.raises(TypeError, match="set's order"):
        loader_for(set(samples))


def test_resuming_on_more_ranks_than_samples_warns(stored, caplog):
    crops = RandomCrops(stored[0], (5, 6), n=12)
    before, after = loader_for(crops, 8), loader_for(crops, 8, rank=0, world_size=8)
    next(iter(before))
    after.load_state_dict(before.state_dict())
    assert list(after) == []
    assert "last 4 samples" in caplog.text


def test_close_during_a_submit_is_a_shutdown_error(stored):
    loader = loader_for(RandomCrops(stored[0], (5, 6), n=4000))
    batches = iter(loader)
    next(batches)
    request = loader._layout.request(loader._draws.draw(0, np.arange(4)))
    loader._reader._engine._parts.planners.stop()
    with pytest.raises(damacy.ShutdownError):
        loader._reader.submit(dataclasses.replace(request, alone=True))  # so it starts at once


def test_a_framework_that_cannot_use_the_gpu_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("damacy.training.loader.gpu_count", lambda: 8)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    crops = damacy.RandomCrops([numbered(tmp_path)[0]], (2, 2), 1)
    with damacy.Loader(crops, 1, max_gpu_memory_bytes=1 << 24) as loader:
        assert loader.device == "cpu"
    assert "torch cannot use the GPU" in caplog.text


def test_only_torch_batches_move(tmp_path):
    crops = damacy.RandomCrops([numbered(tmp_path)[0]], (2, 2), 1)
    with loader_for(crops) as loader, pytest.raises(TypeError, match='output="torch"'):
        next(iter(loader)).to("cpu")

"""The code in the docs runs as written, and their commands and links exist."""

import importlib.util
import os
import re
from pathlib import Path

import numpy as np
import pytest
import typer
from pipeline_helpers import CPU, volume, write

import damacy
from damacy.cli import COMMANDS

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "deploy/README.md", *sorted(ROOT.glob("docs/*.md"))]


class Enough(Exception):
    """Ends a loop that is meant to run for hours."""


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_only_example(page, **names):
    (example,) = examples(page)
    exec(example, names)
    return names


def test_each_page_with_code_has_a_test_here():
    for page in PAGES:
        name = str(page.relative_to(ROOT))
        assert not examples(name) or f'("{name}"' in Path(__file__).read_text()


def test_agent_example_reads_its_ranges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = np.random.default_rng(0).bytes(10_000)
    Path("data.bin").write_bytes(content)
    buffer = run_only_example("docs/agent.md")["buffer"]
    assert bytes(buffer[:150]) == content[512:612] + content[9000:9050]


def test_pipeline_example_gives_the_voxels(real_device, tmp_path):
    values = write(tmp_path, volume((16, 96, 96)), (8, 64, 64))
    names = {"crops": [(tmp_path, np.s_[:16, :96, :96])] * 8, "steps": 2}
    (ours,), (theirs,) = examples("docs/api.md"), examples("docs/c-library.md")
    if real_device is CPU:
        theirs = theirs.replace("device=0", 'device="cpu"')
    for example in ours, theirs:
        exec(example, names)
        assert (names.pop("x").cpu().numpy() == values).all()


def test_readme_example_gives_images_and_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write(f"{name}.zarr/image", np.full((40, 130, 130), 500, np.uint16), (16, 64, 64))
        write(f"{name}.zarr/label", np.full((40, 130, 130), 7, np.uint32), (16, 64, 64))
    seen = set()

    def step(image, label):
        seen.add((str(image.dtype), image.mean().item(), str(label.dtype), label.max().item()))

    run_only_example("README.md", step=step)
    assert seen == {("torch.bfloat16", 1.0, "torch.int64", 7)}


def test_disk_cache_example_makes_its_folder(tmp_path):
    write(tmp_path / "a", volume(), (16, 16))
    (example,) = examples("docs/disk-cache.md")
    names = {"damacy": damacy, "crops": damacy.RandomCrops(tmp_path / "a", (8, 8), 8)}
    exec(example.replace("/scratch/damacy", str(tmp_path / "cache")), names)
    with names["loader"] as loader:
        assert len(list(loader)) == len(list((tmp_path / "cache").iterdir())) == 1


def test_storage_example_sets_options_and_shows_no_secret():
    config = run_only_example("docs/storage.md", damacy=damacy, token="hush")["config"]
    assert config.storage_options["profile"] == "lab"
    assert "hush" not in repr(config) + repr(config.storage_options)


def test_training_examples_run_and_resume(tmp_path):
    import torch

    for name, value in ("0", 3), ("labels/nuclei/0", 1):
        write(tmp_path / name, np.full((1, 1, 32, 256, 260), value, np.uint8), (1, 1, 32, 128, 128))
    loop, _, locality, resuming, _ = examples("docs/training.md")

    def step(image, label):
        assert (image.shape, image.max(), label.min()) == ((8, 1, 1, 32, 256, 256), 3, 1)
        raise Enough

    names = {"fovs": [tmp_path], "step": step}
    with pytest.raises(Enough):
        exec(loop, names)
    loader, path = names["loader"], tmp_path / "last.pt"
    names |= {"torch": torch, "model": torch.nn.Linear(1, 1), "path": path, "epochs": 1}
    save, _, resume = resuming.partition("\n...\n")
    exec(save, names)
    loader.set_epoch(5)
    names |= {"Enough": Enough, "checkpoint": torch.load(path)}
    with pytest.raises(Enough):
        exec(resume.replace("...", "raise Enough"), names)
    assert (names["epoch"], names["batch"].index.tolist()) == (0, list(range(8, 16)))
    loader.close()

    exec(locality, names := names | {"shape": (1, 1, 8, 8, 8), "n": 16, "batch_size": 8})
    assert names["crops"].mix == 8


def test_split_example_leaves_out_the_missing_date(tmp_path, monkeypatch):
    import xarray

    monkeypatch.chdir(tmp_path)
    days = np.arange("2017-12-26", "2018-01-03", dtype="M8[D]").astype("M8[ns]")
    labels = {"time": days, "level": [250, 500, 850]}
    values = ("time", "level"), np.arange(24).reshape(8, 3)
    xarray.Dataset({"t": values}, labels).to_zarr("weather.zarr", consolidated=False)
    names = {"damacy": damacy, "missing_dates": days[2:3]}
    exec(examples("docs/training.md")[1], names)
    (batch,) = damacy.Loader(names["windows"], 8, fields={"t": damacy.Field()}, output="numpy")
    assert sorted(batch["t"][:, 0, 0]) == [1, 10, 13] and names["validation"]["t"].shape == (2, 2)


def test_distributed_example_gives_the_voxels(tmp_path, monkeypatch):
    from stores import program

    from damacy.cli.group.etcd_server import local_etcd

    for name in list(os.environ):
        if name.startswith(("ETCD", "UCX_", "SLURM_", "RANK", "WORLD_SIZE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    values = write(tmp_path / "data/volumes.zarr", np.full((16, 16), 9, np.uint8), (8, 8))
    crops = damacy.RandomCrops([tmp_path / "data/volumes.zarr"], (16, 16), n=8)
    names = {"damacy": damacy, "crops": crops, "node_rank": 0, "nodes": 1, "shape": (16, 16)}
    with local_etcd(program("etcd", "conda/bin"), tmp_path) as endpoint:
        monkeypatch.setenv("NIXL_ETCD_ENDPOINTS", endpoint)
        for example in examples("docs/distributed.md"):
            example = example.replace("/nvme", str(tmp_path)).replace("16 << 30", "16 << 20")
            exec(example, names)
            with names["loader"] as loader:
                assert (next(iter(loader))["image"].cpu().numpy() == values).all()


def test_store_recipes_give_the_voxels(tmp_path, monkeypatch):
    import published

    monkeypatch.chdir(tmp_path)
    data = published.weather()
    published.zipped_by_zarr(tmp_path, data)
    published.netcdf(tmp_path / "data.nc", data)
    repository = published.repository_at(published.icechunk_repository(tmp_path, data))
    *recipes, trusting = examples("docs/stores.md")
    for recipe, name in zip(recipes, ["wind", "heat", "wind", "wind"], strict=True):
        exec(recipe, names := {"store": repository.readonly_session("main").store})
        with names["loader"] as loader:
            batch = next(iter(loader))
            (t, y, x), (crops,) = batch.origin[0], batch.values()
            expected = data[name].values[t : t + 2, y : y + 16, x : x + 16]
            np.testing.assert_allclose(crops[0].cpu().numpy(), expected, rtol=1e-6)
    exec(trusting, names)
    assert "wind" in names["data"]


def test_world_example_gives_crops_at_its_spacing(tmp_path):
    from training_data import ome_image

    em = ome_image(tmp_path / "em", volume((70, 80, 80)), scale=[16] * 3)
    box = ome_image(tmp_path / "box", volume((60, 60, 60)), scale=[18] * 3, translation=[9] * 3)
    names = run_only_example("docs/alignment.md", damacy=damacy, em=em, box=box, n=1)
    with names["loader"] as loader:
        (batch,) = loader
    assert batch["label"].shape == (1, 64, 128, 128)
    assert 0.5 / 1.4 <= batch.transform[0, 0, 0] <= 0.5 / 0.7


def test_fields_in_tables_are_valid():
    names = {"Field": damacy.Field, "means": np.ones(2), "stds": np.ones(2)}
    fields = re.findall(r"`(Field\(.*\))`", (ROOT / "docs/training.md").read_text())
    assert fields and all(isinstance(eval(each, names), damacy.Field) for each in fields)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_and_paths_exist(page):
    app = typer.Typer()
    for command in COMMANDS:
        app.command()(command)
    commands = typer.main.get_command(app).commands
    text = page.read_text()
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    shell = (block for kind, block in blocks if kind in ("", "sh", "console"))
    lines = "".join(shell).splitlines()
    for line in lines + re.findall(r"`([^`\n]+)`", text):
        if found := re.match(r"(?:\$ )?damacy (\w+)(.*?)( -- |#|$)", line):
            known = {name for each in commands[found[1]].params for name in each.opts}
            assert set(re.findall(r"--[\w-]+", found[2])) <= known | {"--help"}, line
        if found := re.search(r"python -m ((?:damacy|benchmarks)(?:\.[a-z]\w*)*)", line):
            assert importlib.util.find_spec(found[1]), line
        for path in re.findall(r"(?<![\w/.])(?:agent|damacy|deploy|plugins|tests)/[\w./-]+", line):
            assert (ROOT / path).exists(), line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")}

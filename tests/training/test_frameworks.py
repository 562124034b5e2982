"""A Loader and its batches under the real Lightning, Accelerate and JAX."""

import copy
import itertools
import json
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pipeline_helpers import run_script
from training_data import loader_for, numbered, places

from damacy import Field, RandomCrops, Sample, Tiles

pytestmark = pytest.mark.filterwarnings("ignore")  # Lightning has much advice
FLOATS = {"fields": {"image": Field(dtype="f32")}, "output": "torch"}


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("frameworks"), (64, 4))[0]


def new_model():
    """It notes each batch's origins, by stage."""
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
            self.seen, self.dtypes = {}, set()

        def training_step(self, batch):
            rows = batch.origin[:, 0]
            assert batch["image"][:, 0, 0].tolist() == (4 * rows).tolist()
            self.seen.setdefault(self.trainer.state.stage.value, []).append(rows.tolist())
            self.dtypes.add(str(batch["image"].dtype))
            return (batch["image"] * self.weight).mean()

        validation_step = test_step = training_step

        def predict_step(self, batch):
            return batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    return Model()


def new_trainer(*callbacks, **settings):
    import lightning

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    settings |= {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
    return lightning.Trainer(accelerator="cpu", **quiet, **settings)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        ("32-true", "float32"),
        ("bf16-mixed", "float32"),
        ("bf16-true", "bfloat16"),
        ("16-true", "float16"),
        ("64-true", "float64"),
    ],
)
def test_lightning_runs_each_stage_at_each_precision(uri, precision, dtype):
    crops = RandomCrops(uri, (1, 4), n=4)
    tiles, model = loader_for(Tiles(uri, (16, 4)), 3, **FLOATS), new_model()
    trainer = new_trainer(max_epochs=2, precision=precision)
    trainer.fit(model, loader_for(crops, 2, **FLOATS), tiles)
    trainer.validate(model, tiles, verbose=False)
    trainer.test(model, tiles, verbose=False)
    predicted = trainer.predict(model, tiles)

    plain, covered = loader_for(crops, 2), [[0, 16, 32], [48]]
    assert model.seen == {
        "sanity_check": covered,
        "train": [batch.origin[:, 0].tolist() for _ in range(2) for batch in plain],
        "validate": covered * 3,
        "test": covered,
    }
    assert [batch.origin[:, 0].tolist() for batch in predicted] == covered
    assert model.dtypes == {f"torch.{dtype}"}


class RowsByEpoch:
    """It has no length, so Lightning takes its batches one ahead."""

    def __init__(self, uri):
        self.uri = uri

    def set_epoch(self, epoch):
        self.rows = range(10 * epoch, 10 * epoch + 6)

    def __iter__(self):
        return (Sample(self.uri, [(row, row + 1), (0, 4)]) for row in self.rows)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("crops", {"max_epochs": 3}),
        ("crops", {"max_epochs": 3, "limit_train_batches": 2}),
        ("no length", {"max_epochs": 3}),
        ("generator", {"max_steps": 6}),
        ("generator", {"max_epochs": 3, "limit_train_batches": 2}),
    ],
    ids=str,
)
def test_lightning_resumes_from_each_checkpoint_with_the_same_samples(
    uri, tmp_path, kind, settings
):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def fit(*callbacks, checkpoint=None):
        endless = (Sample(uri, [(n % 64, n % 64 + 1), (0, 4)]) for n in itertools.count())
        samples = {"no length": RowsByEpoch(uri), "generator": endless}.get(kind)
        sampler, sources = (samples, uri) if samples else (RandomCrops(uri, (1, 4), n=6), None)
        model, trainer = new_model(), new_trainer(*callbacks, **settings)
        with loader_for(sampler, 2, sources=sources, **FLOATS) as loader:
            trainer.fit(model, loader, ckpt_path=checkpoint)
        return model.seen["train"]

    whole = fit(
        ModelCheckpoint(tmp_path, "step-{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(tmp_path, "epoch-{step}", every_n_epochs=1, save_top_k=-1),
    )
    assert len(set(map(tuple, whole))) == len(whole) >= 6
    checkpoints = list(tmp_path.glob("*=[2-4].ckpt"))
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints:
        assert fit(checkpoint=checkpoint) == whole[int(checkpoint.stem[-1]) :], checkpoint.name


def test_lightning_fits_a_loader_without_a_length_that_was_used_before(uri):
    with loader_for(RowsByEpoch(uri), 3, sources=uri, **FLOATS) as loader:
        next(iter(loader))
        for _ in range(2):
            new_trainer(max_epochs=2).fit(model := new_model(), loader)
            assert model.seen["train"] == [[0, 1, 2], [3, 4, 5], [10, 11, 12], [13, 14, 15]]


def test_the_copies_of_a_script_that_lightning_starts_see_one_length(uri, monkeypatch):
    import lightning  # noqa: F401

    loader = loader_for(RandomCrops(uri, (1, 4), n=8), 2)
    for name, value in {"WORLD_SIZE": "2", "NODE_RANK": "0", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert len(loader) == 4


def test_a_batch_keeps_its_attributes_and_added_entries(uri):
    import torch
    from accelerate.utils import send_to_device
    from torch.distributed.utils import _apply_to_tensors  # FSDP's cast

    batch = next(iter(loader_for(RandomCrops(uri, (1, 4), n=4), **FLOATS)))
    added = {"names": ["a", "b"], "mask": np.ones(4), "more": {"weights": [torch.ones(4)]}}
    batch = batch | added
    moved = batch.to(torch.float64)
    assert moved["image"].dtype == moved["more"]["weights"][0].dtype == torch.float64
    assert batch["image"].dtype == torch.float32 and moved["mask"] is added["mask"]
    for other in (
        moved,
        copy.copy(batch),
        pickle.loads(pickle.dumps(batch)),
        send_to_device(batch, "cpu"),
        _apply_to_tensors(torch.Tensor.half, batch),
    ):
        assert (places([other]), other["names"]) == (places([batch]), ["a", "b"])


@pytest.mark.jax
@pytest.mark.parametrize("output", ["jax", "numpy"])
def test_a_batch_is_a_pytree_that_compiles_once(uri, output):
    import jax

    traces = []

    @jax.jit
    def doubled(batch):
        traces.append(batch.origin)
        return jax.tree.map(lambda x: 2 * x, batch)

    fields = {"image": Field(), "half": Field("image", std=2)}
    for batch in loader_for(RandomCrops(uri, (1, 4), n=12), fields=fields, output=output):
        result = doubled(batch)
        np.testing.assert_array_equal(result["half"][:, 0, 0], 4 * batch.origin[:, 0])
        assert result.origin is None  # and never that of the batch that was traced
        assert places([jax.device_put(batch)]) == places([batch])
        assert jax.vmap(lambda sample: sample["image"].max())(batch).shape == (4,)
    assert traces == [None]
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(batch)]
    assert paths == ["['half']", "['image']"]


def two_processes(script, *arguments, variables=lambda rank: {}):
    """Each prints JSON as its last line."""

    def run(rank):
        finished = run_script(script, rank, *arguments, **variables(rank))
        assert finished.returncode == 0, finished.stderr[-4000:]
        return json.loads(finished.stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def test_jax_processes_divide_the_epoch(uri):
    script = """
        import sys, jax, damacy
        rank, address, uri = sys.argv[1:]
        loader = damacy.Loader(damacy.Tiles(uri, (8, 4)), 2, device="cpu", output="jax")
        jax.config.update("jax_cpu_collectives_implementation", None)  # it would leave loopback
        jax.distributed.initialize(
            address, 2, int(rank), coordinator_bind_address=address,
            cluster_detection_method="deactivate", initialization_timeout=120,
        )
        print([batch.index.tolist() for batch in loader])
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    variables = {"JAX_PLATFORMS": "cpu"}
    seen = two_processes(script, address, uri, variables=lambda rank: variables)
    assert seen == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


def test_the_recipe_for_accelerate_resumes_on_two_ranks(uri, tmp_path):
    from test_docs import examples

    script = """
        import json, pathlib, sys, torch, damacy
        from accelerate import Accelerator

        rank, folder, uri, recipe = sys.argv[1:]
        store = f"file://{folder}/store"  # so that no port is opened for it
        torch.distributed.init_process_group("gloo", store, rank=int(rank), world_size=2)
        crops = damacy.RandomCrops(uri, (1, 4), n=50)
        checkpoint, epochs, runs = pathlib.Path(folder, "last"), 2, []

        def loss_of(model, batch):
            runs[-1].append([loader.epoch, int(batch.index[0])])
            return model(batch["image"].float()).mean()

        def time_to_save():
            return len(runs) == 1 and len(runs[0]) == 2

        for _ in range(2):
            runs.append([])
            model = torch.nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            exec(recipe)
            accelerator.wait_for_everyone()
        assert accelerator.num_processes == 2 and accelerator.prepare(loader) is loader

        tiles = damacy.Loader(damacy.Tiles(uri, (13, 4)), 2, device=accelerator.device)
        results = [index for batch in tiles for index in batch.index.tolist()]
        results = accelerator.gather_for_metrics(results, use_gather_object=True)
        print(json.dumps([*runs, sorted(results)]))
        accelerator.end_training()
    """

    def variables(rank):
        ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
        on_cpu = {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1}
        offline = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": 1}
        return ranks | on_cpu | offline

    (recipe,) = (each for each in examples("docs/training.md") if "Accelerator()" in each)
    seen = two_processes(script, tmp_path, uri, recipe, variables=variables)
    for rank, (whole, resumed, tiles) in enumerate(seen):
        assert whole == [[epoch, 16 * step + 8 * rank] for epoch in range(2) for step in range(3)]
        assert (resumed, tiles) == (whole[2:], list(range(5)))

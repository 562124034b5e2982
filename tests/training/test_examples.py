"""The scripts in docs/examples, under torchrun, and the training benchmark."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cli_support import environment
from pipeline_helpers import GPU, run_script
from recipe_data import write_years
from training_data import numbered, write_plate

import damacy

EXAMPLES = Path(__file__).parents[2] / "docs/examples"

# torchrun's own store listens on every address. It takes over this one, which is on loopback.
TORCHRUN = """
    import importlib, json, socket, sys
    from torch.distributed import TCPStore, run

    preloaded, launches = json.loads(sys.argv[1])
    for module in preloaded:
        importlib.import_module(module)

    def run_in_fork(*arguments, run_path=run.run_script_path):
        try:
            run_path(*arguments)
        except SystemExit as exit:  # torchrun would wait for ever for a result
            assert not exit.code

    run.run_script_path, stores = run_in_fork, []
    for arguments in launches:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        options = {"is_master": True, "multi_tenant": True, "master_listen_fd": listener.detach()}
        stores.append(TCPStore("127.0.0.1", port, **options))
        addresses = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
        run.main(addresses + arguments)
        print("launch ended", flush=True)
"""
SLOW_IMPORTS = ["torch._dynamo", "damacy.training.binding", "damacy.engine.reader"]
SLOW_IMPORTS += ["damacy.devices.cpu.device", "damacy.plugins.files.posix"]


def torchrun(device, script, *launches, preloaded=()):
    """A launch is (ranks, *arguments). Gives (epoch, indices of the samples, loss) of its steps.

    With modules to preload, the ranks are forks of torchrun, which spares each its imports.
    """
    variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    variables |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": f"{EXAMPLES}:{environment()['PYTHONPATH']}"}
    if device is GPU:
        launches, preloaded = [(1, *rest) for _, *rest in launches], ()  # NCCL: one rank a GPU
    else:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    forking = ["--run-path", "--start-method=fork"] if preloaded else []
    commands = [
        [*forking, f"--nproc-per-node={ranks}", *map(str, [EXAMPLES / script, *arguments])]
        for ranks, *arguments in launches
    ]
    finished = run_script(TORCHRUN, json.dumps([preloaded, commands]), timeout=280, **variables)
    assert finished.returncode == 0, finished.stderr[-6000:]
    return [
        [
            (int(epoch), json.loads(samples), float(loss))
            for epoch, samples, loss in re.findall(r"epoch (\d+) samples (\[.*?\]) loss (\S+)", log)
        ]
        for log in finished.stdout.split("launch ended")[:-1]
    ]


def check_training(steps, samples):
    seen = sorted((epoch, index) for epoch, indices, _ in steps for index in indices)
    assert seen == [(epoch, index) for epoch in range(3) for index in range(samples)]
    losses = [loss for _, _, loss in steps]
    assert np.mean(losses[-8:]) < 0.5 * np.mean(losses[:4])


def test_segmentation_example_learns_and_resumes(real_device, tmp_path):
    import torch

    truth = write_plate(tmp_path / "plate.zarr")
    paths = tmp_path / "plate.zarr", tmp_path
    launches = (1, *paths, 5), (2, *paths)
    before, after = torchrun(real_device, "segmentation.py", *launches, preloaded=SLOW_IMPORTS)
    assert [epoch for epoch, _, _ in before] == [0] * 5
    check_training(before + after, 48)
    found, nuclei = torch.load(tmp_path / "segmentation.pt").numpy()[0] > 0, truth[0]["label"] > 0
    assert (found & nuclei).sum() > 0.8 * (found | nuclei).sum()


def test_lightning_example_learns_and_resumes(real_device, tmp_path):
    write_plate(tmp_path / "plate.zarr", "0.4")
    paths = tmp_path / "plate.zarr", tmp_path
    launches, preloaded = [(2, *paths, 15), (2, *paths)], [*SLOW_IMPORTS, "lightning"]
    before, after = torchrun(
        real_device, "segmentation_lightning.py", *launches, preloaded=preloaded
    )
    check_training(before + after, 48)


@pytest.fixture
def upload(s3_server, tmp_path, monkeypatch):
    """Copies a folder to a bucket, and points the AWS variables at the server alone."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    variables = {
        "ENDPOINT_URL": s3_server.endpoint,
        "ACCESS_KEY_ID": s3_server.access_key,
        "SECRET_ACCESS_KEY": s3_server.secret_key,
        "REGION": s3_server.region,
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": tmp_path / "absent",
        "SHARED_CREDENTIALS_FILE": tmp_path / "absent",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", str(value))

    def upload(folder):
        bucket = s3_server.store("public")
        for file in filter(Path.is_file, folder.rglob("*")):
            bucket.put(str(file.relative_to(folder.parent)), file.read_bytes())
        return f"public/{folder.name}"

    return upload


def test_forecasting_example_learns(real_device, tmp_path, request):
    """From S3; but from files on a GPU, whose host may lack the server."""
    data = write_years(uri := tmp_path / "weather.zarr", 0, steps=(100, 12))
    present = data["wind"].notnull().any(["level", "latitude", "longitude"]).values[:100]
    samples = 2 * (present[:-2] & present[2:]).sum()
    if real_device is not GPU:
        uri = f"s3://{request.getfixturevalue('upload')(uri)}"
    preloaded = [*SLOW_IMPORTS, "xarray", "zarr"]
    check_training(*torchrun(real_device, "forecasting.py", (2, uri), preloaded=preloaded), samples)


def test_a_plate_is_found_with_and_without_listings(tmp_path, upload, s3_server):
    truth = write_plate(tmp_path / "plate.zarr", "0.4")
    path = upload(tmp_path / "plate.zarr")
    for uri in f"s3://{path}", f"{s3_server.endpoint}/{path}":
        labels = [image.labels["nuclei"].levels[0] for image in damacy.open(uri).images]
        assert len(labels) == 2
        np.testing.assert_array_equal(labels[1].read()[0, 0], truth[1]["label"])


def test_training_benchmark_compares_loader_with_the_others(tmp_path):
    for name in "ab":
        numbered(tmp_path / name, (64, 64))
    options = "--crop 8,8 --batch-size 4 --device cpu --workers 2 --seconds 0.05"
    command = [sys.executable, "-m", "benchmarks.training", tmp_path, *options.split()]
    finished = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    ratios = re.findall(r"Loader / (\w+) +[\d.]+", finished.stdout)
    assert ratios == ["Pipeline", "DataLoader"]

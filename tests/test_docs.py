"""The code in the docs runs as written."""

import re
from pathlib import Path

import numpy as np
from pipeline_helpers import volume, write

ROOT = Path(__file__).parent.parent


def run_first_example(page, **names):
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1], names)
    return names


def test_agent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = np.random.default_rng(0).bytes(10_000)
    Path("data.bin").write_bytes(content)
    buffer = run_first_example("docs/agent.md")["buffer"]
    assert bytes(buffer[:150]) == content[512:612] + content[9000:9050]


def test_pipeline(tmp_path):
    values = write(tmp_path, volume((16, 96, 96)), (8, 64, 64))
    crops = [(tmp_path, np.s_[:16, :96, :96])] * 8
    assert (run_first_example("docs/api.md", crops=crops)["x"].cpu().numpy() == values).all()


def test_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write(f"{name}.zarr/image", np.full((40, 130, 130), 500, np.uint16), (16, 64, 64))
        write(f"{name}.zarr/label", np.full((40, 130, 130), 7, np.uint32), (16, 64, 64))
    seen = set()

    def step(image, label):
        seen.add((str(image.dtype), image.mean().item(), str(label.dtype), label.max().item()))

    run_first_example("README.md", step=step)
    assert seen == {("torch.bfloat16", 1.0, "torch.int64", 7)}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)

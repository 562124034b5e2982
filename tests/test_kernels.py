"""Every kernel compiles, which needs NVRTC but no GPU."""

import importlib.util

import pytest
from pipeline_helpers import unavailable

from damacy.cuda import image_cache, kernels
from damacy.cuda.zstd import program


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (kernels, ["assemble", "check_streams", "gather", "reveal_framing"]),
        (program, program.KERNELS),
    ],
    ids=["assemble", "zstd"],
)
@pytest.mark.parametrize("sm", [75, 90])
def test_kernels_compile(module, names, sm, tmp_path, monkeypatch):
    if not importlib.util.find_spec("cupy"):
        unavailable("NVRTC is not installed: make install-cu13")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    image = module.compile_for.__wrapped__(sm)
    assert image.startswith(b"\x7fELF")
    assert all(name.encode() in image for name in names)
    (cached,) = (tmp_path / "damacy").iterdir()
    assert image_cache.load(cached.name) == image
    cached.write_bytes(cached.read_bytes()[:-1])
    assert image_cache.load(cached.name) is None

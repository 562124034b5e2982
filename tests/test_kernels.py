"""Every kernel compiles, which needs NVRTC but no GPU."""

import importlib.util

import pytest
from pipeline_helpers import unavailable

from damacy.cuda import image_cache, kernels


@pytest.mark.parametrize("sm", [75, 90])
def test_kernels_compile(sm, tmp_path, monkeypatch):
    if not importlib.util.find_spec("cupy"):
        unavailable("NVRTC is not installed: make install-cu13")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    image = kernels.compile_for.__wrapped__(sm)
    assert image.startswith(b"\x7fELF")
    assert b"assemble" in image and b"check_streams" in image
    (cached,) = (tmp_path / "damacy").iterdir()
    assert image_cache.load(cached.name) == image
    cached.write_bytes(cached.read_bytes()[:-1])
    assert image_cache.load(cached.name) is None

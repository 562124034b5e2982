"""Every kernel compiles, which needs NVRTC but no GPU."""

import importlib.util

import pytest
from pipeline_helpers import unavailable

from damacy.cuda import image_cache, kernels
from damacy.cuda.zstd import program


@pytest.mark.parametrize("module", [kernels, program], ids=["assemble", "zstd"])
def test_kernels_compile_for_the_oldest_gpu(module, tmp_path, monkeypatch):
    if not importlib.util.find_spec("cupy"):
        unavailable("NVRTC is not installed: make install-cu13")
    from cupy_backends.cuda.libs import nvrtc

    def unoptimised(program, options, real=nvrtc.compileProgram):  # takes a tenth of the time
        real(program, options + ["--Ofast-compile=max"] * (nvrtc.getVersion() >= (12, 9)))

    monkeypatch.setattr(nvrtc, "compileProgram", unoptimised)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    image = module.compile_for.__wrapped__(75)
    assert image.startswith(b"\x7fELF")
    assert all(name.encode() in image for name in module.KERNELS)
    (cached,) = (tmp_path / "damacy").iterdir()
    assert image_cache.load(cached.name) == image
    cached.write_bytes(cached.read_bytes()[:-1])
    assert image_cache.load(cached.name) is None

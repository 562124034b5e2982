"""Every kernel compiles, which needs NVRTC but no GPU."""

import ctypes
import importlib.util
import sys
import threading

import pytest
from format_helpers import GZIP, LITTLE, ZSTD
from pipeline_helpers import EMULATED, read_whole, unavailable, volume, write
from stores import SERVERS

from damacy.devices.cuda import image_cache, kernels, programs
from damacy.devices.cuda.decoders import decoder_types
from damacy.devices.cuda.inflate import program as inflate_program
from damacy.devices.cuda.lz4 import program as lz4_program
from damacy.devices.cuda.zstd import program

PROGRAMS = {"assemble": kernels, "zstd": program, "inflate": inflate_program, "lz4": lz4_program}


@pytest.mark.parametrize("module", PROGRAMS.values(), ids=PROGRAMS)
def test_kernels_compile_with_the_oldest_nvrtc(module):
    """Newer ones accept more, and a framework decides which one is installed."""
    if not (path := SERVERS / "oldest-nvrtc/lib/libnvrtc.so.12").exists():
        unavailable("the NVRTC of CUDA 12.0 is not installed: make servers")
    nvrtc, handle = ctypes.CDLL(str(path)), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(handle), module.source().encode(), b"", 0, None, None)
    options = (ctypes.c_char_p * 2)(b"-arch=sm_90", kernels.LANGUAGE.encode())
    status = nvrtc.nvrtcCompileProgram(handle, len(options), options)
    nvrtc.nvrtcGetProgramLog(handle, log := ctypes.create_string_buffer(1 << 20))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(handle))
    assert status == 0, log.value.decode()


@pytest.mark.parametrize("module", PROGRAMS.values(), ids=PROGRAMS)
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


@pytest.mark.parametrize("on_a_terminal", [True, False])
def test_programs_compile_side_by_side_and_a_terminal_is_told(on_a_terminal, monkeypatch, capsys):
    both = threading.Barrier(2, timeout=30)
    asked = threading.Event()

    def compile_for(*arguments):
        both.wait()
        assert asked.wait(30)

    monkeypatch.setattr(kernels, "compile_for", compile_for)
    monkeypatch.setattr(program, "compile_for", compile_for)
    monkeypatch.setattr(inflate_program, "compile_for", lambda sm, tuning: b"")
    monkeypatch.setattr(lz4_program, "compile_for", lambda sm: b"")
    monkeypatch.setattr(programs, "_QUIET_S", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: asked.set() or on_a_terminal)
    programs.compile_programs(90, decoder_types().values())
    assert ("kernels for sm_90" in capsys.readouterr().err) == on_a_terminal


def test_a_job_with_nvcomps_zstd_does_not_compile_ours(monkeypatch):
    compiled = []
    monkeypatch.setattr(kernels, "compile_for", lambda sm: compiled.append("assemble"))
    monkeypatch.setattr(program, "compile_for", lambda sm, tuning: compiled.append("zstd"))
    monkeypatch.setattr(inflate_program, "compile_for", lambda sm, tuning: b"")
    monkeypatch.setattr(lz4_program, "compile_for", lambda sm: b"")
    programs.compile_programs(90, decoder_types("nvcomp").values())
    assert compiled == ["assemble"]


@pytest.mark.parametrize("compressor", [ZSTD, GZIP], ids=["zstd", "gzip"])
def test_only_a_job_that_meets_deflate_compiles_inflate(
    emulator, compressor, monkeypatch, tmp_path
):
    compiled = []
    monkeypatch.setattr(inflate_program, "compile_for", lambda sm, _: compiled.append(sm) or b"")
    values = write(tmp_path, volume(), (8, 8), [LITTLE, compressor])
    assert (read_whole(EMULATED, tmp_path, values.shape, gpu_deflate=True) == values).all()
    assert compiled == [90] * (compressor is GZIP)

import pytest
from cli_support import call_damacy, error_of

from damacy.devices.cuda import context, kernels
from damacy.devices.cuda.inflate import program as inflate_program
from damacy.devices.cuda.lz4 import program as lz4_program
from damacy.devices.cuda.zstd import program


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """What NVRTC is asked for. test_kernels.py runs the real one."""
    asked = set()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(kernels, "compile_for", lambda sm: asked.add(("assemble", sm)))
    monkeypatch.setattr(program, "compile_for", lambda sm, tuning: asked.add(("zstd", sm)))
    monkeypatch.setattr(inflate_program, "compile_for", lambda sm, _: asked.add(("inflate", sm)))
    monkeypatch.setattr(lz4_program, "compile_for", lambda sm: asked.add(("lz4", sm)))
    return asked


def test_precompile_builds_all_programs_for_each_named_architecture(compiled, tmp_path):
    finished = call_damacy("precompile", "sm_90", "8.6", "120")
    assert (finished.returncode, str(tmp_path) in finished.stdout) == (0, True)
    names = "assemble", "zstd", "inflate", "lz4"
    assert compiled == {(name, sm) for name in names for sm in (86, 90, 120)}


def test_precompile_builds_for_the_gpus_here_by_default(emulator, compiled):
    assert call_damacy("precompile").returncode == 0
    assert {sm for _, sm in compiled} == {context.architecture(context.primary(0))}


def test_precompile_without_a_gpu_succeeds_and_says_how_to_name_one(compiled, monkeypatch):
    monkeypatch.setattr(context, "gpu_count", lambda: 0)
    finished = call_damacy("precompile")
    assert (finished.returncode, "precompile sm_90" in finished.stdout) == (0, True)
    assert not compiled


def test_precompile_refuses_what_is_no_architecture(compiled):
    assert "H100 is no GPU architecture" in error_of(call_damacy("precompile", "H100"))


def test_precompile_fails_where_nothing_can_be_kept(compiled, monkeypatch, tmp_path):
    (tmp_path / "damacy").touch()
    assert "set XDG_CACHE_HOME" in error_of(call_damacy("precompile", "sm_90"))

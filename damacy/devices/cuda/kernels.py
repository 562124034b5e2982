"""Compiles the .cu files, with the planner's tables declared ahead of them."""

from __future__ import annotations

import functools
import hashlib
from enum import IntEnum
from pathlib import Path
from typing import Any

from damacy.devices.cuda import image_cache
from damacy.devices.cuda.context import architecture
from damacy.devices.cuda.driver import Context, Module
from damacy.dtype import Dtype
from damacy.errors import InvalidArgument, NativeCudaError
from damacy.plan import resampling, tables

KERNELS = ("assemble", "read_sizes", "check_streams", "gather", "reveal_framing", "resample")
_FILES = (
    *("convert.cu", "chunk.cu", "walk.cu", "assemble.cu", "resample.cu"),
    *("checksums.cu", "check.cu", "gather.cu", "framing.cu"),
)
_STRUCTS = {
    "Source": tables.SOURCE,
    "Placement": tables.PLACEMENT,
    "Axis": tables.AXIS,
    "Stream": tables.STREAM,
    "Resampling": resampling.RESAMPLING,
}
_ENUMS: tuple[type[IntEnum], ...] = (
    Dtype,
    tables.Adjust,
    tables.Space,
    tables.Shuffle,
    tables.Codec,
    tables.Checksum,
    tables.Fault,
)
LANGUAGE = "-std=c++17"
INSTALL_HINT = (
    'install damacy with the extra cu13, or cu12 for a CUDA 12 driver, or pass device="cpu"'
)


class Kernels(Module):
    def __init__(self, context: Context) -> None:
        super().__init__(context, compile_for(architecture(context)), KERNELS)
        functions = list(self.kernels.values())
        self.assemble, self.read_sizes, self.check_streams = functions[:3]
        self.gather, self.reveal_framing, self.resample = functions[3:]


def source() -> str:
    lines = [
        "typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32;",
        "typedef unsigned long long u64; typedef long long i64;",
        f"constexpr int PLACE_BITS = {resampling.PLACE_BITS};",
        f"constexpr int WEIGHT_BITS = {resampling.WEIGHT_BITS};",
    ]
    for name, dtype in _STRUCTS.items():
        lines.append(f"struct {name} {{ i64 {', '.join(dtype.names or ())}; }};")
    for enum in _ENUMS:
        members = ", ".join(f"{member.name} = {member.value}" for member in enum)
        lines.append(f"namespace {enum.__name__} {{ enum {{ {members} }}; }}")
    for name in _FILES:
        lines += [f'#line 1 "{name}"', (Path(__file__).parent / name).read_text()]
    return "\n".join(lines)


def decoder_source(statuses: type[IntEnum], constants: dict[str, int], files: list[Path]) -> str:
    """Join a decoder's files, behind what it shares with the host."""
    members = ", ".join(f"{status.name} = {status.value}" for status in statuses)
    lines = [
        "using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned;",
        "using u64 = unsigned long long; using i64 = long long;",
        f"namespace Status {{ enum {{ {members} }}; }}",
        *(f"constexpr u32 {name} = {value};" for name, value in constants.items()),
    ]
    for path in files:
        lines += [f'#line 1 "{path.name}"', path.read_text()]
    return "\n".join(lines)


@functools.cache
def compile_for(sm: int) -> bytes:
    return compile_source(source(), sm)


def compile_source(text: str, sm: int) -> bytes:
    """Compile CUDA source with NVRTC.

    With CuPy's bare NVRTC binding, because its RawModule flushes subnormal floats to zero.
    """
    try:
        from cupy_backends.cuda.libs import nvrtc

        known = nvrtc.getSupportedArchs()
    except (ImportError, RuntimeError, OSError) as error:
        raise InvalidArgument(f"CuPy or NVRTC does not load ({error}); {INSTALL_HINT}") from error
    # For a GPU newer than this NVRTC, the driver compiles the PTX.
    target = f"sm_{sm}" if sm in known else f"compute_{max([a for a in known if a < sm] or [sm])}"
    key = hashlib.sha256(f"{nvrtc.getVersion()} {target} {text}".encode()).hexdigest()[:32]
    image = image_cache.load(key)
    if image is None:
        image = _compile(nvrtc, text, target)
        image_cache.store(key, image)
    return image


def _compile(nvrtc: Any, text: str, target: str) -> bytes:
    program = nvrtc.createProgram(text, "damacy.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={target}", LANGUAGE])
        image: bytes = nvrtc.getCUBIN(program) if "sm_" in target else nvrtc.getPTX(program)
        return image + b"\0"
    except nvrtc.NVRTCError:
        raise NativeCudaError(
            f"the kernels do not compile for {target}:\n{nvrtc.getProgramLog(program)}"
        ) from None
    finally:
        nvrtc.destroyProgram(program)

"""For the tests of our GPU decoders: data, damage, and guarded buffers on the host or a GPU."""

import contextlib
import ctypes
import os
import subprocess
import sys
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from damacy.devices.cuda import context, driver
from damacy.devices.cuda.decoder import DecoderCall, StreamColumns

POISON = 0xCD
SANITIZERS = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
KINDS = ("noise", "sparse", "camera", "floats", "labels", "constant", "text", "periodic", "skewed")


def make_data(kind, nbytes, seed=0):
    random, count = np.random.default_rng(seed), nbytes // 2 + 1
    if kind == "noise":
        return random.bytes(nbytes)
    if kind == "sparse":
        values = random.integers(2**16, size=count, dtype="u2") * (random.random(count) < 0.5)
    elif kind == "camera":
        values = (100 + random.poisson(20 + 900 * np.sin(np.arange(count) / 37) ** 8)).astype("u2")
    elif kind == "floats":
        values = np.sin(np.arange(count // 2 + 1) / 300).round(3).astype("f4")
    elif kind == "labels":
        runs = random.integers(1, 40, count // 64 + 1)
        row = np.repeat(random.integers(2000, size=len(runs), dtype="u2"), runs)
        values = np.resize(row, count) + (random.random(count) < 0.002)
    elif kind == "constant":
        values = np.full(nbytes, seed % 256, "u1")
    elif kind == "text":
        words = [random.integers(97, 123, 1 + i % 9, "u1").tobytes() for i in range(300)]
        values = np.frombuffer(b" ".join(words[i % 300] for i in random.zipf(1.3, count)), "u1")
    elif kind == "periodic":  # nearly every offset is a repeat offset
        values = np.resize(random.integers(256, size=random.integers(1, 70), dtype="u1"), nbytes)
        values[random.integers(nbytes + 1, size=nbytes // 12) % max(nbytes, 1)] += 1
    else:  # few symbols, for short codes and directly stored weights
        values = random.geometric(0.3, nbytes).astype("u1")
    return values.tobytes()[:nbytes]


def mutated(source, others, random):
    """Half of the changes fall near the start, on the headers."""
    changed = bytearray(source)
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        reach = len(changed) if random.random() < 0.5 else min(len(changed), 80)
        at, way = int(random.integers(max(reach, 1))), random.random()
        if way < 0.6 and changed:
            changed[at] ^= 1 << int(random.integers(8))
        elif way < 0.85:
            changed[at : at + 2] = [b"\0\0", b"\xff\xff", random.bytes(2)][random.integers(3)]
        elif way < 0.9:
            del changed[at:]
        elif way < 0.95:
            changed[at : at + int(random.integers(3))] = random.bytes(int(random.integers(3)))
        else:
            other = others[random.integers(len(others))][at : at + 200]
            changed[at : at + len(other)] = other
    return bytes(changed)


def is_sanitized():
    return "libasan" in os.environ.get("LD_PRELOAD", "")


def run_sanitized_script(path, *arguments):
    """In a new process, because ASan must be the first library that it loads."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
    }
    return subprocess.call([sys.executable, path, *map(str, arguments)], env=environment)


def run_fuzzer(text, library, seeds, folder, seconds):
    """Builds a libFuzzer target from C++ text, and runs it in `folder`."""
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    command = ["clang++", "-std=c++17", "-O1", "-fno-strict-aliasing", "-fsanitize=fuzzer"]
    command += [*SANITIZERS, "-fsanitize-address-use-after-return=never", "-xc++", "-"]
    subprocess.run([*command, library, "-o", folder / "fuzz"], input=text.encode(), check=True)
    limits = [f"-max_total_time={seconds}", "-max_len=4096", "-timeout=20", "-detect_leaks=0"]
    return subprocess.call(["./fuzz", "corpus", *limits], cwd=folder)


class Result(NamedTuple):
    status: IntEnum | None  # if no kernel gave one
    actual_bytes: int
    target: bytes

    @property
    def decoded(self):
        assert self.status == 0, self.status
        return self.target[: self.actual_bytes]


class Buffers:
    def run_call(self, decompress, status_type, sources, sizes, total, scratch_bytes):
        """Gives `decompress` a DecoderCall. `sizes` are those of the targets."""
        count = len(sources)
        contents = [*sources, *(bytes([POISON]) * size for size in (*sizes, scratch_bytes))]
        with self.placed(contents) as (addresses, read):
            table = np.full((6, count), -1, np.int64)
            table[0], table[1] = addresses[:count], [len(source) for source in sources]
            table[2], table[4] = sizes, addresses[count:-1]
            with self.placed([table.tobytes()]) as ((at,), read_table):
                columns = StreamColumns(*(at + 8 * count * row for row in range(6)))
                scratch = addresses[-1], scratch_bytes
                decompress(DecoderCall(columns, count, max(sizes), total, *scratch))
                table = np.frombuffer(read_table()[0], np.int64).reshape(6, count)
            after = read()
        assert after[:count] == contents[:count]
        numbers = table[5].view(np.int32)[:count].tolist()
        statuses = [None if number == -1 else status_type(number) for number in numbers]
        return list(map(Result, statuses, table[3].tolist(), after[count:-1]))


class HostBuffers(Buffers):
    """Each buffer is an allocation that ends where it does, so that ASan sees any overrun."""

    def __init__(self, library):
        self._library = ctypes.CDLL(str(library))
        self._libc = ctypes.CDLL(None)
        self._libc.malloc.restype = ctypes.c_void_p

    @contextlib.contextmanager
    def placed(self, contents):
        skews = [number * 7 % 16 for number in range(len(contents))]
        pairs = list(zip(skews, contents, strict=True))
        starts = [self._libc.malloc(skew + len(content)) for skew, content in pairs]
        for start, (skew, content) in zip(starts, pairs, strict=True):
            ctypes.memmove(start, bytes([POISON]) * skew + content, skew + len(content))

        def read():
            after = []
            for start, (skew, content) in zip(starts, pairs, strict=True):
                assert ctypes.string_at(start, skew) == bytes([POISON]) * skew
                after.append(ctypes.string_at(start + skew, len(content)))
            return after

        try:
            yield [start + skew for start, skew in zip(starts, skews, strict=True)], read
        finally:
            for start in starts:
                self._libc.free(ctypes.c_void_p(start))

    def launch(self, launch):
        kernel, grid, threads, words = launch
        self._library.launch(self._library[kernel], *grid, threads, (ctypes.c_int64 * 13)(*words))


class GpuBuffers(Buffers):
    """Buffers lie at all alignments in one allocation, with guard bytes between them."""

    GUARD = bytes([POISON]) * 33

    def __init__(self):
        self._context = context.primary(0)
        with self._context:
            self._stream = driver.Stream(self._context)

    @contextlib.contextmanager
    def placed(self, contents):
        packed = np.frombuffer(self.GUARD.join([*contents, b""]), np.uint8).copy()
        ends = np.cumsum([len(content) + len(self.GUARD) for content in contents]).tolist()
        starts = [0, *ends[:-1]]

        def read():
            self._stream.download(packed.ctypes.data, memory.address, packed.nbytes)
            self._stream.synchronize()
            parts = [packed[start:end].tobytes() for start, end in zip(starts, ends, strict=True)]
            assert all(part.endswith(self.GUARD) for part in parts)
            return [part[: -len(self.GUARD)] for part in parts]

        with self._context:
            memory = driver.DeviceMemory(self._context, packed.nbytes)
            self._stream.upload(memory.address, packed.ctypes.data, packed.nbytes, pinned=False)
            yield [memory.address + start for start in starts], read

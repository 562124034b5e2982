"""Runs the zstd kernels on a list of streams, on the host or on a GPU."""

import contextlib
import ctypes
from typing import NamedTuple

import numpy as np
from emulator.driver import build_zstd

from damacy.devices.cuda import context, driver, zstd
from damacy.devices.cuda.decoder import DecoderCall, StreamColumns
from damacy.devices.cuda.zstd import program
from damacy.devices.cuda.zstd.launches import launches
from damacy.devices.cuda.zstd.spreading import DEFAULT_SPREADING, Spreading

POISON = 0xCD
SANITIZERS = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def spreading_all(segment_log):
    """Every stream takes the way of large ones, in segments of this size."""
    return Spreading(1, 0, segment_log, segment_log, full_width=1 << 14)


class Result(NamedTuple):
    status: zstd.ZstdStatus
    actual_bytes: int
    target: bytes

    @property
    def decoded(self):
        assert self.status is zstd.ZstdStatus.OK
        return self.target[: self.actual_bytes]


class Device:
    def decode(self, sources, sizes, total=None, spreading=DEFAULT_SPREADING, spare_bytes=0):
        """`sizes` are those of the targets. With `spare_bytes` of scratch, passes are fewer."""
        count, total = len(sources), sum(sizes) if total is None else total
        contents = [*sources, *(bytes([POISON]) * size for size in sizes)]
        scratch_bytes = zstd.scratch_bytes(count, max(sizes), total, spreading) + spare_bytes
        contents.append(bytes([POISON]) * scratch_bytes)
        with self.placed(contents) as (addresses, read):
            table = np.full((6, count), -1, np.int64)
            table[0], table[1] = addresses[:count], [len(source) for source in sources]
            table[2], table[4] = sizes, addresses[count:-1]
            with self.placed([table.tobytes()]) as ((at,), read_table):
                columns = StreamColumns(*(at + 8 * count * row for row in range(6)))
                call = DecoderCall(columns, count, max(sizes), total, addresses[-1], scratch_bytes)
                for each in launches(call, self._tuning, spreading):
                    self.launch(each)
                table = np.frombuffer(read_table()[0], np.int64).reshape(6, count)
            after = read()
        assert after[:count] == contents[:count]
        statuses = map(zstd.ZstdStatus, table[5].view(np.int32)[:count].tolist())
        return list(map(Result, statuses, table[3].tolist(), after[count:-1]))


class Host(Device):
    """Each buffer is an allocation that ends where it does, so that ASan sees any overrun."""

    def __init__(self, tuning=program.DEFAULT_TUNING, flags=()):
        self._tuning = tuning
        self._library = ctypes.CDLL(str(build_zstd(tuning, flags)))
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


class Gpu(Device):
    """Buffers lie at all alignments in one allocation, with guard bytes between them."""

    GUARD = bytes([POISON]) * 33

    def __init__(self):
        self._context, self._tuning = context.primary(0), program.DEFAULT_TUNING
        with self._context:
            self._decoder, self._stream = (
                zstd.ZstdDecoder(self._context),
                driver.Stream(self._context),
            )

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

    def launch(self, launch):
        self._decoder.launch(launch, self._stream)

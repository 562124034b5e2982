import numpy as np
import pytest

from damacy.devices.cpu import compiled as for_any_processor
from damacy.devices.cpu.threads import compiled as for_this_processor


@pytest.mark.parametrize("build", [for_any_processor, for_this_processor], ids=["any", "this"])
@pytest.mark.parametrize("typesize", [1, 2, 3, 4, 8, 16, 255])
@pytest.mark.parametrize("count", [8, 120, 128, 136, 1000, 2312])
def test_unshuffle_is_right_in_vector_steps_and_their_remainders(build, typesize, count):
    elements = np.random.default_rng(count).integers(0, 256, (count, typesize), np.uint8)
    bits = np.unpackbits(elements, axis=1, bitorder="little")
    by_bit = np.packbits(bits.T, axis=1, bitorder="little")
    for unshuffle, rows in (
        (build.unshuffle_bytes, elements.T.copy()),
        (build.unshuffle_bits, by_bit.copy()),
    ):
        out = np.zeros((count + 1, typesize), np.uint8)
        unshuffle(out.ctypes.data, rows.ctypes.data, typesize, count)
        np.testing.assert_array_equal(out[:-1], elements)
        assert not out[-1].any()

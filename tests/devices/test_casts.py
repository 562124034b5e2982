"""Every source type to every output type, to the bit."""

import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from format_helpers import BFLOAT16, LITTLE, NUMPY_TYPES
from pipeline_helpers import CPU, drain, pipeline_for, read_whole, write

import damacy
from damacy.devices.cpu import compiled

TYPES = [*map(np.dtype, NUMPY_TYPES), BFLOAT16]
FLOATS = [dtype for dtype in TYPES if dtype.kind not in "iub"]
COUNT = 256


def hard_values(dtype):
    """Extremes, and values on and beside the ties of the narrower floats."""
    rng = np.random.default_rng(0)
    if dtype.kind == "b":
        return rng.random(COUNT) < 0.5
    values = np.frombuffer(bytearray(rng.bytes(COUNT * dtype.itemsize)), dtype)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        ties = [
            sign * ((1 << top) + (1 << top - bits) + nudge)
            for top, bits, nudge, sign in itertools.product(
                (12, 14, 30, 55, 62), (8, 11), (-1, 0, 1), (1, -1)
            )
        ]
        chosen = [info.min, info.max, 0, *(n for n in ties if info.min <= n <= info.max)]
    else:
        chosen = [0.0, -0.0, np.inf, -np.inf, np.nan, 65504, 65519.99, 65520, 6e-8, 2.98e-8, 1e-40]
        chosen += [1 + 2.0**-bits + n * 2.0**-40 for bits in (8, 11, 24) for n in (-1, 0, 1)]
        chosen += (rng.standard_normal(100) * 10.0 ** rng.integers(-8, 5, 100)).tolist()
    with np.errstate(all="ignore"):
        values[: len(chosen)] = np.array(chosen, dtype)
    return values


def nearest(value, dtype):
    """Rounded once, to even, in exact arithmetic; NumPy rounds some casts twice."""
    if value == 0 or not np.isfinite(float(value)):
        return float(value)
    info, exact = ml_dtypes.finfo(dtype), Fraction(value)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = round(abs(exact) / step) * step
    return np.copysign(np.inf if size > Fraction(float(info.max)) else float(size), float(value))


def expected_cast(values, output):
    with np.errstate(all="ignore"):
        if output not in FLOATS:
            return values.astype(output)
        numbers = (values.astype(np.float64) if values.dtype in FLOATS else values).tolist()
        return np.array([nearest(value, output) for value in numbers]).astype(output)


def is_lossless(source, output):
    return source not in FLOATS and np.can_cast(source, output, "safe")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("types")
    for dtype in TYPES:
        write(root / dtype.name, hard_values(dtype), (100,), [LITTLE])
    return root


@pytest.mark.parametrize("output", TYPES, ids=str)
def test_each_cast_is_right_to_the_bit(device, sources, output):
    allowed = [source for source in TYPES if output in FLOATS or is_lossless(source, output)]
    with pipeline_for(device, (COUNT,), len(allowed), dtype=output) as pipeline:
        pipeline.push(damacy.Sample(sources / source.name, [(0, COUNT)]) for source in allowed)
        rows = drain(device, pipeline)
    for source, row in zip(allowed, rows, strict=True):
        expected = expected_cast(hard_values(source), output)
        with np.errstate(invalid="ignore"):
            numbers = expected == expected
            assert ((row == row) == numbers).all(), source
        assert row[numbers].tobytes() == expected[numbers].tobytes(), source


@pytest.mark.parametrize("output", TYPES, ids=str)
def test_each_cast_is_right_on_a_processor_without_avx2(sources, output, monkeypatch):
    monkeypatch.setattr("damacy.devices.cpu.threads.compiled", compiled)
    test_each_cast_is_right_to_the_bit(CPU, sources, output)


@pytest.mark.parametrize(
    ("source", "output"),
    [("uint16", "int16"), ("int8", "uint64"), ("float16", "int64"), ("uint8", "bool")],
)
def test_lossy_integer_output_is_refused(sources, source, output):
    with pytest.raises(damacy.DtypeMismatch, match=f"holds {source}"):
        read_whole(CPU, sources / source, (COUNT,), dtype=output)


@pytest.mark.parametrize(
    ("dtype", "fill"), [("uint64", 2**64 - 3), ("int8", -5), ("float16", "NaN"), ("bool", True)]
)
def test_fill_value_is_cast_like_a_voxel(device, tmp_path, dtype, fill):
    values = write(tmp_path, np.zeros(9, dtype), (4,), box=slice(0, 1), fill_value=fill)
    for output in dtype, "float32":
        actual = read_whole(device, tmp_path, (9,), dtype=output)
        np.testing.assert_array_equal(actual, values.astype(output))

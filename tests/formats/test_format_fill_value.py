import math
import re

import numpy as np
import pytest
from format_helpers import NUMPY_TYPES, v2_document, v3_document

from damacy.errors import DecodeError
from damacy.formats import parse_array


def fill_bits(data_type, value):
    metadata = parse_array(v3_document(data_type=data_type, fill_value=value))
    assert isinstance(metadata.fill_value, np.generic)
    assert metadata.fill_value.dtype == metadata.dtype
    return int.from_bytes(metadata.fill_value.tobytes(), "little")


@pytest.mark.parametrize("data_type", [*NUMPY_TYPES, "bfloat16"])
def test_null_is_zero(data_type):
    assert fill_bits(data_type, None) == 0


@pytest.mark.parametrize("document", [v2_document(), v3_document()])
def test_missing_is_zero(document):
    document = {field: value for field, value in document.items() if field != "fill_value"}
    assert parse_array(document).fill_value == 0


@pytest.mark.parametrize(
    ("data_type", "value", "bits"),
    [
        ("bool", True, 1),
        ("bool", 1, 1),
        ("bool", 0.0, 0),
        ("bool", "true", 1),
        ("int8", -128, 0x80),
        ("int16", -2.0, 0xFFFE),
        ("int32", "7", 7),
        ("int32", [7], 7),
        ("uint8", False, 0),
        ("int64", -(2**63), 2**63),
        ("int64", 2**53 + 1, 2**53 + 1),
        ("uint64", 2**64 - 1, 2**64 - 1),
        ("uint64", str(2**64 - 1), 2**64 - 1),
        ("float16", "NaN", 0x7E00),
        ("float16", "0x7d01", 0x7D01),
        ("float32", "NaN", 0x7FC00000),
        ("float32", "nan", 0x7FC00000),
        ("float32", math.nan, 0x7FC00000),
        ("float32", "Infinity", 0x7F800000),
        ("float32", "-Infinity", 0xFF800000),
        ("float32", -math.inf, 0xFF800000),
        ("float32", 1e40, 0x7F800000),
        ("float32", -0.0, 0x80000000),
        ("float32", 0.1, 0x3DCCCCCD),
        ("float32", 1, 0x3F800000),
        ("float32", "1.5", 0x3FC00000),
        ("float32", "0x7f800001", 0x7F800001),  # a signalling NaN
        ("float32", "0x0", 0),
        ("float64", "0xFFF0000000000123", 0xFFF0000000000123),
        ("bfloat16", "NaN", 0x7FC0),
        ("bfloat16", "0x7f81", 0x7F81),
        ("bfloat16", -1.5, 0xBFC0),
    ],
)
def test_each_spelling_gives_its_bits(data_type, value, bits):
    assert fill_bits(data_type, value) == bits


def test_big_endian_fill_is_native():
    assert parse_array(v2_document(dtype=">i2", fill_value=258)).fill_value.tobytes() == b"\x02\x01"


@pytest.mark.parametrize(
    ("data_type", "value"),
    [
        ("bool", 2),
        ("uint8", 256),
        ("uint8", -1),
        ("int32", 1.5),
        ("int32", "NaN"),
        ("int32", math.inf),
        ("uint64", 2**64),
        ("uint64", float(2**64)),
        ("float64", "0x7fc00000"),
        ("float32", "none"),
        ("float32", [0.0, 1.0]),
        ("float32", {}),
    ],
)
def test_values_that_the_type_cannot_hold_are_refused(data_type, value):
    with pytest.raises(DecodeError, match=re.escape(f"fill_value {value!r}") + f".*{data_type}"):
        fill_bits(data_type, value)

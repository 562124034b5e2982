import google_crc32c
import numpy as np
import pytest
from format_helpers import BIG, CRC32C, LITTLE, sharding, transpose, v3_document

from damacy.errors import DecodeError
from damacy.formats import parse_array

ABSENT = 2**64 - 1


def index_format(*codecs):
    return parse_array(v3_document(codecs=list(codecs))).shard_index


def with_checksum(entries):
    data = np.array(entries, "<u8").tobytes()
    return data + google_crc32c.value(data).to_bytes(4, "little")


def test_entries_may_come_in_any_order_with_gaps_and_repeats():
    index = index_format(sharding([2, 3]))
    assert (index.nbytes, index.n_chunks, index.at_start) == (68, 4, False)
    entries = index.parse(with_checksum([[90, 10], [ABSENT, ABSENT], [0, 7], [0, 7]]), 168)
    assert entries.dtype == np.int64
    assert entries.tolist() == [[90, 10], [-1, -1], [0, 7], [0, 7]]


def test_rows_follow_the_arrays_axes():
    index_codecs = [transpose(2, 0, 1), BIG]
    index = index_format(transpose(1, 0), sharding([2, 2], index_codecs=index_codecs))
    entries = np.arange(1, 13).reshape(2, 3, 2)
    stored = entries.transpose(1, 0, 2).transpose(2, 0, 1).astype(">u8").tobytes()
    parsed = index.parse(stored, 1000)
    assert parsed.tolist() == entries.reshape(-1, 2).tolist()
    assert parsed.flags.c_contiguous


@pytest.mark.parametrize(
    ("location", "entry", "message"),
    [
        ("end", [ABSENT, 5], "only one"),
        ("end", [5, ABSENT], "only one"),
        ("end", [5, 0], "empty"),
        ("end", [60, 5], "overlaps the index"),
        ("start", [35, 5], "overlaps the index"),
        ("start", [96, 5], "past the end"),
        ("end", [2**63 - 1, 2**63 - 1], "past the end"),
        ("end", [2**63, 5], "past the end"),
        ("end", [5, 2**64 - 2], "past the end"),
    ],
)
def test_bad_entry_is_named(location, entry, message):
    index = index_format(sharding([2, 6], index_location=location))
    with pytest.raises(DecodeError, match=f"entry 1 .*{message}"):
        index.parse(with_checksum([[40, 5], entry]), 100)


@pytest.mark.parametrize(("location", "entry"), [("end", [0, 64]), ("start", [36, 64])])
def test_entry_may_fill_the_file(location, entry):
    index = index_format(sharding([2, 6], index_location=location))
    assert index.parse(with_checksum([entry, entry]), 100).tolist() == [entry, entry]


def test_bad_checksum_is_refused():
    stored = bytearray(with_checksum([[0, 5]]))
    stored[0] ^= 1
    with pytest.raises(DecodeError, match=r"shard index.*crc32c"):
        index_format(sharding([4, 6], index_codecs=[LITTLE, CRC32C])).parse(stored, 100)


@pytest.mark.parametrize(("n_read", "file_size"), [(0, 0), (19, 19), (19, 100), (20, 19)])
def test_truncated_file_is_refused(n_read, file_size):
    with pytest.raises(DecodeError, match="truncated"):
        index_format(sharding([4, 6])).parse(with_checksum([[ABSENT, ABSENT]])[:n_read], file_size)

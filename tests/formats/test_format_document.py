import json
import math

import pytest
from format_helpers import v2_document, v3_document

from damacy.errors import DecodeError
from damacy.formats import is_group, parse_document
from damacy.formats.limits import MAX_METADATA_BYTES, MAX_METADATA_NESTING

DOCUMENT = v3_document(attributes={"unit": "µm"})
TEXT = json.dumps(DOCUMENT, indent=2, ensure_ascii=False).replace("\n", "\r\n") + "\r\n"


@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"],
)
def test_encodings_of_editors_are_read(encoding):
    assert parse_document(TEXT.encode(encoding)) == DOCUMENT


def test_bare_non_finite_numbers_are_read():
    nan, *infinities = parse_document(b'{"a": [NaN, Infinity, -Infinity]}')["a"]
    assert math.isnan(nan)
    assert infinities == [math.inf, -math.inf]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\r\n", "empty"),
        (b'{\n"a": 1\n"b": 2}', "line 3, column 1"),
        (b"<html>Access denied</html>", "<html>Access denied"),
        (TEXT.encode("cp1252"), "save it as UTF-8"),
        (TEXT.encode() + b"\0", "Extra data"),
        (b"[1]", "must be a JSON object"),
        (b'{"a": ' + b"1" * 5000 + b"}", "too many digits"),
        (b"[" * 200 + b'"' + b'\\"' * 200_000, "nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal_says_what_is_wrong(data, message):
    with pytest.raises(DecodeError, match=message):
        parse_document(data)


def test_document_past_the_size_limit_is_refused():
    with pytest.raises(DecodeError, match=f"limit of {MAX_METADATA_BYTES}"):
        parse_document(bytes(MAX_METADATA_BYTES + 1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_nesting_limit_counts_depth_outside_strings(encoding):
    def nested(depth):
        text = '{"b": "\\"[[[[{{{{", "a": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
        return text.encode(encoding)

    assert parse_document(nested(MAX_METADATA_NESTING))["b"] == '"[[[[{{{{'
    with pytest.raises(DecodeError, match="nested deeper"):
        parse_document(nested(MAX_METADATA_NESTING + 1))


def test_is_group_tells_groups_from_arrays():
    assert is_group({"zarr_format": 2})
    assert is_group({"zarr_format": 3, "node_type": "group"})
    assert not any(map(is_group, [v2_document(), v3_document(), {}]))

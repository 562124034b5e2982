import itertools
import math
import re
import sys

import numpy as np
import pytest
import typer
from cli_support import call_damacy, error_of, run_damacy
from format_helpers import CRC32C, GZIP, LITTLE, ZSTD, transpose
from pipeline_helpers import CPU, EMULATED, blosc, pipeline_for, store, volume, write

from damacy.cli.crops import parse_crop
from damacy.cli.inspect.chunk_shape import amplification, chunks_touched, suited_chunk_shape
from damacy.cli.inspect.command import fit_crop, inspect
from damacy.cli.inspect.cost import sample_crops
from damacy.cli.terminal import CommandError
from damacy.errors import DecodeError
from damacy.formats import parse_array, parse_document

GROUP = b'{"zarr_format": 3, "node_type": "group"}'
COARSE, FINE = (32, 128, 128), (4, 32, 32)
# Codecs, chunks and shards.
LAYOUTS = {
    "raw": ([LITTLE], COARSE, None),
    "raw, transposed": ([transpose(2, 1, 0), LITTLE], COARSE, None),
    "raw, crc32c": ([LITTLE, CRC32C], COARSE, None),
    "zstd": ([LITTLE, ZSTD], COARSE, None),
    "zstd, sharded": ([LITTLE, ZSTD], FINE, COARSE),
    "blosc": ([LITTLE, blosc(blocksize=16384)], COARSE, None),
    "blosc, fetched whole": ([LITTLE, blosc(blocksize=2048)], (16, 32, 32), COARSE),
    "blosc, crc32c": ([LITTLE, blosc(blocksize=16384), CRC32C], COARSE, None),
    "blosc, stored": ([LITTLE, blosc(clevel=0)], COARSE, None),
    "blosclz": ([LITTLE, blosc("blosclz")], COARSE, None),
}


@pytest.fixture
def shown(capsys):
    def run(uri, crop=None):
        inspect(str(uri), crop)
        return capsys.readouterr().out

    return run


def costs_in(text):
    figures = re.search(r"([\d,.]+) bytes read and ([\d,.]+) decoded", text).groups()
    return [float(figure.replace(",", "")) for figure in figures]


def stats_of_crops_one_by_one(device, path, crop, **fields):
    metadata = parse_array(parse_document((path / "zarr.json").read_bytes()))
    samples = sample_crops(str(path), metadata, crop)
    with pipeline_for(device, crop, max_gpu_memory_bytes=2**27, **fields) as pipeline:
        for sample in samples:
            pipeline.push([sample])
            pipeline.pop().release()
        return pipeline.stats(), len(samples) * math.prod(crop) * metadata.dtype.itemsize


@pytest.mark.parametrize("name", LAYOUTS)
def test_estimates_equal_a_pipelines_stats(tmp_path, shown, name):
    codecs, chunks, shards = LAYOUTS[name]
    write(tmp_path, volume((32, 128, 256)), chunks, codecs, shards)
    stats, wanted = stats_of_crops_one_by_one(CPU, tmp_path, (2, 40, 40))
    decoded = stats.decode.output_bytes + stats.host_decode.output_bytes
    expected = [stats.io.input_bytes / wanted, decoded / wanted]
    assert costs_in(shown(tmp_path, "2,40,40")) == pytest.approx(expected, abs=0.051)


@pytest.mark.parametrize(
    ("codecs", "chunks", "beside_gpu", "on_cpu"),
    [
        ([LITTLE, ZSTD], (16, 16), "GPU\n", "CPU device"),
        ([LITTLE, blosc("lz4")], (16, 16), "GPU\n", "CPU device"),
        ([LITTLE, GZIP], (16, 16), "GPU\n", "CPU device"),
        ([LITTLE, ZSTD], (2049, 1024), "GPU, or the host stage where", "CPU device, or the host"),
        ([LITTLE, blosc("blosclz")], (16, 16), "host stage, since the GPU has no", "CPU device"),
        ([LITTLE, ZSTD, GZIP], (16, 16), "host stage, with Python", "host stage, with Python"),
    ],
)
@pytest.mark.usefixtures("emulator")
def test_inspect_names_the_decoder_that_a_pipeline_uses(
    tmp_path, shown, codecs, chunks, beside_gpu, on_cpu
):
    write(tmp_path, volume((16, 16)), chunks, codecs)
    text = shown(tmp_path)
    for device, label, said in (EMULATED, "a GPU", beside_gpu), (CPU, "the CPU", on_cpu):
        assert re.search(f"on {label} +decoded by the {said}", text)
        stats, _ = stats_of_crops_one_by_one(device, tmp_path, (8, 8))
        assert ", or" in said or bool(stats.chunks_host_decoded) == said.startswith("host")


def test_inspect_says_when_chunk_headers_overrule_the_metadata(tmp_path, shown):
    write(tmp_path, volume((64, 64)), (64, 64), [LITTLE, blosc("blosclz", clevel=9)])
    document = tmp_path / "zarr.json"
    document.write_text(document.read_text().replace("blosclz", "zstd"))
    assert "the host stage takes all with 1, all with 8, all with 64 crops" in shown(tmp_path)


def test_the_better_chunk_shape_delivers_what_it_promises(tmp_path, shown):
    values = volume((16, 256, 256))
    write(tmp_path / "old", values, values.shape)
    text = shown(tmp_path / "old", "1,128,128")
    shape, promised = re.search(r"better +chunks of (.*), in .* about ([\d.]+)", text).groups()
    write(tmp_path / "new", values, parse_crop(shape), shards=values.shape)
    again = shown(tmp_path / "new", "1,128,128")
    assert costs_in(text)[1] == 64
    assert costs_in(again)[1] == pytest.approx(float(promised), rel=0.1)
    assert "better " not in again.partition("\n")[2]


def test_chunks_touched_equals_a_count():
    for length, chunk in itertools.product(range(1, 12), repeat=2):
        for crop in range(1, length + 1):
            origins = range(length - crop + 1)
            counts = [len({(at + i) // chunk for i in range(crop)}) for at in origins]
            assert chunks_touched((length,), (chunk,), (crop,)) == pytest.approx(np.mean(counts))


@pytest.mark.parametrize(
    ("shape", "crop"),
    [
        ((10**12,), (10**6,)),
        ((9, 3, 500, 2000, 2000), (1, 1, 128, 128, 128)),
        ((2,) * 31, (2,) * 31),
    ],
)
def test_suited_chunks_are_of_a_useful_size(shape, crop):
    chunk = suited_chunk_shape(shape, crop, 2)
    assert 2**14 < 2 * math.prod(chunk) <= 2**20
    assert amplification(shape, chunk, crop) <= 2


def test_each_node_of_a_hierarchy_is_described(tmp_path, shown):
    for name in "10", "2":
        write(tmp_path / name, volume(), (16, 16))
    write(tmp_path / "labels/nuclei", volume(dtype="uint8"), (8, 8), shards=(16, 16), box=0)
    write(tmp_path / "scalar", volume(()), ())
    strings = (tmp_path / "2/zarr.json").read_bytes().replace(b"uint16", b"string")
    store(tmp_path, {"zarr.json": GROUP, "labels/zarr.json": GROUP, "names/zarr.json": strings})
    store(tmp_path, {"broken/.zarray": b"{"})
    text = shown(tmp_path, "8,8")
    nodes = re.findall(r"^ {2,4}(\S+)  (.*)", text.replace(f"{tmp_path}/", ""), re.MULTILINE)
    assert [(name, said[:48]) for name, said in nodes] == [
        ("2", "32 x 48 uint16, Zarr v3"),
        ("10", "32 x 48 uint16, Zarr v3, laid out as 2"),
        ("broken", "not read: broken/.zarray: the metadata is not va"),
        ("labels", "group"),
        ("labels/nuclei", "32 x 48 uint8, Zarr v3"),
        ("names", "not read: names/zarr.json: data_type 'string' is"),
        ("scalar", "scalar uint16, Zarr v3"),
    ]
    assert "8 x 8 (64 B), in shards of 16 x 16" in text
    assert re.search(r"\d+% of the sampled chunks are absent", text)
    assert "nothing to crop" in text


def test_a_group_that_lists_nothing_says_so(tmp_path, shown):
    assert "nothing is listed" in shown(store(tmp_path, {"zarr.json": GROUP}))


def test_a_listing_that_is_cut_short_says_so(tmp_path, shown, monkeypatch):
    store(tmp_path, {f"{name}/zarr.json": GROUP for name in "abc"})
    monkeypatch.setattr(sys.modules[inspect.__module__], "MAX_FOLDERS", 3)
    assert "not read" not in shown(tmp_path)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert "past 3 folders" in shown(tmp_path)


def test_a_vast_array_of_tiny_chunks_is_sampled(tmp_path, shown):
    write(tmp_path, volume((2, 2, 2)), (1, 1, 1))
    document = tmp_path / "zarr.json"
    document.write_text(document.read_text().replace("[2,2,2]", "[10000,10000,10000]"))
    assert "all of the sampled chunks are absent" in shown(tmp_path, "8,8,8")


def test_what_cannot_be_read_is_an_error(tmp_path, shown):
    with pytest.raises(CommandError, match="no Zarr array or group"):
        shown(tmp_path)
    write(tmp_path, volume(), (16, 16), shards=(32, 48))
    (tmp_path / "c/0/0").write_bytes(b"short")
    with pytest.raises(DecodeError, match=r"c/0/0.*truncated"):
        shown(tmp_path)


@pytest.mark.parametrize("text", ["4,8,16", "4x8X16", " (4, 8, 16) ", "[4 8 16]", "4 x 8 x 016"])
def test_spellings_of_a_crop_are_one_value(text):
    assert parse_crop(text) == (4, 8, 16)


@pytest.mark.parametrize("text", ["", "0,4", "-1", "1.5", "4,,4", "Z,Y,X", "9" * 20, "1," * 32])
def test_bad_crop_is_a_usage_error(text):
    with pytest.raises(typer.BadParameter):
        parse_crop(text)


def test_a_crop_covers_the_last_axes_within_the_array():
    assert fit_crop((4, 8, 16), (9, 9, 9, 9)) == (1, 4, 8, 9)
    assert fit_crop((4, 8, 16), (99, 99)) == (8, 16)


def test_inspect_needs_no_gpu_library_and_keeps_names_as_text(tmp_path, monkeypatch):
    blocked = {f"{name}/__init__.py": b"raise ImportError" for name in ("cupy", "nvidia")}
    write(tmp_path / "data/[/bold]\x1b[2J\n", volume(), (16, 16), [LITTLE, ZSTD])
    monkeypatch.setenv("PYTHONPATH", store(tmp_path / "path", blocked), prepend=":")
    finished = run_damacy("inspect", tmp_path / "data")
    assert finished.returncode == 0, finished.stderr
    assert r"  [/bold]\x1b[2J\n  32 x 48 uint16" in finished.stdout
    assert "decoded by the GPU" in finished.stdout


def test_unknown_scheme_is_one_message():
    assert "nonesuch" in error_of(call_damacy("inspect", "nonesuch://a/b"))

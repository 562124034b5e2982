"""damacy demo: stream random crops of one array, and check some."""

from __future__ import annotations

import itertools
import math
import tempfile
import time
import warnings
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import damacy
from damacy.agent import AgentError
from damacy.agent.uris import normalize
from damacy.cli import synthetic
from damacy.cli.consumer import consumer_on
from damacy.cli.crops import CropStream, Shape, SpotCheck, choose_crop
from damacy.cli.isolation import call_isolated
from damacy.cli.options import DeviceChoice, DeviceOption, check_seconds, parse_device
from damacy.cli.terminal import (
    STARTING,
    CommandError,
    bytes_text,
    print_line,
    progress_bar,
    shape_text,
    spinner,
)
from damacy.dtype import Dtype

_EXAMPLE = synthetic.Layout(
    shape=(128, 256, 512), chunk=(32, 64, 64), shard=(128, 256, 256), compressor=synthetic.ZSTD
)
_LARGEST_BATCH = 32
_DECODED_BYTES_PER_BATCH = 128 * 2**20
_ARRAYS_LISTED = 10


def demo(
    uri: Annotated[
        str | None,
        typer.Argument(help="A Zarr array.", show_default="a small one, in a temporary folder"),
    ] = None,
    device: DeviceOption = "auto",
    seconds: Annotated[
        float, typer.Option(callback=check_seconds, help="How long to stream.")
    ] = 3.0,
) -> None:
    """Stream random crops of an array, check some against zarr-python, and print the rate."""
    choice = parse_device(device)
    # zarr-python's remarks on older or unusual formats are meant for those who write them.
    warnings.filterwarnings("ignore", module=r"(zarr|numcodecs)\b")
    if uri is not None:
        _stream(uri, choice, seconds)
        return
    with tempfile.TemporaryDirectory(prefix="damacy-demo-") as folder:
        path = Path(folder, "example.zarr")
        with spinner("Writing an example array"):
            call_isolated(_write_example, path)
        _stream(str(path), choice, seconds)


def choose_batch_size(crop: Shape, chunk: Shape, itemsize: int) -> int:
    """Fewer crops where each one touches a great deal of data, so that batches keep coming."""
    spans = (
        size * (1 + math.ceil((extent - 1) / size))
        for extent, size in zip(crop, chunk, strict=True)
    )
    return max(1, min(_LARGEST_BATCH, _DECODED_BYTES_PER_BATCH // (math.prod(spans) * itemsize)))


def _write_example(path: Path) -> None:
    synthetic.write_array(path, synthetic.make_volume("camera", _EXAMPLE.shape), _EXAMPLE)


def _stream(uri: str, device: DeviceChoice, seconds: float) -> None:
    uri, array = _open(uri)
    dtype = np.dtype(array.dtype.name)  # in native byte order
    crop = choose_crop(array.shape)
    batch_size = choose_batch_size(crop, array.chunks, dtype.itemsize)
    stream = CropStream([uri], array.shape, crop, batch_size)
    print_line(f"Array    {uri}")
    print_line(f"         {shape_text(array.shape)} {dtype}, chunks of {shape_text(array.chunks)}")
    print_line(f"Batches  {batch_size} random crops of {shape_text(crop)}")

    config = damacy.Config(
        samples_per_batch=batch_size, sample_shape=crop, dtype=Dtype.coerce(dtype), device=device
    )
    with spinner(STARTING):
        pipeline = damacy.Pipeline(config)
    with pipeline:
        check = SpotCheck(stream, consumer_on(pipeline.device))
        print_line(f"Device   {check.consumer.name}")
        pipeline.push(itertools.starmap(damacy.Sample, stream))
        rate = _crops_per_second(pipeline, check, seconds)
    with spinner("Checking crops against zarr-python"):
        checked = check.verify()
    print_line(f"Checked  {checked} crops: all equal what zarr-python reads")
    byte_rate = bytes_text(rate * math.prod(crop) * dtype.itemsize)
    print_line(f"Rate     {rate:,.0f} crops/s, {byte_rate}/s")


def _crops_per_second(pipeline: damacy.Pipeline, check: SpotCheck, seconds: float) -> float:
    def consume(number: int) -> None:
        with pipeline.pop() as batch:
            check.offer(number, check.consumer.view(batch))
            check.consumer.wait()

    with progress_bar() as progress:
        task = progress.add_task("Waiting for the first batch", total=seconds)
        consume(0)
        batches, elapsed, start = 0, 0.0, time.perf_counter()
        while elapsed < seconds:
            batches += 1
            consume(batches)
            elapsed = time.perf_counter() - start
            crops = batches * check.stream.batch_size
            progress.update(task, completed=elapsed, description=f"{crops:,} crops")
    return crops / elapsed


def _open(uri: str) -> tuple[str, Any]:
    """The URI as damacy spells it, and zarr-python's array there, if it can be cropped."""
    import zarr

    try:
        uri = normalize(uri)
        node = zarr.open(uri, mode="r")
        if isinstance(node, zarr.Group):
            members = node.members(max_depth=2)
            arrays = sorted(name for name, each in members if isinstance(each, zarr.Array))
    except AgentError as error:
        raise CommandError(str(error)) from error
    except FileNotFoundError as error:
        raise CommandError(
            f"there is no Zarr array at {uri}; name the folder that holds its zarr.json or .zarray"
        ) from error
    except Exception as error:  # zarr raises every kind on damaged metadata
        raise CommandError(
            f"zarr-python, which checks the crops, cannot open {uri}: {error}"
        ) from error

    if isinstance(node, zarr.Group):
        listed = "".join(f"\n  {uri}/{name}" for name in arrays[:_ARRAYS_LISTED])
        raise CommandError(f"{uri} is a group; name an array in it{listed and ', such as'}{listed}")
    if node.dtype.kind not in "biuf":
        raise CommandError(f"{uri} holds {node.dtype}; damacy reads booleans, integers and floats")
    if not node.shape or 0 in node.shape:
        raise CommandError(f"{uri} has the shape {node.shape}, so there is nothing to crop")
    return uri, node

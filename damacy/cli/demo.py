"""damacy demo: stream random crops of one array, and check some."""

from __future__ import annotations

import itertools
import math
import tempfile
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import damacy
from damacy.agent.uris import normalize
from damacy.cli import synthetic
from damacy.cli.consumer import consumer_on
from damacy.cli.crops import CropStream, Shape, SpotCheck, choose_crop
from damacy.cli.isolation import call_isolated
from damacy.cli.options import DeviceChoice, DeviceOption, check_seconds, parse_device
from damacy.cli.storage import StorageOption, parse_storage_options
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
from damacy.store.connection import open_requests
from damacy.store.lookup import read_array_node
from damacy.store.nodes import node_uri
from damacy.store.requests import Requests

_EXAMPLE = synthetic.StorageLayout(
    shape=(128, 256, 512), chunk=(32, 64, 64), shard=(128, 256, 256), compressor=synthetic.ZSTD
)
_LARGEST_BATCH = 32
_DECODED_BYTES_PER_BATCH = 128 * 2**20


def demo(
    uri: Annotated[
        str | None,
        typer.Argument(help="A Zarr array.", show_default="a small one, in a temporary folder"),
    ] = None,
    device: DeviceOption = "auto",
    seconds: Annotated[
        float, typer.Option(callback=check_seconds, help="How long to stream.")
    ] = 3.0,
    storage_options: StorageOption = None,
) -> None:
    """Stream random crops of an array, check some against zarr-python, and print the rate."""
    choice, options = parse_device(device), parse_storage_options(storage_options)
    # zarr-python's remarks on older or unusual formats are meant for those who write them.
    warnings.filterwarnings("ignore", module=r"(zarr|numcodecs)\b")
    with ExitStack() as stack:
        if uri is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="damacy-demo-"))
            uri = f"{folder}/example.zarr"
            with spinner("Writing an example array"):
                call_isolated(_write_example, Path(uri))
        _stream(stack.enter_context(open_requests(options)), uri, choice, seconds)


def choose_batch_size(crop: Shape, chunk: Shape, itemsize: int) -> int:
    """Fewer crops where each one touches a great deal of data, so that batches keep coming."""
    spans = (
        size * (1 + math.ceil((extent - 1) / size))
        for extent, size in zip(crop, chunk, strict=True)
    )
    return max(1, min(_LARGEST_BATCH, _DECODED_BYTES_PER_BATCH // (math.prod(spans) * itemsize)))


def _write_example(path: Path) -> None:
    synthetic.write_array(path, synthetic.make_volume("camera", _EXAMPLE.shape), _EXAMPLE)


def _stream(requests: Requests, uri: str, device: DeviceChoice, seconds: float) -> None:
    uri, array = _open(requests, uri)
    dtype = np.dtype(array.dtype.name)  # in native byte order
    crop = choose_crop(array.shape)
    batch_size = choose_batch_size(crop, array.chunks, dtype.itemsize)
    stream = CropStream([uri], array.shape, crop, batch_size)
    print_line(f"Array    {uri}")
    print_line(f"         {shape_text(array.shape)} {dtype}, chunks of {shape_text(array.chunks)}")
    print_line(f"Batches  {batch_size} random crops of {shape_text(crop)}")

    config = damacy.Config(
        samples_per_batch=batch_size,
        sample_shape=crop,
        dtype=Dtype.coerce(dtype),
        device=device,
        storage_options=requests.agent.settings.storage_options,
    )
    with spinner(STARTING):
        pipeline = damacy.Pipeline(config)
    with pipeline:
        check = SpotCheck(stream, consumer_on(pipeline.device), lambda uri: array)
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


def _open(requests: Requests, uri: str) -> tuple[str, Any]:
    """The URI as damacy spells it, and zarr-python's array there, if it can be cropped."""
    from damacy.store.zarr_python import open_through

    node = read_array_node(requests, node_uri(normalize(uri)))
    uri, metadata = node.uri, node.array()
    if not metadata.shape or 0 in metadata.shape:
        raise CommandError(f"{uri} has the shape {metadata.shape}, so there is nothing to crop")
    try:
        return uri, open_through(requests, uri, metadata.zarr_format)
    except Exception as error:  # zarr raises every kind on metadata that it does not know
        raise CommandError(
            f"zarr-python, which checks the crops, cannot open {uri}: {error}"
        ) from error

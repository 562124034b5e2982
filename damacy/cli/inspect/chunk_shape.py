"""How well a chunk shape suits crops at random origins, and a shape that suits them better."""

from __future__ import annotations

import math

from damacy.cli.crops import Shape

# Below the least, the work per chunk outweighs what is saved; a GPU is slow on long streams.
_LEAST_BYTES, _MOST_BYTES = 32 << 10, 1 << 20
_GOOD_ENOUGH = 2.0


def chunks_touched(shape: Shape, chunk: Shape, crop: Shape) -> float:
    """By one crop, on average."""
    return math.prod(map(_chunks_along, shape, chunk, crop))


def amplification(shape: Shape, chunk: Shape, crop: Shape) -> float:
    """Bytes in the chunks that a crop touches, per byte of the crop."""
    return chunks_touched(shape, chunk, crop) * math.prod(chunk) / math.prod(crop)


def suited_chunk_shape(shape: Shape, crop: Shape, itemsize: int) -> Shape:
    """From the whole array, halves the axis that gains most, or of equal ones the longest."""
    chunk = shape
    while (nbytes := math.prod(chunk) * itemsize) > _LEAST_BYTES:
        if nbytes <= _MOST_BYTES and amplification(shape, chunk, crop) <= _GOOD_ENOUGH:
            break
        options = [
            (*chunk[:axis], 1 << (size - 1).bit_length() - 1, *chunk[axis + 1 :])
            for axis, size in sorted(enumerate(chunk), key=lambda each: -each[1])
            if size > 1
        ]
        chunk = min(options, key=lambda option: amplification(shape, option, crop))
    return chunk


def _chunks_along(length: int, chunk: int, crop: int) -> float:
    def summed(stop: int) -> int:
        """The sum of position // chunk over range(stop)."""
        whole, rest = divmod(stop, chunk)
        return chunk * whole * (whole - 1) // 2 + whole * rest

    origins = length - crop + 1
    return 1 + (summed(length) - summed(crop - 1) - summed(origins)) / origins

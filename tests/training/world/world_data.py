"""Pyramids with a place in the world, and what scipy makes of them."""

import numpy as np
import zarr
from scipy import ndimage

MODES = {None: "nearest", "edge": "nearest", "reflect": "mirror", "wrap": "grid-wrap"}


def pyramid(path, levels, dims, scale, translation=None, unit="nanometer", chunks=8, factor=2):
    """Each level has voxels `factor` times as large as the one before, and the same corner."""
    scale, datasets = np.array(scale, float), []
    group = zarr.create_group(str(path), zarr_format=2)
    for number, values in enumerate(levels):
        group.create_array(str(number), data=values, chunks=(chunks,) * values.ndim)
        size = scale * np.asarray(factor) ** number
        at = np.array(translation or [0] * len(dims)) + (size - scale) / 2
        steps = [
            {"type": "scale", "scale": size.tolist()},
            {"type": "translation", "translation": at.tolist()},
        ]
        datasets.append({"path": str(number), "coordinateTransformations": steps})
    axes = [{"name": name} | ({"unit": unit} if name in "zyx" else {}) for name in dims]
    group.attrs["multiscales"] = [{"axes": axes, "datasets": datasets}]
    return str(path)


def noise(shape, dtype="f4", seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return rng.uniform(-100, 100, shape).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def to_world(scale, translation):
    matrix = np.diag([*np.asarray(scale, float), 1])
    matrix[:-1, -1] = translation
    return matrix


def places_of(matrix, shape):
    return np.tensordot(matrix[:-1], np.concatenate([np.indices(shape), np.ones((1, *shape))]), 1)


def linear(values, matrix, shape, pad=None):
    mode = MODES.get(pad, "grid-constant")
    constant = pad if mode == "grid-constant" else 0
    wide = values.astype(np.float64)
    return ndimage.affine_transform(wide, matrix, 0, shape, order=1, mode=mode, cval=constant)


def assert_linear(got, values, matrix, pad=None, rounding=0.0):
    wanted = linear(values, matrix, got.shape, pad)
    tolerance = 1e-4 * np.ptp(values.astype(np.float64)) + rounding
    np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=0, atol=tolerance)


def assert_nearest(got, values, matrix, pad=None):
    """scipy picks the voxels by their numbers, since it would round 64-bit values."""
    numbers = np.arange(values.size, dtype=np.float64).reshape(values.shape)
    mode = MODES.get(pad, "grid-constant")
    picked = ndimage.affine_transform(numbers, matrix, 0, got.shape, order=0, mode=mode, cval=-1)
    wanted = values.ravel()[picked.astype(np.int64)].astype(got.dtype)
    wanted[picked < 0] = pad if mode == "grid-constant" else 0
    is_clear = (np.abs(places_of(matrix, got.shape) % 1 - 0.5) > 1e-4).all(axis=0)
    assert is_clear.mean() > 0.5
    np.testing.assert_array_equal(got[is_clear], wanted[is_clear])

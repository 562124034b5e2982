"""python write_example.py s3://BUCKET/KEY: writes a small array, going by the AWS variables."""

import contextlib
import sys

import numpy as np
import zarr
from obstore.store import from_url

store = zarr.storage.ObjectStore(from_url(sys.argv[1], client_options={"allow_http": True}))
voxels = np.random.default_rng(0).integers(0, 1001, (64, 256, 256), np.uint16)
with contextlib.suppress(zarr.errors.ContainsArrayError):  # from an earlier start
    zarr.create_array(store, data=voxels, chunks=(16, 64, 64), shards=(64, 128, 128))

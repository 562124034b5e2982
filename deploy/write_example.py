"""python write_example.py s3://BUCKET/KEY: writes a small array, going by the AWS variables."""

import sys

import numpy as np
import zarr
from obstore.store import from_url

store = from_url(sys.argv[1], client_options={"allow_http": True})
try:
    store.head("zarr.json")
    print("It is there already")
except FileNotFoundError:
    files = {}
    voxels = np.random.default_rng(0).integers(0, 1001, (64, 256, 256), np.uint16)
    zarr.create_array(files, data=voxels, chunks=(16, 64, 64), shards=(64, 128, 128))
    # The metadata goes last: without its chunks, the array would read as zeros.
    for key in sorted(files, key=lambda key: key == "zarr.json"):
        store.put(key, files[key].to_bytes())

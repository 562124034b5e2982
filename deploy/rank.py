"""python rank.py URI [DISK_CACHE]: one rank of a group. Put your training step in its loop."""

import sys

import damacy

array = damacy.open(sys.argv[1])
if isinstance(array, damacy.Group):
    if not array.levels:
        sys.exit(f"Name an array in {array}")
    array = array.levels[0]  # of an OME-Zarr image
# Up to 16 x 64 x 64 on the last axes, and 1 on any before them.
largest = (*[1] * len(array.shape), 16, 64, 64)[-len(array.shape) :]
crops = damacy.RandomCrops([{"image": array}], tuple(map(min, largest, array.shape)), n=64)
group = damacy.RankGroup("example")  # its rank, its size and any etcd come from the environment
caches = {"host_cache_bytes": 256 << 20, "disk_cache": sys.argv[2] if sys.argv[2:] else None}
with damacy.Loader(crops, batch_size=4, group=group, **caches) as loader:
    for epoch in range(3):
        loader.set_epoch(epoch)
        means = [batch["image"].float().mean().item() for batch in loader]
        print(f"epoch {epoch}: {len(means)} batches, mean {sum(means) / len(means):.0f}")
    stats = loader.stats()
    print(
        f"{stats.bytes_from_storage} bytes from storage, {stats.bytes_from_cache} from this node's"
        f" cache, {stats.bytes_from_peers} from other nodes, {stats.bytes_from_disk} from disk"
    )

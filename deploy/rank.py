"""python rank.py URI: one rank of a group. Put your training step in its loop."""

import sys

import damacy

crops = damacy.RandomCrops([{"image": sys.argv[1]}], shape=(16, 64, 64), n=64)
group = damacy.RankGroup("example")  # its rank, size and etcd come from the environment
with damacy.Loader(crops, batch_size=4, group=group, host_cache_bytes=256 << 20) as loader:
    for epoch in range(3):
        loader.set_epoch(epoch)
        means = [batch["image"].float().mean().item() for batch in loader]
        print(f"epoch {epoch}: {len(means)} batches, mean {sum(means) / len(means):.0f}")
    stats = loader.stats()
    print(f"{stats.bytes_from_storage} bytes from storage, {stats.bytes_from_peers} from peers")

"""Runs damacy for long, checks every voxel, and fails if memory, threads or descriptors grow.

    PYTHONPATH=tests python tests/soak/soak.py --seconds 1200 --cycles 500 --group
    PYTHONPATH=tests python tests/soak/soak.py --seconds 180 --cycles 100 --gpu --no-s3

First a Pipeline and a Loader stream side by side: from files, and from S3, Azure and HTTP behind a
proxy that injects faults. With --group, the Loader has a neighbour on its node and a peer on
another, which are killed and started again in turn. Then pipelines and loaders are made and ended,
in each way that a program does.
"""

import argparse
import gc
import itertools
import os
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
from soak_data import CROP, faulty_stores, loopback_etcd, write_arrays
from soak_group import OtherRanks, rank_settings
from soak_usage import Usage, obstore_threads_end

import damacy

BATCH = 4
MiB = 1 << 20
WARM_S = 60  # in a shorter stream, pools are still filling after the first quarter


class Host:
    output, device = "numpy", "cpu"
    view = staticmethod(np.from_dlpack)

    def step(self, tensor):
        return tensor


class Gpu:
    """A training step on each batch. Its voxels are read after the step, on the same stream."""

    output, device = "torch", 0

    def __init__(self):
        import torch

        self.torch, self.view = torch, torch.from_dlpack
        widths = [1, 64, 64, 64, 1]
        layers = (torch.nn.Conv3d(*pair, 3, padding=1) for pair in itertools.pairwise(widths))
        self.model = torch.nn.Sequential(*layers).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def step(self, tensor):
        image = tensor[:, None] / 700
        self.optimizer.zero_grad()
        self.torch.nn.functional.mse_loss(self.model(image), image).backward()
        self.optimizer.step()
        return tensor.cpu().numpy()


class Soak:
    def __init__(self, consumer, arrays, options, folder, etcd):
        self.consumer, self.arrays, self.uris, self.folder = consumer, arrays, list(arrays), folder
        self.settings = {"device": consumer.device, "max_gpu_memory_bytes": 48 * MiB}
        self.settings |= {"storage_options": options, "pop_timeout_s": 120}
        self.settings |= {"metadata_io_concurrency": 8}
        self.etcd, self.batches = etcd, 0

    def crops(self, seed):
        rng = np.random.default_rng(seed)
        while True:
            uri = self.uris[rng.integers(len(self.uris))]
            yield uri, rng.integers(np.subtract(self.arrays[uri].shape, CROP) + 1).tolist()

    def check(self, tensor, crops):
        for found, (uri, origin) in zip(self.consumer.step(tensor), crops, strict=True):
            box = tuple(slice(start, start + n) for start, n in zip(origin, CROP, strict=True))
            if not np.array_equal(found, self.arrays[uri][box]):
                sys.exit(f"wrong voxels in {uri} at {origin}, after {self.batches} right batches")
        self.batches += 1

    def pipeline(self, **settings):
        shape = {"samples_per_batch": BATCH, "sample_shape": CROP}
        return damacy.Pipeline(damacy.Config(**shape, **self.settings, **settings))

    def pipeline_steps(self, pipeline, seed):
        pipeline.push(
            damacy.Sample(uri, [(start, start + n) for start, n in zip(origin, CROP, strict=True)])
            for uri, origin in self.crops(seed)
        )
        expected = self.crops(seed)
        while True:
            with pipeline.pop() as batch:
                self.check(self.consumer.view(batch), itertools.islice(expected, BATCH))
            yield

    def loader(self, seed, **settings):
        sources = [{"image": uri} for uri in self.uris]
        crops = damacy.RandomCrops(sources, CROP, n=25 * BATCH + 1, seed=seed)
        settings |= {"output": self.consumer.output, "fields": {"image": damacy.Field(dtype="f32")}}
        return damacy.Loader(crops, BATCH, **self.settings, **settings)

    def loader_steps(self, loader):
        for epoch in itertools.count():
            loader.set_epoch(epoch)
            for batch in itertools.islice(loader, 10 if epoch % 3 == 2 else None):
                uris = [self.uris[source] for source in batch.source]
                self.check(batch["image"], zip(uris, batch.origin.tolist(), strict=True))
                yield

    def stream(self, seconds, pause, usage, others):
        caches = {"host_cache_bytes": MiB, "gpu_cache_bytes": MiB}  # of a small part of the data
        caches |= rank_settings(0, self.etcd) if others else {}
        disk = {"disk_cache": self.folder / "disk-cache", "disk_cache_bytes": MiB}  # likewise
        with (
            self.pipeline(n_shard_index_cache=8, **disk) as pipeline,
            self.loader(0, **caches, **disk) as loader,
        ):
            steps = zip(self.pipeline_steps(pipeline, 0), self.loader_steps(loader), strict=True)
            next(steps)
            started = time.monotonic()
            while (elapsed := time.monotonic() - started) < seconds or len(usage) < 8:
                next(steps)
                if len(usage) <= 200 * elapsed / seconds:
                    usage.sample()
                if others:
                    others.harm_one_when_due()
                time.sleep(pause)
            print(pipeline.stats(), end="\n\n")
            if others:
                others.report(loader.stats())

    def as_another_rank(self, rank, pause):
        with self.loader(0, host_cache_bytes=MiB, **rank_settings(rank, self.etcd)) as loader:
            for _ in self.loader_steps(loader):
                time.sleep(pause)

    def closed(self, seed):
        with self.pipeline(host_cache_bytes=MiB) as pipeline:
            next(self.pipeline_steps(pipeline, seed))

    def dropped(self, seed):
        next(self.pipeline_steps(self.pipeline(disk_cache=self.folder / "whole-cache"), seed))

    def closed_before_its_tensor(self, seed):
        with self.loader(seed) as loader:
            batch = next(iter(loader))
        uris = [self.uris[source] for source in batch.source]
        self.check(batch["image"], zip(uris, batch.origin.tolist(), strict=True))

    def in_a_group(self, seed):
        endpoints = self.etcd if seed % 4 else None
        group = damacy.RankGroup(f"soak-{os.getpid()}-{seed}", 0, 1, endpoints)
        with self.pipeline(group=group, host_cache_bytes=MiB) as pipeline:
            next(self.pipeline_steps(pipeline, seed))

    def closed_at_once(self, seed):
        with self.pipeline() as pipeline:
            pipeline.push(itertools.repeat(damacy.Sample(self.uris[-1], [(0, n) for n in CROP])))

    def failed(self, seed):
        with self.pipeline() as pipeline, suppress(damacy.DecodeError):
            pipeline.push([damacy.Sample(self.folder / "damaged", [(0, n) for n in CROP])] * BATCH)
            pipeline.pop()
            sys.exit("a damaged chunk was delivered")

    def cycle(self, cycles, pause, usage):
        ways = [self.closed, self.dropped, self.closed_before_its_tensor, self.closed_at_once]
        ways += [self.in_a_group] if self.etcd else []
        ways.append(self.failed)  # last, so that no request is still under way at a sample
        for seed, way in zip(range(cycles), itertools.cycle(ways)):
            way(seed)
            time.sleep(pause)
            if way == ways[-1]:
                gc.collect()
                usage.settle()
                usage.sample()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--cycles", type=int, default=500, help="at least 20, or 24 with --group")
    parser.add_argument("--pause", type=float, default=0, help="seconds after a step or a cycle")
    parser.add_argument("--gpu", action="store_true", help="beside a training step in torch")
    parser.add_argument("--shared-gpu", action="store_true", help="others use its memory too")
    parser.add_argument("--no-s3", action="store_true", help="read files alone, without faults")
    parser.add_argument("--group", action="store_true", help="read in a group of ranks; needs etcd")
    parser.add_argument("--s3-port", type=int, help="of the tests' SeaweedFS, if one is running")
    arguments = parser.parse_args()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="damacy-soak-")))
        arrays, options = write_arrays(folder), None
        if not arguments.no_s3:
            remote, options = stack.enter_context(faulty_stores(folder, arrays, arguments.s3_port))
            arrays |= remote
        etcd = stack.enter_context(loopback_etcd(folder)) if arguments.group else None
        soak = Soak(Gpu() if arguments.gpu else Host(), arrays, options, folder, etcd)
        whole_gpu = arguments.gpu and not arguments.shared_gpu  # its memory is counted card-wide
        streaming, cycling = Usage(whole_gpu), Usage(whole_gpu)
        on_cpu = Soak(Host(), arrays, options, folder, etcd)
        run_rank = partial(on_cpu.as_another_rank, pause=arguments.pause)
        with OtherRanks(run_rank) if etcd else nullcontext() as others:
            soak.stream(arguments.seconds, arguments.pause, streaming, others)
        print(f"{soak.batches} batches in {arguments.seconds:g} s, all right.\n{streaming}\n")
        soak.cycle(arguments.cycles, arguments.pause, cycling)
        print(f"{arguments.cycles} cycles.\n{cycling}\n")
    slack = 4 if arguments.seconds < WARM_S else 1
    grown = streaming.grown(slack) + cycling.grown()
    if not obstore_threads_end():
        grown.append("obstore's threads")
    if grown:
        sys.exit(f"Not flat: {', '.join(grown)}")


if __name__ == "__main__":
    main()

"""torchrun --nproc-per-node 2 forecasting.py s3://BUCKET/weather.zarr

Learns to forecast from a store that xarray wrote: it trains on 1979 to 2017, validates on 2018, and
leaves out the dates that the store lists as missing. The store may be at any URI; for S3, the
credentials and the endpoint come from the usual AWS variables and files.
"""

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import damacy

LEAD = 2  # time steps from the input to the target
SIDE, HALO = 16, 2  # of a patch, and the grid points that the model takes off each side
VARIABLES, LEVELS = ["temperature", "wind", "sea_temperature"], [500, 850]
MEAN, STD = [255, 280, 0, 0, 290], [5, 5, 10, 10, 3]  # the sea has no levels, so one channel


def make_loaders(uri, **settings):
    store = damacy.open(uri).sel(level=LEVELS)
    missing_dates = np.array(store.attrs["missing_dates"], "datetime64[ns]")

    def windows(years, **options):
        part = store.sel(time=years)  # no target reaches out of it
        present = ~part.coordinate("time").isin(missing_dates)
        patch = {"latitude": SIDE, "longitude": SIDE}
        return damacy.Windows(part, {"time": 1, **patch}, patch, valid={"time": present}, **options)

    options = {
        "channel_axis": "level",
        "pad": {"longitude": "wrap", "latitude": "edge"},
        "decode_cf": True,  # scale_factor, add_offset and _FillValue
        "mean": MEAN,
        "std": STD,
        "missing": 0.0,  # after normalisation, so the mean; here it stands for land
    }
    context = dict.fromkeys(["latitude", "longitude"], range(-HALO, SIDE + HALO))
    settings["fields"] = {
        "input": damacy.Field(VARIABLES, offsets={"time": 0, **context}, **options),
        "target": damacy.Field(VARIABLES, offsets={"time": LEAD}, **options),
    }
    return (
        damacy.Loader(windows(slice("1979", "2017")), 8, **settings),
        damacy.Loader(windows("2018", shuffle=False), 8, pad_last=True, **settings),
    )


if __name__ == "__main__":
    training, validation = make_loaders(sys.argv[1], host_cache_bytes=2**28)
    device = torch.device(training.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(len(MEAN), 32, 3), nn.GELU(), nn.Conv2d(32, len(MEAN), 3))
    model = nn.parallel.DistributedDataParallel(model.to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    for epoch in range(3):
        training.set_epoch(epoch)
        for batch in training:  # input: (8, 5, 20, 20); target: (8, 5, 16, 16)
            loss = nn.functional.mse_loss(model(batch["input"]), batch["target"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            samples = batch.index.tolist()
            print(f"epoch {epoch} samples {samples} loss {loss:.4f}\n", end="", flush=True)

        sums = torch.zeros(2, device=device)  # of the errors, and of the samples
        with torch.no_grad():
            for batch in validation:
                errors = (model(batch["input"]) - batch["target"]).square().mean(dim=(1, 2, 3))
                sums[0] += errors[batch.valid].sum()
                sums[1] += batch.valid.sum()
        dist.all_reduce(sums)
        if dist.get_rank() == 0:
            print(f"validation on {sums[1]:.0f} samples: {sums[0] / sums[1]:.4f}", flush=True)
    dist.destroy_process_group()

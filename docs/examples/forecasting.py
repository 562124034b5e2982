"""torchrun --nproc-per-node 2 forecasting.py s3://BUCKET/weather.zarr

Learns to forecast from a store that xarray wrote. It may be at any URI; for S3, the credentials
and the endpoint come from the usual AWS variables and files.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

import damacy

LEAD = 2  # time steps from the input to the target
HALO = 2  # grid points that the model takes off each side
VARIABLES, LEVELS = ["temperature", "wind", "sea_temperature"], [500, 850]
MEAN, STD = [255, 280, 0, 0, 290], [5, 5, 10, 10, 3]  # the sea has no levels, so one channel

store = damacy.open(sys.argv[1])
levels = store["level"].read().tolist()
options = {
    "select": {"level": [levels.index(level) for level in LEVELS]},
    "pad": {"longitude": "wrap", "latitude": "edge"},
    "decode_cf": True,  # scale_factor, add_offset and _FillValue
    "mean": MEAN,
    "std": STD,
    "missing": 0.0,  # after normalisation, so the mean; here it stands for land
}
context = range(-HALO, 16 + HALO)
fields = {
    "input": damacy.Field(
        VARIABLES, offsets={"time": 0, "latitude": context, "longitude": context}, **options
    ),
    "target": damacy.Field(VARIABLES, offsets={"time": LEAD}, **options),
}
crops = damacy.RandomCrops(store, {"time": 1, "latitude": 16, "longitude": 16}, n=256)
loader = damacy.Loader(crops, batch_size=8, fields=fields, host_cache_bytes=2**28)

device = torch.device(loader.device)
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(len(MEAN), 32, 3), nn.GELU(), nn.Conv2d(32, len(MEAN), 3))
model = nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for epoch in range(3):
    loader.set_epoch(epoch)
    for batch in loader:  # input: (8, 5, 20, 20); target: (8, 5, 16, 16)
        loss = nn.functional.mse_loss(model(batch["input"]), batch["target"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"epoch {epoch} samples {batch.index.tolist()} loss {loss:.4f}\n", end="", flush=True)
dist.destroy_process_group()

"""torchrun --nproc-per-node 2 segmentation.py PLATE.zarr FOLDER [STEPS]

Trains on an OME-Zarr plate, then segments its first image. With STEPS it stops after that many,
as a job does at its time limit; run it again to go on from the checkpoint in FOLDER.
"""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from unet import UNet

import damacy

EPOCHS, SHAPE = 3, {"t": 1, "z": 8, "y": 32, "x": 32}
plate, folder = damacy.open(sys.argv[1]), Path(sys.argv[2])
stop_after = int(sys.argv[3]) if sys.argv[3:] else None

nuclei = [image.labels["nuclei"] for image in plate.images]
sources = [
    {"image": image, "label": label, "coarse": label.levels[-1]}
    for image, label in zip(plate.images, nuclei, strict=True)
]
channels = {"c": ["DAPI", "Phase"]}
image = damacy.Field(
    select=channels, offsets={"t": 0}, mean=[300, 900], std=[200, 50], dtype="bf16"
)
label = damacy.Field(select={"c": 0}, offsets={"t": 0}, dtype="int64")
crops = damacy.RandomCrops(
    sources, SHAPE, n=48, foreground="coarse", foreground_share=0.8, flip="x", turn=("y", "x")
)
loader = damacy.Loader(crops, batch_size=2, fields={"image": image, "label": label})

device = torch.device(loader.device)
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
model = UNet(channels=2, classes=2).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
parts, checkpoint = {"model": model, "optimizer": optimizer, "loader": loader}, folder / "last.pt"
if checkpoint.exists():
    for name, state in torch.load(checkpoint, map_location="cpu").items():
        parts[name].load_state_dict(state)
parallel, steps = torch.nn.parallel.DistributedDataParallel(model), itertools.count(1)

for epoch in range(loader.epoch, EPOCHS):
    loader.set_epoch(epoch)
    for batch in loader:
        loss = torch.nn.functional.cross_entropy(
            parallel(batch["image"]), batch["label"].clamp(max=1)
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"epoch {epoch} samples {batch.index.tolist()} loss {loss:.4f}\n", end="", flush=True)
        if (step := next(steps)) % 5 == 0 and dist.get_rank() == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "new.pt")
            (folder / "new.pt").replace(checkpoint)
        if step == stop_after:
            dist.destroy_process_group()
            sys.exit()

whole = plate.images[0].levels[0]
votes = torch.zeros(whole.shape[0], 2, *whole.shape[2:], device=device)
tiles = damacy.Tiles(whole, SHAPE, overlap={"y": 8, "x": 8})
with torch.no_grad():
    for batch in damacy.Loader(tiles, batch_size=4, fields={"image": image}):
        for (t, _, z, y, x), tile in zip(batch.origin, model(batch["image"]), strict=True):
            votes[t, :, z : z + 8, y : y + 32, x : x + 32] += tile.softmax(dim=0)
dist.all_reduce(votes)  # each tile went to one rank
if dist.get_rank() == 0:
    torch.save(votes.argmax(dim=1).cpu(), folder / "segmentation.pt")
dist.destroy_process_group()

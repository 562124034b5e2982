"""python plate_split.py PLATE.zarr WELL [WELL ...]

Learns to predict one channel of an OME-Zarr plate from others, as virtual staining does, and
validates on the wells that are named, such as B/2. The images of one well are alike, so a split by
image would flatter the model. A sample is a stack of slices, and its target is the middle one.
"""

import sys

import torch
from torch import nn

import damacy

INPUTS, TARGET = ["Phase", "GFP"], "DAPI"
MEAN, STD = {"Phase": 900, "GFP": 50, "DAPI": 300}, {"Phase": 50, "GFP": 50, "DAPI": 200}
DEPTH, SIDE = 5, 24


def make_loaders(uri, held_out, **settings):
    plate = damacy.open(uri).isel(t=0)  # drops that axis in every image
    validation_images = [image for well in held_out for image in plate[well].images]
    taken = {image.uri for image in validation_images}
    training_images = [image for image in plate.images if image.uri not in taken]

    def channels(names, **options):
        mean, std = [MEAN[name] for name in names], [STD[name] for name in names]
        return damacy.Field("image", select={"c": names}, mean=mean, std=std, **options)

    settings["fields"] = {
        "input": channels(INPUTS),
        "target": channels([TARGET], offsets={"z": DEPTH // 2}),
    }
    shape, stride = {"z": DEPTH, "y": SIDE, "x": SIDE}, {"y": SIDE, "x": SIDE}
    training = damacy.RandomCrops(training_images, shape, n=128, flip="x", turn=("y", "x"))
    validation = damacy.Windows(validation_images, shape, stride, shuffle=False)
    return (
        damacy.Loader(training, 8, **settings),
        damacy.Loader(validation, 8, pad_last=True, **settings),
    )


if __name__ == "__main__":
    training, validation = make_loaders(sys.argv[1], sys.argv[2:])
    torch.manual_seed(0)
    layers = nn.Conv2d(len(INPUTS) * DEPTH, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 1, 1)
    model = nn.Sequential(nn.Flatten(1, 2), *layers).to(training.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def errors(batch):  # input: (8, 2, 5, 24, 24); target: (8, 1, 24, 24)
        return (model(batch["input"]) - batch["target"]).square().mean(dim=(1, 2, 3))

    for _ in range(3):
        for batch in training:
            optimizer.zero_grad()
            errors(batch).mean().backward()
            optimizer.step()
        with torch.no_grad():
            each = torch.cat([errors(batch)[batch.valid] for batch in validation])
        print(f"validation on {len(each)} samples: {each.mean():.4f}")

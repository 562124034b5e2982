"""python annotated_boxes.py VOLUME.zarr [PICTURE.png]

Segments volume EM that is annotated in a few boxes. The store has the pyramid `em`, and under
`boxes` an OME-Zarr image for each box, with a voxel size and an origin of its own. Crops have 8 nm
voxels, lie in a box, and are rotated and zoomed. Corners that leave the box are ignored.
"""

import sys

import torch
from unet import UNet

import damacy

SHAPE, IGNORED = (8, 16, 16), -100


def make_loader(uri, **settings):
    volume = damacy.open(uri)
    crops = damacy.RandomCrops(
        [{"raw": volume["em"], "label": box} for box in volume["boxes"].values()],
        SHAPE,
        n=96,
        spacing={"z": 8, "y": 8, "x": 8},
        within="label",
        rotate={("y", "x"): 180},
        zoom=(0.7, 1.4),
        flip=["z", "x"],
    )
    fields = {
        "raw": damacy.Field(["raw"], mean=128, std=50, pad="reflect"),
        "label": damacy.Field(dtype="int64", pad=IGNORED),
    }
    return damacy.Loader(crops, 4, fields=fields, **settings)


if __name__ == "__main__":
    loader = make_loader(sys.argv[1])
    if sys.argv[2:]:
        loader.preview().savefig(sys.argv[2])
    torch.manual_seed(0)
    model = UNet(channels=1, classes=2).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for epoch in range(2):
        losses = []
        for batch in loader:  # raw: (4, 1, 8, 16, 16); label: (4, 8, 16, 16)
            loss = torch.nn.functional.cross_entropy(
                model(batch["raw"]), batch["label"].clamp(max=1), ignore_index=IGNORED
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch} loss {sum(losses) / len(losses):.4f}")

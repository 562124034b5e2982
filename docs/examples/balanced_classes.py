"""python balanced_classes.py CASES.zarr

Segments CT volumes in which one class is rare. Each group in the store is a case, with the arrays
`ct` and `seg`. Two of three crops lie on a class, and on each class equally often. Validation takes
the same crops after every epoch.
"""

import sys

import torch
from unet import UNet

import damacy

SHAPE, CLASSES = (8, 16, 16), 3  # with the background


def make_loaders(uri, **settings):
    cases = list(damacy.open(uri).values())
    held_out = max(len(cases) // 5, 1)
    balanced = damacy.Foreground("seg", classes="balanced")
    training = damacy.RandomCrops(
        cases[held_out:], SHAPE, n=96, foreground=balanced, foreground_share=2 / 3, flip=[1, 2]
    )
    validation = damacy.RandomCrops(cases[:held_out], SHAPE, n=10, foreground=balanced, fixed=True)
    settings["fields"] = {
        # A list of one array gives the channel axis that the model wants.
        "ct": damacy.Field(["ct"], clip=(-160, 240), mean=40, std=100),
        "seg": damacy.Field(dtype="int64"),
    }
    return (
        damacy.Loader(training, 4, **settings),
        damacy.Loader(validation, 4, pad_last=True, **settings),
    )


if __name__ == "__main__":
    training, validation = make_loaders(sys.argv[1])
    torch.manual_seed(0)
    model = UNet(channels=1, classes=CLASSES).to(training.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    def errors(batch):  # ct: (4, 1, 8, 16, 16); seg: (4, 8, 16, 16)
        losses = torch.nn.functional.cross_entropy(
            model(batch["ct"]), batch["seg"], reduction="none"
        )
        return losses.mean(dim=(1, 2, 3))

    for _ in range(3):
        for batch in training:
            optimizer.zero_grad()
            errors(batch).mean().backward()
            optimizer.step()
        with torch.no_grad():
            each = torch.cat([errors(batch)[batch.valid] for batch in validation])
        print(f"validation on {len(each)} samples: {each.mean():.4f}")

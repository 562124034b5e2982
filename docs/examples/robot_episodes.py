"""python robot_episodes.py BUFFER.zarr

Learns a robot's next actions from its last camera frames. As in the replay buffers of Diffusion
Policy and UMI, `data` holds all episodes end to end, and `meta/episode_ends` says where each ends.
A window that passes the edge of its episode repeats that episode's first or last step.
"""

import itertools
import sys

import torch
from torch import nn

import damacy

HISTORY, HORIZON = 2, 4  # frames up to the present one, and actions from it on


def make_loaders(uri, **settings):
    buffer = damacy.open(uri)
    edges = [0, *buffer["meta/episode_ends"].read().tolist()]
    episodes = [buffer["data"].isel({0: slice(*ends)}) for ends in itertools.pairwise(edges)]
    held_out = max(len(episodes) // 10, 1)
    settings["fields"] = {
        "camera": damacy.Field(offsets={0: range(1 - HISTORY, 1)}, pad="edge", std=255),
        "action": damacy.Field(offsets={0: range(HORIZON)}, pad="edge"),
    }
    training = damacy.Windows(episodes[:-held_out], {0: 1})  # every step, once an epoch
    validation = damacy.Windows(episodes[-held_out:], {0: 1}, shuffle=False)
    return (
        damacy.Loader(training, 16, **settings),
        damacy.Loader(validation, 16, pad_last=True, **settings),
    )


if __name__ == "__main__":
    training, validation = make_loaders(sys.argv[1])
    torch.manual_seed(0)
    joints = damacy.open(sys.argv[1])["data/action"].shape[1]
    layers = nn.Flatten(), nn.LazyLinear(64), nn.GELU(), nn.Linear(64, HORIZON * joints)
    model = nn.Sequential(*layers, nn.Unflatten(1, (HORIZON, joints))).to(training.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def errors(batch):  # camera: (16, 2, height, width, 3); action: (16, 4, joints)
        return (model(batch["camera"]) - batch["action"]).square().mean(dim=(1, 2))

    for _ in range(5):
        for batch in training:
            optimizer.zero_grad()
            errors(batch).mean().backward()
            optimizer.step()
        with torch.no_grad():
            each = torch.cat([errors(batch)[batch.valid] for batch in validation])
        print(f"validation on {len(each)} samples: {each.mean():.4f}")

"""A small 3-D U-Net, for the segmentation examples."""

import torch
from torch import nn


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.LeakyReLU()
    )


class UNet(nn.Module):
    def __init__(self, channels, classes, width=8):
        super().__init__()
        self.encode = block(channels, width)
        self.middle = nn.Sequential(
            nn.MaxPool3d(2), block(width, 2 * width), nn.ConvTranspose3d(2 * width, width, 2, 2)
        )
        self.decode = nn.Sequential(block(2 * width, width), nn.Conv3d(width, classes, 1))

    def forward(self, image):
        # Most CPUs are slow in bfloat16, so only a GPU computes in it.
        with torch.autocast("cuda", torch.bfloat16, enabled=image.is_cuda):
            fine = self.encode(image if image.is_cuda else image.float())
            return self.decode(torch.cat([fine, self.middle(fine)], dim=1)).float()

"""torchrun --nproc-per-node 2 segmentation_lightning.py PLATE.zarr FOLDER [STEPS]

The training of segmentation.py, with Lightning. It calls set_epoch, and keeps the loader's state
in its checkpoints.
"""

import os
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from unet import UNet

import damacy


class Segmenter(lightning.LightningModule):
    def __init__(self, uri):
        super().__init__()
        self.uri = uri
        self.model = UNet(channels=2, classes=2)

    def train_dataloader(self):
        images = damacy.open(self.uri).images
        sources = [{"image": image, "label": image.labels["nuclei"]} for image in images]
        shape, now = {"t": 1, "z": 8, "y": 32, "x": 32}, {"t": 0}
        crops = damacy.RandomCrops(sources, shape, n=48, foreground="label", turn=("y", "x"))
        channels = {"c": ["DAPI", "Phase"]}
        fields = {
            "image": damacy.Field(
                select=channels, offsets=now, mean=[300, 900], std=[200, 50], dtype="bf16"
            ),
            "label": damacy.Field(select={"c": 0}, offsets=now, dtype="int64"),
        }
        device = self.device.index if self.device.type == "cuda" else "cpu"
        return damacy.Loader(crops, batch_size=2, fields=fields, device=device)

    def training_step(self, batch):
        scores = self.model(batch["image"])
        loss = torch.nn.functional.cross_entropy(scores, batch["label"].clamp(max=1))
        samples = batch.index.tolist()
        print(f"epoch {self.current_epoch} samples {samples} loss {loss:.4f}\n", end="", flush=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=3,
        max_steps=int(sys.argv[3]) if sys.argv[3:] else -1,
        callbacks=ModelCheckpoint(
            folder, "last", every_n_train_steps=5, enable_version_counter=False
        ),
        logger=False,
        enable_progress_bar=False,
    )
    checkpoint = folder / "last.ckpt"
    trainer.fit(Segmenter(sys.argv[1]), ckpt_path=checkpoint if checkpoint.exists() else None)

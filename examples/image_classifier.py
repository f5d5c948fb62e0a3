"""Trains a small residual network in a loop of its own, on drawn stripes whose direction it must tell.

python examples/image_classifier.py [EPOCHS]
torchrun --nproc-per-node 2 examples/image_classifier.py
"""

import math
import sys

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from framework import Trainer

CLASSES, WIDTH, SIDE = 4, 16, 16


class Residual(nn.Sequential):
    def forward(self, images: Tensor) -> Tensor:
        return images + super().forward(images)


def stripes(count: int) -> TensorDataset:
    labels = torch.randint(CLASSES, (count,))
    angle, axis = labels.view(-1, 1, 1, 1) * math.pi / CLASSES, torch.arange(SIDE)
    waves = torch.sin(axis[:, None] * angle.cos() + axis * angle.sin() + 7 * torch.rand(count, 1, 1, 1))
    return TensorDataset(waves + torch.randn_like(waves) / 2, labels)


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean()


def main(epochs: int = 4) -> float:
    torch.manual_seed(0)  # every rank must see the same batches
    training, held_out = DataLoader(stripes(512), 32, shuffle=True), DataLoader(stripes(128), 32)
    blocks = [Residual(nn.GroupNorm(4, WIDTH), nn.GELU(), nn.Conv2d(WIDTH, WIDTH, 3, padding=1)) for _ in range(3)]
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, CLASSES))
    model = nn.Sequential(nn.Conv2d(1, WIDTH, 3), *blocks, head)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(training))

    with Trainer(model, optimizer, next(iter(training)), loss=nn.CrossEntropyLoss(), clip_norm=1.0) as trainer:
        for epoch in range(1, epochs + 1):
            for batch in training:
                result = trainer.step(batch)
                scheduler.step()
            score = trainer.evaluate(held_out, accuracy)
            if trainer.rank == 0:
                print(f"epoch {epoch}  loss {result.loss:.3f}  held-out accuracy {score:.0%}")

    images, labels = stripes(128).tensors
    return accuracy(model(images), labels).item()  # it is an ordinary module again


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

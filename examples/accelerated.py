"""Accelerate's prepared objects, with mixed precision and accumulation. It also runs under `accelerate launch`."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import onward

onward.seed(0)
accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
points = torch.randn(640, 8)
loader = DataLoader(TensorDataset(points, (points[:, 0] * points[:, 1] > 0).long()), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)


def loss_fn(batch):
    inputs, targets = batch
    return F.cross_entropy(model(inputs), targets)


tracked = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "accelerator": accelerator}
with onward.Run("runs/accelerated", tracked) as run:
    for _ in run.epochs(10):
        for batches in run.batches(loader, group=accelerator.gradient_accumulation_steps):
            run.log(loss=run.step(loss_fn, batches, clip=1.0).loss)
            scheduler.step()

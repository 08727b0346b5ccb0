"""A compiled model. The backend may be given as an argument; the default one needs a C++ compiler."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import onward

onward.seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
model = torch.compile(model, backend=sys.argv[1] if sys.argv[1:] else "inductor")
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def loss_fn(points):
    return F.mse_loss(model(points)[:, 0], points[:, 0] * points[:, 1])


with onward.Run("runs/compiled", {"model": model, "optimizer": optimizer}) as run:
    for points in run.steps(lambda step: torch.randn(32, 8), 1000):
        run.log(loss=run.step(loss_fn, points).loss)

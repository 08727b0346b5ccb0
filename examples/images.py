"""An image model with an average of its weights (EMA), autocast and mixup."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import onward


def mixup(samples):
    images, labels = default_collate(samples)
    share, partners, targets = np.random.beta(0.4, 0.4), torch.randperm(len(images)), F.one_hot(labels, 3).float()
    return images.lerp(images[partners], share), targets.lerp(targets[partners], share)


onward.seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
images = torch.randn(600, 3, 8, 8)
labels = images.mean((2, 3)).argmax(1)
loader = DataLoader(TensorDataset(images[100:], labels[100:]), 25, shuffle=True, collate_fn=mixup)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 3)).to(device)
ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.95), use_buffers=True).eval()
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
scaler = torch.GradScaler(device)


def loss_fn(batch):
    with torch.autocast(device):
        return F.cross_entropy(model(batch[0].to(device)), batch[1].to(device))


tracked = {"model": model, "ema": ema, "optimizer": optimizer, "scaler": scaler}
with onward.Run("runs/images", tracked, best="min:val_error") as run:
    for _ in run.epochs(10):
        for batch in run.batches(loader):
            if run.step(loss_fn, batch).applied:
                ema.update_parameters(model)
        run.log(val_error=(ema(images[:100].to(device)).argmax(1).cpu() != labels[:100]).float().mean())

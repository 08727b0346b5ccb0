"""DDP, or FSDP2 with `fsdp` as its argument: onward run --nproc 2 -- python parallel.py [fsdp]"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import onward

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

onward.seed(0)
points = torch.randn(2000, 8)
dataset = TensorDataset(points, (points[:, 0] * points[:, 1] > 0).long())
loader = DataLoader(dataset, 32, sampler=DistributedSampler(dataset))
model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2)).to(device)
model = fully_shard(model) if "fsdp" in sys.argv else nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
onward.seed(1 + dist.get_rank())  # other dropout on each rank


def loss_fn(batch):
    return F.cross_entropy(model(batch[0].to(device)), batch[1].to(device))


with onward.Run("runs/parallel", {"model": model, "optimizer": optimizer}) as run:
    for _ in run.epochs(10):
        for batch in run.batches(loader):
            run.log(loss=run.step(loss_fn, batch).loss)
dist.destroy_process_group()

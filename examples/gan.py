"""A GAN, with two optimizers and two calls of `run.step` for each batch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import onward

onward.seed(0)
ring = F.normalize(torch.randn(4000, 2)) + 0.05 * torch.randn(4000, 2)
maker, critic = (nn.Sequential(nn.Linear(a, 64), nn.LeakyReLU(), nn.Linear(64, b)) for a, b in ((4, 2), (2, 1)))
for_maker, for_critic = (torch.optim.Adam(one.parameters(), 1e-3, (0.5, 0.99)) for one in (maker, critic))


def critic_loss(real):
    fake = maker(torch.randn(len(real), 4)).detach()
    return (F.softplus(-critic(real)) + F.softplus(critic(fake))).mean()


def maker_loss(real):
    return F.softplus(-critic(maker(torch.randn(len(real), 4)))).mean()


tracked = {"maker": maker, "critic": critic, "for_maker": for_maker, "for_critic": for_critic}
with onward.Run("runs/gan", tracked) as run:
    for _ in run.epochs(20):
        for real in run.batches(DataLoader(ring, 64, shuffle=True)):
            judged = run.step(critic_loss, real, optimizer=for_critic)
            made = run.step(maker_loss, real, optimizer=for_maker)
            run.log(critic_loss=judged.loss, maker_loss=made.loss)

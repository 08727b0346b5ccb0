"""A small GPT that counts steps, with a `get_batch` function and a hand-written schedule."""

import math
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import onward

STEPS, WARM_UP, CONTEXT, WIDTH = 2000, 20, 32, 64
text = torch.tensor(list(topics["types"].encode()))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids) + self.places.weight, self.mask, is_causal=True))


def get_batch(step):
    return text[torch.randint(len(text) - CONTEXT, (8, 1)) + torch.arange(CONTEXT + 1)]


def rate(step):
    return 3e-3 * min((step + 1) / WARM_UP, (1 + math.cos(math.pi * step / STEPS)) / 2)


def loss_fn(windows):
    return F.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:])


onward.seed(0)
model = GPT()
optimizer = torch.optim.AdamW(model.parameters())

with onward.Run("runs/gpt", {"model": model, "optimizer": optimizer}) as run:
    for batch in run.steps(get_batch, STEPS):
        optimizer.param_groups[0]["lr"] = rate(run.position.step)
        run.log(loss=run.step(loss_fn, batch, clip=1.0).loss)

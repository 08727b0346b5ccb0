"""Models, optimizers and schedules to draw from. A model maps inputs of width 8 to the scores of 3 classes."""

import copy
import functools
import importlib.util
import random
import re
import sys
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.ao import quantization
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler as schedulers
from torch.utils.checkpoint import checkpoint


def import_timm():
    """Only its optimizers and schedulers: the rest needs a torchvision that is built for this very torch."""
    if "timm" not in sys.modules:
        package = sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
        package.models = sys.modules["timm.models"] = types.SimpleNamespace(group_parameters=None)
    import timm.optim
    import timm.scheduler

    return timm


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 64), *middle, nn.Linear(64, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 3))


class Transformer(nn.Module):
    """Its frozen encoder takes torch's fast path."""

    def __init__(self):
        super().__init__()
        self.frozen, self.learnt = (nn.TransformerEncoderLayer(4, 2, 16, 0.1, batch_first=True) for _ in range(2))
        self.frozen.requires_grad_(False)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            x = self.frozen.eval()(x.view(-1, 2, 4))
        return self.head(self.learnt(x).flatten(1))


class Words(nn.Module):
    def __init__(self, tied=False, **options):
        super().__init__()
        self.table, self.head = nn.Embedding(16, 8, **options), nn.Linear(8, 16, bias=False)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.table((x.abs() * 5).long() % 16).mean(1))[:, :3]


class Codebook(nn.Module):
    """VQ with a moving average, kept in each of the ways that people keep one."""

    def __init__(self, home):
        super().__init__()
        self.home, codes = home, torch.randn(300, 64)
        if home in ("buffer", "scratch"):
            self.register_buffer("codes", codes, persistent=home == "buffer")
        else:
            self.codes = codes if home == "attribute" else nn.Parameter(codes, requires_grad=False)

    def forward(self, x):
        codes = self.codes.to(x.dtype)
        nearest = torch.cdist(x.detach().float(), codes.float()).argmin(1)
        moved = (self.codes.data * 0.99).index_add(0, nearest, 0.01 * x.detach().to(self.codes.dtype))
        chosen = codes[nearest]
        if self.home == "rebound":
            self.codes = nn.Parameter(moved, requires_grad=False)
        else:
            self.codes.data.copy_(moved)
        return x + 0.5 * (chosen - x).detach()


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.head, self.pointer = nn.Linear(8, 64), nn.Linear(64, 3), 0
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", torch.randn(512, 64) / 8)

    def forward(self, x):
        with torch.no_grad():
            for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                key.data = 0.9 * key.data + 0.1 * query.data
            keys = self.key(x)
        queries = self.query(x)
        negatives = (queries @ self.queue.clone().T).tanh().mean(1, keepdim=True)
        self.queue[self.pointer : self.pointer + len(x)] = keys
        self.pointer = (self.pointer + len(x)) % 400
        return self.head(queries * keys.tanh() + negatives)


class Annealed(nn.Module):
    """Plain attributes of every kind, one of which starts to change only late."""

    def __init__(self):
        super().__init__()
        self.calls, self.recent, self.rng = 0, [], np.random.default_rng(0)
        self.settings, self.own = types.SimpleNamespace(temperature=2.0), torch.Generator().manual_seed(1)

    def forward(self, x):
        self.calls += 1
        self.recent = [*self.recent[-2:], x.detach().float().mean().item()]
        self.settings.temperature *= 0.95
        noise = float(self.rng.normal()) + random.gauss(0, 1) + np.random.normal() + sum(self.recent)
        return x / self.settings.temperature + (noise + torch.rand((), generator=self.own).item()) / (9 + self.calls)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head, self.hidden = nn.LSTM(8, 8, 2, dropout=0.1), nn.Linear(8, 3), None

    def forward(self, x):
        outputs, hidden = self.lstm(x[:, None], self.hidden and tuple(one.detach() for one in self.hidden))
        self.hidden = hidden
        return self.head(outputs[:, 0])


class Cached(nn.Module):
    """Registers a buffer in its first pass, as rotary embeddings do."""

    def forward(self, x):
        if not hasattr(self, "first"):
            self.register_buffer("first", x.detach().mean(0), persistent=False)
        return x - self.first


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.2))

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


def prepare_for_quantisation(model):
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model, inplace=True)


MODELS = {
    "batch norm": lambda: mlp(nn.BatchNorm1d(64, momentum=None)),
    "convolution": lambda: mlp(nn.Unflatten(1, (4, 4, 4)), nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.Flatten()),
    "transformer": Transformer,
    "tied": lambda: Words(tied=True),
    "sparse": lambda: Words(sparse=True),
    "max norm": lambda: Words(max_norm=1.5),
    "lazy": lambda: mlp(nn.LazyLinear(64), nn.LazyBatchNorm1d()),
    "spectral norm": lambda: mlp(parametrizations.spectral_norm(nn.Linear(64, 64))),
    "weight norm": lambda: mlp(parametrizations.weight_norm(nn.Linear(64, 64))),
    "orthogonal": lambda: mlp(parametrizations.orthogonal(nn.Linear(64, 64))),
    "old spectral norm": lambda: mlp(nn.utils.spectral_norm(nn.Linear(64, 64))),
    "quantisation-aware": lambda: prepare_for_quantisation(mlp()),
    **{
        f"VQ in a {home}": lambda home=home: mlp(Codebook(home))
        for home in ("buffer", "scratch", "attribute", "parameter", "rebound")
    },
    "MoCo": MoCo,
    "annealed": lambda: mlp(Annealed()),
    "recurrent": Recurrent,
    "cached": lambda: mlp(Cached()),
    "recomputed": lambda: mlp(Recomputed()),
    "plain": mlp,
}


class Sharing(optim.Optimizer):
    """As the usual SAM: its state dict leaves the inner optimizer's state out."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.base = optim.SGD(self.param_groups, lr, momentum=0.9)
        self.param_groups = self.base.param_groups

    def step(self):
        self.base.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups = self.param_groups


@functools.cache
def optimizers():
    """By library, and then by name."""
    import pytorch_optimizer as third
    import schedulefree
    import torchao.optim as ao
    from torch.distributed.optim import ZeroRedundancyOptimizer

    timm = import_timm()
    # These need a Hessian, a model or groups of their own, which the plain loop does not give them either.
    special = re.compile("hessian|sophiah|lbfgs|muon|adago|lomo|demo|adammini|bsam")
    stock = (
        "Adam",
        "AdamW",
        "Adamax",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Adagrad",
        "Adadelta",
        "ASGD",
        "Rprop",
        "Adafactor",
    )
    timms = ("AdaBelief", "Adafactor", "AdamP", "Adan", "Adopt", "Lamb", "LaProp", "Lars", "Lion", "MADGRAD", "Mars")
    timms += ("NAdamW", "NvNovoGrad", "RMSpropTF", "SGDP", "SGDW", "Muon", "AdafactorBigVision")
    frees = [name for name in dir(schedulefree) if "ScheduleFree" in name and not re.search("Closure|Wrapper", name)]
    return {
        "torch": {name: getattr(optim, name) for name in stock}
        | {
            "SGD": lambda p, lr: optim.SGD(p, lr, momentum=0.9, nesterov=True),
            "fused": lambda p, lr: optim.AdamW(p, lr, fused=True),
            "tensor rate": lambda p, lr: optim.Adam(p, torch.tensor(lr)),
            "ZeRO": lambda p, lr: ZeroRedundancyOptimizer(p, optim.Adam, lr=lr),
            "sharing": Sharing,
        },
        "pytorch_optimizer": {
            name: third.load_optimizer(name) for name in third.get_supported_optimizers() if not special.search(name)
        },
        "timm": {name: getattr(timm.optim, name) for name in timms} | {"Kron": timm.optim.kron.Kron},
        "schedulefree": {name: getattr(schedulefree, name) for name in frees},
        "torchao": {name: getattr(ao, name) for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8", "Adam8bit", "_AdamW")},
        "wrappers": {
            "timm Lookahead": lambda p, lr: timm.optim.Lookahead(optim.Adam(p, lr), k=3),
            "Lookahead": lambda p, lr: third.Lookahead(optim.SGD(p, lr, momentum=0.9), k=3),
            "OrthoGrad": lambda p, lr: third.OrthoGrad(optim.Adam(p, lr)),
            "TRAC": lambda p, lr: third.TRAC(optim.Adam(p, lr)),
            "ScheduleFree": lambda p, lr: third.ScheduleFreeWrapper(optim.SGD(p, lr)),
            "GaLore": lambda p, lr: third.GaLore(p, lr, rank=4, update_proj_gap=4, scale=1.0, projection_type="std"),
        },
    }


def _timms(optimizer):
    return import_timm().scheduler.CosineLRScheduler(optimizer, 20, warmup_t=3, warmup_lr_init=1e-4)


SCHEDULES = {
    "none": lambda o: None,
    "step": lambda o: schedulers.StepLR(o, 2, 0.8),
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 25),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: min(1, (step + 1) / 4)),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.01, 60, cycle_momentum=False),
    "sequential": lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.ExponentialLR(o, 0.9)], [2]),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0, factor=0.7),
    "timm": _timms,
}


def loss_of(scores, labels):
    return F.cross_entropy(scores.float(), labels)

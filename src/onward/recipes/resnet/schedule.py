"""The learning rate, as a function of how many epochs have passed."""

from __future__ import annotations

from dataclasses import dataclass

from onward.recipes.flags import one_cycle
from onward.recipes.resnet.options import Train

_RISING = 0.25


@dataclass(frozen=True)
class Schedule:
    kind: str
    """One of "cifar", "imagenet" and "one-cycle"."""
    epochs: int
    lr: float
    weight_decay: float
    last_layer_factor: float = 1.0

    @classmethod
    def of(cls, options: Train, dataset: str) -> Schedule:
        if options.schedule == "one-cycle":
            usual = (
                cls("one-cycle", 15, 0.1, 5e-4) if options.retrain == "none" else cls("one-cycle", 15, 0.01, 5e-4, 10)
            )
        else:
            usual = cls("imagenet", 90, 0.1, 1e-4) if dataset == "imagenet" else cls("cifar", 164, 0.1, 1e-4)
        given = options.overriding({"lr": usual.lr, "weight_decay": usual.weight_decay})
        return cls(usual.kind, options.n_epochs or usual.epochs, last_layer_factor=usual.last_layer_factor, **given)

    def rate(self, passed: float) -> float:
        if self.kind == "one-cycle":
            return self.lr * one_cycle(passed / self.epochs, _RISING)
        epoch = int(passed) + 1
        return self.lr * 0.1 ** ((epoch - 1) // 30 if self.kind == "imagenet" else (epoch >= 81) + (epoch >= 122))

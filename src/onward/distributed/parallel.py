"""Keeping DDP's and FSDP2's collectives matched while one rank fails, probes or resumes."""

from __future__ import annotations

import gc
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from onward.distributed.comm import Communicator


class Parallel:
    """Stands in for the collectives of the DDP and FSDP2 wrappers around `models`. With one rank it does nothing."""

    def __init__(self, models: list[nn.Module], comm: Communicator) -> None:
        self._comm = comm
        self.replicated_modules: list[Any] = []
        self.sharded_modules: list[Any] = []
        self._synced_norms: list[Any] = []
        self._entered: list[Any] = []
        self._order: list[Any] = []
        self._reduced: list[tuple[Any, list[torch.Tensor]]] = []
        self._rigid = False
        self._hooks: list[Any] = []
        self._own_group: Any = None
        self.inexact = ""
        if comm.world > 1:
            self._find(models)

    def _find(self, models: list[nn.Module]) -> None:
        modules = list({id(m): m for model in models for m in model.modules()}.values())
        places = {id(module): place for place, module in enumerate(modules)}
        # Many scripts track the bare model and call the wrapper.
        wrappers = [
            o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel) and "reducer" in vars(o)
        ]
        inside = {id(w): [places[id(m)] for m in w.modules() if id(m) in places] for w in wrappers}
        self.replicated_modules = sorted((w for w in wrappers if inside[id(w)]), key=lambda w: inside[id(w)][0])
        if (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
            self.sharded_modules = [module for module in modules if isinstance(module, fsdp.FSDPModule)]
        self._synced_norms = [module for module in modules if isinstance(module, nn.SyncBatchNorm)]
        if self._synced_norms:
            self._own_group = dist.new_subgroups(1)[0]
        for module in self.replicated_modules + self.sharded_modules:
            self._hooks.append(module.register_forward_pre_hook(lambda module, _: self._entered.append(module)))
        self._order = self.replicated_modules[:1] + self.sharded_modules
        for wrapper in self.replicated_modules:
            self._settle_buckets(wrapper)

    def _settle_buckets(self, wrapper: Any) -> None:
        """Makes DDP regroup its gradients before the first step, since that changes the order of addition."""
        parameters, sparse = wrapper._build_params_for_reducer()
        if wrapper.static_graph or any(sparse) or wrapper._use_python_reducer:
            self._rigid = True
            if self._comm.world > 2:
                self.inexact = (
                    "DDP adds up sparse or static_graph gradients in another order in a process's first steps"
                )
            return
        self._reduced.append((wrapper, parameters))
        if not wrapper.find_unused_parameters and not wrapper._has_rebuilt_buckets:
            _reduce_nothing(wrapper, parameters)
            wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()

    @property
    def is_used(self) -> bool:
        """Whether the ranks average their gradients, and so should have different samples."""
        return bool(self.replicated_modules or self.sharded_modules)

    @property
    def sharded(self) -> bool:
        return bool(self.sharded_modules)

    @property
    def can_probe(self) -> bool:
        return all(hasattr(module, "reset_iter_state") for module in self.sharded_modules)

    @property
    def survives_forward_error(self) -> bool:
        """SyncBatchNorm's collectives need the activations, so a failed rank cannot stand in for them."""
        return self.can_probe and not self._synced_norms and not self._rigid

    def replicas(self) -> list[torch.Tensor]:
        """Returns the parameters that DDP keeps equal on all ranks."""
        whole = [one for one in self.replicated_modules if one.process_group.size() == self._comm.world]
        return [parameter for wrapper in whole for parameter in wrapper._module_parameters]

    def flags(self) -> list[bool]:
        """Returns whether each wrapper's next forward pass begins by broadcasting buffers."""
        return [wrapper.require_forward_param_sync for wrapper in self.replicated_modules]

    def set_flags(self, flags: list[bool]) -> None:
        for wrapper, flag in zip(self.replicated_modules, flags, strict=False):
            wrapper.require_forward_param_sync = flag

    def forward(self, *, last: bool) -> ExitStack:
        """Returns a context for one chunk's passes. Only the last chunk's gradients are reduced."""
        self._entered, stack = [], ExitStack()
        for wrapper in () if last else self.replicated_modules:
            stack.enter_context(wrapper.no_sync())
        return stack

    def finished_forward(self) -> None:
        self._order = self._entered

    def stand_in(self) -> None:
        """Joins the collectives of the rest of a forward pass that this rank is not making."""
        for module in self._order[len(self._entered) :]:
            if module in self.sharded_modules:
                module.unshard()
                module.reshard()
            elif module._check_sync_bufs_pre_fwd():
                module._sync_buffers()
                module.require_forward_param_sync = module.require_backward_grad_sync

    def shares_gradients(self, parameters: list[torch.Tensor]) -> bool:
        """Tells whether one plain DDP wrapper gives all ranks the same gradients for all of these."""
        if len(self.replicated_modules) != 1 or not self._reduced or self.sharded or self._synced_norms:
            return False
        wrapper, reduced = self._reduced[0]
        return (
            wrapper.require_backward_grad_sync
            and not (wrapper._comm_hooks or wrapper._delay_all_reduce_params)
            and wrapper.process_group.size() == self._comm.world
            and all(one.requires_grad for one in reduced)
            and {id(one) for one in parameters if one.requires_grad} == set(map(id, reduced))
        )

    @property
    def finds_unused(self) -> bool:
        """Whether a backward pass may leave any parameter out."""
        return any(wrapper.find_unused_parameters for wrapper in self.replicated_modules)

    @property
    def has_reduced(self) -> bool:
        """Whether the last pass went through the DDP wrapper in a way that makes it reduce."""
        return any(one in self._entered and one.require_forward_param_sync for one in self.replicated_modules)

    def fail_reduction(self) -> None:
        """Joins the reduction that the other ranks are making, and turns its result into NaN."""
        _reduce_nothing(*self._reduced[0], factor=math.nan)

    def abandon_step(self) -> None:
        """Drops a forward pass on all ranks together. DDP would otherwise reduce for it in the next backward pass."""
        self._abandon_forward()
        for wrapper, parameters in self._reduced:
            if all(parameter.requires_grad for parameter in parameters):
                _reduce_nothing(wrapper, parameters)

    def _abandon_forward(self) -> None:
        roots = [module for module in self.sharded_modules if module._get_fsdp_state()._is_root]
        for module in roots:
            module.reset_iter_state()

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Lets each rank examine its own batch. Sharded weights still need everyone, so those probes go in rounds."""
        groups = [norm.process_group for norm in self._synced_norms]
        for wrapper in self.replicated_modules:
            vars(wrapper)["forward"] = wrapper.module
        for norm in self._synced_norms:
            norm.process_group = self._own_group
        try:
            yield
        finally:
            for wrapper in self.replicated_modules:
                del vars(wrapper)["forward"]
            for norm, group in zip(self._synced_norms, groups, strict=True):
                norm.process_group = group
        while self.sharded_modules and self._comm.any(False):
            self._entered = []
            self.stand_in()

    @contextmanager
    def probe_round(self) -> Iterator[None]:
        """Surrounds one chunk's passes inside `probing`."""
        self._entered = []
        if self.sharded_modules:
            self._comm.any(True)
        yield
        if self.sharded_modules:
            self.stand_in()
            self._abandon_forward()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _reduce_nothing(wrapper: Any, parameters: list[torch.Tensor], factor: float = 1.0) -> None:
    """Takes DDP through a whole reduction, from the last layer to the first, and leaves the gradients as they were."""
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    with torch.enable_grad():
        total = torch.stack([parameter.sum().float().to(parameters[0].device) for parameter in parameters]).sum()
        wrapper.reducer.prepare_for_forward()
        wrapper.reducer.prepare_for_backward([total])
        (total * factor).backward()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient

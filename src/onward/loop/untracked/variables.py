"""Finding state that the script trains on and does not track."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from onward.errors import UsageError
from onward.loop.untracked import liveness, script
from onward.loop.untracked.liveness import MISSING
from onward.rundir.journal import Journal
from onward.state import rng
from onward.state.attribute_scan import SOURCES, AttributeScan, ValueKind, attributes_of, closure_of, spell
from onward.state.handlers.base import Functions
from onward.state.handlers.scheduler import is_scheduler
from onward.state.identity_set import IdentitySet
from onward.state.serialization import HOW_TO_TRACK
from onward.state.tracked import Tracked, is_accelerator
from onward.utils import digests, pytree

_READ_IN_A_VARIABLE = 1 << 26
_STORED = "stored"
_REBUILT = (
    "Give the tracked optimizer the new parameters with add_param_group, or build both optimizers before the Run, "
    "track both, and choose with run.step(..., optimizer=...)."
)


def _kind_of_helper(value: Any) -> str:
    kind = type(value)
    if issubclass(kind, torch.amp.GradScaler):
        return "gradient scaler"
    if issubclass(kind, Optimizer):
        return "optimizer"
    if issubclass(kind, LRScheduler) or ("optimizer" in attributes_of(value) and is_scheduler(value)):
        return "scheduler"
    return "accelerator" if kind.__name__.endswith("Accelerator") and is_accelerator(value) else ""


def covered_by(tracked: Tracked) -> IdentitySet:
    """Returns all that a checkpoint holds, by id: tracked objects, what is inside them, and the sources of data."""
    roots = {name: handler.target for name, handler in tracked.handlers.items() if handler.kind != "module"}
    for handler in tracked.handlers.values():
        if isinstance(handler.target, Functions):
            roots |= {f"{handler.name} {name}": one for name, one in _used_by(handler.target.state_dict).items()}
    schedulers = {name: one for name, one in roots.items() if is_scheduler(one)}
    others = {name: one for name, one in roots.items() if name not in schedulers}
    inside = [one for _, one in script.reachable(others)]
    # A scheduler's state covers those inside it, but not its optimizer.
    inside += [one for _, one in script.reachable(schedulers) if not issubclass(type(one), Optimizer)]
    inside += [
        seen.value for attributes in tracked.attributes.values() for seen in attributes.read(arrays=False).values()
    ]
    inside += [part for handler in tracked.modules for part in handler.target.modules()]
    inside += [
        one.root for name, one in tracked.sources.items() if name in tracked.attributes or isinstance(one.root, SOURCES)
    ]
    # Holding them keeps their ids from being used again, which is too dear for a tensor that a step replaces.
    lasting = (one for one in inside if type(one) not in pytree.ATOMS and type(one) is not torch.Tensor)
    return tracked.stored_ids().including(lasting)


def _used_by(function: Any) -> dict[str, Any]:
    if isinstance(function, MethodType):
        return {"": function.__self__}
    if not isinstance(function, FunctionType):
        return {"": getattr(function, "__self__", function)}
    named = {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}
    return named | closure_of(function)


def helpers(tracked: Tracked) -> dict[str, Any]:
    """Returns the untracked optimizers, schedulers and scalers, by names such as "the scheduler `decay`"."""
    targets = {id(handler.target) for handler in tracked.handlers.values()}
    named = [(name, one) for name, one in script.reachable(script.variables()) if id(one) not in targets]
    if not (others := [(name, one, kind) for name, one in named if (kind := _kind_of_helper(one))]):
        return {}
    covered, parameters, found = covered_by(tracked), set(map(id, tracked.parameters().values())), {}
    for name, one, kind in others:
        if kind == "gradient scaler":
            matters = one.is_enabled()
        elif kind == "accelerator":
            matters = one.gradient_accumulation_steps > 1
        else:
            groups = getattr(getattr(one, "optimizer", one), "param_groups", ())
            matters = any(id(parameter) in parameters for group in groups for parameter in group["params"])
        if matters and id(one) not in covered:
            covered = covered.including([one])
            found[f"the {kind} `{name}` ({type(one).__name__})"] = one
    return found


def everything(tracked: Tracked) -> dict[str, Any]:
    """Returns the `helpers`, and the untracked models and generators that the script's variables name."""
    found = helpers(tracked)
    covered = covered_by(tracked).including(found.values())
    for name, one in script.variables().items():
        kind = type(one)
        if id(one) in covered or _kind_of_helper(one) or isinstance(one, SOURCES):
            continue
        if issubclass(kind, rng.GENERATOR_TYPES):
            found[f"the generator `{name}`"] = one
        elif callable(getattr(kind, "state_dict", None)):
            found[f"`{name}` ({kind.__name__})"] = one
    return found


@dataclass
class _Running:
    code: CodeType
    loop: liveness.Loop
    first: dict[str, tuple[str, Any]]
    """Each carried variable's digest at the first turn, and its value if a digest cannot tell it from another."""
    covered: IdentitySet
    models: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)
    """The untracked models, each with its digest at the first turn. An average of the weights is such a model."""

    def variables(self) -> dict[str, Any]:
        return script.variables_of(self.code) | self.loop.foreign


class Variables:
    """Names the variables that a loop changes and trains on, as soon as it has changed them."""

    def __init__(self, tracked: Tracked, journal: Journal, is_run: Any) -> None:
        """Watches nothing yet. `is_run` tells the `Run` from other objects."""
        self._tracked, self._journal, self._is_run = tracked, journal, is_run
        self._running: dict[str, _Running] = {}
        self._loops: dict[tuple[Any, int], liveness.Loop] = {}
        self._defined: dict[Any, set[str]] = {}
        """For each function with a loop, its variables before that loop's first turn."""
        self._optimizers: list[tuple[_Running, str, Any]] = []
        self._covered = IdentitySet()
        self._named_by_functions: set[str] = set()
        self._expected: dict[str, str] = {}
        self.found: set[str] = set()

    def _is_trained(self, value: Any) -> bool:
        return id(value) in self._covered or self._is_run(value)

    def enter(self, level: str) -> None:
        """Reads the carried variables at the first turn of the loop over "epochs", or over one pass's "batches"."""
        self.leave(level)
        if not (frames := script.frames()):
            return
        frame = frames[0]
        running = _Running(frame.f_code, liveness.Loop(), {}, covered_by(self._tracked))
        variables, place = running.variables(), (frame.f_code, frame.f_lineno)
        self._covered = running.covered
        for handler in self._tracked.handlers.values():
            if isinstance(handler.target, Functions):
                self._named_by_functions |= _used_by(handler.target.state_dict).keys()
        if place not in self._loops:
            self._loops[place] = liveness.running_loop(frame, variables, self._is_trained)
        running.loop, self._running[level] = self._loops[place], running
        defined = self._defined.setdefault(frame.f_code, set(variables)) | running.loop.foreign.keys()
        variables |= running.loop.foreign
        for name in running.loop.carried:
            # One that had no value before the loop only seems carried, as when two conditions go together.
            real = name.partition(".")[0] in defined or name in running.loop.in_outer_loop
            if real and (reading := self._read(name, variables, running)) is not None:
                running.first[name] = reading
        if level == "batches":
            running.models = {
                name: (one, self._digest_of_weights(one)) for name, one in self._models(variables).items()
            }
        held = {id(handler.target) for handler in self._tracked.optimizers}
        values = ((name, liveness.resolve(name, variables)) for name in running.loop.assigned)
        self._optimizers += [(running, name, value) for name, value in values if id(value) in held]
        self._warn(running.loop.counters, "counts from 0 again after a resume. Use run.position instead.")

    @property
    def set_by_every_epoch(self) -> frozenset[str]:
        return self._running["epochs"].loop.always_set if "epochs" in self._running else frozenset()

    def leave(self, level: str) -> None:
        running = self._running.pop(level, None)
        self._optimizers = [one for one in self._optimizers if one[0] is not running]

    def _read(
        self, name: str, variables: dict[str, Any], running: _Running, *, as_data: bool = False
    ) -> tuple[str, Any] | None:
        value = liveness.resolve(name, variables, self._is_trained)
        if value is MISSING or name.partition(".")[0] in self._named_by_functions or _kind_of_helper(value):
            return None
        if isinstance(value, MethodType):
            return None
        if isinstance(value, DataLoader) and (generator := self._own_generator(value)) is not None:
            return digests.of(rng.state_of(generator)), value
        if not as_data and type(value) not in pytree.ATOMS and self._is_trained(value):
            return _STORED, value
        scan = AttributeScan(running.covered, _READ_IN_A_VARIABLE, any_object=True)
        if (seen := scan.read(value)) is None:
            return None
        if seen.kind is not ValueKind.OBJECT:
            return seen.digest, None
        inside = {} if isinstance(value, SOURCES) or not scan.is_open(value) else scan.of(value)
        parts: list[Any] = [
            seen.digest,
            *((route, one.digest) for route, one in inside.items() if "cache" not in str(route).lower()),
        ]
        if isinstance(value, nn.Module):
            tensors = (scan.read(one.detach()) for one in value.buffers() if id(one) not in self._covered)
            parts += [one.digest for one in tensors if one is not None]
            parts.append(self._digest_of_weights(value))
        if isinstance(value, FunctionType):
            parts.append(value.__defaults__)
        return digests.of(parts), value

    def _models(self, variables: dict[str, Any]) -> dict[str, nn.Module]:
        """Returns the untracked models that the script names, or that a tracked one hides from its state dict."""
        found = {
            name: one
            for name, one in variables.items()
            if not (self._is_trained(one) or name in self._named_by_functions)
        }
        for module in self._tracked.modules:
            attributes = self._tracked.attributes[module.name].as_set_up()
            found |= {spell(module.name, route): attribute.value for route, attribute in attributes.items()}
        return {name: one for name, one in found.items() if issubclass(type(one), nn.Module)}

    def _digest_of_weights(self, model: nn.Module) -> str:
        """Digests a few elements of each untracked parameter, since the model may be too large to read whole."""
        own = (
            one for one in model.parameters() if id(one) not in self._covered and not (is_lazy(one) or one.is_sparse)
        )
        flat = (pytree.plain_tensors(one)[0].detach().flatten() for one in own)
        return digests.of([values[:: len(values) // 256 + 1] for values in flat])

    def _own_generator(self, loader: DataLoader[Any]) -> torch.Generator | None:
        """Returns the generator that shuffles a loader which the script iterates by itself, if nothing tracks it."""
        generator = getattr(loader.sampler, "generator", None)
        in_use = any(loader is one.root for one in self._tracked.attributes.values())
        return (
            generator
            if isinstance(generator, torch.Generator) and not in_use and id(generator) not in self._covered
            else None
        )

    def look(self) -> None:
        """Compares the carried variables with what they were. It is called between two turns, now and then."""
        for running in self._running.values():
            variables, changed = running.variables(), set()
            for name in running.first.keys() - self.found:
                digest, value = running.first[name]
                now = self._read(name, variables, running, as_data=value is None)  # a dataset may hold it too
                read_on = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
                if now is not None and (now[1] is not value or (now[0] != _STORED and (now[0] != digest or read_on))):
                    changed.add(name)
            self._warn(
                changed,
                "is changed by the loop and bears on training, but is not tracked, so a resume would start it afresh. "
                f"Keep plain values in an onward.State, and track that. {HOW_TO_TRACK}",
            )
            self._warn(
                {name for name, (model, digest) in running.models.items() if self._digest_of_weights(model) != digest},
                "holds weights that the loop changes, but is not tracked, so a resume would start it afresh. Add it to "
                "the Run's objects.",
            )

    def _warn(self, names: set[str] | frozenset[str], text: str) -> None:
        if new := sorted(names - self.found):
            self.found.update(new)
            message = f"{'Each of' if new[1:] else 'The variable'} {script.listed(new)} {text}"
            self._journal.record("warning", message, untracked=", ".join(new))

    def look_for_helpers(self) -> None:
        for name in helpers(self._tracked).keys() - self.found:
            self.found.add(name)
            cure = _REBUILT if "optimizer" in name[:14] and self._tracked.optimizers else "Add it to the Run's objects."
            message = f"T{name[1:]} is not tracked, so a resume would start it afresh. {cure}"
            self._journal.record("warning", message, untracked=name)

    def check_optimizers(self) -> None:
        """Refuses to step a tracked optimizer once the script has put another in its place."""
        for running, name, tracked in self._optimizers:
            now = liveness.resolve(name, running.variables())
            if now is not tracked and isinstance(now, Optimizer) and id(now) not in running.covered:
                raise UsageError(
                    f"The loop has built a new `{name}`, and run.step would step the old one, which is the one that "
                    f"is tracked. {_REBUILT}"
                )

    def carried(self) -> dict[str, str]:
        """Returns a digest of each variable that a running loop carries and trains on."""
        readings = (
            (name, self._read(name, one.variables(), one)) for one in self._running.values() for name in one.first
        )
        return {name: reading[0] for name, reading in readings if reading is not None}

    def digests(self) -> dict[str, str]:
        """Digests the variables that a resume must find as they are now. Nothing can vouch for an empty digest."""
        found = dict.fromkeys(self.found, "")
        for level, running in self._running.items():
            variables = running.variables()
            for name in running.first:
                set_again = level == "batches" and name in running.loop.in_outer_loop
                reading = self._read(name, variables, running) if name in self.found or set_again else None
                if reading and (reading[1] is None or (name not in self.found and reading[0] != _STORED)):
                    found[name] = reading[0]
        return found

    def expect(self, stored: dict[str, str]) -> None:
        self._expected = dict(stored)

    def verify(self, step: int) -> None:
        """Compares the variables with the stored digests, at the first turn after a restore."""
        expected, self._expected = self._expected, {}
        now = {name: reading[0] for running in self._running.values() for name, reading in running.first.items()}
        if names := [name for name, digest in expected.items() if digest != now.get(name, digest or None)]:
            spelt = [name if name.startswith("the ") else f"`{name}`" for name in sorted(names)]
            reason = f"the resume could not put back {', '.join(spelt)}, which the loop had changed and nothing tracks"
            self._journal.inexact(reason, step)

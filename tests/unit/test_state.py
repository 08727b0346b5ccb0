"""What checkpoints hold, and what happens when the script has changed."""

import collections
import copy
import functools
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.optim import swa_utils
from torch.utils.data import DataLoader
from training import Noisy, assert_equal, crash_at, crashed, events, status, steps_saved, train

import onward
from onward.state import rng, serialization
from onward.utils import pytree


def round_trip(value):
    encoder = serialization.Encoder()
    text = json.dumps(encoder.encode(value, ("value",)), allow_nan=False)
    return serialization.Decoder(encoder.tensors, None, to_restore=False).decode(json.loads(text))


atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()
keys = st.integers() | st.text() | st.tuples(st.integers(), st.text())
arrays = hnp.arrays(
    hnp.scalar_dtypes().filter(lambda d: d.kind not in "mM"), hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
)
values = st.recursive(
    atoms | arrays, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner), max_leaves=8
)


@given(values)
def test_any_nest_of_plain_values_round_trips(value):
    assert repr(round_trip(value)) == repr(value)


def test_odd_values_round_trip_through_a_real_checkpoint(tmp_path):
    grid = torch.arange(24.0).reshape(1, 2, 3, 4)
    odd = {
        "counter": collections.Counter({30: 1, 80: 2}),
        "default": collections.defaultdict(list, {1: [2]}),
        "recent": collections.deque([1.5], maxlen=3),
        "pair": collections.namedtuple("Pair", "h c")(1, (2,)),
        "sets": ({1}, frozenset({"a"})),
        "numpy": (np.float32(1.5), np.int64(3), np.bool_(True), np.array(["ab", "c"]), np.arange(6).reshape(2, 3).T),
        "numbers": (math.inf, -math.inf, -0.0, 2**200),
        "torch": (torch.Size([2]), torch.bfloat16, torch.device("cpu"), range(3), Path("a/b")),
        "tensors": [grid.bfloat16(), grid.cdouble(), grid.to(torch.float8_e4m3fn), grid > 3, grid[0, :, ::2], grid[:0]],
        "views": [
            grid.contiguous(memory_format=torch.channels_last),
            torch.ones(1).expand(5),
            torch.eye(2).to_sparse(),
        ],
    }
    with onward.Run(tmp_path, {"state": onward.State(**odd)}) as run:
        list(run.steps([0], 1))
    restored = onward.State()
    with onward.Run(tmp_path, {"state": restored}):
        pass
    for found in (onward.load(tmp_path)["state"], restored.state_dict()):
        assert repr(found) == repr(odd)
        assert found["views"][0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("value", "place"),
    [
        ({"f": [1, lambda: 0]}, r"state\['bad'\]\['f'\]\[1\] is a function"),
        (np.array([object()]), r"state\['bad'\] is a NumPy"),
    ],
)
def test_what_cannot_be_stored_is_refused_on_entering(tmp_path, value, place):
    with pytest.raises(onward.UsageError, match=place), onward.Run(tmp_path, {"state": onward.State(bad=value)}):
        pytest.fail("the run was entered")


def test_a_value_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(onward.UsageError, match="contains itself"):
        round_trip(loop)


def fit(directory, make, *, steps=6, stop=None, dtype=torch.float32, **options):
    """`make` returns the tracked objects. Steps by hand, so that it works with any optimizer."""
    onward.seed(0)
    tracked = make()
    model, optimizer, scheduler = tracked["model"], tracked["optimizer"], tracked.get("scheduler")

    def closure():
        optimizer.zero_grad()
        loss = (model(batch).float() - 1).square().mean()
        loss.backward()
        return loss

    def get_batch(_):
        return torch.randint(4, (5,)) if dtype == torch.long else torch.randn(5, 4).to(dtype)

    with onward.Run(directory, tracked, every=1, **options) as run:
        for batch in run.steps(get_batch, steps):  # noqa: B007
            crash_at(stop)(run)
            loss = optimizer.step(closure)
            if scheduler:
                scheduler.step(*[loss.item()] * isinstance(scheduler, schedulers.ReduceLROnPlateau))
            if "ema" in tracked:
                tracked["ema"].update_parameters(model)
    return tracked


def assert_resumes(tmp_path, make, remake=None, **options):
    calm = fit(tmp_path / "calm", make, **options)
    for stop in (2, 4):
        crashed(fit, tmp_path / "run", make, stop=stop, **options)
    resumed = fit(tmp_path / "run", remake or make, **options)
    assert_equal(list(calm["model"].parameters()), list(resumed["model"].parameters()))
    if remake is None:
        assert_equal(onward.load(tmp_path / "calm"), onward.load(tmp_path / "run"))
    assert not events(tmp_path / "run", "changed")


OPTIMIZERS = [kind for kind in vars(optim).values() if isinstance(kind, type) and optim.Optimizer in kind.__mro__[1:]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.quick("*-dtype1")
def test_every_optimizer(tmp_path, kind, dtype):
    def make():
        model = (nn.Embedding(4, 4, sparse=True) if kind is optim.SparseAdam else nn.Linear(4, 4, bias=False)).to(dtype)
        extra = {optim.SGD: {"momentum": 0.9}, optim.LBFGS: {"max_iter": 2}}.get(kind, {})
        return {"model": model, "optimizer": kind(model.parameters(), lr=0.01, **extra)}

    assert_resumes(tmp_path, make, dtype=torch.long if kind is optim.SparseAdam else dtype)


class Warmup:
    def __init__(self, optimizer):
        self.optimizer, self.length = optimizer, 3

    def __call__(self, step):
        return min(1, step / self.length)


SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, Warmup(o)),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda _: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [1, 3, 3]),
    "ConstantLR": schedulers.ConstantLR,
    "LinearLR": schedulers.LinearLR,
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 9),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 9),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, 9),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, "max", patience=1),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.StepLR(o, 1)], [3]),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o), schedulers.StepLR(o, 1)]),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.01),
}


def test_the_list_of_schedulers_is_complete():
    assert set(schedulers.__all__) - {"LRScheduler"} <= SCHEDULERS.keys()


def with_groups(schedule, *, flipped=False, rates=(0.1, 0.05), **settings):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    groups = [{"params": layer.parameters(), "lr": rate} for layer, rate in zip(model, rates, strict=True)]
    optimizer = optim.SGD(groups[::-1] if flipped else groups, momentum=0.9, **settings)
    return {"scheduler": schedule(optimizer), "model": model, "optimizer": optimizer}


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.quick("*-True")
def test_every_scheduler_also_with_reordered_groups(tmp_path, name, flipped):
    make = functools.partial(with_groups, SCHEDULERS[name])
    assert_resumes(tmp_path, make, functools.partial(make, flipped=True) if flipped else None)


def test_a_group_without_parameters_gets_its_rate_back(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        optimizer = optim.SGD([{"params": model.parameters()}, {"params": []}], 0.1)
        return {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "model": model, "optimizer": optimizer}

    assert_resumes(tmp_path, make)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.module, self.second, self.lazy = nn.Linear(4, 4), nn.Linear(4, 4), nn.LazyLinear(4)
        self.second.weight = self.module.weight
        self.turned = nn.Parameter(torch.randn(4, 4).T)
        self.register_buffer("mask", torch.tensor([-math.inf, 0]))
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("grown", torch.zeros(0))

    def forward(self, inputs):
        self.calls += 1
        self.grown = torch.cat([self.grown, inputs.mean()[None]])
        return self.lazy(self.second(self.module(inputs)) @ self.turned) / self.calls + self.grown.sum()


def test_tied_lazy_and_transposed_weights_and_odd_buffers(tmp_path):
    def make():
        model = Tied()
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    assert_resumes(tmp_path, make)
    newest = Path(status(tmp_path / "run")["checkpoints"][-1]["path"])
    tensors = safetensors.torch.load_file(newest / "state.safetensors")
    assert "model/module.weight" in tensors and "model/second.weight" not in tensors


def test_an_ema_copy_a_tensor_rate_and_a_parameter_outside_any_module(tmp_path):
    def make():
        model, bias = nn.Linear(4, 4), torch.zeros(4, requires_grad=True)
        ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
        model.register_forward_hook(lambda _, __, output: output + bias)
        optimizer = optim.Adam([*model.parameters(), bias], torch.tensor(0.01))
        return {"model": model, "optimizer": optimizer, "ema": ema, "scheduler": schedulers.StepLR(optimizer, 1, 0.5)}

    assert_resumes(tmp_path, make)
    assert "module.weight" in onward.load(tmp_path / "run")["ema"]
    assert "no tracked object holds" in events(tmp_path / "run", "warning")[0]["message"]


def test_keys_do_not_depend_on_wrappers(tmp_path):
    def make(wrapped):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        if wrapped:
            model[0] = torch.compile(model[0], backend="eager")
            model = torch.compile(nn.DataParallel(model), backend="eager")
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    assert_resumes(tmp_path, lambda: make(True), lambda: make(False))
    make(False)["model"].load_state_dict(onward.load(tmp_path / "calm")["model"])


def test_optimizer_state_keeps_its_types(tmp_path):
    def enter():
        model = nn.Linear(2, 2).bfloat16()
        optimizer = optim.SGD(model.parameters())
        return model, optimizer, onward.Run(tmp_path, {"model": model, "optimizer": optimizer})

    state = {"moment": torch.tensor([1.001]), "count": torch.tensor(1001), "mode": "fast"}
    model, optimizer, run = enter()
    with run:
        for _ in run.steps([0], 1):
            optimizer.state[model.weight] = state
    model, optimizer, run = enter()
    group = optimizer.param_groups[0]
    with run:
        assert repr(optimizer.state[model.weight]) == repr(state)
        assert optimizer.param_groups[0] is group


def test_tensors_and_generators_are_tracked(tmp_path):
    def script(directory, stop=None):
        total, generators = torch.zeros(3), (torch.Generator().manual_seed(1), np.random.default_rng(2))
        with onward.Run(directory, {"total": total, "a": generators[0], "b": generators[1]}, every=1) as run:
            for _ in run.steps([0], 5):
                crash_at(stop)(run)
                total += torch.rand(3, generator=generators[0]) + generators[1].random()
        return total

    crashed(script, tmp_path / "run", 3)
    assert torch.equal(script(tmp_path / "run"), script(tmp_path / "calm"))


def test_state_that_names_a_gpu_loads_on_a_cpu():
    encoder = serialization.Encoder()
    node = encoder.encode(torch.ones(2), ("hidden",)) | {"device": "cuda"}
    for to_restore in (False, True):
        loaded = serialization.revive(serialization.Decoder(encoder.tensors, None, to_restore=to_restore).decode(node))
        assert loaded.device.type == ("cuda" if to_restore and torch.cuda.is_available() else "cpu")
        assert loaded.tolist() == [1, 1]


@pytest.mark.parametrize("name", ["StepLR", "LambdaLR", "CosineAnnealingLR", "ReduceLROnPlateau", "SequentialLR"])
def test_an_edited_rate_scales_the_schedule_and_is_announced_once(tmp_path, name, monkeypatch):
    monkeypatch.setenv("ONWARD_ACCEPT", "settings")
    make = functools.partial(with_groups, SCHEDULERS[name])
    edited = functools.partial(make, rates=(0.2, 0.05), weight_decay=0.01)
    before = fit(tmp_path / "run", make, steps=4)["optimizer"].param_groups
    after = fit(tmp_path / "run", edited, steps=4)["optimizer"].param_groups
    assert [group["lr"] for group in after] == pytest.approx([2 * before[0]["lr"], before[1]["lr"]])
    fit(tmp_path / "run", edited, steps=5)
    last = fit(tmp_path / "run", edited, steps=6)["optimizer"].param_groups
    assert last[0]["lr"] == pytest.approx(4 * last[1]["lr"])
    assert last[0]["weight_decay"] == 0.01
    messages = [event["message"] for event in events(tmp_path / "run", "changed")]
    assert len(messages) == 2  # the run that trained nothing saved nothing
    assert "optimizer[0].lr is now 0.2 (it was 0.1)" in messages[0]


def test_an_edited_scheduler_setting_takes_effect(tmp_path):
    fit(tmp_path, lambda: with_groups(lambda o: schedulers.MultiStepLR(o, [100])), steps=3)
    after = fit(tmp_path, lambda: with_groups(lambda o: schedulers.MultiStepLR(o, [5])), steps=6)
    assert after["optimizer"].param_groups[0]["lr"] == pytest.approx(0.01)
    assert "scheduler.milestones" in events(tmp_path, "changed")[0]["message"]


def test_entering_again_with_the_same_objects_is_no_edit(tmp_path):
    make = functools.partial(with_groups, SCHEDULERS["ExponentialLR"])
    onward.seed(0)
    objects = make()
    crashed(fit, tmp_path / "run", lambda: objects, stop=3)
    fit(tmp_path / "run", lambda: objects)
    assert_equal(objects["optimizer"].state_dict(), fit(tmp_path / "calm", make)["optimizer"].state_dict())
    assert not events(tmp_path / "run", "changed")


def test_a_changed_config_is_announced(tmp_path):
    train(tmp_path, epochs=1, config={"dropout": 0.1, "old": 1})
    train(tmp_path, epochs=2, config={"dropout": 0.2})
    assert "old was removed; dropout is now 0.2 (it was 0.1)" in events(tmp_path, "changed")[0]["message"]
    assert onward.load(tmp_path).config == {"dropout": 0.2}


def files_in(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != "journal.jsonl"}


def test_a_changed_model_halts_by_name_until_it_is_accepted(tmp_path):
    old = train(tmp_path, epochs=1)
    before = files_in(tmp_path)
    with pytest.raises(onward.Halt, match=r"model\.0\.weight: stored 8×6, now 9×6.*ONWARD_ACCEPT=model"):
        train(tmp_path, width=9)
    assert files_in(tmp_path) == before
    assert status(tmp_path)["state"] == "halted"
    new = train(tmp_path, epochs=1, width=9, accept="model")
    assert torch.equal(new["model"]["4.bias"], old["model"]["4.bias"])
    train(tmp_path, epochs=2, width=9)
    assert steps_saved(tmp_path)[-1] == 10


@pytest.mark.parametrize("stop", [7, None])
def test_a_changed_dataset_halts_until_it_is_accepted(tmp_path, monkeypatch, stop):
    crashed(train, tmp_path, in_body=crash_at(stop)) if stop else train(tmp_path, epochs=1)
    before = files_in(tmp_path)
    with pytest.raises(onward.Halt, match=r"length was 40 and is now 48.*ONWARD_ACCEPT=data"):
        train(tmp_path, dataset=Noisy(48))
    assert files_in(tmp_path) == before
    with monkeypatch.context() as patch:
        patch.setenv("ONWARD_ACCEPT", "data")
        crashed(train, tmp_path, dataset=Noisy(48), in_body=crash_at(stop or 5))
    train(tmp_path, dataset=Noisy(48))
    assert status(tmp_path)["step"] == 17


def test_other_files_under_the_same_count_are_a_changed_dataset_and_a_moved_folder_is_not(tmp_path):
    def named(pattern):
        dataset = Noisy()
        dataset.samples = [(pattern.format(index), 0) for index in range(40)]
        return dataset

    crashed(train, tmp_path, dataset=named("old/{}.jpg"), in_body=crash_at(2))
    with pytest.raises(onward.Halt, match="other samples"):
        train(tmp_path, dataset=named("old/x{}.jpg"))
    train(tmp_path, dataset=named("new/{}.jpg"))


def test_a_dataset_may_grow_from_epoch_to_epoch(tmp_path):
    def script(stop=None):
        with onward.Run(tmp_path, {}, every=100) as run:
            for epoch in run.epochs(4):
                crash_at(stop)(run)
                list(run.batches(DataLoader(range(epoch + 1))))
                run.save()
        return run.position.step

    crashed(script, 6)
    assert script() == 10


def test_the_best_is_kept_with_the_weights_that_earned_it(tmp_path):
    def script(log_before_step, stop=None):
        onward.seed(0)
        model, seen = nn.Linear(2, 1), {}
        optimizer = optim.SGD(model.parameters(), 0.1)
        tracked = {"model": model, "optimizer": optimizer}
        with onward.Run(tmp_path / str(log_before_step), tracked, every=1, keep=2, best="min:error") as run:
            for batch in run.steps([torch.ones(2)], 12):
                for logging in (True, False):
                    if logging == log_before_step:
                        seen[run.position.step] = copy.deepcopy(model.state_dict())
                        run.log(error=math.nan if run.position.step == 8 else abs(run.position.step - 3))
                    else:
                        run.step(lambda b: model(b).sum(), batch)
                crash_at(stop)(run)
                if run.position.step == 3:
                    earned.append(seen[3])

    for log_before_step in (True, False):
        earned = []
        crashed(script, log_before_step, 5)
        script(log_before_step)
        assert pytree.same(onward.load(tmp_path / str(log_before_step), "best")["model"], earned[0])
        assert len(steps_saved(tmp_path / str(log_before_step))) == 3


def test_a_loaded_state_can_be_saved_by_torch(tmp_path):
    train(tmp_path / "run", epochs=1)
    torch.save(onward.load(tmp_path / "run"), tmp_path / "all.pt")
    assert_equal(torch.load(tmp_path / "all.pt", weights_only=True), onward.load(tmp_path / "run"))


def test_the_public_names():
    assert " ".join(onward.__all__) == "Halt Policy Position Run State Step UsageError attach ignore load seed"
    assert all(getattr(onward, name).__doc__ for name in onward.__all__)


def test_the_cached_random_state_is_always_the_generator_s_own():
    draw, earlier = random.Random(0), [rng.capture()]
    changes = [
        random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn, lambda: np.random.rand(624),
        lambda: random.seed(1), lambda: np.random.seed(1), lambda: None,
        lambda: random.setstate(draw.choice(earlier[-3:])["python"]),
        lambda: np.random.set_state(draw.choice(earlier[-3:])["numpy"]),
    ]  # fmt: skip
    for _ in range(2000):
        draw.choice(changes)()
        earlier.append(now := rng.capture())
        assert pytree.same([now["python"], now["numpy"]], [random.getstate(), np.random.get_state(legacy=False)])

"""Rolling back."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader
from training import (
    Noisy,
    assert_equal,
    assert_same_run,
    crash_at,
    crashed,
    events,
    fit,
    logged,
    quarantined,
    small_model,
    spoiling,
    status,
    train,
)

import onward
from onward import Policy
from onward.checkpoint import loading
from onward.rundir import rollback_log
from onward.rundir.rollback_log import Divergence


@pytest.mark.parametrize("every", [1, 4, 1000])
def test_weights_spoilt_by_accident_cost_nothing(tmp_path, every):
    train(tmp_path / "calm")
    train(tmp_path / "run", every=every, **spoiling(8, once=True))
    assert_same_run(tmp_path / "calm", tmp_path / "run")
    assert "model.0.weight became NaN" in events(tmp_path / "run", "rolled_back")[0]["message"]


@pytest.mark.parametrize("factor", [math.nan, 1e25])
def test_a_batch_that_spoils_the_model_is_stepped_over_whatever_the_cadence_and_the_kills(tmp_path, factor):
    train(tmp_path / "calm", **spoiling(8, factor=factor))
    train(tmp_path / "rarely", every=1000, **spoiling(8, factor=factor))
    options = spoiling(8, factor=factor)
    for stop in (6, 11):
        both = lambda run: (options["in_body"](run), crash_at(stop)(run))  # noqa: B023, E731
        crashed(train, tmp_path / "killed", every=3, **{**options, "in_body": both})
    train(tmp_path / "killed", **options)
    for other in ("rarely", "killed"):
        assert_same_run(tmp_path / "calm", tmp_path / other)
    assert events(tmp_path / "calm", "rolled_back")[-1]["skipped"] == ([8, 8] if math.isnan(factor) else [8, 9])
    assert not quarantined(tmp_path / "calm")


def test_nothing_of_the_abandoned_epoch_is_kept(tmp_path):
    tails = onward.ignore([])

    def in_tail(run):
        tails.append((run.position.epoch, run.rolling_back))
        run.log(error=-1 if run.rolling_back else 5 - run.position.epoch)

    final = train(tmp_path, every=1000, best="min:error", in_tail=in_tail, **spoiling(8, once=True))
    assert tails == [(0, False), (1, True), (1, False), (2, False)]
    assert [metrics["error"] for _, _, metrics in logged(tmp_path) if "error" in metrics] == [5, 4, 3]
    assert (final["scheduler"]["last_epoch"], onward.load(tmp_path, "best").step) == (3, 15)


def regression(directory, *, lr=0.05, steps=120, outliers=(), scale=1e3, by_hand=False, **options):
    onward.seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr)

    def get_batch(step):
        inputs = torch.randn(16, 4)
        return inputs, inputs.sum(1, keepdim=True) * (scale if step in outliers else 1)

    def loss_fn(batch):
        return F.mse_loss(model(batch[0]), batch[1])

    with onward.Run(directory, {"model": model, "optimizer": optimizer}, **{"every": 5, "keep": 50, **options}) as run:
        for batch in run.steps(get_batch, steps):
            if by_hand:
                optimizer.zero_grad()
                (loss := loss_fn(batch)).backward()
                optimizer.step()
                run.log(**{by_hand: loss})
            else:
                run.step(loss_fn, batch)
    return model


def assert_checkpoints_are_finite(directory):
    for checkpoint in status(directory)["checkpoints"]:
        assert all(tensor.isfinite().all() for tensor in onward.load(checkpoint["path"])["model"].values())


@pytest.mark.parametrize("by_hand", [False, "loss", "other"])
def test_a_rate_that_is_too_high_halts_and_a_lower_one_goes_on(tmp_path, by_hand):
    regression(tmp_path, steps=60, by_hand=by_hand)
    with pytest.raises(onward.Halt, match=r"3 rollbacks did not help.*Lower the learning rate") as caught:
        regression(tmp_path, lr=30, steps=2000, by_hand=by_hand)
    assert ("gradient norm" in str(caught.value)) == (not by_hand)
    assert ("\n  loss" in str(caught.value)) == (by_hand != "other")
    targets = [event["to"] for event in events(tmp_path, "rolled_back") if event["skipped"]]
    assert len(targets) == 3 and targets[-1] < targets[0]
    assert not quarantined(tmp_path)
    assert_checkpoints_are_finite(tmp_path)
    model = regression(tmp_path, steps=2000, by_hand=by_hand, every=500)
    torch.testing.assert_close(model.weight, torch.ones(1, 4), atol=1e-3, rtol=0)


def test_a_loop_by_hand_sets_aside_just_the_batch_with_the_nan(tmp_path):
    models = [
        regression(tmp_path / name, outliers=[33], scale=math.nan, by_hand=name, every=every)
        for name, every in (("loss", 50), ("other", 7))
    ]
    assert_equal(models[0].state_dict(), models[1].state_dict())
    for name in ("loss", "other"):
        assert [event["skipped"] for event in events(tmp_path / name, "rolled_back")] == [None, None]
        assert [event["step"] for event in events(tmp_path / name, "quarantined")] == [33]
        assert_checkpoints_are_finite(tmp_path / name)


def test_a_loop_by_hand_has_its_nan_samples_set_aside(tmp_path):
    def script(directory, every, stop=None):
        onward.seed(0)
        model = nn.Linear(6, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with onward.Run(directory, {"model": model, "optimizer": optimizer}, every=every) as run:
            for _ in run.epochs(6):
                for inputs, labels in run.batches(DataLoader(Noisy(nan=[0, 1, 9, 17, 30, 39]), 8)):
                    crash_at(stop)(run)
                    optimizer.zero_grad()
                    F.cross_entropy(model(inputs), labels).backward()
                    optimizer.step()
        return model.state_dict()

    calm = script(tmp_path / "calm", 1000)
    crashed(script, tmp_path / "run", 2, stop=3)
    assert_equal(script(tmp_path / "run", 1), calm)
    assert quarantined(tmp_path / "run") == quarantined(tmp_path / "calm") == [0, 1, 9, 17, 30, 39]


def test_spoilt_optimizer_state_never_reaches_a_checkpoint(tmp_path):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    with onward.Run(tmp_path, {"model": model, "optimizer": optimizer}) as run:
        for batch in run.steps(lambda step: torch.full((2,), 1e25 if step == 4 else 1.0), 5):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
    assert "optimizer's exp_avg_sq of model.weight became infinite" in events(tmp_path, "rolled_back")[0]["message"]
    assert onward.load(tmp_path)["optimizer"]["state"][0]["exp_avg_sq"].isfinite().all()


def test_a_model_that_is_broken_from_the_start_halts_at_once(tmp_path):
    with pytest.raises(onward.Halt, match=r"step 0: every sample gives a NaN loss.*before any update"):
        train(tmp_path, loss=lambda run, model, scores, batch: scores.sum() * math.nan)
    assert not quarantined(tmp_path)


@pytest.mark.parametrize("by_hand", [False, "loss"])
@pytest.mark.parametrize("action", ["report", "skip", "rollback", "ignore"])
def test_a_finite_spike(tmp_path, action, by_hand):
    model = regression(tmp_path, steps=81, outliers=[80], by_hand=by_hand, policy=Policy(spikes=action))
    kinds = [event["event"] for event in events(tmp_path) if event.get("message")]
    expected = {"report": ["spike"], "skip": ["rolled_back" if by_hand else "skipped"], "rollback": ["rolled_back"]}
    assert kinds == expected.get(action, [])
    assert bool((model.weight - 1).abs().max() < 0.1) == (action in ("skip", "rollback"))


def test_strict_mode_does_not_roll_back(tmp_path):
    with pytest.raises(onward.Halt, match="became NaN, and the policy is strict"):
        train(tmp_path, policy=Policy(strict=True), **spoiling(8))
    assert onward.load(tmp_path).step == 8


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 5) | st.none()), min_size=12, max_size=12))
def test_trouble_that_keeps_coming_always_spends_the_budget(troubles):
    history, step = [], 100
    for distance, length in troubles:
        step += distance
        plan = rollback_log.plan(history, Divergence(step, None if length is None else step - length, ""), Policy())
        if plan is None:
            return
        assert length is None or 0 <= plan.first_skipped <= step - length
        history.append(plan)
    pytest.fail("it never gave up")


def test_a_calm_spell_renews_the_budget():
    history = []
    for step in range(1000, 100_000, 1000):
        history.append(rollback_log.plan(history, Divergence(step, step - 1, ""), Policy()))
        assert history[-1] == rollback_log.Rollback(step, step - 1)


class _Wide(nn.Module):
    """Its large tensors are checked while a checkpoint copies them, and the loss depends on none."""

    def __init__(self):
        super().__init__()
        self.used = nn.Parameter(torch.ones(6))
        self.wide = nn.Parameter(torch.zeros(1_100_000))
        self.turned = nn.Parameter(torch.zeros(400, 400).t())
        self.narrow = nn.Parameter(torch.zeros(200_000, dtype=torch.bfloat16))
        self.register_buffer("mask", torch.full([100_000], -math.inf))
        self.register_buffer("huge", torch.full([100_000], 1e38))

    def forward(self, batch):
        return batch @ self.used


@pytest.mark.parametrize(
    ("name", "place"), [("wide", 0), ("wide", 600_000), ("wide", -1), ("turned", 7), ("narrow", -1)]
)
def test_no_checkpoint_holds_a_large_tensor_with_one_bad_value(tmp_path, name, place):
    model = _Wide()

    def spoil(run):
        if run.position.step == 2:
            getattr(model, name).data[place] = math.nan

    with pytest.raises(onward.Halt, match=f"model.{name} became NaN, and the policy is strict"):
        fit(tmp_path, model, body=spoil, policy=Policy(strict=True))
    stored = onward.load(tmp_path)
    assert stored.step == 2 and stored["model"][name].isfinite().all()
    assert_equal(stored["model"]["mask"], model.mask)


def test_a_mask_that_a_step_adds_is_excused_by_the_very_next_checkpoint(tmp_path):
    def add(run):
        if run.position.step == 1:
            model.register_buffer("mask", torch.full([3], -math.inf), persistent=False)

    crashed(fit, tmp_path, model := small_model(), body=add, stop=2)
    assert loading.choose(tmp_path, "latest").state["excused"] == {"model.mask": "infinite"}

"""Accelerate's prepared objects in a `Run`, and loops that step by hand."""

import signal

import pytest
import torch
from processes import Forked, die, first_time, on_two_ranks
from torch import nn
from training import assert_equal, events, quarantined, status, told

import onward

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def _prepared(precision, bad=None):
    from accelerate import Accelerator

    onward.seed(0)
    accelerator = Accelerator(cpu=True, mixed_precision="bf16" if precision else "no", gradient_accumulation_steps=2)
    if precision in ("scaled", "fused"):  # Accelerate makes a scaler only for a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**127, growth_interval=3)
    points = torch.randn(48, 4) * 9
    if bad is not None:
        points[bad] = torch.nan
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=precision == "fused" or None)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(points, 4)
    return accelerator, *accelerator.prepare(model, optimizer, schedule, loader)


def _by_hand(accelerator, model, optimizer, schedule, batch, factor=1.0):
    with accelerator.accumulate(model):
        accelerator.backward(_loss(model, batch) * factor)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def _loss(model, batch):
    return (model(batch)[:, 0] - batch[:, 0]).square().mean()


def _script(style, precision, trouble=(), bad=None, group=2):
    accelerator, model, optimizer, schedule, loader = _prepared(precision, bad)
    tracked = {"accelerator": accelerator, "model": model, "optimizer": optimizer, "schedule": schedule}

    def factor():
        kind = dict(trouble).get(step := run.position.step)
        if kind and accelerator.is_last_process and first_time(f"{style} {step}"):
            return die() if kind == "kill" else torch.nan
        return 1.0

    if style == "plain":
        for batch in [one for _ in range(3) for one in loader]:
            _by_hand(accelerator, model, optimizer, schedule, batch)
    else:
        with onward.Run(style, tracked, every=1) as run:
            for _ in run.epochs(3):
                for batch in run.batches(loader, group=1 if style == "by hand" else group):
                    if style == "by hand":
                        _by_hand(accelerator, model, optimizer, schedule, batch, factor())
                    else:
                        run.step(lambda one: _loss(model, one) * factor(), batch)
                        schedule.step()
    if accelerator.is_main_process:
        scale = accelerator.scaler and accelerator.scaler.get_scale()
        torch.save([model.state_dict(), schedule.get_last_lr(), scale], f"{style}.pt")


@pytest.mark.parametrize("precision", [None, "bf16", "scaled"])
@pytest.mark.parametrize("style", ["guarded", "by hand"])
@pytest.mark.quick("by hand-None", "guarded-scaled")
def test_after_a_kill_and_a_nan_it_has_the_bits_of_accelerate_s_own_loop(style, precision):
    Forked(_script, "plain", precision).ok()
    trouble = {3: "kill"} | ({} if (style, precision) == ("by hand", "scaled") else {15: "nan"})
    if (style, precision) == ("guarded", "scaled"):
        trouble = {3: "kill"}  # a scaler takes a passing NaN gradient for an overflow
    assert Forked(_script, style, precision, trouble).wait().code == -signal.SIGKILL
    Forked(_script, style, precision, trouble).ok()
    assert_equal(torch.load(f"{style}.pt"), plain := torch.load("plain.pt"))
    assert not status(style)["inexact"] and not told(style)
    assert precision != "scaled" or plain[2] < 2.0**127


def test_the_schedule_counts_an_overflow_of_a_fused_optimizer_as_in_accelerate_s_own_loop():
    for style in ("plain", "guarded"):
        Forked(_script, style, "fused").ok()
    assert_equal(torch.load("guarded.pt"), plain := torch.load("plain.pt"))
    assert plain[2] < 2.0**127


def test_on_two_ranks_it_has_the_bits_of_accelerate_s_own_loop():
    for style in ("plain", "guarded"):
        for process in on_two_ranks(_script, style, "bf16", {4: "nan"}):
            process.ok()
    assert_equal(torch.load("guarded.pt"), torch.load("plain.pt"))


def test_a_bad_sample_of_a_prepared_loader_is_set_aside():
    Forked(_script, "guarded", None, bad=13).ok()
    assert all(one.isfinite().all() for one in torch.load("guarded.pt")[0].values())
    assert events("guarded", "quarantined") and not events("guarded", "rolled_back")


def test_an_accumulation_that_run_step_does_not_make_is_named():
    Forked(_script, "guarded", None, group=1).ok()
    assert "Give group=2 to run.batches" in told("guarded")


def _gan(directory, trouble=(), bad=None):
    onward.seed(0)
    maker, judge, points = nn.Linear(2, 2), nn.Linear(2, 1), torch.randn(24, 2)
    first, second = torch.optim.Adam(judge.parameters()), torch.optim.Adam(maker.parameters())
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(points, torch.arange(24)), 4)
    with onward.Run(directory, {"maker": maker, "judge": judge, "first": first, "second": second}, every=4) as run:
        for _ in run.epochs(2):
            for real, rows in run.batches(loader):
                fake, spoilt = maker(torch.randn(4, 2)), run.position.step in trouble and first_time("nan")
                factor = torch.nan if spoilt or (bad is not None and bad in rows) else 1.0
                for optimizer, loss in (
                    (first, lambda: (judge(fake.detach()) - judge(real)).mean()),  # noqa: B023
                    (second, lambda: -judge(fake).mean() * factor),  # noqa: B023
                ):
                    optimizer.zero_grad()
                    loss().backward()
                    optimizer.step()
                assert maker.weight.isfinite().all()
    return maker.state_dict(), judge.state_dict()


def test_a_passing_nan_in_a_gan_is_never_applied_and_changes_no_bit():
    assert_equal(_gan("troubled", trouble=[6]), _gan("calm"))
    assert len(events("troubled", "rolled_back")) == 1 and not quarantined("troubled")


def test_a_batch_that_poisons_a_gan_twice_is_set_aside():
    _gan("run", bad=9)
    assert status("run")["state"] == "finished" and events("run", "quarantined")

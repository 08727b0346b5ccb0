"""A replayed step is compared with its first run, and one run is not taken for another."""

import os
import random
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from bucket import url_of
from processes import Forked, cli
from torch.utils import data
from training import Noisy, crash_at, crashed, events, fit, fixed_batches, small_model, status, told, train

import onward
from onward.rundir.layout import Folder
from onward.rundir.step_log import StepLog


def test_a_sound_resume_is_verified(tmp_path):
    crashed(train, tmp_path, every=100, in_body=crash_at(7))
    train(tmp_path)
    assert (status(tmp_path)["exact"], status(tmp_path)["verified_steps"]) == (True, 8)
    assert "yes, so far; 8 replayed steps matched" in cli("status", tmp_path).out


def _stopped(number, by_hand, hidden):
    """`hidden` stands for a weight decay that a resume fails to bring back."""
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with onward.Run("run", {"model": model, "optimizer": optimizer}, mirror=url_of()) as run:
        for batch in run.steps(fixed_batches(10), 8):
            optimizer.param_groups[0]["weight_decay"] = hidden
            if by_hand:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            else:
                run.step(lambda one: model(one).square().mean(), batch)
            print(run.position.step, flush=True)
            if run.position.step == 3:
                os.kill(os.getpid(), number)


@pytest.mark.usefixtures("in_tmp_path")
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(("hidden", "check"), [(0.1, "matches"), (0.2, "differs")])
def test_a_resume_after_a_stop_is_checked_on_a_new_machine_too(by_hand, hidden, check):
    stopped = Forked(_stopped, signal.SIGTERM, by_hand, 0.1).wait()
    assert (stopped.code, stopped.out.split()[-1], status("run")["step"]) == (143, "4" if by_hand else "3", 4)
    shutil.rmtree("run")
    Forked(_stopped, signal.SIGTERM, by_hand, hidden).ok()
    assert (status("run")["check"], status("run")["exact"]) == (check, check == "matches")


@pytest.mark.usefixtures("in_tmp_path")
def test_a_resume_that_nothing_has_checked_is_not_said_to_match():
    assert [Forked(_stopped, signal.SIGINT, False, 0.1).wait().code for _ in range(2)] == [130, 0]
    assert (status("run")["check"], status("run")["unchecked_resumes"]) == ("unchecked", [4])
    assert "no replayed step has checked the resume at step 4" in cli("status", "run").out


def stepping(directory, stop, *, by_hand, rate=0.01, shift=0.0, factor=1.0, decay=1.0, noise=0.0):
    """Its arguments stand for anything that a resume fails to bring back."""
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rounding = onward.ignore(random.Random(stop or 0))  # other draws in each attempt

    def loss_fn(batch):
        return factor * model(batch * (1 + noise * rounding.uniform(-1, 1))).square().mean()

    with onward.Run(directory, {"model": model, "optimizer": optimizer}, every=4) as run:
        for batch in run.steps(lambda step: torch.randn(4, 6) + shift * (step > 4), 30):
            crash_at(stop)(run)
            optimizer.param_groups[0]["lr"] = rate if run.position.step > 4 else 0.01
            if by_hand:
                optimizer.zero_grad()
                (loss := loss_fn(batch)).backward()
                optimizer.step()
                run.log(loss=loss)
            else:
                run.step(loss_fn, batch)
            model[1].bias.data *= decay


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(
    ("change", "step", "said"),
    [
        ({"shift": 1.0}, 5, "the batch differs"),
        ({"rate": 0.02}, 5, "the learning rate is 0.02, not 0.01"),
        ({"factor": 1.1}, 4, "the loss is"),
        ({"decay": 0.9}, 4, "leaves other weights"),
    ],
)
def test_one_that_goes_another_way_says_what_differed_first(tmp_path, by_hand, change, step, said):
    crashed(stepping, tmp_path, 7, by_hand=by_hand)
    stepping(tmp_path, None, by_hand=by_hand, **change)
    (found,) = status(tmp_path)["inexact"]
    assert found["step"] == step and said in found["reason"] and not status(tmp_path)["exact"]


@pytest.mark.parametrize("by_hand", [False, True])
def test_kernels_that_do_not_repeat_are_named_once_and_hide_no_real_fault(tmp_path, by_hand):
    for stop in (7, 11, 15, 19):
        crashed(stepping, tmp_path, stop, by_hand=by_hand, noise=2e-6 if by_hand else 1e-4 / 3)
    assert [event["cause"] for event in events(tmp_path, "inexact")] == ["kernels"]
    stepping(tmp_path, None, by_hand=by_hand, noise=2e-6, factor=1.5)
    assert [event["cause"] for event in events(tmp_path, "inexact")] == ["kernels", "replay"]


def test_a_small_difference_that_repeats_is_not_put_down_to_kernels(tmp_path):
    crashed(stepping, tmp_path, 7, by_hand=False)
    stepping(tmp_path, None, by_hand=False, factor=1.00001)
    assert [event["cause"] for event in events(tmp_path, "inexact")] == ["replay"]


def test_an_edit_and_a_cleared_quarantine_are_no_fault(tmp_path):
    crashed(train, tmp_path / "edit", every=100, in_body=crash_at(7))
    train(tmp_path / "edit", lr=0.02)
    dataset = Noisy(nan=[3])
    crashed(train, tmp_path / "clear", dataset=dataset, every=100, in_body=crash_at(7))
    cli("quarantine", tmp_path / "clear", "--clear").ok()
    train(tmp_path / "clear", dataset=dataset)
    assert status(tmp_path / "edit")["exact"] and status(tmp_path / "clear")["exact"]


def test_fingerprints_hold_until_a_later_start_replaces_them_or_only_the_mirror_has_that(tmp_path):
    crashed(train, tmp_path, every=100, in_body=crash_at(7))
    log = StepLog(folder := Folder(tmp_path), 2, 0)
    assert list(log.earlier(3)) == [3, 4, 5, 6, 7] and not StepLog(folder, 3, 0).earlier(3)
    log.begin(5)
    log.replace_earlier()
    assert list(log.earlier(3)) == [3, 4]
    log.close()


def _folds(names, environment, monkeypatch):
    monkeypatch.setattr("onward.rundir.naming._claimed", {})  # as in a new process
    monkeypatch.setenv("ONWARD_DIR", str(environment))
    folders = onward.ignore([])
    for name in names:
        fit(name, small_model(), epochs=1, head=lambda run: folders.append(run.directory))
    return [os.path.relpath(one, environment) for one in folders]


def test_each_run_of_a_script_gets_a_folder_of_its_own_under_onward_dir(tmp_path, monkeypatch):
    assert _folds(["a", "b", "b"], tmp_path, monkeypatch) == [".", "run-2"]
    assert _folds(["b", "c"], tmp_path, monkeypatch) == ["run-3"]
    assert _folds(["c", "d", "a"], tmp_path, monkeypatch) == ["run-4"]


def fold(directory, indices, *, stop=None, seed=0, points=None, **options):
    model = small_model()
    torch.manual_seed(seed)
    points = torch.cat(fixed_batches(30)) if points is None else points
    fit(directory, model, source=data.DataLoader(data.Subset(points, indices), 50), epochs=2, stop=stop, **options)


def test_another_subset_of_the_same_length_is_another_dataset(tmp_path):
    crashed(fold, tmp_path, list(range(100)), stop=1)
    with pytest.raises(onward.Halt, match="other samples"):
        fold(tmp_path, [0, 110, *range(2, 100)])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"indices": list(range(20, 120))}, "indices holds other values"),
        ({"points": torch.ones(120, 6)}, "dataset.dataset holds other values"),
        ({"seed": 1}, "seed is now 1 (it was 0)"),
        ({"config": {"fold": 1}}, "fold is now 1 (it was 0)"),
    ],
)
def test_a_finished_run_that_another_script_enters_halts_and_says_what_differs(tmp_path, change, said):
    first = {"indices": list(range(100)), "config": {"fold": 0}}
    for _ in range(2):
        fold(tmp_path, **first)
    assert not told(tmp_path)
    with pytest.raises(onward.Halt, match=re.escape(said)):
        fold(tmp_path, **first | change)
    assert status(tmp_path)["exact"]


def test_other_values_in_a_dataset_make_a_resume_inexact(tmp_path):
    crashed(fold, tmp_path, list(range(100)), stop=2)
    fold(tmp_path, list(range(100)), points=torch.ones(120, 6))
    assert "the data has changed" in status(tmp_path)["inexact"][0]["reason"]


STAMPED = """
import os, sys, time, onward
config = {"began": time.time()} if sys.argv[1] == "another config" else {"rate": 1}
for fold in range(2):
    with onward.Run(f"outputs/{time.time_ns()}", {}, every=1, config=config) as run:
        for _ in run.steps([0], 6):
            print("step", fold, run.position.step, flush=True)
            if (fold, run.position.step) == (1, 4) and not os.path.exists("died"):
                onward.load(run.directory)
                open("died", "w").close()
                os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize(("kind", "folders", "steps"), [("the same config", 2, 13), ("another config", 4, 23)])
@pytest.mark.slow
def test_a_restart_goes_on_in_a_folder_that_was_named_by_the_time(tmp_path, monkeypatch, kind, folders, steps):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(STAMPED)
    done = cli("run", "--no-standby", "--", sys.executable, "train.py", kind).ok()
    assert (len(os.listdir("outputs")), done.out.count("step")) == (folders, steps)
    assert ("goes on there" if folders == 2 else "is left unfinished") in done.err


def _stopped_as_the_source_ends(stop):
    with onward.Run("run", {}) as run:
        for _ in run.steps([0], 6):
            if run.position.step == stop:
                os.kill(os.getpid(), 15)


def test_a_stop_where_the_source_of_steps_begins_anew_is_checked(in_tmp_path):
    assert [Forked(_stopped_as_the_source_ends, stop).wait().code for stop in (2, None)] == [143, 0]
    assert (events("run", "resumed")[0]["step"], status("run")["check"]) == (3, "matches")

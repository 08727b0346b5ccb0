"""One training is never taken for another, and a run's mirror is the one that was meant."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from processes import Forked, cli, die, first_time
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from training import assert_equal, crashed, events, files_in, fit, small_model, status

import onward
from onward.errors import UsageError
from onward.rundir import fresh

pytestmark = pytest.mark.usefixtures("in_tmp_path")
RATES = (0.3, 0.01, 0.1, 0.03)


def trial(rate, kill=False):
    """Nothing but the loop's variable tells its run from the others'."""
    model = small_model()

    def body(run):
        if kill and run.position.step == 5 and first_time(f".killed-{rate}"):
            die()

    fit(f"runs/{rate}", model, optimizer=torch.optim.SGD(model.parameters(), rate), body=body)
    return model(torch.ones(6)).item()


def _by_hand(kill):
    for rate in RATES:
        if not os.path.exists(f"{rate}.json"):
            score = trial(rate, kill and rate != RATES[0])
            Path(f"{rate}.json").write_text(json.dumps(score))


def _with_optuna(kill):
    import optuna

    def objective(asked):
        score = trial(rate := asked.suggest_categorical("rate", RATES), kill and asked.number > 0)
        Path(f"{rate}.json").write_text(json.dumps(score))
        return score

    study = optuna.create_study(storage="sqlite:///study.db", study_name="rates", load_if_exists=True)
    while left := [rate for rate in RATES if not os.path.exists(f"{rate}.json")]:
        study.enqueue_trial({"rate": left[-1]})
        study.optimize(objective, 1)


@pytest.mark.parametrize("sweep", [_by_hand, _with_optuna])
@pytest.mark.quick("_by_hand")
def test_a_sweep_that_passes_over_its_finished_trials_gives_each_its_own_run(sweep, monkeypatch):
    expected = [trial(rate) for rate in RATES]
    monkeypatch.setenv("ONWARD_DIR", "sweep")
    assert [Forked(sweep, True).wait().code for _ in RATES] == [-signal.SIGKILL] * 3 + [0]
    assert [json.loads(Path(f"{rate}.json").read_text()) for rate in RATES] == expected
    runs = ["sweep", *Path("sweep").glob("run-*")]
    assert sorted(len(events(run, "resumed")) for run in runs) == [0, 1, 1, 1]
    assert all(status(run)["state"] == "finished" and not events(run, "changed") for run in runs)


def finetune(rate=0.1, data=0, base=0, epochs=2, frozen=False, stop=None, **config):
    onward.seed(0)
    model = nn.Sequential(nn.Linear(6, 64), nn.Linear(64, 1))
    nn.init.normal_(model[0].weight, std=0.1, generator=torch.Generator().manual_seed(base))
    model[0].requires_grad_(not frozen)
    loader = DataLoader(TensorDataset(torch.randn(16, 6, generator=torch.Generator().manual_seed(data))), 4)
    optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], rate)
    with onward.Run("run", {"model": model, "optimizer": optimizer}, every=1, config={"decay": 0, **config}) as run:
        for _ in run.epochs(epochs):
            for batch in run.batches(loader):
                run.step(lambda one: model(one[0]).square().mean(), batch)
                if run.position.step == stop:
                    die()
        torch.save(model.state_dict(), "model.pt")


@pytest.mark.parametrize("edit", [{"rate": 0.2}, {"data": 1}, {"base": 1}, {"epochs": 1}, {"decay": 1}], ids=str)
def test_a_finished_run_that_is_entered_by_another_training_halts_before_that_saves(edit, monkeypatch):
    Forked(finetune).ok()
    os.rename("model.pt", "first.pt")
    ended = Forked(finetune, **edit).wait()
    assert ended.code == 3 and "--fresh" in ended.err and "onward fork" in ended.err and "Traceback" not in ended.err
    assert not os.path.exists("model.pt")
    for accepted, options in (("", {}), ("settings", edit)):
        monkeypatch.setenv("ONWARD_ACCEPT", accepted)
        Forked(finetune, **options).ok()
        assert_equal(torch.load("model.pt"), torch.load("first.pt"))


def test_a_finished_run_trains_on_for_longer():
    Forked(finetune).ok()
    Forked(finetune, epochs=3, rate=0.05).ok()
    assert status("run")["step"] == 12


def test_another_frozen_base_is_not_replaced_by_the_stored_one():
    Forked(finetune, frozen=True, stop=3).wait()
    ended = Forked(finetune, frozen=True, base=1).wait()
    assert ended.code == 3 and "frozen weights have other values, such as model.0.weight" in ended.err
    Forked(finetune, frozen=True).ok()


@pytest.mark.parametrize("mirror", ["bucket/run", "s3:bucket/run", "/mnt/run"])
def test_a_mirror_with_no_scheme_is_refused(mirror):
    with pytest.raises(UsageError, match="is not a URL"):
        fit("run", small_model(), mirror=mirror)
    assert cli("run", "--mirror", mirror, "--", "true").code == 2 and not files_in(".")


def test_a_mirror_on_a_disk_that_is_not_there_is_refused_and_a_new_one_is_announced(capfd):
    url = Path("disk/runs/first").absolute().as_uri()
    with pytest.raises(UsageError, match="Mount its disk"):
        fit("run", small_model(), mirror=url)
    os.makedirs("disk/runs")
    fit("run", small_model(), mirror=url)
    assert "is new: it holds no run yet, so the run begins at step 0" in capfd.readouterr().err


def test_a_rewind_is_refused_when_the_mirror_has_gone_on_and_the_command_that_it_names_holds():
    url = Path("mirror").absolute().as_uri()
    crashed(fit, "old", small_model(), mirror=url, stop=6, keep=20)
    crashed(fit, "new", small_model(), mirror=url, stop=10, keep=20)
    refused = cli("rewind", "old", 6, "--yes")
    assert refused.code == 2 and f"onward rewind {url} 6" in refused.err
    cli("rewind", url, 6, "--yes").ok()
    fit("new", small_model(), mirror=url)
    assert events("new", "resumed")[-1]["step"] == 6


def test_a_fresh_start_moves_the_mirror_aside_whole_and_goes_on_from_its_own_after_a_lost_machine(monkeypatch):
    url = Path("mirror").absolute().as_uri()
    first = fit("old", small_model(), mirror=url)
    monkeypatch.setenv(fresh.FRESH, "a token")
    crashed(fit, "run", small_model(), mirror=url, stop=5)
    assert not events("run", "resumed")
    monkeypatch.delenv(fresh.FRESH)
    shutil.rmtree("run")
    fit("run", small_model(), mirror=url, epochs=2)
    assert status("run")["step"] == 8 and events("run", "resumed")
    (replaced,) = Path("mirror").absolute().glob("replaced-*")
    assert_equal(onward.load(replaced.as_uri())["model"], first)


@pytest.mark.parametrize(
    ("folder", "named"),
    [("run", ""), ("train-20260101-120000-7", "train-20260101-120000-7"), ("a-job-5/run-2", "a-job-5")],
)
def test_status_and_why_name_a_folder_that_the_same_command_would_not_find(folder, named):
    assert Forked(fit, folder, small_model(), body=_killed).wait().code == -signal.SIGKILL
    for command in ("status", "why"):
        said = " ".join(cli(command, folder).out.split())
        assert re.findall(r"the option --dir (\S+),", said) == [named] * bool(named)


def _killed(run):
    die()

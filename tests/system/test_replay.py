"""Rewinding, forking, and asking a run what it trained on."""

import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from bucket import url_of
from hypothesis import given
from hypothesis import strategies as st
from processes import SCRIPTS, Forked, _command, cli, die
from torch.utils.data import DataLoader, Subset
from training import (
    Noisy,
    assert_equal,
    assert_same_run,
    crash_at,
    crashed,
    events,
    fit,
    logged,
    small_model,
    status,
    steps_saved,
    train,
)

import onward
from onward.rundir import step_log
from onward.rundir.layout import Folder

pytestmark = pytest.mark.usefixtures("in_tmp_path")
SPARSE = {"every": 5, "keep": 10}


def ask(*arguments):
    return json.loads(cli(*arguments, "--json").ok().out)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_rewound_run_replays_to_any_step_and_an_edit_waits_for_it():
    crashed(train, "stopped", every=1, in_body=lambda run: (run._driver.session.checkpoints.wait(), crash_at(8)(run)))
    expected = train("stopped", lr=0.002)
    original = train("run", **SPARSE)
    said = cli("rewind", "run", 8, "--yes").ok().err
    assert "drops 7 steps" in said and "step 15; step 10" in said and "replays from step 5" in said
    assert (status("run")["state"], status("run")["step"], steps_saved("run")) == ("stopped", 8, [0, 5])
    shutil.copytree("run", "unchanged")
    assert_equal(train("unchanged", **SPARSE), original)
    assert status("unchanged")["exact"] and status("unchanged")["restarts"] == 0
    crashed(train, "run", lr=0.002, in_body=crash_at(7))  # in the middle of the replay
    assert_equal(train("run", lr=0.002, **SPARSE), expected)
    assert [event["step"] for event in events("run", "changed")] == [8] and logged("run") == logged("stopped")


def test_skipped_steps_are_left_out_for_good():
    train("run", **SPARSE)
    before = ask("samples", "run", "0:15")["samples"]
    assert "steps 7 to 8" in cli("rewind", "run", 6, "--skip", "7:9", "--yes").ok().err
    shutil.copytree("run", "killed")
    train("run", **SPARSE)
    after = ask("samples", "run", "0:15")
    assert after["skipped"] == [7, 8] and after["samples"] == [one for one in before if one["step"] not in (7, 8)]
    crashed(train, "killed", in_body=crash_at(11), every=100)
    train("killed")
    assert_same_run("killed", "run")
    assert status("killed")["exact"] and "still skips steps 7 to 8" in cli("rewind", "run", 5, "--yes").ok().err


def answer(text, *arguments):
    sys.stdin = io.StringIO(text)
    _command(list(arguments))


def test_rewind_asks_first_and_refuses_what_it_cannot_do():
    def refuse_while_live(run):
        assert run.position.step != 14 or "in use" in cli("rewind", "run", 5, "--yes").err

    train("run", every=5, keep=2, in_body=refuse_while_live)
    before = files_of("run")
    for arguments, words in (
        ([12], "add --yes"),
        ([16, "--yes"], "only step 15"),
        ([3, "--yes"], "no whole checkpoint up to step 3"),
        ([12, "--skip", "11:13"], "before step 12"),
        ([12, "--skip", "13:13"], "not including"),
    ):
        assert (process := cli("rewind", "run", *arguments)).code == 2 and words in process.err
    assert {path: data for path, data in files_of("run").items() if data} == {
        path: data for path, data in before.items() if data
    }
    Forked(answer, "y\n", "rewind", "run", "12").ok()
    assert steps_saved("run") == [10]


def rewind_and_die(folder, count):
    calls = iter(range(1000))

    def audit(event, arguments):
        if event in ("os.rename", "os.truncate", "os.remove") and next(calls) == count:
            die()

    sys.addaudithook(audit)
    _command(["rewind", folder, "3", "--skip", "4", "--yes"])


def test_a_rewind_that_is_killed_is_finished_by_the_next_start():
    train("original", **SPARSE)
    shutil.copytree("original", "whole")
    cli("rewind", "whole", 3, "--skip", 4, "--yes").ok()
    train("whole")
    for count in range(0, 200, 5):
        shutil.copytree("original", folder := f"run-{count}")
        if Forked(rewind_and_die, folder, count).wait().code == 0:
            break
        train(folder)
        assert_same_run(folder, "whole")
    assert count > 6


def test_a_rewind_reaches_the_mirror_by_the_folder_or_by_the_url():
    train("run", mirror=url_of(), **SPARSE)
    cli("rewind", "run", 12, "--skip", 12, "--yes").ok()
    expected = train("run", mirror=url_of(), **SPARSE)
    assert_equal(train("new", mirror=url_of()), expected)
    step = ask("status", "bucket")["checkpoints"][-2]["step"]
    cli("rewind", f"file://{Path('bucket').absolute()}", step, "--yes").ok()
    assert_equal(train("run", mirror=url_of()), expected)
    assert events("run", "resumed")[-1]["step"] == step and ask("samples", "bucket", "10:15")["skipped"] == [12]


def test_a_fork_shares_its_parents_bytes_and_bits_and_leaves_it_alone():
    options = {"dataset": Noisy(nan=[7]), "best": "min:total", **SPARSE}
    train("parent", **options)
    before = files_of("parent")
    cli("fork", "parent", "forks/same", "--step", 7).ok()
    cli("fork", "parent", "forks/other", "--step", 7).ok()
    assert os.path.samefile(
        *(Path(one, "checkpoints/step-000000000/state.safetensors") for one in ("parent", "forks/same"))
    )
    assert (facts := status("forks/same"))["step"] == 7 == facts["parent"]["step"] and facts["state"] == "stopped"
    train("forks/same", **options)
    assert_same_run("forks/same", "parent")
    assert ask("diff", "parent", "forks/same") == {
        "step": None,
        "differences": [],
        "steps_compared": 15,
        "checkpoint": 15,
        "tensors": [],
    }
    train("forks/other", lr=0.5, config={"lr": 0.5}, **options)
    found = ask("diff", "parent", "forks/other")
    assert found["step"] == 7 and [one["what"] for one in found["differences"]] == [
        "config",
        "learning rate",
        "tensors",
    ]
    assert found["checkpoint"] == 10 and found["tensors"][0]["relative"] >= found["tensors"][-1]["relative"] > 0
    assert "first part in step 7" in cli("diff", "parent", "forks/other").ok().out
    assert files_of("parent") == before and "exists already" in cli("fork", "parent", "forks/same").err
    assert '[7,"fork"]' in Path(cli("report", "forks/other").ok().out.strip()).read_text()


def test_diff_names_other_samples_and_other_weights():
    train("a", seed=1)
    train("b", seed=2)
    found = ask("diff", "a", "b")
    assert found["step"] == 0 and [one["what"] for one in found["differences"]][:2] == ["seed", "samples"]
    train("wider", seed=1, width=9)
    found = ask("diff", "a", "wider")
    assert found["differences"][0]["what"] == "loss" and "other shape" in str(found["tensors"])
    assert events("a", "started")[0]["environment"]["packages"]["torch"] == torch.__version__


class Named(Noisy):
    def name_of(self, index):
        return f"cats/{index}\n.jpg"

    def __getitem__(self, index):
        return *super().__getitem__(index), index


def test_samples_are_named_across_restarts_with_no_script():
    seen = {}

    def script(stop):
        model, dataset = small_model(), Subset(Named(nan=[8]), range(2, 40))
        with onward.Run(
            "run", {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.01)}, every=4
        ) as run:
            for batches in run.steps(DataLoader(dataset, 4, shuffle=True), 12, group=2):
                seen[run.position.step] = [index for batch in batches for index in batch[2].tolist() if index != 8]
                crash_at(stop)(run)
                run.step(lambda batch: model(batch[0]).square().mean(), batches)

    crashed(script, 6)
    assert [one["index"] for one in ask("samples", "run", 6)["samples"]] == seen[6]
    script(None)
    found = ask("samples", "run", "0:99")
    assert [(one["step"], one["index"]) for one in found["samples"]] == [
        (step, index) for step in range(12) for index in seen[step]
    ]
    assert all(one["name"] == f"cats/{one['index']}\n.jpg" for one in found["samples"])
    assert [one["index"] for one in found["set_aside"]] == [8] and len(
        cli("samples", "run", 3).out.splitlines()
    ) == len(seen[3])
    assert status("run")["metrics"] == {name: found["steps"][-1][name] for name in ("loss", "grad_norm")}
    assert "done 12 steps" in cli("samples", "run", 12).err


def test_a_sample_costs_about_four_bytes():
    fit("run", small_model(), source=DataLoader(torch.randn(4096, 6), 256), epochs=2, every=1000)
    assert sum(path.stat().st_size for path in Path("run/steps").iterdir()) < 4.6 * 8192


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 12)), min_size=1, max_size=5), st.randoms())
def test_later_starts_replace_earlier_steps_and_torn_records_are_passed_over(tmp_path_factory, starts, draws):
    folder, expected = Folder(tmp_path_factory.mktemp("steps")), {}
    for attempt, (first, count) in enumerate(starts, 1):
        log, expected = (
            step_log.StepLog(folder, attempt, 0),
            {step: one for step, one in expected.items() if step < first},
        )
        log.begin(first)
        for step in range(first, first + count):
            log.note_indices(step, "", indices := [0x5EA7, *draws.sample(range(99), 3)], None)
            log.flush()
            expected[step] = indices
            with open(log._path, "ab") as file:
                file.write(Path(log._path).read_bytes()[: draws.randrange(20)])
        log.close()
    first, end = sorted(draws.sample(range(45), 2))
    found = {one.step: [index for _, index, _ in one.samples] for one in step_log.read(folder, first, end)}
    assert found == {step: one for step, one in expected.items() if first <= step < end}


def spiky(directory, **options):
    points = torch.randn(400, 6, generator=torch.Generator().manual_seed(0))
    points[350] *= 300
    model = small_model(torch.nn.Dropout(0.1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    return fit(directory, model, optimizer=optimizer, source=DataLoader(points, 4), epochs=1, every=50, **options)


def test_a_spike_is_shown_with_its_worst_sample_and_changes_no_bit(monkeypatch):
    assert_equal(spiky("run"), spiky("calm", policy=onward.Policy(spikes="ignore")))
    (spike,) = status("run")["spikes"]
    assert spike["step"] == 87 and [one["index"] for one in spike["samples"]] == [350, 348, 349, 351]
    assert ask("samples", "run", 87)["samples"][0] == {
        "index": 350,
        "name": "350",
        "step": 87,
        "rank": 0,
        "worst": True,
    }
    assert "350 (the worst)" in cli("status", "run").out
    assert "sample 350" in " ".join((said := cli("why", "run").out).split()) and "--skip 87:88" in " ".join(
        said.split()
    )
    assert "350 (the worst)" in Path(cli("report", "run").out.strip()).read_text()
    monkeypatch.setenv("ONWARD_REPLAY", events("run", "spike")[0]["reproduction"])
    assert f"{spike['loss']:.6g}" in Forked(spiky, "run").ok().err


def test_fresh_moves_the_old_run_aside_once():
    script = str(SCRIPTS / "faulty.py")
    train("run", epochs=1)
    before = {path.relative_to("run"): data for path, data in files_of("run").items()}
    said = cli("run", "--fresh", "--", sys.executable, script, json.dumps({"once": {"7": "SIGKILL"}})).ok().err
    (old,) = Path().glob("run-replaced-*")
    assert old.name in said and {path.relative_to(old): data for path, data in files_of(old).items()} == before
    assert (status("run")["step"], status("run")["restarts"]) == (15, 1)
    cli("run", "--fresh", "--dir", "run", "--", "true").ok()
    assert len(list(Path().glob("run-replaced-*"))) == 2 and not steps_saved("run")

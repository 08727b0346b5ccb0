"""`onward drill`, on the examples and on scripts with mistakes."""

import json
import os
import runpy
import sys
from pathlib import Path

import pytest
from processes import ROOT, SCRIPTS, Forked, cli, on_two_ranks

from onward.drill import drill, faults
from onward.drill.runner import open_runner

pytestmark = pytest.mark.usefixtures("in_tmp_path")
EXAMPLES, MISTAKEN = ROOT / "examples", SCRIPTS / "mistaken.py"


@pytest.mark.slow
def test_every_fault_is_struck_and_survived_and_nothing_is_left_behind(monkeypatch):
    os.mkdir("scratch")
    monkeypatch.setenv("ONWARD_DIR", "real")
    result = json.loads(
        cli("drill", "--json", "--scratch", "scratch", "--", sys.executable, EXAMPLES / "plain.py").ok().out
    )
    assert [(row["fault"], row["survived"], row["exact"]) for row in result["faults"]] == [
        (fault, True, True) for fault in ("none", *faults.FAULTS)
    ]
    assert result["exact"] and [path.name for path in Path().rglob("*")] == ["scratch"]


def _script(command, plan, directory):
    os.environ.update(ONWARD_DRILL=plan, ONWARD_DIR=directory)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


def quickly(monkeypatch, script, *arguments, chosen=("kill",), steps=8):
    """A drill whose trainers are forked from the warm process, in place of the supervisor's."""

    def supervise(command, options, _):
        while (process := Forked(_script, command, os.environ["ONWARD_DRILL"], str(options.directory)).wait()).code < 0:
            pass
        os.write(2, process.err.encode())
        return 0

    monkeypatch.setattr("onward.drill.runner.supervise", supervise)
    with open_runner([str(script), *arguments]) as place:
        return list(drill.rows(place, steps, 0, chosen))


@pytest.mark.parametrize("command", ["gpt.py", "images.py", "gan.py", "accelerated.py", "compiled.py aot_eager"])
@pytest.mark.quick("gpt.py", "gan.py", "images.py")
def test_the_examples_resume_exactly(monkeypatch, command):
    name, *arguments = command.split()
    rows = quickly(
        monkeypatch, EXAMPLES / name, *arguments, chosen=["kill"] if arguments else ["damaged-checkpoint", "nan"]
    )
    assert all(row.exact for row in rows), rows


@pytest.mark.slow
def test_fine_tuning_distilgpt2_resumes_exactly(monkeypatch, hub):
    hub("distilbert/distilgpt2")
    assert [row.exact for row in quickly(monkeypatch, EXAMPLES / "fine_tune.py", "4", steps=3)] == [True, True]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.quick("ddp")
def test_the_parallel_example_resumes_exactly(monkeypatch, kind):
    def supervise(command, options, _):
        for _ in range(2):
            if not any(
                rank.code for rank in on_two_ranks(_script, command, os.environ["ONWARD_DRILL"], str(options.directory))
            ):
                break
        return 0

    monkeypatch.setattr("onward.drill.runner.supervise", supervise)
    with open_runner([str(EXAMPLES / "parallel.py"), kind], nproc=2) as place:
        assert [row.exact for row in drill.rows(place, 8, 0, ["kill-in-save"])] == [True, True]


@pytest.mark.parametrize("untracked", ["decay", "optimizer", "scaler", "ema", "shaker", "enumerate"])
@pytest.mark.quick("ema", "shaker")
def test_what_is_not_tracked_resumes_exactly(monkeypatch, untracked):
    assert [row.exact for row in quickly(monkeypatch, MISTAKEN, untracked)] == [True, True]


def test_an_iterator_that_cannot_be_stored_is_found_at_the_resume_and_named(monkeypatch):
    calm, killed = quickly(monkeypatch, MISTAKEN, "iterator")
    assert calm.exact and killed.survived and not killed.exact
    assert (killed.difference.step, killed.difference.kind) == (killed.step - 1, "batch")
    assert "served" in killed.difference.cause


def test_a_sound_loop_by_hand_passes_and_its_tail_is_not_run(monkeypatch):
    rows = quickly(monkeypatch, MISTAKEN, "none", chosen=["kill", "nan", "dead-worker"], steps=20)
    assert [row.exact for row in rows] == [True, True, True, None] and not os.listdir()


@pytest.mark.slow
def test_what_does_not_repeat_is_told_from_a_resume_bug():
    result = cli("drill", "--", sys.executable, MISTAKEN, "unseeded")
    assert result.code == 1 and "no fault was tried" in result.out and "At step 0 the batch differs" in result.out
    assert "so there is nothing to drill" in cli("drill", "--", "true").err


def test_a_seed_places_the_same_faults():
    trace = [{"step": step, "epoch": step // 20, "workers": 1, "guarded": True} for step in range(60)]
    first, same, other = ([faults.place(name, trace, seed, 2) for name in faults.FAULTS] for seed in (1, 1, 2))
    assert first == same != other and faults.place("kill-at-edge", trace, 0, 1).step == 40

"""Under every driver, a run that is stopped anywhere ends with the bits of one that is not."""

import itertools
from dataclasses import replace

import hidden
import pytest
import torch
from framework_scripts import Case, every_driver
from training import assert_equal, assert_exact, status, told

import onward

pytestmark = pytest.mark.usefixtures("in_tmp_path")
slow = pytest.mark.slow

LOADERS = {
    "plain": {},
    "accumulating": {"accumulate": 4},
    "workers": {"workers": 2, "accumulate": 2},
    "persistent workers": {"workers": 2, "persistent": True},
    "stream": {"stream": True, "accumulate": 2},
    "stream with workers": {"stream": True, "workers": 2},
    "stream with persistent workers": {"stream": True, "workers": 2, "persistent": True},
    "the same, accumulating": {"stream": True, "workers": 2, "persistent": True, "accumulate": 4},
}


@every_driver
@pytest.mark.parametrize("loader", [pytest.param(one, marks=() if one == "workers" else slow) for one in LOADERS])
def test_killed_anywhere_it_ends_with_the_bits_of_the_script_alone(scripts, framework, loader):
    case = Case(framework, **LOADERS[loader])
    trouble = {3: "kill", 5: "stop", 10: "kill", 12: "stop", 14: "kill"}
    if case.stream and case.accumulate == 4 and framework == "transformers":
        # Release 4 carries a stream's last batches into the next epoch's step, and a stop hides the rest of its step.
        trouble = {3: "kill", 5: "stop", 11: "kill", 14: "kill", 16: "stop"}
    assert_equal(scripts.result(case.attached(every=1, trouble=trouble), restarts=5), scripts.alone(case))
    assert_exact()


@every_driver
@pytest.mark.quick("run", "lightning")
def test_two_ranks_that_are_killed_and_stopped_end_with_the_same_bits(scripts, framework):
    case = Case(framework, rows=44, accumulate=2)
    trouble = {3: "stop", 9: "kill", 12: "nan"}
    assert_equal(scripts.result(case.attached(every=1, trouble=trouble), 2, restarts=2), scripts.alone(case, 2))
    assert_exact()


@every_driver
@pytest.mark.quick("run", "lightning")
def test_a_run_that_stopped_early_stays_finished(scripts, framework):
    case = Case(framework, epochs=9, patience=2)
    alone = scripts.alone(case)
    assert alone["steps"] < 30
    assert_equal(scripts.result(case.attached(trouble={10: "kill"}), restarts=1), alone)
    assert_equal(scripts.result(case.attached(trouble={1: "kill", alone["steps"] + 1: "kill"})), alone)
    assert_exact()


@every_driver
def test_an_edited_learning_rate_takes_effect_and_a_higher_goal_goes_on(scripts, framework):
    case = Case(framework).attached(trouble={8: "stop"})
    scripts.attempt(case)
    before = onward.load("run")["model"]
    scripts.result(replace(case, rate=0.0))
    assert "lr" in scripts.said and "takes effect from step 8" in scripts.said
    assert all(torch.equal(value, before[key]) for key, value in onward.load("run")["model"].items() if "layers" in key)
    assert scripts.result(replace(case, epochs=4))["steps"] == 24


@every_driver
def test_a_resume_after_a_stop_is_checked(scripts, framework):
    case = Case(framework, epochs=2).attached(every=100, trouble={4: "stop"})
    scripts.result(case, restarts=1)
    assert status("run")["check"] == "matches" and status("run")["total_steps"] == 12


@every_driver
@pytest.mark.quick("run", "lightning")
def test_a_model_that_is_pruned_in_training_resumes(scripts, framework):
    case = Case(framework, prunes_at=3)
    assert_equal(scripts.result(case.attached(trouble={6: "kill", 9: "stop"}), restarts=2), scripts.alone(case))
    assert_exact()


@every_driver
@pytest.mark.quick("lightning")
def test_an_optimizer_that_takes_the_layers_in_turns_resumes_and_rolls_back(scripts, framework):
    case = Case(framework, in_turns=True, options={"save_only_model": True} if framework == "transformers" else {})
    trouble = {4: "kill", 7: "nan", 10: "spoil", 15: "stop"}
    assert_equal(scripts.result(case.attached(trouble=trouble), restarts=2), scripts.alone(case))
    assert_exact()


@every_driver
@pytest.mark.parametrize("caller", ["forward", *(pytest.param(one, marks=slow) for one in ("callback", "collator"))])
def test_state_that_nothing_tracks_comes_back_with_no_warning(scripts, framework, caller):
    places = itertools.chain(["global"], itertools.cycle(list(hidden.PLACES)[1:]))
    case = Case(framework, epochs=2, hidden=tuple((kind, next(places), caller) for kind in [*hidden.KINDS] * 2))
    trouble = {3: "stop", 6: "nan", 8: "kill", 10: "spoil"}
    assert_equal(scripts.result(case.attached(trouble=trouble), restarts=2), scripts.alone(case))
    assert not told("run")

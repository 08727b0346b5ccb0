"""Onward leaves the program's logging, hooks, signal handlers and process groups as it found them."""

import functools
import gc
import logging
import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from processes import Forked, on_two_ranks
from training import fit, nan_once, small_model, status, steps_saved

import onward


def _with_a_recovery(directory, set_up):
    set_up()
    fit(directory, small_model(), loss=nan_once(1))


def _nothing():
    pass


def _silenced():
    logging.getLogger("onward").setLevel(logging.ERROR)


@pytest.mark.parametrize(
    ("set_up", "prefixes"),
    [
        (_nothing, ["onward: "]),
        (logging.basicConfig, ["WARNING:onward:"]),
        (functools.partial(logging.basicConfig, format="%(levelname)s %(message)s"), ["WARNING onward: "]),
        (_silenced, []),
    ],
)
def test_a_message_is_shown_once_as_the_program_has_set_logging_up(tmp_path, set_up, prefixes):
    lines = Forked(_with_a_recovery, tmp_path, set_up).ok().err.splitlines()
    assert [line.partition("Step 1: the batch gives a NaN")[0] for line in lines] == prefixes


def test_a_handler_that_is_not_the_terminal_gets_the_messages_too(tmp_path, caplog, capsys):
    _with_a_recovery(tmp_path, _nothing)
    fit(tmp_path, small_model())
    assert [(one.name, one.levelname) for one in caplog.records] == [("onward", "WARNING"), ("onward", "INFO")]
    assert capsys.readouterr().err == "".join(f"onward: {message}\n" for message in caplog.messages)


def _make_and_catch_errors(directory):
    held = [onward.Halt("no"), onward.UsageError("no")]
    assert sys.excepthook is sys.__excepthook__, held
    with pytest.raises(onward.UsageError):
        onward.load(directory)
    fit(directory, small_model())
    gc.collect()
    assert sys.excepthook is sys.__excepthook__


def test_errors_that_are_only_made_or_are_caught_leave_the_exception_hook_alone(tmp_path):
    Forked(_make_and_catch_errors, tmp_path / "run").ok()


def _halt_inside(directory):
    with onward.Run(directory, {}):
        raise onward.Halt("Not this way.")


@pytest.mark.parametrize(
    ("function", "options", "code"),
    [
        (_halt_inside, {}, 3),
        (onward.load, {}, 2),
        (onward.Run, {"tracked": {}, "keep": 0}, 2),
        (fit, {"model": torch.nn.Linear(1, 1), "tracked": {"odd": 1}}, 2),
    ],
)
def test_an_uncaught_error_is_one_line_and_its_exit_code(tmp_path, function, options, code):
    process = Forked(function, tmp_path / "run", **options).wait()
    assert process.code == code and process.err.startswith("onward: ") and process.err.count("\n") == 1


def _with_own_handler(directory):
    def handler(number, frame):
        print(number, steps_saved(directory)[-1], signal.getsignal(number) is handler, flush=True)
        sys.exit(0)

    signal.signal(signal.SIGTERM, handler)
    fit(directory, small_model(), every=100, body=lambda run: run.position.step == 2 and signal.raise_signal(15))


def test_the_scripts_signal_handler_is_called_once_the_state_is_saved(tmp_path):
    process = Forked(_with_own_handler, tmp_path).wait()
    assert (process.code, process.out, status(tmp_path)["state"]) == (143, "15 3 True\n", "stopped")


def _several_runs(directory):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(small_model())
    optimizer, left = torch.optim.SGD(model.parameters(), 0.1), []
    for number in range(6):
        fit(directory / str(number), model, optimizer=optimizer, loss=nan_once(1))
        gc.collect()
        left.append((len(dist.distributed_c10d._world.pg_map), len(os.listdir("/proc/self/fd"))))
    # gloo closes its sockets on a thread of its own, so a count may be late to fall. A leak would add to each.
    assert {groups for groups, _ in left} == {1} and min(files for _, files in left[3:]) <= left[1][1], left
    assert not model._forward_pre_hooks and not {"forward", "add_param_group"} & {*vars(model), *vars(optimizer)}


@pytest.mark.slow
def test_process_groups_and_patches_end_with_the_run(tmp_path):
    for rank in on_two_ranks(_several_runs, tmp_path):
        assert rank.code == 0, rank.err

"""Stopping on request, and what the terminal shows."""

import os
import pty
import re
import signal
import sys
import time

import psutil
import pytest
from processes import Forked, until
from torch.utils.data import DataLoader
from training import Noisy, assert_same_run, events, status, steps_saved, train

import onward
from onward.drivers.run.progress import Progress, ProgressInfo


def _signalled_in_step_7(directory, number, send):
    train(directory, every=1000, workers=2, in_body=lambda run: run.position.step == 7 and send(os.getpid(), number))


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT])
@pytest.mark.quick("15-*", "2-killpg")
def test_a_signal_finishes_the_step_and_saves(tmp_path, number, send):
    process = Forked(_signalled_in_step_7, tmp_path / "run", number, send).wait()
    assert process.code == 128 + number
    assert f"Stopped by {number.name}. Step 8 is saved" in process.err and "Traceback" not in process.err
    assert (status(tmp_path / "run")["state"], steps_saved(tmp_path / "run")) == ("stopped", [0, 8])
    train(tmp_path / "run")
    train(tmp_path / "calm")
    assert_same_run(tmp_path / "calm", tmp_path / "run")


def _stuck(directory):
    train(directory, workers=2, in_body=lambda run: (directory / "stuck").touch() or time.sleep(100))


def test_a_second_ctrl_c_exits_at_once_and_leaves_no_worker(tmp_path):
    process = Forked(_stuck, tmp_path)
    until((tmp_path / "stuck").exists)
    workers = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGINT)
    until(lambda: "Ctrl-C again" in process.output()[1])
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(20).code == 130
    assert len(workers) == 2
    until(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in workers))
    assert status(tmp_path)["state"] == "stopped"


def _signalled_in_validation(directory):
    def validate(run):
        for _ in DataLoader(Noisy(), 2, num_workers=1):
            os.killpg(os.getpid(), signal.SIGTERM)
            time.sleep(0.05)

    train(directory, every=1000, in_tail=validate)


def test_a_signal_that_also_ends_a_validation_loaders_worker_is_a_stop(tmp_path):
    process = Forked(_signalled_in_validation, tmp_path / "run").wait()
    assert process.code == 143, process.err
    train(tmp_path / "run")
    train(tmp_path / "calm")
    assert_same_run(tmp_path / "calm", tmp_path / "run")


def _signalled_after_the_loop(directory):
    with onward.Run(directory, {}) as run:
        list(run.steps([0], 3))
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(100)


def test_outside_the_loops_a_signal_acts_at_once(tmp_path):
    assert Forked(_signalled_after_the_loop, tmp_path).wait(20).code == 143
    assert steps_saved(tmp_path)[-1] == 3


def _under_nohup(directory):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    _signalled_in_step_7(directory, signal.SIGHUP, os.killpg)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_nohup_is_respected_and_handlers_are_put_back(tmp_path):
    Forked(_under_nohup, tmp_path).ok()
    assert not events(tmp_path, "stopped")


def _on_a_terminal(directory, terminal):
    os.environ.update(TERM="xterm", COLUMNS="100")
    os.dup2(os.open(terminal, os.O_WRONLY), 2)
    train(directory, progress=True, in_body=lambda run: time.sleep(0.08), in_tail=lambda run: print("kept", flush=True))


def test_a_terminal_gets_a_live_bar_and_stdout_stays_clean(tmp_path):
    screen, terminal = pty.openpty()
    process = Forked(_on_a_terminal, tmp_path, os.ttyname(terminal))
    shown = b""
    while b"left" not in shown:
        shown += os.read(screen, 1 << 16)
    os.close(screen)  # the rest of the run has a closed terminal
    os.close(terminal)
    assert re.search(
        r"epoch \d of 3, step \d+ .*━.*loss [\d.]+ .*steps/s .* left  saved at step \d",
        shown.decode(errors="ignore"),
        re.S,
    )
    assert process.ok().out == "kept\n" * 3


def _with_a_line_at_once(directory, divisor):
    onward.drivers.run.progress._FIRST_LINE = 0.0
    train(directory, progress=True, in_tail=lambda run: 1 / divisor)


def test_a_log_of_progress_says_that_the_run_finished_only_if_it_did(tmp_path):
    died = Forked(_with_a_line_at_once, tmp_path, 0).wait()
    assert "epoch 1 of 3" in died.err and "finished" not in died.err
    assert Forked(_with_a_line_at_once, tmp_path, 1).ok().err.endswith("onward: The run has finished, at step 15.\n")


def test_a_log_gets_few_plain_lines(capsys):
    assert not sys.stderr.isatty()
    progress, start = Progress(enabled=True), time.monotonic()
    for second in range(3600):
        if progress.due(start + second):
            progress.show(
                start + second, ProgressInfo(f"step {second}", second, second / 7200, {"loss": 1.5}, "saved at step 0")
            )
    shown = capsys.readouterr().err.splitlines()
    assert 8 < len(shown) < 20
    assert shown[0] == "onward: step 10 (0%), loss 1.5, 1.0 steps/s, 120 min left, saved at step 0"

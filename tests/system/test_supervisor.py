"""`onward run`, with real processes and real faults."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from processes import SCRIPTS, until
from training import Noisy, assert_same_run, events, quarantined, status, steps_saved, train

from onward.supervisor import slurm

SCRIPT = SCRIPTS / "faulty.py"


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(*arguments, **options):
    command = [sys.executable, "-m", "onward", "run", *map(str, arguments)]
    return subprocess.Popen(command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options})


def faulty(**plan):
    return ["--", sys.executable, SCRIPT, json.dumps(plan)]


def plain(code):
    return ["--", sys.executable, "-c", code]


def finish(process, code):
    try:
        out, err = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == code, err
    return out, err


def supervised(*arguments, code=0):
    return finish(start(*arguments), code)[1]


def assert_like_a_calm_run(**options):
    train("calm", **options)
    assert_same_run("calm", "run")


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


def test_crashes_at_different_steps_are_survived_recorded_and_blamed_on_no_sample():
    faults = {3: "abort", 6: "SIGBUS", 9: "segfault", 11: "SIGKILL", 13: "cuda"}
    said = supervised("--max-restarts", 1, "--notify", "cat >> notices", *faulty(once=faults))
    assert_like_a_calm_run()
    crashes = events("run", "crashed")
    assert [(event["step"], event["batch"], event.get("signal")) for event in crashes] == [
        *((3, 3, "SIGABRT"), (6, 1, "SIGBUS"), (9, 4, "SIGSEGV"), (11, 1, "SIGKILL"), (13, 3, None))
    ]
    assert all("in suffer" in event["stacks"] for event in crashes[:3])
    assert "follow no sample" in said and "hardware, a driver or a native library" in said
    assert (status("run")["state"], status("run")["restarts"], quarantined("run")) == ("finished", 5, [])
    assert "killed by SIGBUS at step 6" in Path("run/output.log").read_text()
    notices = [json.loads(line)["event"] for line in Path("notices").read_text().splitlines()]
    assert (notices.count("crashed"), notices[-2:]) == (5, ["finished", "summary"])
    assert sorted(os.listdir()) == ["calm", "notices", "run", *sorted(f"suffered-{step}" for step in faults)]


class Broken(Noisy):
    def __init__(self, how):
        super().__init__(nan=[21] if how == "kills_step" else [])
        self.how = how

    def __getitem__(self, index):
        if index == 21 and self.how == "kills_loading":
            raise OSError
        return super().__getitem__(index)


@pytest.mark.parametrize("how", ["kills_loading", "kills_step"])
@pytest.mark.quick("kills_step")
def test_a_sample_that_kills_the_process_is_found(how):
    said = supervised(*faulty(**{how: 21}))
    assert quarantined("run") == [21]
    assert "tries the samples one at a time" in said and "hardware" not in said
    assert_like_a_calm_run(dataset=Broken(how))


@pytest.mark.slow
def test_a_batch_that_kills_a_loop_by_hand_is_passed_over():
    code = (
        "import ctypes, onward\nwith onward.Run('run', {}) as run:\n for _ in run.epochs(2):\n"
        "  for batch in run.batches([1, 2, 0, 3]): print(batch or ctypes.string_at(0), flush=True)"
    )
    out, _ = finish(start(*plain(code)), 0)
    assert out.split()[-4:] == ["3", "1", "2", "3"]
    assert status("run")["quarantined"][0]["name"] == "batch 2"


@pytest.fixture
def memory_cgroup():
    """A function that puts its process under a real limit of 900 MB."""
    if not os.environ.get("ONWARD_TEST_CGROUPS"):
        pytest.skip("set ONWARD_TEST_CGROUPS=1 to let it make a cgroup and provoke the kernel's OOM killer")
    for root, limit in (("/sys/fs/cgroup/memory", "memory.limit_in_bytes"), ("/sys/fs/cgroup", "memory.max")):
        group = Path(root, f"onward-test-{os.getpid()}")
        with suppress(OSError):
            if Path(root, "cgroup.procs").exists():
                group.mkdir()
                try:
                    (group / limit).write_text("900000000")
                except OSError:
                    group.rmdir()
                    continue
                break
    else:
        pytest.skip("this user may not make a memory cgroup")
    yield lambda: (group / "cgroup.procs").write_text(str(os.getpid()))
    until(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


def test_under_a_cgroup_a_leak_is_caught_first_and_the_oom_killer_is_named(memory_cgroup):
    plan = {"leak": 20_000_000, "pause": 0.15, "once": {2: "gorge"}, "options": {"epochs": 9, "every": 1000}}
    finish(start(*faulty(**plan), preexec_fn=memory_cgroup), 0)
    assert [event["cause"] for event in events("run", "crashed")] == ["out-of-memory"]
    assert events("run", "restarting")[0]["cause"] == "leak"
    assert_like_a_calm_run(epochs=9)


@pytest.mark.slow
def test_a_crash_that_comes_whatever_the_data_halts_and_blames_no_sample():
    said = supervised("--max-restarts", 2, *faulty(always={4: "segfault"}), code=3)
    assert "Each died at step 4, and no sample is to blame" in said
    assert (status("run")["state"], quarantined("run")) == ("halted", [])


@pytest.mark.parametrize(
    ("plan", "code", "said"),
    [
        ({"always": {4: "bug"}}, 1, "KeyError: 'oops'"),
        ({"options": {"lr": 1e30}}, 3, "Halted at step"),
        ({"options": {"keep": 0}}, 2, "keep is 0"),
    ],
)
@pytest.mark.quick("plan0*")
def test_a_bug_a_halt_and_a_usage_error_are_not_restarted(plan, code, said):
    err = supervised(*faulty(**plan), code=code)
    assert said in err and "Restarting" not in err


@pytest.mark.parametrize("hang", ["sleep", pytest.param("spin", marks=pytest.mark.slow)])
def test_a_hang_is_dumped_and_restarted_and_a_long_validation_is_not(hang):
    supervised("--hang-timeout", 2, *faulty(once={12: hang}, validation=3.5, pause=0.15, options={"workers": 1}))
    (crash,) = events("run", "crashed")
    assert (crash["cause"], crash["step"], "in suffer" in crash["stacks"]) == ("hang", 12, True)
    assert_like_a_calm_run()


@pytest.mark.slow
def test_a_leak_gets_a_save_and_a_clean_restart():
    supervised("--memory-limit", "1GB", *faulty(leak=20_000_000, pause=0.15, options={"epochs": 8, "every": 1000}))
    assert "leak" in events("run", "restarting")[0]["message"]
    assert not events("run", "crashed")
    assert events("run", "resumed")[0]["step"] == events("run", "stopped")[0]["step"] > 0
    assert_like_a_calm_run(epochs=8)


LONG = {"pause": 0.05, "options": {"epochs": 1000, "every": 10_000, "workers": 1}}


def training_has_begun():
    return os.path.exists("run/metrics.jsonl")


@pytest.mark.parametrize(("number", "wrapped"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
@pytest.mark.quick("15-*")
def test_a_signal_is_passed_on_once_and_the_state_is_saved(number, wrapped):
    command = faulty(**LONG)
    if wrapped:
        command[1:1] = ["sh", "-c", '"$@"; exit $?', "sh"]
    process = start(*command, start_new_session=True)
    until(training_has_begun)
    os.killpg(process.pid, number)
    finish(process, 128 + number)
    assert status("run")["state"] == "stopped"
    assert steps_saved("run")[-1] == status("run")["step"] > 0


def test_no_orphan_is_left_when_the_supervisor_gets_sigkill():
    process = start(*faulty(daemon=True, always={3: "sleep"}, options={"workers": 2}))
    until(lambda: steps_saved("run")[-1:] == [2])
    family = psutil.Process(process.pid).children(recursive=True)
    channel = next(one.environ()["ONWARD_CHANNEL"] for one in family if "ONWARD_CHANNEL" in one.environ())
    assert len(family) >= 5
    process.kill()
    process.communicate()
    until(lambda: not alive(family), 15)
    assert not os.path.exists(channel)


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "squeue").write_text('#!/bin/sh\necho "${LEFT:-UNLIMITED}"\n')
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    return lambda: Path("asked").read_text() if os.path.exists("asked") else ""


@pytest.mark.slow
def test_the_users_own_time_limit_saves_and_stops_and_leaves_the_job_alone(scontrol):
    supervised("--time-limit", "25s", *faulty(**LONG), code=143)
    assert steps_saved("run")[-1] == status("run")["step"] > 0
    assert events("run", "stopped")[0]["saved"]
    assert scontrol() == ""


@pytest.mark.parametrize(
    ("left", "seconds"), [("0:59", 59), ("1:02:03", 3723), ("2-00:00:01", 172_801), ("UNLIMITED", None)]
)
def test_slurm_is_asked_for_the_time_and_for_this_task_alone(scontrol, monkeypatch, left, seconds):
    for name, value in {"LEFT": left, "SLURM_ARRAY_JOB_ID": "77", "SLURM_ARRAY_TASK_ID": "3"}.items():
        monkeypatch.setenv(name, value)
    assert slurm.seconds_left() == seconds and not slurm.requeue() and scontrol() == "requeue 77_3\n"


def test_a_signal_to_every_process_of_a_shell_and_its_trainer_still_saves():
    process = start("--", "sh", "-c", shlex.join(map(str, faulty(**LONG)[1:])) + "; true")
    until(training_has_begun)
    for one in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
        one.send_signal(signal.SIGUSR1)
    finish(process, 128 + signal.SIGUSR1)
    assert [event["saved"] for event in events("run", "stopped")] == [True]


@pytest.mark.parametrize(("number", "asked"), [(signal.SIGUSR1, "requeue 77\n"), (signal.SIGTERM, "")])
@pytest.mark.slow
def test_slurms_warning_requeues_and_scancel_does_not(scontrol, number, asked):
    process = start(*faulty(**LONG))
    until(training_has_begun)
    process.send_signal(number)
    finish(process, 128 + number)
    assert scontrol() == asked


def test_a_full_disk_and_a_closed_pipe_under_the_output_do_not_end_training():
    with open("/dev/full", "w") as full:
        process = start(*faulty(chatter=True), stderr=full)
    process.stdout.close()
    assert process.wait(200) == 0
    assert_like_a_calm_run()
    assert "step 14\n" in Path("run/output.log").read_text()


def test_a_terminal_stays_a_terminal_and_the_log_is_plain():
    screen, terminal = pty.openpty()
    code = r"import os; print(os.isatty(1), os.isatty(2)); print('\x1b[31mred\x1b[0m'); print('1%\r50%\r100%')"
    process = start("--dir", "run", *plain(code), stdout=terminal, stderr=terminal)
    assert process.wait(60) == 0
    assert os.read(screen, 4000) == b"True True\r\n\x1b[31mred\x1b[0m\r\n1%\r50%\r100%\r\n"
    assert Path("run/output.log").read_text() == "True True\nred\n100%\n"
    os.close(screen)
    os.close(terminal)


def test_the_log_is_bounded_and_stdout_stays_apart_from_stderr():
    code = "import sys\nfor n in range(300_000): print('x' * 99)\nprint('the end', file=sys.stderr)"
    out, err = finish(start("--dir", "run", *plain(code)), 0)
    assert (len(out), err.splitlines()[-1], "xxx" in err) == (30_000_000, "the end", False)
    assert sum(file.stat().st_size for file in Path("run").glob("output.log*")) <= 16 << 20
    assert "the end\n" in Path("run/output.log").read_text()


def test_a_script_without_the_library_gets_restarts_and_a_log():
    Path("job.py").write_text(
        "import ctypes, os\nprint('attempt', flush=True)\nif not os.path.exists('once'):\n open('once', 'w'); "
        "ctypes.string_at(0)"
    )
    said = supervised("job.py")
    assert "killed by SIGSEGV. Restarting" in said
    assert Path("runs/job/output.log").read_text().count("attempt") == 2
    assert "job.py" in events("runs/job", "crashed")[0]["stacks"]
    assert status("runs/job")["state"] == "finished"


@pytest.mark.parametrize(
    ("flags", "code", "exit_code", "attempts"),
    [
        ([], "raise SystemExit(7)", 7, 1),
        ([], "1 / 0", 1, 1),
        (["--max-restarts", 2], "import os; os.abort()", 3, 3),
        (["--max-restarts", 1], "raise RuntimeError('CUDA error: unspecified launch failure')", 3, 2),
        (["--max-restarts", 1, "--hang-timeout", 1], "import time; time.sleep(100)", 3, 2),
    ],
)
def test_what_is_restarted_without_the_library(flags, code, exit_code, attempts):
    out, _ = finish(start(*flags, *plain(f"print('attempt', flush=True)\n{code}")), exit_code)
    assert out.count("attempt") == attempts


def test_ctrl_z_suspends_the_trainer_too():
    process = start(*plain("import os, time; print(os.getpid(), flush=True); time.sleep(100)"))
    child = psutil.Process(int(process.stdout.readline()))
    process.send_signal(signal.SIGTSTP)
    until(lambda: child.status() == psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    process.send_signal(signal.SIGCONT)
    until(lambda: child.status() != psutil.STATUS_STOPPED)
    process.terminate()
    finish(process, 143)


def test_a_failing_notify_command_is_reported_and_harmless():
    assert "exited with code 9" in supervised("--notify", "exit 9", *plain("pass"))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["no-such-program"], "cannot be run"),
        (["--time-limit", "soon", "true"], "not a time"),
        (["--nnodes", 2, "true"], "--rdzv-endpoint"),
    ],
)
def test_bad_usage(arguments, said):
    err = supervised(*arguments, code=2)
    assert said in err and "Traceback" not in err


def test_a_usage_error_leaves_no_folder():
    supervised("--dir", "run", *plain("raise SystemExit(2)"), code=2)
    assert not os.listdir()


def test_a_second_supervisor_is_refused():
    first = start("--dir", "run", *plain("import time; print(flush=True); time.sleep(100)"))
    first.stdout.readline()
    assert status("run")["state"] == "running"
    assert "in use" in supervised("--dir", "run", "true", code=2)
    first.terminate()
    finish(first, 143)

"""The supervisor's decisions, with the clock handed in."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import onward
from onward.channel.heartbeat import Activity, HeartbeatReading, TrainerInfo
from onward.supervisor.output import Screen, shortened
from onward.supervisor.restart_policy import RestartPolicy, classify
from onward.supervisor.timeouts import HangWatch, LeakWatch, stopping_margin
from onward.utils.memory import Memory


def pulse(step=5, phase=Activity.STEPPING, pid=1, **notes):
    return HeartbeatReading(pid, 1, phase, step, 0, 0, TrainerInfo(pid - 1, **notes))


TORCHRUN = "failed (exitcode: -11) local_rank: 1 (pid: 2) of binary: python"
SPAWNED = "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGSEGV"


@pytest.mark.parametrize(
    ("status", "pulses", "output", "expected"),
    [
        (139, [pulse()], "", ("crashed", "SIGSEGV")),
        (-11, [pulse(ending="finished")], "", ("crashed", "SIGSEGV")),
        (1, [pulse()], "", ("crashed", None)),
        (1, [pulse(ending="finished")], "", ("failed", None)),
        (143, [pulse(ending="stopped")], "", ("stopped", None)),
        (-15, [], "", ("stopped", None)),
        (1, [pulse(ending="halted")], "", ("halted", None)),
        (1, [pulse(ending="bug")], "CUDA error: launch failure", ("failed", None)),
        (1, [], "RuntimeError: CUDA error: out of memory", ("failed", None)),
        (1, [pulse(ending="peer"), pulse(pid=2)], TORCHRUN, ("crashed", "SIGSEGV")),
        (1, [pulse(ending="stopped"), pulse(pid=2)], TORCHRUN, ("crashed", "SIGSEGV")),
        (1, [pulse(), pulse(pid=2)], SPAWNED, ("crashed", "SIGSEGV")),
        (1, [pulse(), pulse(pid=2, ending="bug")], "", ("failed", None)),
    ],
)
def test_endings(status, pulses, output, expected):
    ending = classify(status, pulses, output)
    assert (ending.kind, ending.signal) == expected


STALE_ADDRESS = "RuntimeError: Gloo connectFullMesh failed with [pair.cc:152] timed out connecting: Connection refused"
PEER_GONE = "[rank2]: RuntimeError: [pair.cc:547] Connection closed by peer [10.0.0.1]:4000"


@pytest.mark.parametrize(
    ("errors", "machines", "expected"),
    [
        ([STALE_ADDRESS], 2, ("crashed", "peer")),
        ([PEER_GONE], 2, ("crashed", "peer")),
        (["torch.distributed.DistNetworkError: Failed to recv, got 0 bytes."], 2, ("crashed", "peer")),
        (["torch.distributed.DistStoreError: wait timeout after 1800000ms"], 2, ("crashed", "peer")),
        (["[rank3]: KeyError: 'lr'", PEER_GONE], 2, ("failed", "")),
        (["[rank3]: AssertionError", PEER_GONE], 2, ("failed", "")),
        ([PEER_GONE], 1, ("failed", "")),
    ],
)
def test_a_machine_that_loses_another_before_its_run_tries_again(errors, machines, expected):
    output = "\n".join([*errors, "failed (exitcode: 1) local_rank: 0 (pid: 2)", "errors.ChildFailedError: "])
    ending = classify(1, [], output, awaits_peers=machines > 1)
    assert (ending.kind, ending.cause) == expected


def test_the_oom_killer_is_told_from_another_sigkill():
    assert [classify(-9, [pulse()], "", oom_killed=killed).cause for killed in (False, True)] == [
        "signal",
        "out-of-memory",
    ]


def test_progress_renews_the_budget_and_its_lack_backs_off():
    history = RestartPolicy()
    for step in range(5000):
        history = history.after(classify(-11, [pulse(step)], ""), progressed=True)
        assert history.delay(1) == 0
    delays = []
    while (delay := history.delay(10)) is not None:
        delays.append(delay)
        history = history.after(classify(-11, [], ""), progressed=False)
    assert delays == [0, 0.5, 1, 2, 4, 8, 16, 32, 60, 60]


def test_a_suspect_is_guilty_only_at_the_second_death():
    history = RestartPolicy()
    for slot, deaths in [(None, None), (None, []), ("0:3", []), ("0:5", []), ("0:5", ["0:5"])]:
        suspect = slot and {"slot": slot, "call": 0}
        history = history.after(classify(-11, [pulse(suspect=suspect)], ""), progressed=False)
        careful = history.hints().to_dict().get("careful")
        assert (careful and [death["slot"] for death in careful["deaths"]]) == deaths


def test_crashes_in_validation_start_no_careful_attempt():
    crash = classify(-11, [pulse(phase=Activity.OUTSIDE)], "")
    assert (
        "careful" not in RestartPolicy().after(crash, progressed=False).after(crash, progressed=False).hints().to_dict()
    )


def hang_after(watch, gap, phase=Activity.STEPPING, busy=False):
    """Seconds of silence that count as a hang, after ten steps that each took `gap`."""
    watch.restart(0)
    for now in range(100_000):
        step = min(now // gap, 10)
        if watch.observe(now, step, Activity.STEPPING if step < 10 else phase, step, now * busy):
            return now - 10 * gap
    return None


def test_the_timeout_is_learned_from_the_pace():
    assert hang_after(HangWatch(), 1) == 61
    assert hang_after(HangWatch(), 50) == 501
    assert hang_after(HangWatch(), 1, Activity.OUTSIDE) == 601
    assert hang_after(HangWatch(), 1, busy=True) == 3601


def test_a_given_timeout_binds_steps_but_not_a_busy_validation():
    assert hang_after(HangWatch(5), 1, busy=True) == 6
    assert hang_after(HangWatch(5), 1, Activity.OUTSIDE) == 6
    assert hang_after(HangWatch(5), 1, Activity.OUTSIDE, busy=True) == 3601


def test_a_false_alarm_is_not_repeated():
    watch = HangWatch()
    assert [hang_after(watch, 1) for _ in range(2)] == [61, 184]


def test_only_growth_is_a_leak():
    def first_alarm(used_at):
        watch = LeakWatch()
        return next(
            (used_at(t) for t in range(2000) if watch.observe(t, used_at(t), 1000 - used_at(t), 1000, t, 20)), None
        )

    assert first_alarm(lambda t: 990) is None
    assert 920 < first_alarm(lambda t: 100 + t) < 940
    assert first_alarm(lambda t: 100 + 70 * t) < 800


def test_the_margin_covers_a_step_and_two_saves():
    assert stopping_margin(86400, 100, 60) > 100 + 2 * 60
    assert stopping_margin(10, 100, 60) == 5


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/job/step", "job", {"memory.max": 1000, "memory.current": 900, "memory.stat": "inactive_file 200"}),
        (
            "4:memory:/job/step",
            "memory/job",
            {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 900, "memory.stat": "total_active_file 200"},
        ),
    ],
)
def test_the_limit_of_a_cgroup_above_is_seen(tmp_path, line, folder, files):
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / "memory.max").write_text("max")
    for name, text in files.items():
        (tmp_path / folder / name).write_text(str(text))
    (tmp_path / "membership").write_text(line)
    assert Memory(tmp_path / "membership", tmp_path).room() == (300, 1000)


@given(st.lists(st.integers(0, 200), max_size=8))
def test_the_log_holds_what_the_terminal_is_left_showing_however_it_is_read(cuts):
    frame = b"\r\x1b[2K\x1b[1A\x1b[2K"
    data = (
        b"a\r\n\x1b[1mbar 1\x1b[0m\nrate"
        + frame
        + b"bar 2\nrate"
        + frame
        + b"message\nbar 3\nrate"
        + frame
        + b"1%\r9%\nend"
    )
    edges, screen = [0, *sorted(cuts), len(data)], Screen()
    kept = b"".join(screen.feed(data[a:b]) for a, b in itertools.pairwise(edges)) + screen.rest()
    assert [line for line in kept.splitlines() if not line.startswith(b"bar")] == [b"a", b"message", b"9%", b"end"]
    assert cuts or b"bar" not in kept


def test_a_stack_on_the_terminal_has_onwards_frames_only_where_a_thread_stands():
    own, users = f'  File "{onward.__file__}", line 1 in f', '  File "/home/train.py", line 9 in <module>'
    stacks = ["Thread 1:", own, own, "", "Current thread 2:", users, own, users, "", "Extension modules: numpy"]
    assert shortened("\n".join(stacks)).splitlines() == ["Thread 1:", own, "", "Current thread 2:", users, users]

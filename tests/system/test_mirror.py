"""A run that lives in a bucket. A lost machine is a new, empty folder."""

import itertools
import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from bucket import index_of, steps_in, url_of
from fsspec import register_implementation
from fsspec.implementations.local import LocalFileSystem
from processes import Forked, cli, die, first_time, until
from training import (
    Noisy,
    assert_equal,
    assert_same_run,
    crash_at,
    crashed,
    events,
    fit,
    flip_bit,
    logged,
    quarantined,
    small_model,
    status,
    steps_saved,
    train,
)

import onward
from onward.checkpoint.save_policy import FailureRate, LastSave, SavePolicy
from onward.mirror.storage import Operations
from onward.utils import urls

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def uploaded(run):
    """A hook that waits until the mirror has all that has been saved."""
    session = run._driver.session
    session.checkpoints.wait()
    assert not session.mirroring.flush(60, bool)


def lost_at(step, *, wait=True):
    def hook(run):
        if wait:
            uploaded(run)
        if run.position.step == step:
            die()

    return hook


def train_until_lost(directory, step, **options):
    train(directory, in_body=lost_at(step), **options)


def lose(directory, step, **options):
    process = Forked(train_until_lost, directory, step, **options).wait()
    assert process.code == -signal.SIGKILL, process.err


def test_each_new_machine_goes_on_from_the_bucket_and_the_commands_read_it(s3):
    options = {"dataset": Noisy(nan=[7]), "every": 2, "best": "max:total", "keep_every": 6}
    train("calm", **options)
    lose("first", 7, mirror=s3.url, **options)
    s3.requests.clear()
    assert (facts := json.loads(cli("status", s3.url, "--json").ok().out))["state"] == "crashed"
    assert facts["quarantined"][0]["index"] == 7 and facts["checkpoints"][-1]["path"].startswith(s3.url)
    assert not [path for path in s3.fetched() if "state." in path]
    s3.requests.clear()
    train("second", mirror=s3.url, **options)
    assert_same_run("second", "calm")
    assert events("second", "resumed")[0]["step"] == 6 and quarantined("second") == [7]
    assert len([path for path in s3.fetched() if "state.safetensors" in path]) <= 2  # the newest and the best
    assert (mirror := status("second")["mirror"])["step"] == 15 and mirror["behind"] == 0

    assert_equal(onward.load(s3.url, "best"), onward.load("calm", "best"))
    assert_equal(onward.load(s3.url, 6), onward.load("calm", 6))
    assert json.loads(cli("status", s3.url, "--json").ok().out)["state"] == "finished"
    assert "sample 7" in cli("why", s3.url).ok().out
    assert cli("checkpoints", s3.url, "--verify").ok().out.count("whole") >= 4
    cli("export", s3.url, "weights.pt").ok()
    assert_equal(torch.load("weights.pt"), onward.load("calm")["model"])
    assert s3.url in Path(cli("report", s3.url).ok().out.strip()).read_text()
    assert sorted(os.listdir()) == ["calm", "first", "report.html", "second", "weights.pt"]


def test_a_url_as_the_directory_is_a_cache_with_that_mirror(tmp_path):
    url = f"file://{tmp_path}/bucket"
    crashed(train, url, in_body=lambda run: (uploaded(run), crash_at(7)(run)))
    shutil.rmtree("cache")
    assert_equal(train(Path(url)), train("calm"))  # a Path has lost its slashes
    assert_equal(onward.load("bucket"), onward.load("calm"))
    assert sorted(os.listdir()) == ["bucket", "cache", "calm"]
    with pytest.raises(onward.UsageError, match="give its URL"):
        train("bucket")


def test_the_newer_of_the_folder_and_the_mirror_is_taken():
    train("calm")
    train("a", mirror=url_of(), epochs=1)
    train("b", mirror=url_of(), epochs=2)
    train("a", mirror=url_of())
    assert [one["step"] for one in events("a", "resumed")] == [5, 10]
    assert_same_run("a", "calm")
    train("b", epochs=4)  # without the mirror, and now ahead of it
    train("b", mirror=url_of(), epochs=4)
    assert events("b", "resumed")[-1]["step"] == 20 == steps_in("bucket")[-1]


def spoil_at(step):
    def hook(run):
        uploaded(run)
        if run.position.step == step and first_time("spoilt"):
            shutil.copytree(run.directory, "stale")
            run._driver.session.health.diverged(step, 0, "the loss blew up", since=3)
        elif os.path.exists("stale") and first_time("lost"):
            die()

    return hook


def train_and_roll_back():
    train("first", mirror=url_of(), keep=20, in_body=spoil_at(9), exclude="stale")


def test_a_rolled_back_branch_comes_back_from_neither_the_mirror_nor_an_old_folder():
    assert Forked(train_and_roll_back).wait().code == -signal.SIGKILL
    (rollback,) = events("first", "rolled_back")
    assert steps_saved("stale")[-1] == 9 and rollback["to"] <= 3
    assert steps_in("bucket")[-1] == steps_saved("first")[-1] and index_of("bucket")["cuts"]
    shutil.copytree("bucket", "copy")
    expected = train("first", keep=20)
    assert_equal(train("stale", mirror=url_of()), expected)
    assert_equal(train("empty", mirror=url_of("copy")), expected)
    assert logged("stale") == logged("empty") == logged("first")


def test_a_rollback_on_a_new_machine_fetches_the_earlier_checkpoint():
    def diverge(run):
        if run.position.step == 11 and first_time(f"{run.directory}-diverged"):
            run._driver.session.health.diverged(11, 0, "the loss blew up", since=3)

    lose("first", 10, mirror=url_of(), keep=20)
    assert_equal(train("second", mirror=url_of(), keep=20, in_body=diverge), train("calm", keep=20, in_body=diverge))
    assert events("second", "rolled_back")[0]["to"] == events("calm", "rolled_back")[0]["to"] <= 3


def test_damage_on_either_side_is_mended_or_passed_over():
    expected = train("calm")
    lose("first", 7, mirror=url_of())
    flip_bit(Path("first/checkpoints/step-000000007/state.safetensors"))
    assert_equal(onward.load("first", 6), onward.load("bucket", 6))
    shutil.copytree("bucket", "copy")
    assert_equal(train("first", mirror=url_of()), expected)
    assert events("first", "resumed")[0]["step"] == 7
    flip_bit(next(Path("copy/checkpoints").glob("step-000000007_*/state.safetensors")))
    assert cli("checkpoints", "copy", "--verify").code == 1
    assert_equal(train("second", mirror=url_of("copy")), expected)
    assert events("second", "resumed")[0]["step"] == 6 and "in the mirror" in events("second", "damaged")[0]["message"]
    cli("checkpoints", "copy", "--verify").ok()
    flip_bit(max(Path("copy/index").glob("*.json")))
    with pytest.raises(onward.Halt, match="damaged index"):
        train("third", mirror=url_of("copy"))


def test_retention_applies_there_and_frozen_weights_go_up_once(s3):
    def script(directory, epochs):
        onward.seed(0)
        model = small_model(
            torch.nn.Linear(6, 20_000).requires_grad_(False), torch.nn.Linear(20_000, 6).requires_grad_(False)
        )
        return fit(directory, model, epochs=epochs, mirror=s3.url, keep=2, body=uploaded, every=2)

    script("first", 1)
    token = json.loads(Path("first/mirror.json").read_text())["version"][1]
    stray = s3.direct("POST", f"/run/checkpoints/step-000000009_1-{token}-7/state.safetensors?uploads")
    s3.direct("POST", "/run/checkpoints/someone-elses?uploads")
    s3.direct("PUT", "/run/checkpoints/notes.txt")
    assert "UploadId" in stray
    script("second", 2)
    assert sum("/frozen/" in path for method, path in s3.requests if method == "PUT") == 1
    keys = s3.keys()
    assert sum(key.endswith("manifest.json") for key in keys) == 2 and "run/checkpoints/notes.txt" in keys
    assert sum("/index/" in key for key in keys) == 2 and sum("journal" in key for key in keys) <= 4
    assert s3.keys("?uploads") == ["run/checkpoints/someone-elses"]


class Faulty(LocalFileSystem):
    """A back end of the script's own, which runs in the trainer's process."""

    protocol, root_marker = ("faulty",), "/"
    before = staticmethod(lambda operation: None)

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(str(path).removeprefix("faulty://"))

    def __getattribute__(self, name):
        if name in ("ls", "cat_file", "pipe_file", "put_file", "get_file", "rm_file"):
            Faulty.before(name)
        return super().__getattribute__(name)


def faulty(name, before=lambda operation: None):
    register_implementation("faulty", Faulty, clobber=True)
    Faulty.before = staticmethod(before)
    return f"faulty://{Path(name).absolute()}"


def test_a_slow_link_skips_checkpoints_and_the_end_is_wholly_up():
    def slowly(operation):
        if operation == "put_file":
            until(lambda: steps_saved("run")[-1] >= 12)

    train("run", mirror=faulty("bucket", slowly), keep=1, best="min:loss")
    assert sum(one["step"] < 12 for one in events("run", "mirrored")) <= 1
    assert_equal(onward.load("bucket"), onward.load("run"))
    assert_equal(onward.load("bucket", "best"), onward.load("run", "best"))
    assert len(steps_saved("run")) <= 2


@pytest.mark.parametrize(
    "fault", ["expired", pytest.param("throttle", marks=pytest.mark.slow), pytest.param("drop", marks=pytest.mark.slow)]
)
def test_an_outage_is_one_message_and_changes_no_bit(s3, fault, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")  # the SDK's retries draw random numbers

    def weather(run):
        if run.position.step == 3:
            uploaded(run)
            s3.fault = lambda *_: fault
        if run.position.step == 10:
            until(lambda: events("run", "mirror_failed"))
            run._driver.session.checkpoints.wait()
            assert "7 steps behind; it fails" in cli("status", "run").ok().out
            s3.fault = lambda *_: None

    assert_equal(train("run", mirror=s3.url, in_body=weather), train("calm"))
    assert len(events("run", "mirror_failed")) == 1 and not status("run")["mirror"]["error"]
    assert_equal(onward.load(s3.url), onward.load("calm"))


def test_a_full_mirror_never_stops_training_but_the_end_says_so(small_disk):
    (disk := small_disk("1m")).joinpath("filler").write_bytes(bytes(1 << 20))
    with pytest.raises(onward.Halt, match=r"Training is done.*holds no checkpoint.*No space"):
        train("run", mirror=url_of(disk), policy=onward.Policy(disk_wait=0.5, stop_wait=0.1))
    (disk / "filler").unlink()
    assert_equal(train("run", mirror=url_of(disk)), train("calm"))
    assert_equal(onward.load(disk), onward.load("calm"))


def refuse(operation):
    raise PermissionError("the key hunter2 has expired")


def test_an_unreadable_mirror_is_never_a_fresh_run_and_its_secrets_are_never_written(monkeypatch, capfd):
    monkeypatch.setattr("onward.mirror.local._DELAYS", (0.01,))
    url, policy = faulty("bucket") + "?token=hunter2", onward.Policy(stop_wait=0.1, disk_wait=0.1)
    train("first", mirror=url, epochs=1, config={"mirror": url, "nested": {"data": "ftp://me:hunter2@host/x"}})
    faulty("bucket", refuse)
    with pytest.raises(onward.Halt, match="cannot be read") as raised:
        train("second", mirror=url)
    assert not events("second")
    crashed(train, "first", mirror=url, in_body=crash_at(8), policy=policy)  # its own folder will do
    assert steps_saved("first")[-1] == 8 and events("first", "mirror_failed")
    written = [path.read_bytes() for name in ("first", "second") for path in Path(name).rglob("*") if path.is_file()]
    assert not any(
        b"hunter2" in data for data in [*written, str(raised.value).encode(), capfd.readouterr().err.encode()]
    )


def test_a_stale_machine_that_started_in_an_outage_leaves_a_newer_mirror_alone():
    train("stale", mirror=(url := faulty("bucket")), epochs=1)
    train("other", mirror=url)
    faulty("bucket", refuse)

    def mend(run):
        faulty("bucket")
        until(lambda: run._driver.session.mirroring.halt)

    with pytest.raises(onward.Halt, match="holds a newer state"):
        train("stale", mirror=url, in_body=mend)
    assert steps_in("bucket")[-1] == 15


def test_mistakes_in_the_url_are_named(s3):
    train("one", mirror=url_of(), epochs=1)
    train("two", epochs=1)
    before = index_of("bucket")
    for directory, url, words in (
        ("two", url_of(), "mirror of another run"),
        ("new", "s3://no-such-bucket/run", "does not exist"),
        ("new", "nonsense://bucket", "cannot be a mirror"),
        ("new", url_of("new"), "the run's own folder"),
        ("new", url_of("two"), "plain copy"),
    ):
        with pytest.raises(onward.UsageError, match=words):
            train(directory, mirror=url)
    with pytest.raises(onward.Halt, match="does not fit"):
        train("other-model", mirror=url_of(), width=5)
    assert index_of("bucket") == before and len(os.listdir("bucket/index")) == 2
    assert "holds no run" in cli("status", s3.url).err


def test_a_missing_back_end_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(onward.UsageError, match=r'pip install "\.\[gcs\]"'):
        Operations("gs://bucket/run")


def train_slowly(directory):
    train(directory, mirror=url_of(), epochs=1000, in_body=lambda run: time.sleep(0.02))


def test_the_newer_of_two_machines_takes_over_and_the_older_stops():
    older = Forked(train_slowly, "older")
    until(lambda: events("older", "mirrored"))
    assert json.loads(cli("status", "bucket", "--json").ok().out)["state"] == "running"
    assert "in use" in cli("quarantine", "bucket", "--clear").err
    epochs = status("older")["epoch"] + 8
    train("newer", mirror=url_of(), epochs=epochs, in_body=lambda run: time.sleep(0.005))
    assert older.wait().code == 3 and "A newer trainer has taken over" in older.err
    assert_equal(onward.load("bucket"), onward.load("newer"))
    cli("checkpoints", "bucket", "--verify").ok()


def stop_at_step_7():
    url = faulty("bucket", lambda operation: time.sleep(0.3 * (operation == "put_file")))
    train(
        "run",
        mirror=url,
        every=1000,
        in_body=lambda run: run.position.step == 6 and os.kill(os.getpid(), signal.SIGTERM),
    )


def test_a_stop_signal_waits_for_the_last_upload():
    assert Forked(stop_at_step_7).wait().code == 128 + signal.SIGTERM
    facts = json.loads(cli("status", "bucket", "--json").ok().out)
    assert (facts["state"], facts["checkpoints"][-1]["step"]) == ("stopped", 7)


_SHORT = {"epochs": 1, "every": 2, "keep": 1}


def die_at_operation(directory, number):
    count = itertools.count()
    url = faulty(f"bucket-{number}", lambda operation: next(count) == number and die())
    train(directory, mirror=url, dataset=Noisy(nan=[7]), in_body=uploaded, **_SHORT)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_machine_may_be_lost_at_any_remote_operation(stride):
    train("calm", dataset=Noisy(nan=[7]), **_SHORT)
    for number in itertools.count(0, stride):
        if Forked(die_at_operation, f"lost-{number}", number).wait().code == 0:
            break
        committed = any(Path(f"bucket-{number}").glob("index/*.json"))
        train(new := f"new-{number}", mirror=url_of(f"bucket-{number}"), dataset=Noisy(nan=[7]), **_SHORT)
        assert_same_run(new, "calm")
        assert bool(events(new, "resumed")) == committed and quarantined(new) == [7]
        assert len(list(Path(f"bucket-{number}").glob("checkpoints/*/state.json"))) == 1
    assert number > 50


def train_short(directory, url):
    train(directory, mirror=url, dataset=Noisy(nan=[7]), in_body=uploaded, epochs=1, every=3, keep=1)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_machine_may_be_lost_at_any_write_to_s3_behind_a_bad_proxy(s3):
    train("calm", dataset=Noisy(nan=[7]), epochs=1)
    draws = random.Random(0)

    def weather():
        return draws.choice([*[None] * 60, "throttle", "drop", "drop reply", 0.1])

    for number in itertools.count():
        writes, url = itertools.count(), f"{s3.url}-{number}"

        def kill(method, path, writes=writes, number=number):
            if method in ("PUT", "DELETE") and next(writes) == number:
                os.kill(process.pid, signal.SIGKILL)  # the request itself still arrives
            return weather()

        s3.fault = kill
        if (process := Forked(train_short, f"lost-{number}", url)).wait().code == 0:
            break
        s3.fault = lambda *_: weather()
        train_short(f"new-{number}", url)
        assert_same_run(f"new-{number}", "calm")
    assert number > 20


def folds():
    for fold in range(2):
        train(f"fold-{fold}", lr=0.01 * (fold + 1), epochs=1)


def test_a_scripts_further_runs_get_places_of_their_own(monkeypatch):
    monkeypatch.setenv("ONWARD_MIRROR", url_of())
    Forked(folds).ok()
    assert_equal(onward.load("bucket"), onward.load("fold-0"))
    assert_equal(onward.load("bucket/run-2"), onward.load("fold-1"))


def test_a_recipe_goes_on_from_its_mirror():
    Path("book.txt").write_text("the quick brown fox jumps over the lazy dog " * 200)
    flags = ["char-rnn", "train", "book.txt", "--rnn-size", 8, "--batch-size", 2, "--seq-length", 8, "--no-supervise"]
    cli(*flags, "--dir", "calm", "--max-steps", 8).ok()
    cli(*flags, "--dir", "first", "--mirror", url_of(), "--max-steps", 4).ok()
    assert "Resuming" in cli(*flags, "--dir", f"file://{Path('bucket').absolute()}", "--max-steps", 8).ok().err
    assert_equal(onward.load("bucket")["model"], onward.load("calm")["model"])
    assert cli("char-rnn", "sample", f"file://{Path('bucket').absolute()}", "--length", 5).ok().out


@pytest.mark.parametrize(("function", "number"), [("rename", 38), ("rename", 24), ("truncate", 1)])
def test_a_mounted_bucket_is_refused_at_the_start(function, number, monkeypatch):
    def refuses(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, function, refuses)
    with pytest.raises(onward.UsageError, match=r"mounted bucket.*mirror="):
        train("mounted")
    assert os.listdir("mounted") == ["trainer.lock"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://KEY:se/cr+et@bucket/run", "s3://bucket/run"),
        ("https://token@host/run?sv=1&sig=secret", "https://host/run"),
        ("abfs://container@account.example/run", "abfs://container@account.example/run"),
        ("http://host:9000/a@b", "http://host:9000/a@b"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert urls.shown(url) == shown
    assert "se/cr" not in (text := urls.scrub(f"no bucket KEY:se at {url}", url)) and "secret" not in text


def test_the_automatic_interval_shortens_after_failures_and_relaxes_again():
    def journal(*kinds):
        lives = [
            ({"event": "resumed", "time": 60.0 * n}, {"event": kind, "time": 60.0 * n + 60})
            for n, kind in enumerate(kinds)
        ]
        return FailureRate.of([event for life in lives for event in life][::-1], now=0.0)

    def due(failures, now, since):
        return SavePolicy().due(
            5, now, LastSave(0, now - since, stall=0.3, write=1.0), writing=False, failures=failures
        )

    dying = journal("crashed", "saved", "crashed")  # the second ended without a word
    assert dying.best_interval(0.3, 0.0) == pytest.approx(6.0)
    assert due(dying, 0.0, 6.1) and not due(dying, 0.0, 5.9)
    assert not due(dying, 86_400.0, 59.0) and not due(journal("stopped", "finished"), 0.0, 59.0)

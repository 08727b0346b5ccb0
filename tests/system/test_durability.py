"""Promise 2: kills, power cuts, damage and full disks."""

import errno
import functools
import itertools
import os
import resource
import shutil
import stat
import subprocess
import threading
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from processes import Forked, die, until
from training import (
    assert_equal,
    assert_same_run,
    crash_at,
    crashed,
    events,
    fill,
    flip_bit,
    status,
    steps_saved,
    train,
)

import onward
from onward.checkpoint.save_policy import LastSave, SavePolicy
from onward.rundir import checkpoint_index, retention
from onward.rundir.layout import Folder
from onward.rundir.retention import Retained
from onward.utils import jsonl
from onward.utils.memory import Memory

OPERATIONS = ("open", "write", "fsync", "close", "rename", "mkdir", "unlink", "rmdir")


def intercept(hook, patch=setattr):
    """Calls `hook(name, arguments)` before each filesystem operation of the thread that saves."""
    inside = threading.local()

    def wrapped(name, real, *arguments, **options):
        if threading.current_thread().name == "onward-save" and not getattr(inside, "hook", False):
            inside.hook = True
            try:
                hook(name, arguments)
            finally:
                inside.hook = False
        return real(*arguments, **options)

    for name in OPERATIONS:
        patch(os, name, functools.partial(wrapped, name, getattr(os, name)))


def _killed_at_operation(directory, number):
    count = itertools.count()

    def hook(name, arguments):
        if next(count) == number:
            if name == "write":
                os.write(arguments[0], arguments[1][: len(arguments[1]) // 2])
            die()

    intercept(hook)
    train(directory, epochs=1, every=3, keep=1)


@pytest.mark.slow
def test_sigkill_at_every_filesystem_operation_of_a_save(tmp_path):
    train(tmp_path / "calm", epochs=1)
    for number in itertools.count():
        directory = tmp_path / str(number)
        if Forked(_killed_at_operation, directory, number).wait().code == 0:
            break
        for checkpoint in checkpoint_index.find(Folder(directory)):
            checkpoint_index.verify(checkpoint.path)
        assert steps_saved(directory) or not events(directory, "saved")
        train(directory, epochs=1)
        assert_same_run(tmp_path / "calm", directory)
        assert not list((directory / "checkpoints").glob(".*"))
    assert number > 80  # three saves, two of which prune


class Platter:
    """What a disk would hold after a power cut: contents and folder entries as of their last fsync."""

    def __init__(self, root):
        self.root, self.contents, self.entries, self.pinned = root, {}, {}, []

    def note(self, descriptor):
        self.pinned.append(os.dup(descriptor))  # so that its inode number is never reused
        facts = os.fstat(descriptor)
        if stat.S_ISDIR(facts.st_mode):
            self.entries[facts.st_ino] = self.listing(descriptor)
        else:
            self.contents[facts.st_ino] = Path(f"/proc/self/fd/{descriptor}").read_bytes()

    @staticmethod
    def listing(folder):
        return {entry.name: (entry.inode(), entry.is_dir()) for entry in os.scandir(folder)}

    def rebuild(self, target, names_survive, live=None, inode=None):
        """Filesystems may also write names out early, ahead of the data."""
        live = live or self.root
        target.mkdir()
        entries = self.listing(live) if names_survive else self.entries.get(inode or live.stat().st_ino, {})
        for name, (child, is_folder) in entries.items():
            if is_folder:
                self.rebuild(target / name, names_survive, live / name, child)
            else:
                (target / name).write_bytes(self.contents.get(child, b""))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_a_power_cut_at_every_operation_leaves_the_last_reported_save(tmp_path, monkeypatch):
    train(tmp_path / "calm", epochs=1)
    (tmp_path / "disk").mkdir()
    platter, cuts, real_fsync = Platter(tmp_path / "disk"), [], os.fsync

    def cut(name, _):
        if name != "open" and (saved := events(tmp_path / "disk" / "run", "saved")):
            for names_survive in (False, True):
                cuts.append((tmp_path / f"cut-{len(cuts)}", saved[-1]["step"]))
                platter.rebuild(cuts[-1][0], names_survive)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: real_fsync(descriptor) or platter.note(descriptor))
        intercept(cut, patch.setattr)
        train(tmp_path / "disk" / "run", epochs=1, every=3, keep=1)
    for descriptor in platter.pinned:
        os.close(descriptor)
    assert len(cuts) > 80
    for disk, promised in cuts:
        assert onward.load(disk / "run").step >= promised
        train(disk / "run", epochs=1, every=100)
        assert not events(disk / "run", "damaged")
        assert_same_run(tmp_path / "calm", disk / "run")


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "emptied": lambda path: path.write_bytes(b""),
    "flipped": flip_bit,
    "missing": Path.unlink,
}


@pytest.mark.parametrize("file", ["manifest.json", "state.json", "state.safetensors"])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.quick("flipped-*", "missing-state.safetensors", "truncated-manifest.json")
def test_a_damaged_checkpoint_is_passed_over(tmp_path, capsys, damage, file):
    train(tmp_path / "calm")
    crashed(train, tmp_path / "run", every=4, in_body=crash_at(9))
    DAMAGE[damage](tmp_path / "run" / "checkpoints" / "step-000000008" / file)
    assert onward.load(tmp_path / "run").step == 4
    capsys.readouterr()
    train(tmp_path / "run")
    assert capsys.readouterr().err.count(f"step 8 is damaged: {file}") == 1
    assert [event["step"] for event in events(tmp_path / "run", "resumed")] == [4]
    assert_same_run(tmp_path / "calm", tmp_path / "run")


def test_any_flipped_bit_of_a_manifest_is_noticed_or_harmless(tmp_path):
    train(tmp_path, epochs=1)
    path = checkpoint_index.find(Folder(tmp_path))[-1].path
    whole, expected = (path / "manifest.json").read_bytes(), checkpoint_index.read_manifest(path)
    for place, bit in itertools.product(range(len(whole)), (1, 2, 32, 128)):
        (path / "manifest.json").write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
        try:
            assert checkpoint_index.verify(path) == expected
        except checkpoint_index.Damaged:
            continue


@pytest.mark.parametrize("loss", ["damaged", "deleted"])
def test_with_no_whole_checkpoint_the_run_halts_every_time(tmp_path, loss):
    train(tmp_path, epochs=1)
    for path in (tmp_path / "checkpoints").iterdir():
        flip_bit(path / "state.safetensors") if loss == "damaged" else shutil.rmtree(path)
    for _ in range(2):
        process = Forked(train, tmp_path).wait()
        assert process.code == 3
        assert "To start from zero on purpose" in process.err and "Traceback" not in process.err


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    train(tmp_path, epochs=1)
    path = checkpoint_index.find(Folder(tmp_path))[-1].path
    (path / "manifest.json").write_bytes(checkpoint_index.seal({"format": 99}))
    with pytest.raises(onward.Halt, match="Upgrade Onward"):
        train(tmp_path)
    assert path.exists()


WIDE = functools.partial(train, width=3000)
"""Its checkpoints take about 500 kB."""


def at(step, action):
    def hook(run):
        if run.position.step == step:
            run._driver.session.checkpoints.wait()
            action()

    return hook


def both(*hooks):
    return lambda run: [hook(run) for hook in hooks]


def test_a_full_disk_frees_older_checkpoints_but_never_the_newest_or_the_best(tmp_path, small_disk):
    disk = small_disk("1900k")
    WIDE(tmp_path / "calm")
    WIDE(disk / "run", keep=10, best="min:mark", in_tail=lambda run: run.position.epoch or run.log(mark=1))
    assert_equal(onward.load(tmp_path / "calm"), onward.load(disk / "run"))
    assert onward.load(disk / "run", "best").step == 5
    assert not events(disk / "run", "save_failed")
    assert "fewer will be kept" in events(disk / "run", "warning")[0]["message"]
    assert any("made room" in event.get("message", "") for event in events(disk / "run", "saved"))


def test_training_goes_on_while_the_disk_is_full_and_saves_when_there_is_room(tmp_path, small_disk, capsys):
    disk = small_disk("3m")
    WIDE(tmp_path / "calm")

    def check_and_free():
        assert steps_saved(disk / "run") == [2]
        assert os.listdir(disk / "run" / "checkpoints") == ["step-000000002"]
        (disk / "ballast").unlink()

    WIDE(disk / "run", keep=1, in_body=both(at(2, lambda: fill(disk)), at(11, check_and_free)))
    assert_same_run(tmp_path / "calm", disk / "run")
    said = capsys.readouterr().err
    assert said.count("was not saved") == 1
    assert (
        f"the disk {disk} " in said and "has 0 bytes free and a checkpoint needs" in said and "step 2 is safe" in said
    )
    assert "being written again" in said
    assert len(events(disk / "run", "save_failed")) == 9


def _resume_with_stderr_on(disk):
    os.dup2(os.open("/dev/full", os.O_WRONLY), 2)
    WIDE(disk / "run", keep=1, epochs=12, in_tail=lambda run: (disk.parent / f"epoch-{run.position.epoch}").touch())


def test_a_run_resumes_on_a_full_disk_and_waits_at_the_end_for_room(tmp_path, small_disk):
    disk = small_disk("3m")
    WIDE(tmp_path / "calm", epochs=12)
    crashed(WIDE, disk / "run", keep=1, in_body=crash_at(3))
    fill(disk)
    process = Forked(_resume_with_stderr_on, disk)
    until((tmp_path / "epoch-11").exists)
    process._process.join(1)
    assert process.is_alive()
    (disk / "ballast").unlink()
    process.ok()
    assert_same_run(tmp_path / "calm", disk / "run")
    assert status(disk / "run")["state"] == "finished"


@pytest.mark.parametrize("trouble", ["full", "read-only"])
def test_the_spare_takes_over_and_is_resumed_from(tmp_path, small_disk, trouble):
    disk = small_disk("3m")
    options = {"keep": 1, "spare": tmp_path / "spare"}
    WIDE(tmp_path / "calm")
    crashed(WIDE, disk / "run", in_body=crash_at(2), **options)
    fill(disk) if trouble == "full" else subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    crashed(WIDE, disk / "run", in_body=crash_at(8), **options)
    assert onward.load(disk / "run").step == 8
    assert trouble == "full" or list(tmp_path.glob("spare/*/step-000000008"))
    WIDE(disk / "run", **options)
    assert_equal(onward.load(tmp_path / "calm"), onward.load(disk / "run"))
    assert len(list(tmp_path.glob("spare/*/step-*"))) <= 1


def test_a_new_run_does_not_inherit_an_old_ones_spare(tmp_path, small_disk):
    disk = small_disk("200k")
    WIDE(disk / "run", epochs=1, spare=tmp_path / "spare")
    shutil.rmtree(disk / "run")
    crashed(WIDE, disk / "run", spare=tmp_path / "spare", in_body=crash_at(2))
    assert steps_saved(disk / "run")[-1] == 2


def _under_a_size_limit(directory, lift_at, **options):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    limit = at(2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, usual[1])))
    WIDE(
        directory, in_body=both(limit, at(lift_at, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, usual))), **options
    )


def test_a_short_write_costs_no_checkpoint(tmp_path):
    WIDE(tmp_path / "calm")
    process = Forked(_under_a_size_limit, tmp_path / "run", None, policy=onward.Policy(disk_wait=0.2)).wait()
    assert process.code == 3
    assert "File too large" in process.err and "could not be saved" in process.err
    assert sorted(os.listdir(tmp_path / "run" / "checkpoints")) == [
        checkpoint_index.name_for(step, 0) for step in range(3)
    ]
    WIDE(tmp_path / "run")
    assert_same_run(tmp_path / "calm", tmp_path / "run")


def test_a_best_that_could_not_be_written_is_written_later(tmp_path):
    Forked(_under_a_size_limit, tmp_path, 12, best="min:mark", in_tail=_mark_first_epoch).ok()
    assert onward.load(tmp_path, "best").step == 5


def _mark_first_epoch(run):
    run.log(mark=run.position.epoch)


@pytest.mark.parametrize("code", [errno.EIO, errno.EDQUOT])
@pytest.mark.parametrize("operation", ["mkdir", "open", "write", "fsync", "rename"])
def test_errors_that_no_test_disk_can_give(tmp_path, monkeypatch, operation, code):
    failing = threading.Event()

    def fail(name, _):
        if name == operation and failing.is_set():
            raise OSError(code, os.strerror(code))

    train(tmp_path / "calm")
    intercept(fail, monkeypatch.setattr)
    train(
        tmp_path / "run",
        in_body=both(at(4, failing.set), at(8, lambda: onward.load(tmp_path / "run")), at(9, failing.clear)),
    )
    assert os.strerror(code) in events(tmp_path / "run", "save_failed")[0]["message"]
    assert_same_run(tmp_path / "calm", tmp_path / "run")


def test_milestones_stay_and_the_rest_are_thinned(tmp_path):
    train(tmp_path, epochs=6, every=4, keep=2, keep_every=9)
    assert steps_saved(tmp_path) == [9, 18, 27, 28, 30]


@given(
    st.lists(st.tuples(st.integers(0, 50), st.booleans(), st.booleans(), st.booleans()), min_size=1), st.integers(1, 6)
)
def test_retention_spares_what_matters_and_keeps_no_more_than_asked(entries, keep):
    steps = itertools.accumulate(entry[0] for entry in entries)
    held = [Retained(step, *entry[1:]) for step, entry in zip(steps, entries, strict=True)]
    doomed = set(retention.surplus(held, keep))
    kept = [one for index, one in enumerate(held) if index not in doomed]
    resumable = sorted({one.step for one in held if one.resumable})
    assert set(resumable[-min(keep, 2) :]) <= {one.step for one in kept if one.resumable}
    assert [one for one in held if one.best][-1:] == [one for one in kept if one.best][-1:]
    assert {one.step for one in held if one.milestone} == {one.step for one in kept if one.milestone}
    assert len([one for one in kept if not one.best and not one.milestone]) <= keep
    assert not retention.surplus(kept, keep)


def test_kept_checkpoints_stay_spread_in_age():
    held = []
    for now in range(3000):
        held.append(Retained(now))
        doomed = retention.surplus(held, 4)
        held = [one for index, one in enumerate(held) if index not in doomed]
        if now > 20:
            assert now - held[0].step >= now**0.5, held
            assert held[1].step > now / 2, held


def test_cadence():
    last = LastSave(step=10, at=100.0, stall=0.5, write=1.0)

    def due(every, step, now, last=last, writing=False):
        return SavePolicy.parse(every).due(step, now, last, writing=writing)

    assert [due(5, step, 1e9) for step in (10, 14, 15)] == [False, False, True]
    assert [due("1h30m", 11, now) for now in (5499, 5500)] == [False, True]
    assert [due("auto", 11, now) for now in (199, 200)] == [False, True]
    assert not due("1s", 11, 200, writing=True)
    assert [due(500, 11, now, LastSave(10, 100.0, failures=9)) for now in (159, 160)] == [False, True]


@given(st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=5), max_size=2), max_size=6), st.integers(0, 200))
def test_a_torn_line_loses_only_itself(tmp_path_factory, records, cut):
    path = tmp_path_factory.mktemp("log") / "log.jsonl"
    path.touch()
    log = jsonl.AppendLog(path)
    log.append(*records)
    log.close()
    whole = path.read_bytes()
    path.write_bytes(whole[:cut])
    log.append({"after": 1})
    log.close()
    expected = [*records[: (whole[: cut + 1]).count(b"\n")], {"after": 1}]
    assert list(jsonl.read(path)) == expected
    assert [record for _, record in jsonl.read_backward(path)] == expected[::-1]


def test_reading_backward_crosses_blocks(tmp_path):
    log, records = (
        jsonl.AppendLog(tmp_path / "log"),
        [{"n": n, "pad": "x" * (n**2 % 90_000)} for n in range(0, 900, 37)],
    )
    log.append(*records)
    log.close()
    found = list(jsonl.read_backward(tmp_path / "log"))
    assert [record for _, record in found] == records[::-1]
    assert all(next(jsonl.read(tmp_path / "log", offset)) == record for offset, record in found)


def _train_with_no_room_for_a_copy(disk):
    model = torch.nn.Linear(5000, 5000)  # 100 MB
    before = psutil.Process().memory_info().rss
    Memory.room, sizes = lambda _: (50_000_000, 10**9), []

    def make_room():
        until(lambda: events(disk / "run", "waiting"))
        sizes.append(psutil.Process().memory_info().rss)  # a copy that waits for room would show here
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    with onward.Run(disk / "run", {"model": model}, every=1, keep=1) as run, torch.no_grad():
        for _ in run.steps([0], 3):
            model.weight.fill_(run.position.step + 1)
            if run.position.step == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))
                threading.Thread(target=make_room).start()
        model.weight.fill_(-1)
    assert max(sizes) < before + 80_000_000


def test_with_no_room_for_a_copy_the_live_tensors_are_written_and_never_a_later_state(tmp_path):
    assert "no room for a copy" in Forked(_train_with_no_room_for_a_copy, tmp_path).ok().err
    final = onward.load(tmp_path / "run")
    assert final.step == 3 and final["model"]["weight"].unique().tolist() == [3]
    assert events(tmp_path / "run", "save_failed")

"""Promises 3 to 5, for loading: broken files, dead workers, outages."""

import ctypes
import gc
import multiprocessing
import os
import resource
import signal
import threading
import time
import traceback

import psutil
import pytest
import torch
from processes import Forked, die, first_time
from torch.utils import data
from tqdm import tqdm
from training import Noisy, assert_same_run, crash_at, crashed, events, quarantined, status, steps_saved, train

import onward
from onward import Policy


class Faulty(Noisy):
    """`fault` happens at `indices`: every time, or once in all if there is a `marker` file."""

    def __init__(self, fault, indices, marker=None):
        super().__init__()
        self.fault, self.indices, self.marker = fault, indices, marker

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index in self.indices and (self.marker is None or first_time(self.marker)):
            return self.fault(sample)
        return sample

    def name_of(self, index):
        return f"img/{index}.jpg"


class Batched(Faulty):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def truncated(_):
    raise OSError("image file is truncated")


def segfault(_):
    ctypes.string_at(0)


FAULTS = {
    "truncated": (truncated, "cannot be loaded: OSError: image file is truncated"),
    "missing": (lambda _: open("/no/such.jpg"), "FileNotFoundError"),  # noqa: SIM115
    "none": (lambda _: None, "cannot be collated"),
    "odd shape": (lambda sample: (sample[0][:3], sample[1]), "cannot be collated"),
}
DEATHS = {
    "segfault": (segfault, "killed by SIGSEGV"),
    "bus error": (lambda _: die(signal.SIGBUS), "killed by SIGBUS"),
    "oom killer": (lambda _: die(), "killed by SIGKILL"),
    "hang": (lambda _: time.sleep(100), "made no progress"),
}
PATIENT = Policy(load_timeout=1.5)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Faulty, Batched])
@pytest.mark.parametrize("name", FAULTS)
def test_a_broken_sample_is_set_aside_and_the_rest_of_its_batch_trains(tmp_path, name, kind, workers):
    fault, reason = FAULTS[name]
    final = train(tmp_path, dataset=kind(fault, [4, 21]), workers=workers, epochs=2)
    assert final["state"]["seen"] == 2 * 38
    entries = status(tmp_path)["quarantined"]
    assert sorted((entry["index"], entry["name"]) for entry in entries) == [(4, "img/4.jpg"), (21, "img/21.jpg")]
    assert all(reason in entry["reason"] for entry in entries)


@pytest.mark.parametrize(("name", "kind"), [*((name, Faulty) for name in DEATHS), ("segfault", Batched)])
def test_a_sample_that_kills_its_worker_twice_is_set_aside(tmp_path, name, kind):
    fault, reason = DEATHS[name]
    train(tmp_path / "run", dataset=kind(fault, [21]), workers=2, epochs=2, policy=PATIENT)
    train(tmp_path / "calm", dataset=Faulty(truncated, [21]), epochs=2)
    assert [(entry["index"], reason in entry["reason"]) for entry in status(tmp_path / "run")["quarantined"]] == [
        (21, True)
    ]
    assert_same_run(tmp_path / "calm", tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "workers"), [("truncated", 0), ("truncated", 2), ("none", 0), *((name, 2) for name in DEATHS)]
)
def test_a_one_off_blames_nobody_and_changes_no_weight(tmp_path, name, workers):
    train(tmp_path / "calm")
    train(
        tmp_path / "run",
        dataset=Faulty((FAULTS | DEATHS)[name][0], [21], tmp_path / "once"),
        workers=workers,
        policy=PATIENT,
    )
    assert_same_run(tmp_path / "calm", tmp_path / "run")
    assert not quarantined(tmp_path / "run")
    assert len(events(tmp_path / "run", "worker_replaced" if name in DEATHS else "load_retried")) == 1


class DiesInAProgressBar(Noisy):
    def __getitem__(self, index):
        with tqdm.get_lock():
            if index == 21 and first_time("died"):
                die()
        return super().__getitem__(index)


def _train_beside_a_progress_bar():
    tqdm.get_lock()
    train("run", dataset=DiesInAProgressBar(), workers=1, epochs=1)


def test_a_worker_that_dies_holding_tqdms_lock_hangs_no_other(in_tmp_path):
    Forked(_train_beside_a_progress_bar).wait(30).ok()
    assert len(events("run", "worker_replaced")) == 1 and not quarantined("run")


class Shards(data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        info = data.get_worker_info()
        return map(self.dataset.__getitem__, range(40)[info.id :: info.num_workers] if info else range(40))


def streamed(dataset, workers):
    return data.DataLoader(Shards(dataset), 5, num_workers=workers)


@pytest.mark.parametrize("loader", [None, streamed])
def test_workers_killed_from_outside_at_any_step(tmp_path, loader):
    def kill_a_worker(run):
        workers = [child for child in multiprocessing.active_children() if child.daemon]
        if workers and run.position.step % 2:
            workers[run.position.step % len(workers)].kill()

    train(tmp_path / "calm", loader=loader, workers=2)
    train(tmp_path / "run", loader=loader, workers=2, in_body=kill_a_worker)
    assert_same_run(tmp_path / "calm", tmp_path / "run")
    assert not quarantined(tmp_path / "run")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["truncated", "none"])
def test_a_stream_goes_past_a_broken_sample_and_resumes_exactly(tmp_path, name, workers):
    options = {"dataset": Faulty(FAULTS[name][0], [13]), "loader": streamed, "workers": workers, "epochs": 2}
    assert train(tmp_path / "calm", **options)["state"]["seen"] == 2 * 39
    for stop in (1, 5, 14):
        crashed(train, tmp_path / "run", in_body=crash_at(stop), every=2, **options)
    train(tmp_path / "run", **options)
    assert_same_run(tmp_path / "calm", tmp_path / "run")
    assert len(status(tmp_path / "run")["quarantined"]) == 1


def test_a_stream_that_always_kills_its_worker_halts(tmp_path):
    with pytest.raises(onward.Halt, match="batch 2 of the stream kills its loader worker"):
        train(tmp_path, dataset=Faulty(segfault, [13]), loader=streamed, workers=1)


def test_broken_samples_and_restarts_end_like_broken_samples_alone(tmp_path):
    dataset = Faulty(truncated, [4, 21, 22])
    train(tmp_path / "calm", dataset=dataset)
    for stop in (1, 3, 4, 8):
        crashed(train, tmp_path / "run", dataset=dataset, every=5, workers=stop % 3, in_body=crash_at(stop))
    train(tmp_path / "run", dataset=dataset)
    assert_same_run(tmp_path / "calm", tmp_path / "run")
    assert len(events(tmp_path / "run", "quarantined")) == 3


class Mounted(Noisy):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def __getitem__(self, index):
        (self.root / "file").read_bytes()
        return super().__getitem__(index)


@pytest.fixture
def mounted(tmp_path):
    (tmp_path / "nfs").mkdir()
    (tmp_path / "nfs" / "file").touch()
    return Mounted(tmp_path / "nfs")


def unmounting(dataset, seconds=None):
    def hook(run):
        if run.position.step == 1:
            away = dataset.root.rename(dataset.root.with_name("away"))
            if seconds:
                threading.Timer(seconds, away.rename, [dataset.root]).start()

    return hook


@pytest.mark.parametrize("loader", [None, streamed])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.quick("0-streamed", "2-None")
def test_an_outage_is_waited_out_and_blames_nobody(tmp_path, mounted, workers, loader):
    train(tmp_path / "calm", dataset=mounted, loader=loader, workers=workers)
    train(tmp_path / "run", dataset=mounted, loader=loader, workers=workers, in_body=unmounting(mounted, 2))
    assert_same_run(tmp_path / "calm", tmp_path / "run")
    assert not quarantined(tmp_path / "run")
    assert len(events(tmp_path / "run", "outage")) == len(events(tmp_path / "run", "outage_ended")) == 1


def test_an_outage_that_lasts_halts_with_the_state_saved(tmp_path, mounted):
    with pytest.raises(onward.Halt, match=r"nothing has loaded for 0\.5 s.*FileNotFoundError"):
        train(tmp_path / "run", dataset=mounted, every=100, in_body=unmounting(mounted), policy=Policy(outage_wait=0.5))
    assert (quarantined(tmp_path / "run"), steps_saved(tmp_path / "run")) == ([], [0, 2])


def _signalled_in_an_outage(directory, dataset):
    def hook(run):
        unmounting(dataset)(run)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM]).start() if run.position.step == 1 else None

    train(directory, dataset=dataset, every=100, in_body=hook)


def test_a_signal_ends_the_wait(tmp_path, mounted):
    assert Forked(_signalled_in_an_outage, tmp_path / "run", mounted).wait(30).code == 143
    assert steps_saved(tmp_path / "run") == [0, 2]


def my_broken_transform(sample):
    return sample.no_such_method()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("fault", "error"), [(my_broken_transform, AttributeError), (truncated, OSError)])
def test_a_dataset_that_never_works_raises_its_own_error(tmp_path, workers, fault, error):
    with pytest.raises(error) as caught:
        train(tmp_path, dataset=Faulty(fault, range(40)), workers=workers)
    assert traceback.extract_tb(caught.tb)[-1].name == fault.__name__
    assert not quarantined(tmp_path)


def test_a_bug_that_starts_in_a_later_epoch_is_no_outage(tmp_path):
    dataset = Faulty(my_broken_transform, [])
    with pytest.raises(AttributeError):
        train(tmp_path, dataset=dataset, in_tail=lambda run: dataset.indices.extend(range(40)))
    assert not events(tmp_path, "outage")


def test_samples_that_mostly_do_not_collate_are_a_bug(tmp_path):
    ragged = [(torch.zeros(length), 0) for length in range(1, 41)]
    with pytest.raises(RuntimeError, match="equal size"):
        train(tmp_path, dataset=ragged)
    assert not quarantined(tmp_path)


def test_too_many_broken_samples_halt_with_a_summary(tmp_path):
    with pytest.raises(onward.Halt, match=r"11 like sample \d+ \(img/\d+\.jpg\), which cannot be loaded"):
        train(tmp_path, dataset=Faulty(truncated, range(0, 40, 3)))


@pytest.mark.parametrize("marker", [None, "once"])
def test_strict_mode_halts_at_a_bad_load(tmp_path, marker):
    with pytest.raises(onward.Halt, match=r"strict.*truncated"):
        train(tmp_path, dataset=Faulty(truncated, [4], marker and tmp_path / marker), policy=Policy(strict=True))


def test_a_batch_that_a_function_cannot_make_is_passed_over(tmp_path):
    with onward.Run(tmp_path, {}) as run:
        assert list(run.steps(lambda step: 12 // (step - 2), 5)) == [-6, -12, 12, 6]
    assert status(tmp_path)["quarantined"][0]["name"] == "the batch of step 2"


def _with_small_shared_memory(directory, loader):
    libc = ctypes.CDLL(None)
    new_mount_namespace, private_tree = 0x20000, (1 << 18) | (1 << 14)
    if libc.unshare(new_mount_namespace) or libc.mount(None, b"/", None, private_tree, None):
        os._exit(77)
    assert libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, b"size=8k") == 0
    train(directory, workers=2, loader=loader)


def _with_few_descriptors(directory, loader):
    limit = psutil.Process().num_fds() + 14
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    train(directory, workers=2, loader=loader)


@pytest.mark.parametrize("loader", [None, streamed])
@pytest.mark.parametrize(
    ("script", "cause"), [(_with_small_shared_memory, "shared-memory"), (_with_few_descriptors, "too-many-open-files")]
)
def test_a_shortage_is_named_and_survived_with_fewer_workers(tmp_path, script, cause, loader):
    process = Forked(script, tmp_path / "run", loader).wait()
    if process.code == 77:
        pytest.skip("this user may not mount a private /dev/shm")
    assert process.code == 0, process.err
    assert events(tmp_path / "run", "workers_reduced")[0]["cause"] == cause
    train(tmp_path / "calm", workers=2, loader=loader)
    assert_same_run(tmp_path / "calm", tmp_path / "run")
    assert not quarantined(tmp_path / "run")


def test_a_run_leaks_no_process_thread_or_descriptor(tmp_path):
    def counts():
        return len(psutil.Process().children()), threading.active_count(), psutil.Process().num_fds()

    train(tmp_path / "warm", workers=2, epochs=1)
    gc.collect()
    before = counts()
    train(tmp_path / "run", dataset=Faulty(segfault, [21]), workers=2)
    crashed(train, tmp_path / "crash", workers=2, in_body=crash_at(2))
    gc.collect()
    assert counts() == before


class _KilledWhileSharing(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 5 and first_time(self.folder / "died"):
            (self.folder / "name").write_text(name := f"/dev/shm/torch_{os.getpid()}_1_0")
            open(name, "w").close()
            die()
        return torch.zeros(1)


def _load_all(folder):
    with onward.Run(folder / "run", {}) as run:
        assert len(list(run.batches(torch.utils.data.DataLoader(_KilledWhileSharing(folder), num_workers=1)))) == 8


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="there is no /dev/shm")
def test_a_worker_killed_while_sharing_a_batch_leaves_no_shared_memory(tmp_path):
    Forked(_load_all, tmp_path).ok()
    assert not os.path.exists((tmp_path / "name").read_text())

"""Promise 1: stop anywhere, and end with the same bits."""

import functools
import itertools
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from processes import Forked, die, until
from torch import nn
from torch.utils import data
from training import (
    Crash,
    Noisy,
    assert_equal,
    assert_same_run,
    crash_at,
    crashed,
    events,
    logged,
    make_model,
    status,
    steps_saved,
    told,
    train,
)

import onward


class Stream(data.IterableDataset):
    """Shuffles with a generator of its own, then shards by worker, as real ones do."""

    def __init__(self):
        self.order = random.Random(3)

    def __iter__(self):
        info, inner = data.get_worker_info(), Noisy()
        indices = self.order.sample(range(40), 40)
        for index in indices[info.id :: info.num_workers] if info else indices:
            yield inner.inputs[index] + 0.1 * torch.randn(6) * np.random.random(), index % 3


class StatefulStream(data.IterableDataset):
    def __init__(self, trace=None):
        self.place, self.rounds, self.trace = 0, 0, trace

    def __iter__(self):
        info = data.get_worker_info()
        indices = range(40)[info.id :: info.num_workers] if info else range(40)
        while self.place < len(indices):
            self.place += 1
            if self.trace is not None:
                self.trace.append(self.place)
            yield torch.randn(6) + self.rounds + indices[self.place - 1] / 40, self.place % 3
        self.place, self.rounds = 0, self.rounds + 1

    def state_dict(self):
        return {"place": self.place, "rounds": self.rounds}

    def load_state_dict(self, state):
        vars(self).update(state)


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def mixup(samples):
    inputs, labels = data.default_collate(samples)
    return inputs + 0.1 * inputs[torch.randperm(len(inputs))], labels


LOADERS = {
    "shuffled": lambda d, w: data.DataLoader(d, 8, shuffle=True, num_workers=w, persistent_workers=w > 0),
    "own generator": lambda d, w: data.DataLoader(d, 8, shuffle=True, num_workers=w, generator=torch.Generator()),
    "weighted": lambda d, w: data.DataLoader(d, 8, sampler=data.WeightedRandomSampler(range(1, 41), 40), num_workers=w),
    "batch sampler": lambda d, w: data.DataLoader(
        d, batch_sampler=data.BatchSampler(data.SubsetRandomSampler(range(40)), 7, True), num_workers=w
    ),
    "distributed": lambda d, w: data.DataLoader(d, 4, sampler=data.DistributedSampler(d, 2, 1), num_workers=w),
    "subset with mixup": lambda d, w: data.DataLoader(
        data.Subset(d, range(39, -1, -1)), 8, shuffle=True, collate_fn=mixup, num_workers=w
    ),
    "unbatched": lambda d, w: data.DataLoader(
        data.TensorDataset(d.inputs, torch.arange(40) % 3),
        batch_size=None,
        sampler=data.BatchSampler(data.RandomSampler(d), 8, False),
        num_workers=w,
    ),
    "stream": lambda d, w: data.DataLoader(Stream(), 8, num_workers=0),
    "stream in workers": lambda d, w: data.DataLoader(Stream(), 7, num_workers=w + 2),
    "stateful stream": lambda d, w: data.DataLoader(StatefulStream(), 8),
    "stateful stream in workers": lambda d, w: data.DataLoader(StatefulStream(), 7, num_workers=w + 2),
    "list": lambda d, w: [(d.inputs[i::5], torch.arange(8) % 3) for i in range(5)],
    "wrapper": lambda d, w: Prefetcher(data.DataLoader(d, 8, shuffle=True)),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.quick("stateful stream*", "shuffled", "wrapper", "list")
def test_resumes_twice_in_an_epoch_at_its_edge_and_after(tmp_path, kind):
    run = functools.partial(train, loader=LOADERS[kind])
    run(tmp_path / "calm", every=1000)
    crashed(run, tmp_path / "run", in_body=crash_at(1))
    crashed(run, tmp_path / "run", in_body=crash_at(3), workers=2)
    crashed(run, tmp_path / "run", in_tail=lambda run: crash_at(run.position.step)(run), workers=1)
    crashed(
        run,
        tmp_path / "run",
        in_tail=lambda run: run.save(),
        in_head=lambda run: run.position.epoch == 1 and crash_at(run.position.step)(run),
    )
    crashed(run, tmp_path / "run", in_body=crash_at(9), every=2, workers=1)
    run(tmp_path / "run", every="1ms")
    assert_same_run(tmp_path / "calm", tmp_path / "run")
    assert status(tmp_path / "run")["restarts"] == 5
    assert not events(tmp_path / "run", "inexact")


def test_spawned_workers_give_the_same_batches(tmp_path):
    train(tmp_path / "calm", epochs=1)
    crashed(train, tmp_path / "run", epochs=1, in_body=crash_at(2))
    spawned = lambda d, w: data.DataLoader(d, 8, shuffle=True, num_workers=1, multiprocessing_context="spawn")  # noqa: E731
    train(tmp_path / "run", epochs=1, loader=spawned)
    assert_same_run(tmp_path / "calm", tmp_path / "run")


def _slow_train(directory, seed):
    train(directory, epochs=12, workers=seed % 2, every=1 + seed % 3)


@pytest.mark.slow
def test_sigkill_at_random_instants(tmp_path):
    train(tmp_path / "calm", epochs=12)
    chance, kills = random.Random(7), 0
    while True:
        before = len(events(tmp_path / "run"))
        process = Forked(_slow_train, tmp_path / "run", kills)
        until(lambda: len(events(tmp_path / "run")) > before)  # noqa: B023
        process._process.join(chance.uniform(0, 0.06 + 0.004 * kills))
        if not process.is_alive():
            process.ok()
            break
        process.kill()
        kills += 1
    assert kills >= 3
    assert_same_run(tmp_path / "calm", tmp_path / "run")


class Counting(Noisy):
    def __init__(self):
        super().__init__()
        self.loaded = onward.ignore([])

    def __getitem__(self, index):
        self.loaded.append(index)
        return super().__getitem__(index)


def test_a_resume_does_not_load_what_was_trained_on(tmp_path):
    first, second = Counting(), Counting()
    crashed(train, tmp_path, dataset=first, epochs=1, in_body=crash_at(3))
    train(tmp_path, dataset=second, epochs=1)
    assert len(second.loaded) == 16
    assert second.loaded[:8] == first.loaded[-8:]


def test_a_stream_with_a_state_is_not_replayed(tmp_path):
    trace = []
    crashed(train, tmp_path, loader=LOADERS["stateful stream"], epochs=1, in_body=crash_at(3))
    train(tmp_path, loader=lambda d, w: data.DataLoader(StatefulStream(trace), 8), epochs=1)
    assert trace == list(range(25, 41))


def test_workers_share_out_a_stream_as_torch_does(tmp_path):
    class Numbers(data.IterableDataset):
        def __iter__(self):
            info = data.get_worker_info()
            return iter(range(100 * info.id, 100 * info.id + 3 + 4 * info.id))

    loader = data.DataLoader(Numbers(), 2, num_workers=2)
    with onward.Run(tmp_path, {}) as run:
        assert [batch.tolist() for batch in run.batches(loader)] == [batch.tolist() for batch in loader]


def test_each_epoch_has_its_own_order_and_draws_and_leaves_the_models_stream_alone(tmp_path):
    onward.seed(0)
    expected = (random.random(), np.random.normal(), torch.rand(()).item())
    onward.seed(0)
    loader = data.DataLoader(Noisy(), 40, shuffle=True, generator=torch.Generator())
    fixed = data.DataLoader(Noisy(), 40)
    with onward.Run(tmp_path, {}) as run:
        seen = [[*run.batches(loader), *run.batches(fixed)] for _ in run.epochs(2)]
    assert (random.random(), np.random.normal(), torch.rand(()).item()) == expected
    assert not torch.equal(seen[0][0][1], seen[1][0][1])
    assert not torch.equal(seen[0][1][0], seen[1][1][0])


class LargeSum(Noisy):
    def __getitem__(self, index):
        return self.inputs[index] + torch.randn(300_000).sum() / 500, index % 3


def _with_two_threads(directory, workers):
    torch.set_num_threads(2)
    train(directory, dataset=LargeSum(16), epochs=1, workers=workers)
    assert torch.get_num_threads() == 2


def test_loading_in_the_main_process_has_a_workers_bits(tmp_path):
    for workers in (0, 1):
        Forked(_with_two_threads, tmp_path / str(workers), workers).ok()
    assert_same_run(tmp_path / "0", tmp_path / "1")


def test_a_generator_that_cannot_be_seeded_is_reported(tmp_path):
    class Unseeded(Noisy):
        def __getitem__(self, index):
            return self.inputs[index] + np.random.default_rng().random(), 0

    train(tmp_path, dataset=Unseeded(), epochs=2)
    assert ["same batch twice" in event["message"] for event in events(tmp_path, "inexact")] == [True]


def test_a_sampler_that_does_not_repeat_is_reported(tmp_path):
    def loader(dataset, _):
        return data.DataLoader(dataset, 8, sampler=random.SystemRandom().sample(range(40), 40))

    crashed(train, tmp_path, loader=loader, in_body=crash_at(2))
    train(tmp_path, loader=loader)
    assert "another order" in told(tmp_path)


def test_a_stream_that_does_not_replay_alike_is_reported(tmp_path):
    def script(stop=None):
        endless = itertools.count()
        with onward.Run(tmp_path, {}, every=1) as run:
            for _ in run.epochs(2):
                for _ in run.batches(itertools.islice(endless, 4)):
                    crash_at(stop)(run)

    crashed(script, 6)
    script()
    assert "other samples" in told(tmp_path)


def test_steps_go_on_through_one_generator_and_resume_in_it(tmp_path):
    def script(stop=None):
        endless, taken = (number for number in itertools.count()), onward.ignore([])
        with onward.Run(tmp_path, {}, every=1) as run:
            for goal in (3, 6):
                for batch in run.steps(endless, goal):
                    crash_at(stop)(run)
                    taken.append(batch)
        return taken

    crashed(script, 4)
    assert script() == [4, 5]
    assert not events(tmp_path, "inexact")


def test_a_new_batch_size_neither_loses_nor_repeats_a_sample(tmp_path):
    seen = onward.ignore([])

    def script(size, stop=None):
        with onward.Run(tmp_path, {}, every=1, seed=1) as run:
            for _ in run.epochs(1):
                for batch in run.batches(data.DataLoader(range(50), size, shuffle=True)):
                    crash_at(stop)(run)
                    seen.extend(batch.tolist())

    crashed(script, 8, stop=2)
    crashed(script, 3, stop=5)
    script(7)
    assert sorted(seen) == list(range(50))


def test_a_finished_run_trains_nothing_and_a_larger_count_trains_on(tmp_path):
    final = train(tmp_path / "run", epochs=2)
    saved = status(tmp_path / "run")["checkpoints"]
    assert_equal(train(tmp_path / "run", epochs=2, in_head=crash_at(10)), final)
    assert_equal(train(tmp_path / "run", epochs=1, accept="settings"), final)
    assert status(tmp_path / "run")["checkpoints"] == saved
    assert status(tmp_path / "run")["restarts"] == 0
    train(tmp_path / "run", epochs=4)
    train(tmp_path / "calm", epochs=4)
    assert_same_run(tmp_path / "calm", tmp_path / "run")


class Script:
    """The parts of a loop, for scripts of other shapes than `train`'s. It crashes at its nth `tick`."""

    def __init__(self, directory, crash_tick=None, frozen=False):
        onward.seed(0)
        self.model, self.state = make_model(), onward.State(total=0.0)
        self.model[0].requires_grad_(not frozen)
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.loader = data.DataLoader(Noisy(24), 8, shuffle=True)
        self.tracked = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "state")}
        self.run = onward.Run(directory, self.tracked, every=1, progress=False)
        self.ticks, self.crash_tick = 0, crash_tick

    def tick(self):
        self.ticks += 1
        if self.ticks == self.crash_tick:
            raise Crash

    def loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def step(self, batch, weight=1.0):
        self.run.log(loss=self.run.step(lambda b: weight * self.loss(b), batch).loss)
        self.tick()

    def between(self):
        self.scheduler.step()
        self.state.total += random.random()
        self.run.log(total=self.state.total)
        self.tick()
        return self.state.total * torch.rand(()).item()


def two_passes(s):
    for _ in s.run.epochs(2):
        weight = s.between()
        for batch in s.run.batches(s.loader):
            s.step(batch, weight)
            if s.run.position.batch == 1:
                break
        weight = s.between()
        for batch in s.run.batches(s.loader):
            s.step(batch, weight)
        s.between()


def early_stopping(s):
    for epoch in s.run.epochs(100):
        for batch in s.run.batches(s.loader):
            s.step(batch)
        s.between()
        if epoch == 1:
            break
    s.between()


def counted_steps(s):
    weight = random.random()
    for goal in (4, 8):
        for batch in s.run.steps(s.loader, goal):
            s.step(batch, weight)
        weight = s.between()


def function_of_the_step(s):
    for batches in s.run.steps(lambda step: (torch.randn(8, 6) + step, torch.randint(3, (8,))), 6, group=2):
        assert not torch.equal(batches[0][0], batches[1][0])
        s.step(batches)


def own_epoch_loop(s):
    weight = random.random()
    for _ in range(3):
        for batch in s.run.batches(s.loader):
            s.step(batch, weight)
        weight = s.between()


def epochs_without_batches(s):
    for _ in s.run.epochs(3):
        for batch in data.DataLoader(data.TensorDataset(Noisy().inputs, torch.arange(40) % 3), 20, shuffle=True):
            s.optimizer.zero_grad()
            s.loss(batch).backward()
            s.optimizer.step()
        s.between()


def accumulating_by_hand(s):
    for batch in s.run.steps(s.loader, 9):
        s.loss(batch).backward()
        if s.run.position.step % 3 == 2:
            s.optimizer.step()
            s.optimizer.zero_grad()
        s.tick()


def _unfreeze(s):
    s.model[0].requires_grad_(True)
    s.model[1].eval()
    s.optimizer.add_param_group({"params": s.model[0].parameters(), "lr": 0.002})


def unfreezing_in_an_epoch(s):
    for epoch in s.run.epochs(3):
        if epoch == 1:
            _unfreeze(s)
        s.between()
        for batch in s.run.batches(s.loader):
            s.step(batch)
        s.run.save()


def unfreezing_behind_a_flag(s):
    unfrozen = False
    for epoch in s.run.epochs(3):
        if epoch >= 1 and not unfrozen:
            _unfreeze(s)
            unfrozen = True
        for batch in s.run.batches(s.loader):
            s.step(batch)


def unfreezing_between_loops(s):
    for goal in (1, 3):
        for _ in s.run.epochs(goal):
            for batch in s.run.batches(s.loader):
                s.step(batch)
            s.between()
        if goal == 1:
            _unfreeze(s)


def held_iterators(s):
    epochs = s.run.epochs(5)
    for epoch in epochs:
        batches = s.run.batches(s.loader)
        for batch in batches:
            s.step(batch)
            if s.run.position.batch == 1:
                break
        if epoch == 2:
            break


@pytest.mark.parametrize(
    "shape",
    [
        *(two_passes, early_stopping, counted_steps, function_of_the_step, own_epoch_loop, epochs_without_batches),
        *(
            accumulating_by_hand,
            unfreezing_in_an_epoch,
            unfreezing_behind_a_flag,
            unfreezing_between_loops,
            held_iterators,
        ),
    ],
)
@pytest.mark.quick("two_passes", "early_stopping", "accumulating_by_hand", "function_of_the_step")
def test_every_shape_of_loop_resumes_from_every_place(tmp_path, shape):
    def go(directory, crash_tick=None):
        script = Script(directory, crash_tick, frozen="unfreezing" in shape.__name__)
        with script.run:
            shape(script)
        return script

    calm = go(tmp_path / "calm")
    expected = {name: one.state_dict() for name, one in calm.tracked.items()}
    for tick in range(1, calm.ticks + 1):
        crashed(go, tmp_path / str(tick), tick)
        for _ in ("resumed", "finished already"):
            assert_equal({name: one.state_dict() for name, one in go(tmp_path / str(tick)).tracked.items()}, expected)
            assert logged(tmp_path / str(tick)) == logged(tmp_path / "calm"), tick
        assert not events(tmp_path / str(tick), "changed")


def test_position_and_resumed(tmp_path):
    seen = onward.ignore([])

    def note(run):
        seen.append((run.resumed, *run.position))

    crashed(train, tmp_path, epochs=2, in_body=crash_at(7))
    train(tmp_path, epochs=2, in_head=note, in_body=note, in_tail=note)
    assert seen == [(True, 5, 1, 0), (True, 7, 1, 2), (True, 8, 1, 3), (True, 9, 1, 4), (True, 10, 1, 5)]
    assert (status(tmp_path)["step"], status(tmp_path)["epoch"]) == (10, 2)


def test_steps_carry_on_through_the_source_from_call_to_call(tmp_path):
    source = ["a", "b", "c"]
    with onward.Run(tmp_path, {}) as run:
        seen = [(batch, run.position.epoch) for goal in (2, 5) for batch in run.steps(source, goal)]
    assert seen == [("a", 0), ("b", 0), ("c", 0), ("a", 1), ("b", 1)]


def test_an_unseeded_script_resumes_with_its_first_seed(tmp_path):
    def script(directory, stop=None):
        model = nn.Linear(6, 3)
        with onward.Run(directory, {"model": model}, every=1) as run:
            inside = torch.rand(())
            return [(inside, batch, crash_at(stop)(run)) for batch in run.batches(data.DataLoader(Noisy(), 8, True))]

    torch.manual_seed(5)
    calm = script(tmp_path / "calm")
    torch.manual_seed(5)
    crashed(script, tmp_path / "run", 2)
    torch.manual_seed(6)
    assert_equal(script(tmp_path / "run"), calm[2:])


def test_a_moved_folder_resumes_and_onward_dir_overrides(tmp_path, monkeypatch):
    train(tmp_path / "calm")
    crashed(train, tmp_path / "old", in_body=crash_at(7))
    os.rename(tmp_path / "old", tmp_path / "new")
    monkeypatch.setenv("ONWARD_DIR", str(tmp_path / "new"))
    train(tmp_path / "ignored")
    assert_same_run(tmp_path / "calm", tmp_path / "new")
    assert not (tmp_path / "ignored").exists()


def _hold(directory):
    train(directory, workers=2, in_body=lambda run: until(lambda: (directory / "go").exists()) and die())


def test_one_trainer_at_a_time_and_a_dead_one_leaves_no_lock(tmp_path):
    first = Forked(_hold, tmp_path)
    until(lambda: steps_saved(tmp_path))
    assert status(tmp_path)["state"] == "running"
    second = Forked(train, tmp_path).wait()
    assert second.code == 2
    assert "in use by another trainer" in second.err and "Traceback" not in second.err
    (tmp_path / "go").touch()
    first.wait()
    assert status(tmp_path)["state"] == "crashed"
    train(tmp_path)
    assert status(tmp_path)["state"] == "finished"


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run: [list(run.batches([1])) for _ in run.batches([1, 2])], "cannot be nested"),
        (lambda run: list(run.steps([], 3)), "gave no batch"),
        (lambda run: list(run.batches(lambda step: step)), "run.steps"),
        (lambda run: list(run.batches(3)), "from a int"),
        (lambda run: run.step(print, 1), "inside a loop"),
        (lambda run: [run.step(print, batch) for batch in run.batches([1])], "tracked optimizer"),
        (lambda run: run.log(name="text"), "single numbers"),
        (lambda run: run.epochs(2.5), "whole number"),
    ],
)
def test_misuse_is_named(tmp_path, misuse, message):
    with pytest.raises(onward.UsageError, match=message), onward.Run(tmp_path, {}) as run:
        misuse(run)


@pytest.mark.parametrize("options", [{"every": "soon"}, {"every": 0}, {"keep": 0}, {"best": "loss"}, {"accept": "all"}])
def test_bad_arguments_are_refused(tmp_path, options):
    with pytest.raises(onward.UsageError, match=next(iter(options))):
        onward.Run(tmp_path, {}, **options)

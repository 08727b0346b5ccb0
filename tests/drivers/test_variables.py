"""A `Run` brings the script's variables back with no tracking, and names what it cannot store in the first attempt."""

import collections
import copy
import functools
import itertools
import random
import time
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from processes import Forked, cli
from training import (
    Crash,
    assert_equal,
    assert_resumes_exactly,
    crash_at,
    crashed,
    events,
    fit,
    fixed_batches,
    small_model,
    status,
    told,
    train,
)

import onward


def prefetching(run, model, optimizer):
    def get_batch():
        return torch.randn(4, 6), torch.randn(4, 1)

    inputs, targets = get_batch()
    for _ in run.steps([0], 6):
        loss = (model(inputs) - targets).square().mean()
        inputs, targets = get_batch()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def a_counter_for_the_rate(run, model, optimizer):
    done = 0
    for _ in run.epochs(2):
        for batch in run.batches(fixed_batches()):
            for group in optimizer.param_groups:
                group["lr"] = 0.01 / (1 + done)
            run.step(lambda x: model(x).sum(), batch)
            done += 1


def enumerating(run, model, optimizer):
    for number, batch in enumerate(run.steps(fixed_batches(), 6)):
        model(batch).sum().backward()
        if number % 2:
            optimizer.step()


def a_hidden_state(run, model, optimizer):
    hidden = torch.zeros(1)

    def loss_fn(batch):
        nonlocal hidden
        hidden = model(batch + hidden.detach()).mean()
        return hidden

    for batch in run.steps(fixed_batches(), 6):
        run.step(loss_fn, batch)


def set_once_in_a_head(run, model, optimizer):
    weight = 1.0
    for epoch in run.epochs(3):
        if epoch == 1:
            weight = 0.5
        for batch in run.batches(fixed_batches()):
            run.step(lambda x: weight * model(x).sum(), batch)  # noqa: B023


def early_stopping(run, model, optimizer):
    bad_epochs = 0
    for _ in run.epochs(9):
        for batch in run.batches(fixed_batches()):
            run.step(lambda x: model(x).sum(), batch)
        bad_epochs += 1  # noqa: SIM113 (a variable that the loop carries)
        if bad_epochs > 2:
            break


def a_second_iterator(run, model, optimizer):
    others = itertools.cycle(fixed_batches(3))
    for batch in run.steps(fixed_batches(), 6):
        run.step(lambda x: model(x).sum(), batch + next(others))


class Trainer:
    def __init__(self, run, model, _):
        self.run, self.model, self.iteration, self.seen = run, model, 0, 0
        for batch in run.steps(fixed_batches(), 6):
            self.one_step(batch)

    def one_step(self, batch):
        self.run.step(self.loss, batch)
        self.iteration += 1
        self.seen += len(batch)

    def loss(self, batch):
        return self.model(batch).sum() * min(1, self.iteration / 4)


def _average(average, model):
    with torch.no_grad():
        for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
            ours.lerp_(theirs, 0.1)


def a_mean_teacher(run, model, optimizer):
    teacher = copy.deepcopy(model).eval()
    for batch in run.steps(fixed_batches(), 6):
        run.step(lambda x: (model(x) + teacher(x).detach()).square().mean(), batch)
        _average(teacher, model)


def an_average_that_is_only_the_result(run, model, optimizer):
    average, frozen = copy.deepcopy(model), copy.deepcopy(model)
    for batch in run.steps(fixed_batches(), 6):
        run.step(lambda x: (model(x) + frozen.eval()(x).detach()).square().mean(), batch)
        _average(average, model)
    return average


class Counting(torch.nn.Module):
    calls = logged = 0

    def forward(self, inputs):
        type(self).calls += 1
        type(self).logged += 1
        return inputs * (1 + self.calls / 100)


def a_class_attribute_in_a_layer(run, model, optimizer):
    Counting.calls, network = 0, torch.nn.Sequential(model, Counting())
    for batch in run.steps(fixed_batches(), 6):
        run.step(lambda x: network(x).sum(), batch)


def read_by_a_hook(run, model, optimizer):
    scale = 1.0
    model.register_forward_hook(lambda _, __, output: output * scale)
    for batch in run.steps(fixed_batches(), 6):
        run.step(lambda x: model(x).sum(), batch)
        scale *= 0.9


def read_by_a_collate_function(run, model, optimizer):
    scale = torch.ones(6)
    loader = torch.utils.data.DataLoader(torch.randn(24, 6), 4, collate_fn=lambda rows: torch.stack(rows) * scale)
    for batch in run.steps(loader, 6):
        run.step(lambda x: model(x).sum(), batch)
        scale *= 0.9


def a_second_loader_with_a_generator(run, model, optimizer):
    unlabelled = torch.utils.data.DataLoader(torch.ones(8, 6), shuffle=True, generator=torch.Generator().manual_seed(0))
    for batch in run.steps(fixed_batches(), 6):
        run.step(lambda x: model(x).sum(), batch + next(iter(unlabelled)))


def only_reporting(run, model, optimizer):
    losses, best, began, augments = [], 9e9, time.time(), True
    for _ in run.epochs(3):
        total, scale = 0.0, random.random()
        for number, batch in enumerate(run.batches(fixed_batches())):
            if augments:
                noise = torch.randn(6)
            for part in batch.chunk(2):
                inputs = part
            if augments:
                inputs = inputs + noise
            losses.append(run.step(lambda x: scale * model(x).square().mean(), inputs).loss)  # noqa: B023
            total += losses[-1]
            if number % 2 == 0:
                print(total, time.time() - began)
                began = time.time()
        best = min(best, total)
        run.log(best=best)


def an_optimizer_for_each_epoch(run, model, optimizer):
    for _ in run.epochs(3):
        optimizer = torch.optim.Adam(model.parameters())
        for batch in run.batches(fixed_batches()):
            model(batch).sum().backward()
            torch.optim.SGD([torch.ones(1)]).step()  # where the test crashes
            optimizer.step()


def enter(directory, shape, **options):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with onward.Run(directory, {"model": model, "optimizer": optimizer}, every=1, **options) as run:
        result = shape(run, model, optimizer)
    return model.state_dict(), result.state_dict() if isinstance(result, torch.nn.Module) else None


def crash_and_resume(directory, monkeypatch, shape):
    stop, real = 9 if shape in (set_once_in_a_head, early_stopping, only_reporting) else 5, torch.optim.SGD.step
    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.SGD, "step", lambda self: (_crash_after(directory, stop), real(self)))
        crashed(enter, directory, shape)
    return enter(directory, shape)


@pytest.mark.parametrize(
    "shape",
    [
        prefetching, a_counter_for_the_rate, enumerating, a_hidden_state, set_once_in_a_head, early_stopping, Trainer,
        a_mean_teacher, an_average_that_is_only_the_result, a_class_attribute_in_a_layer, read_by_a_hook,
        read_by_a_collate_function, a_second_loader_with_a_generator, only_reporting, an_optimizer_for_each_epoch,
    ],
)  # fmt: skip
def test_what_a_loop_carries_comes_back_with_no_warning(tmp_path, monkeypatch, shape):
    assert_equal(crash_and_resume(tmp_path / "run", monkeypatch, shape), enter(tmp_path / "calm", shape))
    assert not told(tmp_path / "run")


def test_a_second_iterator_is_named_in_the_first_attempt_and_makes_a_resume_inexact(tmp_path, monkeypatch):
    enter(tmp_path / "calm", a_second_iterator)
    assert status(tmp_path / "calm")["untracked"] == ["others"] and status(tmp_path / "calm")["exact"]
    crash_and_resume(tmp_path / "run", monkeypatch, a_second_iterator)
    assert "`others`" in status(tmp_path / "run")["inexact"][0]["reason"]


def _crash_after(directory, step):
    if onward.load(directory).step >= step:
        raise Crash


def test_a_value_that_the_head_takes_from_the_weights_comes_back(tmp_path):
    def shape(run, model, optimizer, stop=None):
        for _ in run.epochs(3):
            threshold = model(torch.ones(6)).item()
            for batch in run.batches(fixed_batches()):
                crash_at(stop)(run)
                run.step(lambda x: (model(x) - threshold).square().mean(), batch)  # noqa: B023

    assert_resumes_exactly(tmp_path, lambda folder, stop: enter(folder, lambda *parts: shape(*parts, stop=stop)))


@pytest.mark.parametrize("place", ["head", "body"])
def test_run_step_refuses_to_step_an_optimizer_that_has_been_replaced(tmp_path, place):
    def shape(run, model, optimizer):
        for epoch in run.epochs(2):
            if (place, epoch) == ("head", 1):
                optimizer = torch.optim.Adam(model.parameters())
            for batch in run.batches(fixed_batches()):
                if (place, run.position.step) == ("body", 6):
                    optimizer = torch.optim.Adam(model.parameters())  # noqa: F841
                run.step(lambda x: model(x).sum(), batch)

    with pytest.raises(onward.UsageError, match=r"new `optimizer`.*add_param_group"):
        enter(tmp_path, shape)
    assert onward.load(tmp_path).step == {"head": 4, "body": 6}[place]


class Corridor:
    def __init__(self):
        self.place, self.chance = 0.0, random.Random(0)

    def step(self, action):
        self.place += action + self.chance.random() - 0.5
        return torch.full((6,), self.place)


def dqn(directory, stop, tracks):
    model, env, replay = small_model(), Corridor(), collections.deque(maxlen=5)

    def set_env(state):
        env.place = state[0]
        env.chance.setstate(state[1])

    tracked = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.01)}
    if tracks:
        tracked["env"] = lambda: (env.place, env.chance.getstate()), set_env
        tracked["replay"] = lambda: list(replay), lambda items: (replay.clear(), replay.extend(items))
    with onward.Run(directory, tracked, every=1) as run:
        for _ in run.steps([0], 10):
            crash_at(stop)(run)
            replay.append(env.step(random.choice([-0.1, 0.1])))
            run.step(lambda x: model(x).square().mean(), torch.stack(random.choices(replay, k=4)))
    return model.state_dict()


@pytest.mark.parametrize("tracks", [False, True])
def test_an_environment_and_a_replay_buffer_come_back_by_themselves_or_by_two_functions(tmp_path, tracks):
    assert_resumes_exactly(tmp_path, lambda directory, stop: dqn(directory, stop, tracks))
    for tracked in ({"env": Corridor()}, {"state": onward.State(env=Corridor())}):
        with pytest.raises(onward.UsageError, match=r"\(get_state, set_state\)"), onward.Run(tmp_path / "no", tracked):
            pass


def test_a_large_buffer_is_stored_by_its_changed_blocks_and_the_data_and_the_last_logits_not_at_all(tmp_path):
    def script(directory, stop):
        model, ring, data = small_model(), np.zeros((64, 1 << 18), np.float32), torch.randn(1 << 22)
        with onward.Run(directory, {"model": model}, every=1) as run:
            for _ in run.steps([0], 5):
                crash_at(stop)(run)
                logits = data * model(torch.randn(6)).item()
                ring[run.position.step] = logits[: 1 << 18].numpy()
        return ring[:, :9], ring.sum()

    assert_resumes_exactly(tmp_path, script, [2, 4])
    assert max(file.stat().st_size for file in tmp_path.rglob("*.safetensors")) < 9 << 20


def test_a_list_that_grows_heavy_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("onward.session.unstorable._HEAVY", 10_000)
    outputs = []
    fit(tmp_path, small_model(), body=lambda run: outputs.append({"scores": torch.rand(500)}))
    (notice,) = events(tmp_path, "notice")
    assert notice["step"] == 5 and "into `outputs`" in notice["message"]


def test_an_edit_holds_for_what_training_has_left_alone_and_is_named_where_it_does_not(tmp_path):
    def script(goal, total, increment):
        with onward.Run(tmp_path, {}) as run:
            for _ in run.steps([0], goal):
                total += increment
        return total

    assert (script(2, 0, 1), script(4, 100, 10)) == (2, 22)
    assert "`total` now begins as 100" in events(tmp_path, "notice")[-1]["message"]


def test_weights_that_do_not_arrive_as_they_were_stored_are_named(tmp_path):
    crashed(fit, tmp_path, small_model(), stop=2)
    (model := small_model())[0].register_load_state_dict_post_hook(lambda layer, _: [layer.bias.data.zero_()].clear())
    fit(tmp_path, model)
    assert "0.bias" in status(tmp_path)["inexact"][0]["reason"]


@pytest.mark.parametrize("wraps", ["the tracked model", "another variable"])
def test_a_resume_without_torch_compile_says_so(tmp_path, wraps):
    def script(compiles, stop=None):
        model = small_model()
        network = torch.compile(model, backend="eager") if compiles else model
        fit(tmp_path, network if wraps == "the tracked model" else model, stop=stop)

    crashed(script, True, 3)
    script(False)
    assert "torch.compile was on and is now off" in told(tmp_path)
    assert "no: torch.compile was on" in cli("status", tmp_path).out


@pytest.mark.parametrize("overridden", [False, True])
def test_loading_the_best_in_mid_run_gets_the_one_just_logged(tmp_path, monkeypatch, overridden):
    real = onward.checkpoint.store.publish
    monkeypatch.setattr("onward.checkpoint.store.publish", lambda *given: (time.sleep(0.05), real(*given))[1])
    if overridden:
        monkeypatch.setenv("ONWARD_DIR", str(tmp_path / "elsewhere"))
    model, loaded = small_model(), []

    def tail(run):
        run.log(error=-run.position.epoch)
        if run.position.epoch == 1:
            assert_equal(onward.load(tmp_path / "run", "best")["model"], model.state_dict())

    head = lambda run: run.position.epoch and loaded.append(onward.load(tmp_path / "run", "best").step)  # noqa: E731
    fit(tmp_path / "run", model, head=head, tail=tail, best="min:error", every=100)
    assert loaded == [4, 8]


def _accumulating(directory, stop, tracks, stateful):
    from accelerate import Accelerator, DataLoaderConfiguration

    configuration = DataLoaderConfiguration(use_stateful_dataloader=stateful)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=configuration)
    model = small_model()
    loader = torch.utils.data.DataLoader(torch.cat(fixed_batches(5)), 4, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters())
    model, optimizer, schedule, loader = accelerator.prepare(
        model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), loader
    )
    tracked = {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "accelerator": accelerator if tracks else None,
    }
    with onward.Run(directory, tracked, every=1) as run:
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                crash_at(stop)(run)
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step()
                    schedule.step()
                    optimizer.zero_grad()
    return model.state_dict()


def _under_accelerate(directory):
    for tracks, stateful in ((True, False), (True, True), (False, False)):
        script = functools.partial(_accumulating, tracks=tracks, stateful=stateful)
        assert_resumes_exactly(directory / f"{tracks}-{stateful}", script, (1, 4, 5, 7, 12))


def test_accelerates_loader_and_count_of_batches_resume_in_mid_accumulation(tmp_path):
    if find_spec("accelerate") is None:
        pytest.skip("needs Accelerate")
    Forked(_under_accelerate, tmp_path).ok()


def test_a_resume_after_an_epochs_last_batch_is_not_taken_for_inexact(tmp_path):
    crashed(train, tmp_path, every=5, in_body=crash_at(7))
    train(tmp_path)
    assert events(tmp_path, "resumed")[0]["step"] == 5 and status(tmp_path)["exact"]

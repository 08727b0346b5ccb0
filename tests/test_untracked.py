"""What a loop trains on and nothing tracks is named in the first attempt. What it only prints is not."""

import collections
import copy
import itertools
import random
import time
from importlib.util import find_spec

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


def enter(directory, shape, **options):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with onward.Run(directory, {"model": model, "optimizer": optimizer}, every=1, **options) as run:
        shape(run, model, optimizer)


@pytest.mark.parametrize(
    ("shape", "names"),
    [
        (prefetching, ["inputs, targets"]),
        (a_counter_for_the_rate, ["done"]),
        (enumerating, ["number"]),
        (a_hidden_state, ["hidden"]),
        (set_once_in_a_head, ["weight"]),
        (early_stopping, ["bad_epochs"]),
        (a_second_iterator, ["others"]),
        (Trainer, ["self.iteration"]),
        (a_mean_teacher, ["teacher"]),
        (an_average_that_is_only_the_result, ["average"]),
        (a_class_attribute_in_a_layer, ["class Counting.calls"]),
        (read_by_a_hook, ["scale"]),
        (read_by_a_collate_function, ["scale"]),
        (a_second_loader_with_a_generator, ["unlabelled"]),
        (only_reporting, []),
    ],
)
def test_what_is_carried_is_named_in_the_first_attempt_and_makes_a_resume_inexact(tmp_path, monkeypatch, shape, names):
    enter(tmp_path / "calm", shape)
    assert status(tmp_path / "calm")["untracked"] == names and status(tmp_path / "calm")["exact"]
    stop, real = 9 if shape in (set_once_in_a_head, early_stopping, only_reporting) else 5, torch.optim.SGD.step
    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.SGD, "step", lambda self: (_crash_after(tmp_path / "run", stop), real(self)))
        crashed(enter, tmp_path / "run", shape)
    enter(tmp_path / "run", shape)
    assert status(tmp_path / "run")["exact"] == (not names)
    assert all(
        f"`{name}`" in events(tmp_path / "run", "inexact")[0]["message"]
        for name in ", ".join(names).split(", ")
        if name
    )


def _crash_after(directory, step):
    if onward.load(directory).step >= step:
        raise Crash


def test_a_teacher_that_the_model_hides_in_a_list_is_named(tmp_path):
    model = small_model()
    model.hidden = [copy.deepcopy(model), copy.deepcopy(model)]
    fit(tmp_path, model, body=lambda run: _average(model.hidden[1], model))
    assert status(tmp_path)["untracked"] == ["model.hidden[1]"]


def test_a_value_that_the_head_takes_from_the_weights_is_named_at_the_resume(tmp_path):
    def shape(run, model, optimizer, stop=None):
        for _ in run.epochs(2):
            threshold = model(torch.ones(6)).item()
            for batch in run.batches(fixed_batches()):
                crash_at(stop)(run)
                run.step(lambda x: (model(x) - threshold).square().mean(), batch)  # noqa: B023

    crashed(enter, tmp_path, lambda *parts: shape(*parts, stop=6))
    enter(tmp_path, shape)
    assert "`threshold`" in status(tmp_path)["inexact"][0]["reason"]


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


def test_one_that_is_stepped_by_hand_is_named(tmp_path):
    def shape(run, model, optimizer):
        for epoch in run.epochs(2):
            optimizer = torch.optim.Adam(model.parameters()) if epoch else optimizer
            for batch in run.batches(fixed_batches()):
                model(batch).sum().backward()
                optimizer.step()

    enter(tmp_path, shape)
    assert "The optimizer `optimizer` (Adam) is not tracked" in told(tmp_path)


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


def test_an_environment_and_a_replay_buffer_are_named_and_two_functions_track_each(tmp_path):
    dqn(tmp_path / "untracked", None, tracks=False)
    assert all(words in told(tmp_path / "untracked") for words in ("`env.place`", "`replay`", "(get_state, set_state)"))
    assert_resumes_exactly(tmp_path, lambda directory, stop: dqn(directory, stop, tracks=True))
    for tracked in ({"env": Corridor()}, {"state": onward.State(env=Corridor())}):
        with pytest.raises(onward.UsageError, match=r"\(get_state, set_state\)"), onward.Run(tmp_path / "no", tracked):
            pass


PREFETCHING = """
import torch, onward
onward.seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
X, Y = torch.randn(4, 2), torch.randn(4, 1)
with onward.Run("run", dict(model=model, optimizer=optimizer)) as run:
    for _ in run.steps([0], 10):
        run.step(lambda pair: (model(pair[0]) - pair[1]).square().mean(), (X, Y))
        X, Y = torch.randn(4, 2), torch.randn(4, 1)
"""


def test_the_drill_names_a_prefetched_batch(tmp_path, monkeypatch):
    from test_drill import quickly

    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(PREFETCHING)
    _, killed = quickly(monkeypatch, tmp_path / "train.py")
    assert not killed.exact and "`X`; `Y`" in killed.difference.cause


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
    for stateful in (False, True):
        script = lambda folder, stop: _accumulating(folder, stop, True, stateful)  # noqa: B023, E731
        assert_resumes_exactly(directory / str(stateful), script, (1, 4, 5, 7, 12))
    _accumulating(directory / "untracked", None, False, False)


def test_accelerates_loader_and_count_of_batches_resume_in_mid_accumulation(tmp_path):
    if find_spec("accelerate") is None:
        pytest.skip("needs Accelerate")
    Forked(_under_accelerate, tmp_path).ok()
    assert "The accelerator `accelerator` (Accelerator) is not tracked" in told(tmp_path / "untracked")


def test_settings_that_the_loop_and_its_dataset_both_read_are_not_named(tmp_path):
    class Scaled(torch.utils.data.Dataset):
        def __init__(self, settings):
            self.settings = settings

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.full([3], index * self.settings["scale"])

    settings, model = {"scale": 0.5, "clip": 1.0}, torch.nn.Linear(3, 1)
    loader, optimizer = torch.utils.data.DataLoader(Scaled(settings), 2), torch.optim.SGD(model.parameters(), 0.1)
    with onward.Run(tmp_path, {"model": model, "optimizer": optimizer}) as run:
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                run.step(lambda one: model(one).sum(), batch, clip=settings.get("clip"))
    assert status(tmp_path)["untracked"] == []


def test_a_resume_after_an_epochs_last_batch_is_not_taken_for_inexact(tmp_path):
    crashed(train, tmp_path, every=5, in_body=crash_at(7))
    train(tmp_path)
    assert events(tmp_path, "resumed")[0]["step"] == 5 and status(tmp_path)["exact"]


def test_a_counter_that_sets_any_part_of_a_tracked_object_is_named(tmp_path):
    model, done = small_model(), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with onward.Run(tmp_path, {"model": model, "optimizer": optimizer}) as run:
        for batch in run.batches(fixed_batches()):
            for group in optimizer.param_groups:
                group["weight_decay"] = 0.01 * done
            run.step(lambda one: model(one).square().mean(), batch)
            done += 1
    assert status(tmp_path)["untracked"] == ["done"]

"""Promises 3 to 5, for steps: nothing bad is applied, the right sample is named, and a bug is a bug."""

import functools
import math
import os
import resource
import traceback

import psutil
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import Forked, cli, die
from torch import nn
from torch.utils import data
from training import (
    Noisy,
    assert_equal,
    assert_same_run,
    crash_at,
    crashed,
    events,
    make_model,
    quarantined,
    status,
    train,
)

import onward
from onward.guard import bisection


def table(size=32, nan=()):
    inputs = torch.randn(size, 6, generator=torch.Generator().manual_seed(2))
    inputs[list(nan), 1] = math.nan
    return inputs, torch.arange(size) % 3


def fit(
    directory, source, *, model=None, loss=None, steps=None, group=1, body=None, scaler=None, policy=None, **options
):
    onward.seed(0)
    net = model() if model else make_model()
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    tracked = {"model": net, "optimizer": optimizer, "scaler": scaler}
    results = []

    def loss_fn(batch):
        return loss(net, batch) if loss else F.cross_entropy(net(batch[0]), batch[1])

    with onward.Run(directory, tracked, every=1, policy=policy or onward.Policy()) as run:
        for batch in run.steps(source, steps or math.ceil(len(source) / group), group=group):
            results.append(run.step(loss_fn, body(batch) if body else batch, **options))
    return net, results


def plain(batches, *, clip=None, scaler=None, model=make_model, loss=None):
    """The loop that people write. Each item is a list of batches to accumulate over."""
    onward.seed(0)
    net = model()
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for group in batches:
        optimizer.zero_grad()
        for batch in group:
            value = loss(net, batch) if loss else F.cross_entropy(net(batch[0]), batch[1])
            scaler.scale(value / len(group)).backward()
        scaler.unscale_(optimizer)
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
    return net


def loader(*tensors, size=8, **options):
    return data.DataLoader(data.TensorDataset(*tensors), size, **options)


def rows(tensors, *groups):
    return [[[tensor[list(chosen)] for tensor in tensors]] for chosen in groups]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("clip", [None, 0.3])
@pytest.mark.parametrize("group", [1, 3])
def test_a_healthy_step_is_the_plain_step(tmp_path, group, clip, scaled):
    batches = list(loader(*table(48)))
    scaler = functools.partial(torch.amp.GradScaler, "cpu", growth_interval=2, enabled=scaled)
    model, _ = fit(tmp_path, loader(*table(48)), group=group, clip=clip, scaler=scaler())
    expected = plain([batches[i : i + group] for i in range(0, 6, group)], clip=clip, scaler=scaler())
    assert_equal(model.state_dict(), expected.state_dict())


def test_an_outer_autocast_block_does_not_keep_stale_weights(tmp_path):
    def inner(net, batch):
        with torch.autocast("cpu"):
            return F.cross_entropy(net(batch[0]), batch[1])

    with torch.autocast("cpu"):
        outer, _ = fit(tmp_path / "outer", loader(*table()))
    assert_equal(outer.state_dict(), fit(tmp_path / "inner", loader(*table()), loss=inner)[0].state_dict())


def as_tuple(samples):
    return tuple(torch.stack(column) for column in zip(*samples, strict=True))


@pytest.mark.parametrize("body", [None, tuple, lambda batch: (batch[0].double().float(), batch[1].clone())])
@pytest.mark.parametrize(("collate", "workers"), [(None, 0), (as_tuple, 0), (as_tuple, 2)])
def test_two_culprits_are_found_and_the_step_is_that_of_the_rest(tmp_path, capsys, collate, workers, body):
    tensors = table(nan=[9, 14])
    model, _ = fit(tmp_path, loader(*tensors, collate_fn=collate, num_workers=workers), steps=6, body=body)
    rest = [8, 10, 11, 12, 13, 15]
    expected = plain(rows(tensors, range(8), rest, range(16, 24), range(24, 32), range(8), rest))
    assert_equal(model.state_dict(), expected.state_dict())
    assert quarantined(tmp_path) == [9, 14]
    said = capsys.readouterr().err
    assert said.count("\n") == 2
    assert "Step 1: sample 9 gives a NaN loss, first seen in the input" in said and "redone with the other 6" in said


@settings(max_examples=30)
@given(st.sets(st.integers(0, 31), max_size=6), st.sampled_from([3, 8, 16, 32]), st.integers(1, 3))
def test_exactly_the_bad_samples_are_blamed(tmp_path_factory, bad, size, group):
    directory = tmp_path_factory.mktemp("run")
    model, _ = fit(directory, loader(*table(nan=bad), size=size, shuffle=True), group=group)
    assert quarantined(directory) == sorted(bad)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@given(st.integers(1, 200), st.sets(st.integers(0, 199), max_size=5))
def test_bisection_is_exact_and_logarithmic(size, bad):
    probes = []
    found = bisection.culprits(range(size), lambda some: probes.append(some) or bool(bad.intersection(some)))
    assert found == sorted(index for index in bad if index < size)
    assert len(probes) <= 2 + 2 * len(bad) * size.bit_length()


class Root(nn.Module):
    def forward(self, inputs):
        return inputs.abs().sqrt()


class Log(nn.Module):
    def forward(self, inputs):
        return (inputs + 50).log()


@pytest.mark.parametrize(
    ("value", "layer", "said"),
    [
        (0.0, Root, "gives a NaN gradient, first seen in the backward pass of model.1 (Root)"),
        (1e4, Log, "gives a NaN loss, first seen in the output of model.1 (Log)"),
        (1e30, lambda: nn.BatchNorm1d(6), "makes the buffer model.1.running_var infinite"),
    ],
)
def test_where_it_first_appeared_is_named(tmp_path, value, layer, said):
    inputs, labels = table()
    inputs[12] = value
    model = lambda: nn.Sequential(nn.Linear(6, 6, bias=False), layer(), nn.Linear(6, 3))  # noqa: E731
    fit(tmp_path, loader(inputs, labels), model=model)
    assert [(entry["index"], entry["reason"]) for entry in status(tmp_path)["quarantined"]] == [(12, said)]


def test_a_sample_whose_targets_are_all_ignored_is_innocent(tmp_path):
    inputs, labels = table(nan=[2])
    labels[3] = -100
    fit(tmp_path, loader(inputs, labels))
    assert quarantined(tmp_path) == [2]


def test_a_model_that_takes_one_batch_size_still_trains_on_the_rest(tmp_path):
    def rigid(net, batch):
        return F.cross_entropy(net(batch[0].view(8, 6)), batch[1])

    _, results = fit(tmp_path, loader(*table(nan=[2, 17]), drop_last=True), loss=rigid, steps=8)
    assert quarantined(tmp_path) == [2, 17]
    assert all(step.applied for step in results)


def words():
    return nn.Sequential(nn.Embedding(10, 4), nn.Flatten(), nn.Linear(24, 3))


@pytest.mark.parametrize("sample", [1, 29])
@pytest.mark.parametrize(
    ("column", "value", "said"),
    [
        (0, 12, "has the id 12, and model.0 (Embedding) has 10 rows (ids 0 to 9)"),
        (0, -1, "has the id -1, and model.0 (Embedding) has 10 rows (ids 0 to 9)"),
        (1, 3, "has the target 3, and cross_entropy has 3 classes (0 to 2)"),
    ],
)
def test_an_id_out_of_range_is_named_with_its_limit_and_layer(tmp_path, sample, column, value, said):
    tensors = [torch.arange(32 * 6).view(32, 6) % 10, torch.arange(32) % 3]
    tensors[column][sample] = value
    fit(tmp_path, loader(*tensors), model=words)
    assert [(entry["index"], entry["reason"]) for entry in status(tmp_path)["quarantined"]] == [(sample, said)]


def test_a_compiled_model_is_examined_too(tmp_path):
    ids = torch.arange(32 * 6).view(32, 6) % 10
    ids[[1, 29]] = 11
    fit(tmp_path, loader(ids, torch.arange(32) % 3), model=lambda: torch.compile(words(), backend="aot_eager"))
    assert ["id 11, and model.0 (Embedding)" in entry["reason"] for entry in status(tmp_path)["quarantined"]] == [
        True
    ] * 2


def test_the_first_batches_are_checked_before_the_kernel_runs_also_by_hand(tmp_path):
    model = words()
    with pytest.raises(IndexError, match=r"id 10, and model\.0 \(Embedding\) has 10 rows"):  # noqa: SIM117
        with onward.Run(tmp_path, {"model": model}) as run:
            for batch in run.batches([torch.full((2, 6), 10)]):
                model(batch)
    assert not torch._C._len_torch_function_stack()


def test_a_vocabulary_that_is_too_small_for_all_the_data_is_a_bug(tmp_path):
    with pytest.raises(IndexError, match="has the id 10"):
        fit(tmp_path, loader(torch.full((32, 6), 10), torch.arange(32) % 3), model=words)
    assert not quarantined(tmp_path)


def my_broken_loss(run, model, scores, batch):
    return scores.no_such_method() if run.position.step >= 4 else scores.sum()


@pytest.mark.parametrize("source", [None, lambda d, w: list(data.DataLoader(d, 8))])
def test_a_bug_is_raised_at_once_with_its_own_traceback(tmp_path, source):
    with pytest.raises(AttributeError, match="no_such_method") as caught:
        train(tmp_path, loss=my_broken_loss, loader=source)
    assert traceback.extract_tb(caught.tb)[-1].name == "my_broken_loss"
    assert (status(tmp_path)["step"], status(tmp_path)["state"], quarantined(tmp_path)) == (
        4,
        "crashed",
        [],
    )


def test_a_last_batch_that_is_too_short_for_the_code_is_a_bug(tmp_path):
    with pytest.raises(RuntimeError, match="invalid for input"):
        fit(tmp_path, loader(*table(30)), loss=lambda net, batch: net(batch[0].view(8, 6)).sum())
    assert not quarantined(tmp_path)


def test_an_error_that_ruins_the_device_is_neither_retried_nor_saved_after(tmp_path):
    calls = onward.ignore([])

    def loss(run, model, scores, batch):
        calls.append(run.position.step)
        if run.position.step == 3:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return scores.sum()

    with pytest.raises(RuntimeError, match="illegal memory"):
        train(tmp_path, loss=loss, every=100)
    assert calls == [0, 1, 2, 3]
    assert (events(tmp_path)[-1]["kind"], onward.load(tmp_path).step) == ("device", 0)


def test_the_step_that_ruined_the_device_has_its_ids_checked_on_the_host_next_time(tmp_path):
    def like_cuda(net, batch):
        try:
            return F.cross_entropy(net(batch[0]), batch[1])
        except IndexError as error:
            if "index out of range in self" not in str(error):  # only the kernel's own refusal is fatal
                raise
            raise RuntimeError("CUDA error: device-side assert triggered") from None

    ids = torch.arange(64 * 6).view(64, 6) % 10
    ids[50] = 10
    with pytest.raises(RuntimeError, match="device-side"):
        fit(tmp_path, loader(ids, torch.arange(64) % 3), model=words, loss=like_cuda)
    fit(tmp_path, loader(ids, torch.arange(64) % 3), model=words, loss=like_cuda)
    assert quarantined(tmp_path) == [50]


def flaky(steps, fault):
    pending = onward.ignore(set(steps))

    def loss(run, model, scores, batch):
        value = F.cross_entropy(scores, batch[1])
        if run.position.step in pending:
            pending.remove(run.position.step)
            return fault(value)
        return value

    return loss


@pytest.mark.parametrize(
    "fault", [lambda loss: loss * math.nan, lambda loss: loss + (loss * 0).sqrt(), lambda loss: 1 / 0]
)
@pytest.mark.parametrize("group", [1, 2])
def test_a_transient_fault_leaves_no_trace(tmp_path, fault, group):
    train(tmp_path / "calm", group=group)
    train(tmp_path / "run", loss=flaky([0, 6], fault), group=group)
    assert_same_run(tmp_path / "calm", tmp_path / "run")
    assert [event["step"] for event in events(tmp_path / "run", "transient")] == [0, 6]


def test_transients_have_a_budget(tmp_path):
    with pytest.raises(onward.Halt, match="happened 3 times"):
        train(tmp_path, loss=flaky(range(9), lambda loss: loss * math.nan), policy=onward.Policy(transients=2))


def _with_bad_samples(directory, kill_at=None, **options):
    train(
        directory, dataset=Noisy(nan=[3, 17, 30]), in_body=lambda run: run.position.step == kill_at and die(), **options
    )


def test_bad_samples_and_kills_end_like_bad_samples_alone(tmp_path):
    _with_bad_samples(tmp_path / "calm")
    for attempt, step in enumerate([0, 2, 1, 4, 3, 6, 11]):
        assert Forked(_with_bad_samples, tmp_path / "run", step, every=5, workers=attempt % 3).wait().code == -9
    _with_bad_samples(tmp_path / "run")
    assert_same_run(tmp_path / "calm", tmp_path / "run")
    assert status(tmp_path / "run")["quarantined"] == status(tmp_path / "calm")["quarantined"]
    assert len(events(tmp_path / "run", "quarantined")) == 3


def test_the_budget_halts_with_the_reasons(tmp_path):
    with pytest.raises(onward.Halt, match=r"only 10 may be set aside(.|\n)*like sample \d+, which gives a NaN loss"):
        train(tmp_path, dataset=Noisy(nan=range(0, 40, 3)))
    assert len(quarantined(tmp_path)) <= 10
    train(tmp_path, dataset=Noisy(nan=range(0, 40, 3)), policy=onward.Policy(quarantine_share=0.5))
    assert quarantined(tmp_path) == list(range(0, 40, 3))


def test_strict_mode_halts_at_the_first_fault_and_names_it(tmp_path):
    with pytest.raises(onward.Halt, match="strict: sample 17 gives a NaN loss"):
        train(tmp_path, dataset=Noisy(nan=[17]), policy=onward.Policy(strict=True))
    assert not quarantined(tmp_path)


def test_a_mended_sample_can_be_cleared_and_trains_again(tmp_path):
    train(tmp_path, dataset=Noisy(nan=[5, 6]), epochs=1)
    assert "sample 5 gives a NaN" in cli("status", tmp_path).out
    assert cli("quarantine", tmp_path, "7", "--clear").code == 2
    assert cli("quarantine", tmp_path, "5", "--clear").code == 0
    assert quarantined(tmp_path) == [6]
    assert train(tmp_path, epochs=2)["state"]["seen"] == 40 + 39


def test_a_ready_made_batch_is_set_aside_whole(tmp_path):
    tensors = table(nan=[9])
    model, results = fit(tmp_path, list(loader(*tensors)), steps=8)
    assert [step.applied for step in results] == [True, False, True, True, True, True, True]
    assert_equal(model.state_dict(), plain(rows(tensors, *[range(8), range(16, 24), range(24, 32)] * 2)).state_dict())
    assert status(tmp_path)["quarantined"][0]["name"] == "batch 1"


def test_a_batch_that_the_body_changed_is_not_taken_apart_on_a_guess(tmp_path):
    _, results = fit(tmp_path, loader(*table(nan=[9])), body=lambda batch: (batch[0] * 2, batch[1]))
    assert [step.applied for step in results] == [True, False, True, True]
    assert quarantined(tmp_path) == [None]


def test_a_loss_that_ignores_its_argument_loses_the_batch_and_does_not_roll_back(tmp_path):
    current = []
    fit(
        tmp_path,
        loader(*table(nan=[9])),
        body=lambda batch: current.append(batch) or batch,
        loss=lambda net, _: net(current[-1][0]).sum(),
    )
    assert (quarantined(tmp_path), events(tmp_path, "rolled_back")) == ([None], [])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_buffers_of_scripted_and_normalised_layers_are_put_back_and_resumed(tmp_path):
    def model():
        return nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)), torch.jit.script(nn.BatchNorm1d(3))
        )

    tensors = table(24, nan=[9])
    fit(tmp_path, loader(*tensors), model=model, steps=1)
    net, _ = fit(tmp_path, loader(*tensors), model=model)
    assert_equal(
        net.state_dict(), plain(rows(tensors, range(8), [8, *range(10, 16)], range(16, 24)), model=model).state_dict()
    )


def test_the_users_split_finds_the_part_along_its_own_axis(tmp_path):
    inputs, labels = table(nan=[9])
    model = functools.partial(nn.Linear, 6, 3)
    batches = [(inputs[i : i + 8].T, labels[i : i + 8]) for i in range(0, 32, 8)]

    def split(batch):
        return list(zip(batch[0].chunk(2, 1), batch[1].chunk(2), strict=True))

    net, _ = fit(tmp_path, batches, model=model, loss=lambda net, b: F.cross_entropy(net(b[0].T), b[1]), split=split)
    expected = plain(rows((inputs, labels), range(8), [8, *range(10, 16)], range(16, 24), range(24, 32)), model=model)
    torch.testing.assert_close(net.state_dict(), expected.state_dict())
    assert status(tmp_path)["quarantined"][0]["name"] == "part 0/0/1 of batch 1"


class Rows(data.IterableDataset):
    def __iter__(self):
        return zip(*table(nan=[9]), strict=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_sample_in_a_stream_is_pinned(tmp_path, workers):
    _, results = fit(tmp_path, data.DataLoader(Rows(), 8, num_workers=workers), steps=4)
    assert all(step.applied for step in results)
    assert [entry["name"] for entry in status(tmp_path)["quarantined"]] == ["sample 9 of the stream"]


def test_a_sample_is_named_through_subsets(tmp_path):
    dataset = Noisy(nan=[30])
    dataset.samples = [(f"bees/{index}.jpg", 0) for index in range(40)]
    train(tmp_path, dataset=data.Subset(data.Subset(dataset, range(8, 40)), range(16, 32)), epochs=1)
    assert [(entry["index"], entry["name"]) for entry in status(tmp_path)["quarantined"]] == [(30, "bees/30.jpg")]


def half_precision(net, batch):
    with torch.autocast("cpu", torch.float16):
        return F.cross_entropy(net(batch[0]), batch[1])


def test_a_scalers_ordinary_overflow_is_as_in_a_plain_loop(tmp_path):
    scaler = functools.partial(torch.amp.GradScaler, "cpu", init_scale=2.0**22)
    model, results = fit(tmp_path, loader(*table(96)), loss=half_precision, scaler=(used := scaler()))
    expected = plain([[batch] for batch in loader(*table(96))], loss=half_precision, scaler=(reference := scaler()))
    assert not results[0].applied and results[-1].applied
    assert_equal(model.state_dict(), expected.state_dict())
    assert used.state_dict() == reference.state_dict()
    assert {event["event"] for event in events(tmp_path)} == {"started", "saved", "finished"}


def test_a_scaler_does_not_hide_a_sample_with_a_bad_gradient(tmp_path):
    inputs, labels = table()
    inputs[12] = 0
    model = lambda: nn.Sequential(nn.Linear(6, 6, bias=False), Root(), nn.Linear(6, 3))  # noqa: E731
    fit(tmp_path, loader(inputs, labels), model=model, scaler=(scaler := torch.amp.GradScaler("cpu")))
    assert (quarantined(tmp_path), scaler.get_scale()) == ([12], 65536)


def test_a_scaler_a_group_and_dict_batches_together(tmp_path):
    inputs, labels = table(48, nan=[5, 20, 21])
    samples = [{"x": x, "meta": {"y": y, "name": f"s{n}"}} for n, (x, y) in enumerate(zip(inputs, labels, strict=True))]

    def loss(net, batch):
        return half_precision(net, (batch["x"], batch["meta"]["y"])), batch["meta"]["name"]

    _, results = fit(tmp_path, data.DataLoader(samples, 8), group=3, loss=loss, scaler=torch.amp.GradScaler("cpu", 256))
    assert quarantined(tmp_path) == [5, 20, 21]
    assert [len(names) for names in results[0].aux] == [7, 8, 6] and results[0].applied


def test_a_compiled_wrapper_around_the_tracked_model_changes_no_bit(tmp_path):
    wrappers = {}

    def loss(net, batch):
        return F.cross_entropy(wrappers.setdefault(net, torch.compile(net, backend="aot_eager"))(batch[0]), batch[1])

    tensors = [torch.arange(48 * 6).view(48, 6) % 10, torch.arange(48) % 3]
    model, _ = fit(tmp_path, loader(*tensors), model=words, loss=loss)
    assert_equal(model.state_dict(), plain([[batch] for batch in loader(*tensors)], model=words).state_dict())


def test_a_collapsing_scale_is_a_fault(tmp_path):
    def loss(net, batch):
        value = net(batch[0]).sum()
        return value + (value * 0).sqrt() if net[1].num_batches_tracked > 3 else value

    with pytest.raises(onward.Halt, match="every sample gives a NaN gradient"):
        fit(tmp_path, loader(*table()), loss=loss, steps=500, scaler=(scaler := torch.amp.GradScaler("cpu")))
    assert scaler.get_scale() == 65536


def test_two_optimizers_share_a_find(tmp_path):
    onward.seed(0)
    models = {name: nn.Linear(6, 1) for name in "dg"}
    optimizers = {f"o{name}": torch.optim.Adam(model.parameters()) for name, model in models.items()}
    with onward.Run(tmp_path, models | optimizers) as run:
        for batch in run.batches(loader(*table(nan=[4]))):
            for name, model in models.items():
                assert run.step(lambda b: model(b[0]).sum(), batch, optimizer=optimizers[f"o{name}"]).applied  # noqa: B023
    assert quarantined(tmp_path) == [4]


def hungry(net, batch):
    torch.empty(2**60 if len(batch[0]) > 3 else 1, dtype=torch.uint8)  # a real refusal by the allocator
    scores = net(batch[0])
    return F.cross_entropy(scores, batch[1]), {"scores": scores.detach(), "count": len(scores)}


@pytest.mark.parametrize("collate", [None, as_tuple])
def test_out_of_memory_splits_the_batch_and_is_remembered(tmp_path, collate):
    model = functools.partial(nn.Linear, 6, 3)
    source = loader(*table(40), size=10, collate_fn=collate)
    fit(tmp_path, source, model=model, loss=hungry, steps=2)
    net, results = fit(tmp_path, source, model=model, loss=hungry, steps=4)
    torch.testing.assert_close(net.state_dict(), plain([[batch] for batch in source], model=model).state_dict())
    assert [event["samples"] for event in events(tmp_path, "split")] == [3]
    assert (results[-1].aux["scores"].shape, results[-1].aux["count"]) == ((10, 3), 10)


@pytest.mark.parametrize("reduction", ["sum", "tokens"])
def test_parts_add_up_by_the_reduction(tmp_path, reduction):
    inputs, labels = table(8)
    labels[:3] = -100
    model = functools.partial(nn.Linear, 6, 3)

    def loss(net, batch, limit=2):
        if len(batch[0]) > limit:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return F.cross_entropy(net(batch[0]), batch[1], reduction="sum" if reduction == "sum" else "mean")

    weigh = "sum" if reduction == "sum" else lambda part: (part[1] >= 0).sum()
    net, _ = fit(tmp_path, loader(inputs, labels), model=model, loss=loss, reduction=weigh)
    expected = plain([[(inputs, labels)]], model=model, loss=functools.partial(loss, limit=8))
    torch.testing.assert_close(net.state_dict(), expected.state_dict())


def _under_a_memory_limit(directory):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1500 << 20), resource.RLIM_INFINITY))
    fit(
        directory,
        loader(*table(), size=32),
        loss=lambda net, b: (torch.empty(len(b[0]) * 25 << 20), net(b[0]).sum())[1],
    )


def test_out_of_memory_under_a_real_limit(tmp_path):
    Forked(_under_a_memory_limit, tmp_path).ok()
    assert [event["samples"] for event in events(tmp_path, "split")] == [8]


def test_a_split_holds_from_its_step_in_a_replay(tmp_path):
    def short_of_memory(first_time):
        def loss(run, model, scores, batch):
            if first_time and run.position.step == 7 and len(scores) > 4:
                raise MemoryError
            return F.cross_entropy(scores, batch[1])

        return loss

    train(tmp_path / "calm", loss=short_of_memory(True))
    crashed(train, tmp_path / "run", loss=short_of_memory(True), every=5, in_body=crash_at(9))
    train(tmp_path / "run", loss=short_of_memory(False))
    assert_same_run(tmp_path / "calm", tmp_path / "run")


def test_one_huge_sample_is_set_aside_and_slows_no_other_step(tmp_path):
    def loss(net, batch):
        if (batch[0] == 7).any():
            raise MemoryError
        return net(batch[0]).sum()

    inputs, labels = table()
    inputs[11] = 7
    fit(tmp_path, loader(inputs, labels), model=functools.partial(nn.Linear, 6, 3), loss=loss)
    assert quarantined(tmp_path) == [11]
    assert not events(tmp_path, "split")


@pytest.mark.parametrize(("source", "advice"), [(list, "split="), (lambda x: x, "smaller model")])
def test_what_cannot_be_made_to_fit_halts(tmp_path, source, advice):
    with pytest.raises(onward.Halt, match=f"does not fit into memory.*{advice}"):
        fit(tmp_path, source(loader(*table())), loss=lambda net, batch: torch.empty(2**60, dtype=torch.uint8))
    assert not quarantined(tmp_path)


@pytest.mark.parametrize(("factor", "said"), [(0, "exactly zero"), (1, "exactly 1 for the first 10")])
def test_a_flat_loss_gets_a_warning(tmp_path, factor, said):
    train(tmp_path, loss=lambda run, model, scores, batch: scores.sum() * 0 + factor)
    assert [said in event["message"] for event in events(tmp_path, "warning")] == [True]


def _replay(directory, reproduction):
    os.environ["ONWARD_REPLAY"] = str(reproduction)
    train(directory, dataset=Noisy(nan=[17]))


@pytest.mark.parametrize("every", [1000, 1])
def test_an_examined_step_can_be_replayed_without_touching_the_run(tmp_path, every):
    train(tmp_path, dataset=Noisy(nan=[17]), every=every, keep=2)
    (event,) = events(tmp_path, "quarantined")
    stored = onward.load(event["reproduction"])
    assert (
        stored["batch"][0].isnan().any() and stored["position"]["step"] == event["step"] and "torch" in stored["random"]
    )
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    process = Forked(_replay, tmp_path, event["reproduction"]).wait()
    assert process.code == 1
    assert "returned nan values" in process.err and "in loss_fn" in process.err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before

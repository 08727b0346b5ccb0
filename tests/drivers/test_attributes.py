"""State that no state dict holds is stored where it is plain data: on modules, datasets, samplers and transforms."""

import collections
import copy
import dataclasses
import multiprocessing
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from torch.utils import data
from training import assert_equal, assert_resumes_exactly, crash_at, crashed, events, fit, small_model, status, told

import onward

pytestmark = pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated", "ignore:Please use quant_min")


class Warming(nn.Module):
    def __init__(self, floor=0.5):
        super().__init__()
        self.floor, self.count, self.table, self.helper = floor, 0, {"a": [1.0]}, types.SimpleNamespace(shift=0.0)
        self.plain = self.alias = torch.zeros(6)

    def advance(self):
        self.count += 1
        self.table["a"].append(random.random())
        self.helper.shift += 0.1
        self.plain += 0.01
        self.born_late = np.full(6, self.count / 10, np.float32)

    def forward(self, inputs):
        late = torch.from_numpy(getattr(self, "born_late", np.zeros(6, np.float32)))
        return (
            inputs * (self.floor + self.count / 20) + sum(self.table["a"]) / 9 + self.helper.shift + self.alias + late
        )


@pytest.mark.parametrize("place", ["head", "body", "tail"])
def test_a_modules_attributes_come_back_wherever_they_are_changed(tmp_path, place):
    def script(directory, stop):
        model = small_model(Warming())
        return fit(directory, model, stop=stop, **{place: lambda run: (model[1].advance(), run.save())})

    assert_resumes_exactly(tmp_path, script)


def test_a_rollback_takes_them_back_too(tmp_path):
    def script(directory, spoil_at):
        model, pending = small_model(Warming()), onward.ignore({spoil_at})

        def body(run):
            model[1].advance()
            if run.position.step in pending:
                pending.clear()
                model[0].bias.data *= torch.nan

        return fit(directory, model, body=body, every=100)

    assert_equal(script(tmp_path / "run", 5), script(tmp_path / "calm", None))


def test_an_edit_to_one_that_training_leaves_alone_takes_effect(tmp_path):
    for floor, epochs in ((0.5, 1), (0.25, 2)):
        model = small_model(Warming(floor))
        fit(tmp_path, model, epochs=epochs, body=lambda run, model=model: model[1].advance())
    assert (model[1].floor, model[1].count) == (0.25, 8)


def test_entering_again_with_the_same_objects_takes_them_back(tmp_path):
    calm, model = small_model(Warming()), small_model(Warming())
    onward.seed(0)
    expected = fit(tmp_path / "calm", calm, body=lambda run: calm[1].advance())
    onward.seed(0)
    crashed(fit, tmp_path / "run", model, body=lambda run: model[1].advance(), every=100, stop=6)
    assert_equal(fit(tmp_path / "run", model, body=lambda run: model[1].advance()), expected)


def test_a_constant_buffer_that_the_script_now_makes_otherwise_is_an_edit(tmp_path):
    for value in (1.0, 2.0):
        model = small_model()
        model.register_buffer("table", torch.full((3,), value), persistent=False)
        fit(tmp_path, model, epochs=int(value))
    assert model.table.tolist() == [2, 2, 2] and "model.table" in events(tmp_path, "changed")[0]["message"]


class Stretch:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, point):
        return point * self.factor


class Points(data.Dataset):
    def __init__(self):
        self.rows = [types.SimpleNamespace(point=one) for one in torch.randn(16, 6, generator=torch.Generator())]
        self.transform, self.shifts, self.cache = Stretch(1.0), np.zeros(16, np.float32), {}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.cache.setdefault(index, torch.ones(1000))
        return self.transform(self.rows[index].point) + self.shifts[index]


STRETCHES = Stretch(1.0), Stretch(2.0)


def _toggle(dataset, run):
    assert [one.factor for one in STRETCHES] == [1, 2]
    dataset.transform = STRETCHES[run.position.epoch % 2]


CHANGES = {
    "a transform's number": lambda dataset, run: setattr(dataset.transform, "factor", dataset.transform.factor * 0.9),
    "an array, in place": lambda dataset, run: dataset.shifts.put(run.position.step, 0.5),
    "a transform, set once": lambda dataset, run: (
        run.position.step == 4 and setattr(dataset, "transform", Stretch(2.0))
    ),
    "one of two transforms": _toggle,
    "a list, shuffled": lambda dataset, run: random.shuffle(dataset.rows),
}


@pytest.mark.parametrize(("place", "workers"), [("head", 0), ("tail", 0), ("body", 0), ("body", 1)])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.quick("*-body-*")
def test_a_datasets_attributes_come_back(tmp_path, change, place, workers):
    def script(directory, stop):
        model, dataset = small_model(), Points()
        hooks = {"tail": lambda run: run.save()} | {place: lambda run: (CHANGES[change](dataset, run), run.save())}
        return fit(directory, model, source=data.DataLoader(dataset, 4, num_workers=workers), stop=stop, **hooks)

    assert_resumes_exactly(tmp_path, script, (4, 6, 8))
    stored = (tmp_path / "run/checkpoints").glob("*/state.json")
    assert workers or all("cache" not in path.read_text() for path in stored)


def test_weights_that_the_body_gives_a_sampler_hold_from_the_next_epoch(tmp_path):
    def script(directory, stop):
        model, sampler = small_model(), data.WeightedRandomSampler(torch.ones(16), 16)
        source = data.DataLoader(Points(), 4, sampler=sampler)
        return fit(
            directory, model, source=source, stop=stop, body=lambda run: sampler.weights[run.position.step].mul_(9)
        )

    assert_resumes_exactly(tmp_path, script)


@pytest.mark.parametrize("always", [False, True])
def test_a_function_that_a_head_sets_comes_back(tmp_path, always):
    def script(stop):
        dataset = Points()

        loader = data.DataLoader(dataset, 4)
        with onward.Run(tmp_path, {}, every=1) as run:
            for epoch in run.epochs(3) if always else ():
                dataset.transform = torch.tanh if epoch < 5 else torch.sin
                for _ in run.batches(loader):
                    crash_at(stop)(run)
            for epoch in () if always else run.epochs(3):
                if epoch == 0:
                    dataset.transform = torch.tanh
                for _ in run.batches(loader):
                    crash_at(stop)(run)
        return dataset.transform

    crashed(script, 10)
    assert script(None) is torch.tanh and not told(tmp_path)


def _quantise(model):
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)


RESTRUCTURINGS = {
    "pruning": lambda model: prune.l1_unstructured(model[0], "weight", 0.3),
    "quantising": _quantise,
    "a parametrization": lambda model: parametrizations.spectral_norm(model[0]),
    "a hook": lambda model: model[0].register_forward_hook(lambda _, __, output: output / 2),
    "another layer": lambda model: model.__setitem__(1, nn.GELU()),
}


@pytest.mark.parametrize("place", ["head", "tail"])
@pytest.mark.parametrize("change", RESTRUCTURINGS)
@pytest.mark.quick("*-head")
def test_a_model_that_an_epoch_changes_resumes(tmp_path, change, place):
    def script(directory, stop):
        model = small_model(nn.Tanh())
        hook = {place: lambda run: run.position.epoch == 1 and RESTRUCTURINGS[change](model)}
        return fit(directory, model, stop=stop, epochs=4, **hook)

    assert_resumes_exactly(tmp_path, script, (5, 9, 14))
    assert not events(tmp_path / "run", "changed")
    assert_equal(script(tmp_path / "run", None), onward.load(tmp_path / "calm")["model"])


def test_pruning_step_by_step_and_making_it_permanent_resumes(tmp_path):
    def script(directory, stop):
        model = small_model()

        def body(run):
            if run.position.step in (2, 5):
                prune.l1_unstructured(model[0], "weight", 0.2)

        head = lambda run: run.position.epoch == 2 and prune.remove(model[0], "weight")  # noqa: E731
        return fit(directory, model, stop=stop, body=body, head=head)

    assert_resumes_exactly(tmp_path, script, (3, 6, 9))


def test_a_change_that_a_step_makes_is_named_at_once_and_the_halt_says_what_to_do(tmp_path):
    def script(stop=None, beforehand=False):
        model = small_model()
        if beforehand:
            _quantise(model)
        fit(tmp_path, model, stop=stop, body=lambda run: run.position.step == 2 and _quantise(model))

    crashed(script, 6)
    assert "changed the layers or hooks of model.0" in told(tmp_path)
    with pytest.raises(onward.Halt, match=r"The script changed model\.0.*before entering the Run") as caught:
        script()
    assert "edit" not in str(caught.value)
    script(beforehand=True)
    assert status(tmp_path)["step"] == 12


def test_a_rollback_to_before_a_change_of_layers_asks_for_a_new_process(tmp_path):
    def script(directory, spoil_at=None):
        model = small_model()
        head = lambda run: run.position.epoch == 1 and _quantise(model)  # noqa: E731
        body = lambda run: run.position.step == spoil_at and model[1].bias.data.mul_(torch.nan)  # noqa: E731
        return fit(directory, model, head=head, body=body, every=100)

    with pytest.raises(onward.Halt, match="Run the same command again"):
        script(tmp_path / "run", 5)
    assert_equal(script(tmp_path / "run"), script(tmp_path / "calm"))


def test_an_object_whose_state_dict_forgets_a_count(tmp_path):
    class Average:
        def __init__(self, model):
            self.weights, self.count = copy.deepcopy(model.state_dict()), 0

        def update(self, model):
            self.count += 1
            for name, weight in model.state_dict().items():
                self.weights[name].lerp_(weight, 1 / self.count)

        def state_dict(self):
            return self.weights

        def load_state_dict(self, state):
            self.weights = state

    def script(directory, stop):
        average = Average(model := small_model())
        fit(directory, model, stop=stop, tracked={"average": average}, body=lambda run: average.update(model))
        return average.weights

    assert_resumes_exactly(tmp_path, script)


def test_a_rollback_to_before_a_lazy_layers_first_pass_draws_its_weights_again(tmp_path):
    def script(name, pending):
        def spoil(run):
            if pending and pending.pop():
                next(model.parameters()).data.fill_(torch.nan)

        model = small_model(nn.LazyLinear(6), nn.LazyBatchNorm1d())
        fit(tmp_path / name, model, body=spoil)
        return model.state_dict()

    assert_equal(script("spoilt", onward.ignore([True])), script("calm", []))
    assert events(tmp_path / "spoilt", "rolled_back")[0]["to"] == 0


def test_a_lazy_layer_has_its_real_class_after_a_resume(tmp_path):
    def script(directory, stop):
        model = small_model(nn.LazyLinear(6), nn.LazyBatchNorm1d())

        def head(run):
            kinds = [type(layer) for layer in model[1:3]]
            assert not run.position.step or (kinds, model[1].in_features) == ([nn.Linear, nn.BatchNorm1d], 6)

        return fit(directory, model, stop=stop, head=head)

    assert_resumes_exactly(tmp_path, script, (0, 4, 6))


@pytest.mark.parametrize("kind", [collections.namedtuple("Carry", "h"), types.SimpleNamespace, dict])
def test_a_recurrent_state_in_any_container_comes_back(tmp_path, kind):
    def script(directory, stop):
        model = small_model()

        def carry(run, loss):
            before = getattr(model, "carry", kind(h=0.0))
            model.carry = kind(h=loss.detach() + (before["h"] if kind is dict else before.h) / 2)
            return loss * (before["h"] if kind is dict else before.h)

        return fit(directory, model, stop=stop, loss=carry)

    assert_resumes_exactly(tmp_path, script)


@dataclasses.dataclass(slots=True)
class Gain:
    value: float = 1.0


def _in_slots(run, model, optimizer):
    model.gain.value *= 0.9
    model[0].weight.data *= model.gain.value


def _in_shared_memory(run, model, optimizer):
    model.shared.value *= 0.9
    model[0].weight.data *= model.shared.value


def _on_a_parameter(run, model, optimizer):
    weight = model[0].weight
    weight.real_valued = getattr(weight, "real_valued", 0) + weight.data
    weight.data.copy_(weight.real_valued.tanh())


def _hooks(run, model, optimizer):
    if run.position.epoch == 1:
        model[0].weight.register_hook(lambda gradient: gradient * torch.arange(6))
        optimizer.register_step_post_hook(lambda *_: model[0].weight.data.mul_(0.9) is None)


@pytest.mark.parametrize(
    ("place", "change"), [("body", _in_slots), ("body", _in_shared_memory), ("body", _on_a_parameter), ("head", _hooks)]
)
def test_state_outside_any_modules_dict_comes_back(tmp_path, place, change):
    def script(directory, stop):
        model = small_model()
        model.gain, model.shared = Gain(), multiprocessing.Value("d", 1.0)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        return fit(
            directory, model, optimizer=optimizer, stop=stop, **{place: lambda run: change(run, model, optimizer)}
        )

    assert_resumes_exactly(tmp_path, script, quietly=place == "body")


class Record:
    seen = 0


def test_the_objects_of_a_long_list_in_a_model_come_back(tmp_path):
    def script(directory, stop):
        model = small_model()
        model.records = [Record() for _ in range(3000)]

        def count(run, loss):
            model.records[-1].seen += 1
            return loss * model.records[-1].seen / 9

        return fit(directory, model, stop=stop, loss=count)

    assert_resumes_exactly(tmp_path, script, stops=[6])

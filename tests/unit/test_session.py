"""The session by itself, with a driver that is a few lines long and no `Run`."""

import ast
import inspect
import itertools
import math
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from processes import on_two_ranks
from training import events, fit, quarantined, small_model, status

import onward
from onward.checkpoint.save_policy import LastSave, SavePolicy, SaveReason
from onward.data.cursor import DataCursor, LoadedBatch
from onward.distributed.comm import Communicator
from onward.errors import Stopped
from onward.guard.executor import StepExecutor
from onward.rundir.quarantine import SampleId
from onward.session.origin import Origin
from onward.session.session import Phase, Session
from onward.session.settings import Settings
from onward.session.training_state import TrainingState
from onward.state.tracked import Tracked


class Numbers(DataCursor):
    def __init__(self, context, values):
        super().__init__(context, 0, 0)
        self.values, self.taken = values, 0

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]

    def _next(self):
        self.taken += 1
        name = SampleId(f"number {self.taken - 1}", self.taken - 1)
        return LoadedBatch(torch.tensor(self.values[name.index]), self, lambda: name)

    def dataset_size(self):
        return len(self.values)

    fingerprint = close = dict


class Descent(StepExecutor):
    def __init__(self, handler):
        self.optimizer, self.weight = handler, handler.target.param_groups[0]["params"][0]
        self.zero_grad = handler.target.zero_grad

    def compute(self, batch, share, before_backward):
        before_backward(self.weight * batch).backward()

    def apply(self, *_):
        self.optimizer.target.step()


class Driver:
    def __init__(self, directory, values=(1.0, 2.0, 4.0, 8.0, 16.0)):
        self.weight = torch.zeros((), requires_grad=True)
        tracked = Tracked({"weight": self.weight, "optimizer": torch.optim.SGD([self.weight], 1.0)})
        settings = Settings.parse(directory, every=2)
        self.session = Session.open(settings, tracked, lambda resources: TrainingState(resources, Origin()))
        self.data, self.executor = Numbers(self.session.state.loaders, values), Descent(tracked.optimizers[0])

    def go_on(self):
        self.session.seek()
        self.session.arrive()
        self.data.start_at(self.session.position.step, self.session.position.data or {"taken": 0})

    def train(self, count):
        for _ in range(count):
            assert self.session.safe_point()
            loaded = self.session.fetch(self.data)
            self.session.begin_step(loaded)
            self.session.step(self.executor, loaded[0].batch)
            self.session.body.end()
            self.session.advance(self.data)


def test_a_session_saves_and_another_goes_on_from_there(tmp_path):
    first = Driver(tmp_path)
    assert first.session.phase is Phase.RUNNING
    first.train(3)
    first.session.close(RuntimeError("a crash"))
    assert (first.session.phase, status(tmp_path)["state"]) == (Phase.ENDED, "crashed")
    second = Driver(tmp_path)
    assert (second.session.phase, second.session.pending.position.step) == (Phase.SEEKING, 2)
    assert not second.session.log({"loss": 1.0}) and status(tmp_path)["metrics"]["loss"] != 1.0
    second.go_on()
    second.train(3)
    assert second.session.safe_point(ending=True)
    second.session.close()
    assert onward.load(tmp_path)["weight"] == -31 and status(tmp_path)["state"] == "finished"


def test_a_divergence_stops_updates_and_the_next_safe_point_rolls_back(tmp_path):
    driver = Driver(tmp_path)
    session = driver.session
    driver.train(3)
    driver.weight.data.fill_(math.nan)
    session.save(SaveReason.REQUESTED)
    assert session.phase is Phase.DIVERGED and not session.step(driver.executor, torch.tensor(1.0)).applied
    assert not session.safe_point()
    assert (session.phase, session.pending.position.step, driver.weight.item()) == (Phase.ROLLING_BACK, 2, -3)
    with pytest.raises(RuntimeError, match="from ROLLING_BACK to RUNNING"):
        session.arrive()
    driver.go_on()
    driver.train(3)
    session.close()
    assert driver.weight == -31 and len(events(tmp_path, "rolled_back")) == 1


def test_a_bad_batch_is_set_aside_through_any_executor_and_cursor(tmp_path):
    driver = Driver(tmp_path, [1.0, math.nan, 4.0])
    driver.train(3)
    driver.session.close()
    assert driver.weight == -5 and quarantined(tmp_path) == [1]


def test_a_signal_is_acted_on_at_the_next_safe_point(tmp_path):
    driver = Driver(tmp_path)
    driver.train(1)
    driver.session.process.signals.received = 15
    with pytest.raises(Stopped) as stop:
        driver.train(1)
    driver.session.close(stop.value)
    assert (stop.value.code, onward.load(tmp_path).step, status(tmp_path)["state"]) == (143, 1, "stopped")


def _trace_collectives(directory):
    dist.init_process_group("gloo")
    callers, real, counts = [], Communicator._all_reduce, {}

    def traced(self, values):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"] == Communicator.__module__:
            frame = frame.f_back
        callers.append(frame.f_globals["__name__"])
        return real(self, values)

    Communicator._all_reduce = traced
    model = torch.nn.parallel.DistributedDataParallel(small_model())
    fit(directory, model, every=1000, body=lambda run: counts.setdefault(run.position.step, len(callers)))
    assert set(callers[counts[1] : counts[2]]) == {"onward.distributed.step_sync"}


def test_every_collective_of_a_healthy_step_is_made_in_one_module(tmp_path):
    for rank in on_two_ranks(_trace_collectives, tmp_path):
        assert rank.code == 0, rank.err


def _public():
    pytest.importorskip("lightning"), pytest.importorskip("transformers")
    from onward.adapters import lightning, transformers

    yield from (getattr(onward, name) for name in onward.__all__)
    yield from (one for name, one in vars(onward.Run).items() if not name.startswith("_"))
    yield from (lightning.fit, transformers.train)


def test_every_public_name_explains_its_arguments():
    for one in _public():
        assert one.__doc__, one
        explains = callable(one) and not (isinstance(one, type) and issubclass(one, Exception))
        for name in inspect.signature(one).parameters.keys() - {"self"} if explains else ():
            assert f"{name}:" in one.__doc__ or f"`{name}`" in one.__doc__, (one, name)


def test_every_class_of_the_runtime_has_a_docstring():
    files = [path for path in Path(onward.__file__).parent.rglob("*.py") if "recipes" not in path.parts]
    classes = [node for path in files for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]
    assert [one.name for one in classes if not one.name.startswith("_") and not ast.get_docstring(one)] == []


def test_an_automatic_checkpoint_follows_each_of_the_scripts_own_within_seconds():
    last = LastSave(step=10, at=100.0, stall=5.0)
    times = [(99.0, 130.0), (102.0, 102.1), (102.0, 105.0), (129.0, 129.1)]
    due = [SavePolicy().due(50, now, last, writing=False, script_saved_at=at) for at, now in times]
    assert due == [False, False, True, True]
    assert not SavePolicy(seconds=60).due(50, 130.0, last, writing=False, script_saved_at=129.0)


def test_training_waits_for_that_checkpoint_only_within_its_share_of_the_time():
    def keeps_up(policy=SavePolicy(), saved_at=101.0, lived=600.0, stalled=0.1, **last):  # noqa: B008
        return policy.keeps_up(LastSave(at=100.0, **{"write": 3.0} | last), saved_at, lived=lived, stalled=stalled)

    assert keeps_up() and keeps_up(lived=0.0, write=0.1)
    assert not (keeps_up(saved_at=99.0) or keeps_up(lived=60.0) or keeps_up(stalled=2.0) or keeps_up(failures=1))
    assert not (keeps_up(SavePolicy(steps=5)) or keeps_up(SavePolicy(seconds=5)))


@pytest.mark.parametrize(("script_every", "count"), [(6, 10), (9, 7), (30, 10), (10**6, 11)])
def test_the_scripts_saves_take_the_place_of_automatic_checkpoints(script_every, count):
    last, taken = LastSave(), []
    for now in range(1, 64):
        saved_at = now // script_every * script_every or -math.inf
        if saved_at == now or SavePolicy().due(now, now, last, writing=False, script_saved_at=saved_at):
            last = LastSave(step=now, at=now)
            taken.append(now)
    assert len([one for one in taken if one > 5]) == count and all(b - a <= 10 for a, b in itertools.pairwise(taken))

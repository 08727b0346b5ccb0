"""The ways to take a `Run`'s items that keep a state in no variable. Each is brought back, or is named."""

import gc
import itertools
import re
import statistics

import pytest
import torch
from processes import Forked
from tqdm import tqdm
from training import assert_equal, crash_at, crashed, events, fixed_batches, small_model, status, told

import onward

BATCHES = fixed_batches()


def enter(directory, shape, stop=None):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with onward.Run(directory, {"model": model, "optimizer": optimizer}, every=1, progress=False) as run:

        def step(batch):
            crash_at(stop)(run)
            return run.step(lambda x: model(x).square().mean(), batch).loss

        shape(run, step)
    return model.state_dict()


def _numbered(items):
    return enumerate(items)


def _passed_on(items):
    yield from items


def enumerated_by_a_helper(run, step):
    for number, batch in _numbered(run.steps(BATCHES, 8)):
        step(batch * number)


def enumerated_through_others(run, step):
    for outer, _ in enumerate(tqdm(run.epochs(3), disable=True)):
        for inner, batch in enumerate(map(torch.abs, _passed_on(run.batches(BATCHES)))):
            step(batch * (4 * outer + inner))


def sliced(run, step):
    for _ in run.epochs(3):
        for number, batch in enumerate(itertools.islice(run.batches(BATCHES * 2), 4)):
            step(batch * number)


def chained(run, step):
    for _ in run.epochs(3):
        for number, batch in enumerate(itertools.chain(run.batches(BATCHES[:2]), run.batches(BATCHES[2:]))):
            step(batch * number)


def by_next(run, step):
    batches = run.steps(BATCHES, 8)
    while (batch := next(batches, None)) is not None:
        step(batch)


def beside_comprehensions(run, step):
    for scale in (1, 2):
        for batch in (one * scale for one in run.batches(BATCHES)):
            step(torch.stack([row + shift for row in batch for shift in {key: -key for key in (1, 2)}]))


@pytest.mark.parametrize(
    "shape", [enumerated_by_a_helper, enumerated_through_others, sliced, chained, by_next, beside_comprehensions]
)
def test_it_comes_back_with_no_warning(tmp_path, shape):
    for stop in (2, 5, 7):
        crashed(enter, tmp_path / "run", shape, stop)
    assert_equal(enter(tmp_path / "run", shape), enter(tmp_path / "calm", shape))
    assert not told(tmp_path / "run")


def listed(run, step):
    for _ in run.epochs(2):
        assert [step(batch) for batch in run.batches(BATCHES)]


def epochs_in_a_dict(run, step):
    def train():
        for batch in run.batches(BATCHES):
            step(batch)

    assert {epoch: train() for epoch in run.epochs(2)}


def summed(run, step):
    assert sum(step(batch) for batch in run.steps(BATCHES, 8))


def averaged_by_a_library(run, step):
    assert statistics.mean(step(batch) for batch in run.steps(BATCHES, 8))


def summed_later(run, step):
    step(next(batches := run.steps(BATCHES, 8)))
    assert sum(map(step, batches))


def in_stretches(run, step):
    batches = run.steps(BATCHES, 8)
    for scale in range(3):
        for batch in itertools.islice(batches, 4):
            step(batch * scale)


def zipped_later(run, step):
    step(next(batches := run.steps(BATCHES, 8)))
    for scale, batch in zip(range(9), batches, strict=False):
        step(batch * scale)


def mapped_with_another(run, step):
    for batch in map(torch.mul, run.steps(BATCHES, 8), range(9)):
        step(batch)


def every_second(run, step):
    for batch in itertools.islice(run.steps(BATCHES, 8), 1, None, 2):
        step(batch)


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        (listed, "the comprehension at"),
        (epochs_in_a_dict, "the comprehension at"),
        (summed, "the call at"),
        (averaged_by_a_library, "the call at"),
        (summed_later, "the call at"),
        (in_stretches, "the `for` round the line at"),
        (zipped_later, "zip(steps)"),
        (mapped_with_another, "map(steps)"),
        (every_second, "islice(steps)"),
    ],
)
def test_it_is_named_in_the_first_attempt_and_makes_a_resume_inexact(tmp_path, shape, name):
    crashed(enter, tmp_path, shape, 5)
    (named,) = status(tmp_path)["untracked"]
    assert re.fullmatch(re.escape(name) + r"( test_taking_items.py:\d+)?", named) and status(tmp_path)["exact"]
    enter(tmp_path, shape)
    assert named in status(tmp_path)["inexact"][0]["reason"]


def test_a_resume_from_before_the_first_item_is_exact(tmp_path):
    crashed(enter, tmp_path / "run", summed, 0)
    assert_equal(enter(tmp_path / "run", summed), enter(tmp_path / "calm", summed))
    assert status(tmp_path / "run")["exact"]


def _beside_a_zip_longest(directory):
    next(pairs := itertools.zip_longest([], [1, 2]))  # it leaves a null pointer in a tuple, which no loop may read
    enter(directory, sliced)
    assert next(pairs) == (None, 2)


def test_the_search_leaves_the_scripts_other_iterators_alone(tmp_path):
    Forked(_beside_a_zip_longest, tmp_path).ok()


def test_the_process_is_searched_once_for_an_enumerate_that_is_not_round_the_loop(tmp_path, monkeypatch):
    def shape(run, step):
        for batch in run.steps(BATCHES, 6):
            for _, part in enumerate(batch.chunk(1)):
                step(part)

    searches, real = onward.ignore([]), gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda *given: searches.append(given) or real(*given))
    enter(tmp_path, shape)
    assert searches.count(()) == 1 and len(events(tmp_path, "saved")) > 5

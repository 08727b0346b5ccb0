"""A stream of a known library is resumed from its place under every driver, and replayed where that is not exact."""

import signal
from dataclasses import replace
from pathlib import Path

import pytest
import stream_scripts
import torch
from loops import Script
from stream_scripts import BATCH, Case
from training import events

slow = pytest.mark.slow
FRAMEWORKS = ("run", "transformers", "lightning")


def rows_read(folder=""):
    count = (path := Path(folder, "rows")).stat().st_size
    path.unlink()
    return count


@pytest.fixture
def train(scripts, tmp_path, monkeypatch):
    """Trains alone, and then with a kill at each stop. Returns the share of the rows that the last attempt has read."""

    def attempt(case, ranks):
        return scripts.call(stream_scripts.script, case, ranks=ranks)

    def train(case, stops, ranks=1, same=True, resumed=None):
        (tmp_path / "work").mkdir()
        monkeypatch.chdir(tmp_path / "work")
        attempt(case, ranks).ok()
        expected, whole = torch.load("../result.pt"), rows_read("..")
        case = replace(case, stops=stops, directory="run")
        for _ in stops:
            assert (ended := attempt(case, ranks)).code == -signal.SIGKILL, ended.err
        rows_read("..")
        said = attempt(replace(case, **resumed or {}), ranks).ok().err
        assert not events(Path("run"), "inexact"), said
        assert len(events(Path("run"), "resumed")) == len(stops)
        if same:
            torch.testing.assert_close(torch.load("../result.pt"), expected, rtol=0, atol=0)
        return rows_read("..") / whole

    return train


def cases(quick, *rows):
    return [
        pytest.param(driver, *row, marks=() if (driver, *row) in quick else slow)
        for driver in FRAMEWORKS
        for row in rows
    ]


@pytest.mark.parametrize(
    ("driver", "stream", "workers"),
    cases(
        [("run", "shuffled", 0), ("transformers", "shuffled", 0)],
        *((stream, workers) for stream in ("shuffled", "tars") for workers in (0, 2)),
        ("packed", 0),
        ("uneven", 2),
    ),
)
def test_the_last_part_of_a_stream_is_trained_without_reading_the_rest(train, driver, stream, workers):
    last = 230 if stream == "packed" else 272
    assert train(Case(driver, stream, workers=workers), (100, last)) < (0.7 if stream != "shuffled" else 0.5)


@slow
def test_torchdatas_loader_goes_to_its_place_under_a_run(train):
    assert train(Case("run", stateful=True), (272,)) < 0.5


@pytest.mark.parametrize(("driver", "workers"), cases([("lightning", 0)], (0,), (2,)))
def test_torchdatas_loader_goes_on_from_its_own_state(train, driver, workers):
    assert train(Case(driver, "lines", workers=workers, stateful=True, epochs=2), (100, 410, 572)) < 0.2


@slow
@pytest.mark.parametrize("driver", FRAMEWORKS[1:])
@pytest.mark.parametrize(("stream", "workers"), [("forgetful lines", 0), ("drawing lines", 2), ("shuffled", 0)])
def test_torchdatas_loader_is_replayed_where_its_state_lacks_something(train, driver, stream, workers):
    assert train(Case(driver, stream, workers=workers, stateful=True), (100, 180)) >= 1


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=slow)])
@pytest.mark.parametrize("dataset", ['Lines(400, "lines")', pytest.param("Points(400)", marks=slow)])
def test_a_scripts_own_loop_takes_torchdatas_loader_up_again(scripts, in_tmp_path, dataset, workers):
    text = f"""
        from counted_rows import Lines, count_rows_in
        from torchdata.stateful_dataloader import StatefulDataLoader
        count_rows_in("../rows")
        USUAL
        loader = StatefulDataLoader({dataset}, 4, num_workers={workers}, shuffle={"Points" in dataset})
        for epoch in range(2):
            for batch in loader:
                update(model, optimizer, list(batch.values()) if type(batch) is dict else batch)
        report(model, len(loader.state_dict()))
    """
    outcome = (script := Script(scripts, text)).through({90: "kill", 190: "stop"}, every=15)
    assert outcome.result == script.alone().result and outcome.is_exact() and len(outcome.events("resumed")) == 2
    assert rows_read("attached") <= 1.4 * rows_read("alone")


@slow
@pytest.mark.parametrize("driver", FRAMEWORKS[:2])
def test_a_rollback_does_not_read_the_stream_again(scripts, tmp_path, monkeypatch, driver):
    ends = []
    for release in (None, "6.0.0"):
        (folder := tmp_path / str(release) / "work").mkdir(parents=True)
        monkeypatch.chdir(folder)
        scripts.call(stream_scripts.script, Case(driver, spoils=(280,), directory="run", release=release)).ok()
        assert events(Path("run"), "rolled_back") and not events(Path("run"), "inexact")
        ends.append((torch.load("../result.pt"), rows_read("..")))
    torch.testing.assert_close(ends[0][0], ends[1][0], rtol=0, atol=0)
    assert ends[0][1] < 1200 * 1.5 < ends[1][1]


@slow
@pytest.mark.parametrize(
    ("driver", "workers"), [("transformers", 0), ("transformers", 2), ("run", 0), ("lightning", 0)]
)
def test_two_ranks_go_to_their_places(train, driver, workers):
    rows = 768 + 24 * (driver == "transformers")  # its dispatcher fills the last batch up from the first
    assert train(Case(driver, rows=rows, workers=workers), (92,), ranks=2) < 0.85


@slow
@pytest.mark.parametrize(("driver", "stream"), [("transformers", "uneven"), ("run", "tars"), ("lightning", "shuffled")])
def test_persistent_workers_go_on_into_later_epochs(train, driver, stream):
    case = Case(driver, stream, rows=480, workers=2, persistent=True, epochs=2)
    assert train(case, (110, 140, 230)) < 0.5


@pytest.mark.parametrize(
    ("driver", "stream", "workers"),
    cases([], ("drawn", 0), ("remembering", 2)),
)
def test_a_stream_that_draws_or_remembers_is_replayed(train, driver, stream, workers):
    assert train(Case(driver, stream, rows=480, workers=workers), (100,)) > 0.95


@slow
@pytest.mark.parametrize("driver", FRAMEWORKS[:2])
def test_an_unknown_release_is_replayed_also_from_a_checkpoint_that_has_a_place(train, driver):
    assert train(Case(driver, rows=480), (100,), resumed={"release": "6.0.0"}) > 0.95


@slow
@pytest.mark.parametrize("driver", FRAMEWORKS[:2])
def test_a_shuffle_that_is_seeded_by_the_clock_goes_on_as_it_began(train, driver):
    assert train(Case(driver, "unseeded tars"), (272,), same=False) < 0.5


@pytest.mark.parametrize(
    ("stream", "workers", "loop"),
    [
        ("shuffled", 0, "loader"),
        *(
            pytest.param(*one, marks=slow)
            for one in [("packed", 2, "loader"), ("tars", 2, "loader"), ("shuffled", 2, "accelerator.prepare(loader)")]
        ),
    ],
)
def test_a_hand_written_loop_goes_to_its_place(scripts, tmp_path, monkeypatch, stream, workers, loop):
    monkeypatch.chdir(tmp_path)
    scripts.import_ahead("stream_scripts")  # a script that imports a caller of onward.Run is left to that
    text = f"""
        import stream_scripts
        from accelerate import Accelerator
        stream_scripts.count_rows_in("../rows")
        accelerator, model = Accelerator(cpu=True), stream_scripts.Network()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loader = stream_scripts.loader_of(stream_scripts.Case("", {stream!r}, workers={workers}))
        batches = {loop}
        for step, batch in enumerate(batches):
            loss = model(**batch)["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        report(model, step)
    """
    alone = (script := Script(scripts, text)).alone()
    script.start(trouble={alone.backwards * 9 // 10: "stop"}, every=1000)
    assert rows_read("attached") > BATCH * 200
    outcome = script.start(every=1000)
    assert outcome.result == alone.result and outcome.is_exact()
    assert rows_read("attached") < 0.7 * rows_read("alone")

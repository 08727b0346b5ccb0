"""The report, in a real browser; TensorBoard, through its own readers; CSV, callbacks and `status --watch`."""

import csv
import json
import math
import shutil
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import Forked, cli, start_cli, until
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from test_durability import WIDE, at, both, fill
from training import Noisy, assert_same_run, crash_at, crashed, logged, spoiling, steps_saved, train

import onward
from onward.explain import curves

HOSTILE = '</script><img src=x onerror="document.title=1">'


class Named(Noisy):
    def name_of(self, index):
        return HOSTILE


def troubled(directory, **options):
    crashed(train, directory, every=5, in_body=crash_at(3), **options)
    crashed(train, directory, every=5, in_tail=lambda run: run.save(), in_head=crash_at(5), **options)
    train(directory, every=5, **spoiling(8), **options)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 360)])
def test_the_report_draws_offline_fits_the_screen_and_keeps_text_as_text(tmp_path, browser, scheme, width):
    troubled(tmp_path / "runs" / "<b>first", dataset=Named(nan=[3]), config={HOSTILE: HOSTILE, "lr": 1})
    train(tmp_path / "runs" / "second", config={"lr": 2}, in_tail=lambda run: run.log(**{HOSTILE: 1, "odd": math.nan}))
    cli("report", tmp_path / "runs", "-o", tmp_path / "page.html").ok()
    page, problems = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800}), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
    page.goto((tmp_path / "page.html").as_uri())
    page.locator("input").first.check()
    assert page.locator("#charts h3").all_text_contents() == ["loss", "total", "grad_norm", HOSTILE]
    assert page.locator("canvas").count() == 4
    assert page.locator("img, b").count() == 0 and page.title() == "2 runs · Onward"
    assert page.locator("td", has_text=HOSTILE).count() == 3
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("getComputedStyle(document.body).backgroundColor").startswith(
        "rgb(255" if scheme == "light" else "rgb(18"
    )
    marks = json.loads(page.locator("#data").text_content())[0]["marks"]
    assert {kind for _, kind in marks} == {"restart", "rollback", "quarantine"}
    assert not problems


@given(st.integers(1, 20_000), st.randoms())
def test_a_curve_is_bounded_and_keeps_its_extremes(length, chance):
    curve, spike = curves.Curve(), chance.randrange(length)
    for step in range(length):
        curve.add(step, 99.0 if step == spike else math.sin(step))
    points = curve.points()
    assert len(points) <= 2 * curves.MOST_BUCKETS + 1
    assert (spike, 99.0) in points and points[-1][0] == length - 1


def assert_tensorboard_shows_the_metrics(events, directory):
    classic, current = (
        event_accumulator.EventAccumulator(str(events)),
        plugin_event_accumulator.EventAccumulator(str(events)),
    )
    classic.Reload()
    current.Reload()
    for name in ("loss", "total"):
        expected = [(step, pytest.approx(metrics[name])) for step, _, metrics in logged(directory) if name in metrics]
        assert [(point.step, point.value) for point in classic.Scalars(name)] == expected
        assert [(point.step, point.tensor_proto.float_val[0]) for point in current.Tensors(name)] == expected


def test_tensorboard_shows_each_step_once_across_restarts_and_rollbacks(tmp_path):
    troubled(tmp_path / "run", tensorboard=True)
    assert_tensorboard_shows_the_metrics(tmp_path / "run" / "tensorboard", tmp_path / "run")
    for _ in range(2):
        cli("metrics", tmp_path / "run", "--tensorboard", tmp_path / "exported").ok()
    assert_tensorboard_shows_the_metrics(tmp_path / "exported", tmp_path / "run")


def test_tensorboard_catches_up_after_a_full_disk(tmp_path, small_disk):
    disk = small_disk("2m")
    WIDE(
        disk / "run",
        epochs=25,
        keep=1,
        every=1000,
        tensorboard=True,
        in_body=both(at(2, lambda: fill(disk)), at(120, (disk / "ballast").unlink)),
    )
    assert_tensorboard_shows_the_metrics(disk / "run" / "tensorboard", disk / "run")


def test_a_callback_can_rebuild_the_metrics_and_a_broken_one_is_harmless(tmp_path, capsys):
    kept, kinds = [], onward.ignore(set())

    def tracker(event):
        kinds.add(event["event"])
        if event["event"] == "rewound":
            kept[:] = [record for record in kept if record["step"] < event["step"]] + event["kept"]
        elif event["event"] == "metrics":
            kept.append(event)

    troubled(tmp_path / "run", callbacks=[lambda event: 1 / 0, tracker])
    assert capsys.readouterr().err.count("raised ZeroDivisionError") == 3
    assert [(record["step"], record["epoch"], record["metrics"]) for record in kept] == logged(tmp_path / "run")
    assert {"started", "saved", "rolled_back", "finished"} < kinds
    troubled(tmp_path / "calm")
    assert_same_run(tmp_path / "calm", tmp_path / "run")


def test_csv_has_a_row_a_step_and_no_formula(tmp_path):
    with onward.Run(tmp_path, {}) as run:
        for _ in run.steps([0], 2):
            run.log(loss=-1.5)
            run.log(**{"=cmd(), x": run.position.step, "epoch": 7})
    rows = list(csv.reader(cli("metrics", tmp_path).ok().out.splitlines()))
    assert rows[0] == ["step", "epoch", "time", "loss", "'=cmd(), x", "metrics.epoch"]
    assert [row[:1] + row[3:] for row in rows[1:]] == [["0", "-1.5", "0", "7"], ["1", "-1.5", "1", "7"]]
    cli("metrics", tmp_path, "--csv", tmp_path / "out.csv").ok()
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == rows


def _until_told(directory):
    train(directory, in_body=lambda run: until((directory / "go").exists) and time.sleep(0.01))


def test_watch_follows_a_folder_of_runs_to_their_end(tmp_path):
    crashed(train, tmp_path / "a" / "old", in_body=crash_at(2))
    trainer = Forked(_until_told, tmp_path / "new")
    until(lambda: steps_saved(tmp_path / "new"))
    watcher = start_cli("status", tmp_path, "--watch", "--interval", 0.1)
    until(lambda: "running" in watcher.output()[0])
    (tmp_path / "new" / "go").touch()
    trainer.ok()
    rows = [row.split()[:3] for row in watcher.ok().out.splitlines()[-3:]]
    assert rows == [["run", "state", "step"], ["a/old", "crashed", "2"], ["new", "finished", "15"]]
    assert [run["state"] for run in json.loads(cli("status", tmp_path, "--json").out)] == ["crashed", "finished"]


_UNDER_A_BAR = """
import sys, time, torch, tqdm, onward
model = torch.nn.Linear(2, 1)
with onward.Run("run", {"model": model, "optimizer": torch.optim.SGD(model.parameters())}, progress=False) as run:
    for step in tqdm.tqdm(run.steps(lambda step: step, 4), mininterval=0):
        run.step(lambda _: model(torch.ones(2)).sum() * (torch.nan if step == 1 and first("nan") else 1), step)
        if step == 2 and first("kill"):
            os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_each_message_begins_a_line_of_its_own_under_a_progress_bar(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = "import os\ndef first(name):\n    return not os.path.isdir(name) and not os.mkdir(name)\n"
    (tmp_path / "script.py").write_text(first + _UNDER_A_BAR)
    said = cli("run", "--", sys.executable, "script.py").ok().err
    lines = [line for line in said.split("\n") if "onward: " in line]
    assert all(line.startswith("onward: ") for line in lines) and len(lines) >= 5, said
    assert lines[0] == "onward: Checkpoints go to run." and lines[-1].endswith("at step 4, after 1 crash.")

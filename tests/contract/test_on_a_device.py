"""The promises on the simulated device, with kernels that repeat and with ones that add rounding noise."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from framework_scripts import Case
from loops import Script
from training import assert_equal, assert_exact, events

from onward.rundir import step_log
from onward.rundir.layout import Folder

pytestmark = pytest.mark.usefixtures("in_tmp_path")
slow = pytest.mark.slow
NOISE = [2.0**-9, pytest.param(2.0**-22, marks=slow)]
"""As in bfloat16, and as in float32."""
DRIVERS = {
    "run": Case("run", noise=0.0),
    "run that reads its loss": Case("run", noise=0.0, options={"reads": True}),
    "run by hand": Case("run", noise=0.0, options={"by_hand": True}),
    "transformers": Case("transformers", noise=0.0, accumulate=2, rows=44),
    "transformers unfiltered": Case("transformers", noise=0.0, options={"logging_nan_inf_filter": False}),
    "lightning": Case("lightning", noise=0.0, accumulate=2, rows=44),
    "lightning by hand": Case("lightning", noise=0.0, options={"by_hand": True}),
}


def every_driver(*quick):
    cases = [pytest.param(case, id=name, marks=() if name in quick else slow) for name, case in DRIVERS.items()]
    return pytest.mark.parametrize("case", cases)


def _causes(run="run"):
    return [one.get("cause") for one in events(run, "inexact")]


@every_driver("run by hand")
def test_kills_and_passing_faults_change_no_bit(scripts, case):
    trouble = {3: "kill", 6: "stop", 11: "nan", 14: "kill"}
    assert_equal(scripts.result(case.attached(every=4, trouble=trouble), restarts=3), scripts.alone(case))
    assert_exact()


@every_driver("run", "lightning")
def test_a_bad_sample_has_the_same_result_whether_it_is_seen_late_or_at_once(scripts, case):
    case = replace(case, rows=96, epochs=1, bad={_late_row(scripts, case): "nan"})
    late = scripts.result(case.attached(every=100))
    at_once = scripts.result(case.attached("other", every=1, output="other-out"))
    assert_equal(late, at_once)
    losses = [[one.loss for one in step_log.read(Folder(Path(name)))] for name in ("run", "other")]
    assert case.options.get("by_hand") or losses[0] == losses[1]
    is_late = not case.options.get("reads") and (case.options or case.framework != "transformers")
    assert bool(is_late) == any("a loss, a gradient" in one["message"] for one in events("run", "rolled_back"))
    assert [one["index"] for one in events("run", "quarantined")] == list(case.bad)
    assert all(one.isfinite().all() for one in late.values() if isinstance(one, torch.Tensor))


def _late_row(scripts, case):
    """Returns a sample that comes after the first steps, which are always checked at once."""
    scripts.result(replace(case, rows=96, epochs=1).attached("order", every=100, output="order-out"))
    return next(step_log.read(Folder(Path("order")), 7)).samples[0][1]


@every_driver("run", "run by hand")
@pytest.mark.parametrize("noise", NOISE)
def test_noise_gives_no_false_alarm_and_hides_no_lost_state(scripts, case, noise, monkeypatch):
    case = replace(case, noise=noise).attached(every=2, trouble={5: "kill", 9: "stop", 13: "stop"})
    assert [scripts.attempt(case).code for _ in range(3)] == [-9, 143, 143]
    assert set(_causes()) <= {"kernels"}
    monkeypatch.setenv("UNSTORED", "1.003" if not case.options.get("by_hand") else "1.5")
    scripts.result(case)
    assert _causes()[-1] == "replay"


@every_driver("run", "run that reads its loss", "run by hand", "transformers", "lightning")
def test_a_healthy_step_adds_no_stall(scripts, case):
    def stalls(run):
        Path(".stalls").write_text("")
        run()
        counts = list(map(int, Path(".stalls").read_text().split()))
        return counts[-1] - counts[10]

    own, quiet = 19 if case.options.get("reads") else 0, {"eval_steps": 99, "save_steps": 99, "logging_steps": 99}
    if case.framework != "run":  # the device is waited for before the script validates or saves
        quiet = quiet if case.framework == "transformers" else {"val_check_interval": 1.0, "log_every_n_steps": 99}
        case = replace(case, options=case.options | quiet)
    case = replace(case, rows=120, epochs=1)
    attached = stalls(lambda: scripts.result(case.attached(every=100)))
    assert attached == (own if case.framework == "run" else stalls(lambda: scripts.alone(case)))


UNEDITED = """
    import simulated_device
    simulated_device.install({noise})
    seed()
    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(0)).to("sim:0")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(3):
        for x, y in DataLoader(Points(), 4, shuffle=True):
            optimizer.zero_grad()
            F.mse_loss(model(x.to("sim:0")), y.to("sim:0") * float(os.environ.get("UNSTORED", 1))).backward()
            optimizer.step()
    report(model)
"""


@slow
def test_an_unedited_loop_resumes_with_the_same_bits(scripts):
    Script(scripts, UNEDITED.format(noise=0)).assert_resumes()


@pytest.mark.parametrize("noise", NOISE)
def test_an_unedited_loop_has_no_false_alarm_and_hides_no_lost_state(scripts, noise, monkeypatch):
    script, trouble = Script(scripts, UNEDITED.format(noise=noise)), {4: "kill", 9: "stop", 14: "stop"}
    assert [script.start(trouble=trouble).code for _ in range(2)] == [143, 143]
    assert set(_causes("attached/run")) <= {"kernels"}
    monkeypatch.setenv("UNSTORED", "1.01")
    script.start().ok()
    assert _causes("attached/run")[-1] == "replay"

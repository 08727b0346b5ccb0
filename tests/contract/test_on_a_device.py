"""The promises on the simulated device, with kernels that repeat and with ones that add rounding noise."""

import random
from dataclasses import replace
from pathlib import Path

import hidden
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

SCALED = {
    f"{name}, {kind}{', accumulating' * (accumulate > 1)}": replace(DRIVERS[name], scaler=kind, accumulate=accumulate)
    for name in ("run", "transformers unfiltered", "lightning")
    for kind in ("plain", "fused")
    for accumulate in (1, 3)
}


def every_driver(*quick, among=DRIVERS):
    cases = [pytest.param(case, id=name, marks=() if name in quick else slow) for name, case in among.items()]
    return pytest.mark.parametrize("case", cases)


def _causes(run="run"):
    return [one.get("cause") for one in events(run, "inexact")]


@slow
@pytest.mark.parametrize("name", ["run", "lightning"])
def test_ranks_that_share_their_gradients_go_back_for_a_late_fault(scripts, name):
    case = _scaled(DRIVERS[name])
    calm = scripts.result(case.attached("calm", every=100, output="calm-out"), 2)
    assert_equal(scripts.result(case.attached(every=100, trouble={15: "nan"}), 2), calm)
    assert len(events("run", "rolled_back")) == 1


@every_driver("run by hand")
def test_kills_and_passing_faults_change_no_bit(scripts, case):
    trouble = {3: "kill", 6: "stop", 11: "nan", 14: "kill"}
    assert_equal(scripts.result(case.attached(every=4, trouble=trouble), restarts=3), scripts.alone(case))
    assert_exact()


@every_driver("run", "lightning")
def test_a_bad_sample_has_the_same_result_whether_it_is_seen_late_or_at_once(scripts, case):
    case = replace(case, rows=96, epochs=1)
    case = replace(case, bad={_late_row(scripts, case): "nan"})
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
    scripts.result(case.attached("order", every=100, output="order-out"))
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


@every_driver(
    "run", "run that reads its loss", "run by hand", "transformers", "lightning", "run, fused",
    "lightning, plain, accumulating", among=DRIVERS | SCALED,
)  # fmt: skip
def test_a_healthy_step_adds_no_stall_and_no_wait(scripts, case):
    def stalls(run):
        Path(".stalls").write_text("")
        run()
        counts = [list(map(int, line.split())) for line in Path(".stalls").read_text().splitlines()]
        return [last - first for first, last in zip(counts[-19], counts[-1], strict=True)]

    quiet = {"eval_steps": 99, "save_steps": 99, "logging_steps": 99}
    if case.framework != "run":  # the device is waited for before the script validates or saves
        quiet = quiet if case.framework == "transformers" else {"val_check_interval": 1.0, "log_every_n_steps": 99}
        case = replace(case, options=case.options | quiet)
    case = replace(case, rows=144, epochs=1, calm=True)
    attached = stalls(lambda: scripts.result(case.attached(every=100)))
    own = 18 if case.options.get("reads") else 18 // case.accumulate if case.scaler == "plain" else 0
    alone = [own, own] if case.framework == "run" else stalls(lambda: scripts.alone(case))
    if case.framework == "transformers" and case.options.get("logging_nan_inf_filter", True):
        alone[1] += alone[0]  # the guard waits for the same work as the Trainer's filter, just before it
    assert attached == alone


def _scaled(case, **changes):
    options = {"val_check_interval": 1.0} if case.framework == "lightning" else {}
    return replace(case, rows=48 * case.accumulate, options=case.options | options, **changes)


@every_driver("run, fused", "lightning, fused, accumulating", among=SCALED)
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_an_overflow_that_is_seen_late_costs_no_replay_and_changes_no_bit(scripts, case, ranks):
    if ranks > 1 and case.framework == "transformers":
        pytest.skip("Accelerate cannot spread a model over simulated devices.")
    case = _scaled(case)
    late = scripts.result(case.attached(every=100), ranks)
    assert_equal(late, scripts.result(case.attached("other", every=1, output="other-out"), ranks))
    assert late["scaler"]["scale"] < 2**24 and not events("run", "rolled_back")
    if case.framework != "run":
        assert_equal(late, scripts.alone(case, ranks))
    assert_exact()


@every_driver("transformers unfiltered, fused, accumulating", among=SCALED)
def test_kills_and_passing_faults_among_overflows_change_no_bit(scripts, case):
    case = _scaled(case)
    trouble = {at * case.accumulate: kind for at, kind in {9: "kill", 14: "stop", 22: "nan", 31: "kill"}.items()}
    calm = scripts.result(case.attached("calm", every=100, output="calm-out"))
    assert_equal(scripts.result(case.attached(every=8, trouble=trouble), restarts=3), calm)
    assert_exact()


@every_driver("run, fused", among=SCALED)
def test_a_scaler_does_not_hide_a_bad_gradient_that_is_seen_late(scripts, case):
    case = _scaled(case, epochs=1, calm=True)
    case = replace(case, bad={_late_row(scripts, case): "gradient"})
    late = scripts.result(case.attached(every=100))
    assert_equal(late, scripts.result(case.attached("other", every=1, output="other-out")))
    assert [one["index"] for one in events("run", "quarantined")] == list(case.bad)
    assert late["scaler"]["scale"] == 2**10
    assert len(events("run", "rolled_back")) == (case.framework != "run" or case.scaler == "fused")


@slow
@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_overflows_faults_and_hidden_state_ends_as_when_each_step_is_waited_for(scripts, seed):
    draw = random.Random(seed)
    case, callers = draw.choice(list(SCALED.values())), ["forward", "callback", "collator"]
    places, rows = draw.sample(list(hidden.PLACES), draw.randrange(3)), draw.randrange(30, 60) * case.accumulate
    case = replace(
        case, rows=rows, hidden=tuple((draw.choice(list(hidden.KINDS)), one, draw.choice(callers)) for one in places),
        bad={draw.randrange(rows): draw.choice(["nan", "gradient", "unreadable"])} if draw.random() < 0.4 else {},
    )  # fmt: skip
    kinds = draw.sample(["kill", "stop", "nan", "error"], 2)
    trouble = dict(zip(draw.sample(range(6, 20 * case.accumulate, 3), 2), kinds, strict=True))
    at_once = scripts.result(case.attached("other", every=1, output="other-out"))
    late = case.attached(every=draw.choice([7, 100]), trouble=trouble)
    assert_equal(scripts.result(late, restarts=len({"kill", "stop"}.intersection(kinds))), at_once)
    assert_exact()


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


@pytest.mark.parametrize("kind", ["none", pytest.param("plain", marks=slow), "fused"])
def test_a_healthy_step_of_an_unedited_loop_adds_no_stall_and_no_wait(scripts, kind):
    text = f"""
        import simulated_device
        simulated_device.install()
        model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(0)).to("sim:0")
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused={kind == "fused"})
        scaler = torch.amp.GradScaler("sim", 8.0, enabled={kind != "none"})
        for x, y in DataLoader(Points(120), 4):
            optimizer.zero_grad()
            scaler.scale(F.mse_loss(model(x.to("sim:0")), y.to("sim:0"))).backward()
            scaler.step(optimizer)
            scaler.update()
            print(simulated_device.state.stalls, simulated_device.state.waits)
    """

    def counted(outcome):
        counts = [list(map(int, line.split())) for line in outcome.out.splitlines()]
        return [last - first for first, last in zip(counts[-19], counts[-1], strict=True)]

    script = Script(scripts, text)
    attached = script.start(every=100).ok()
    assert attached.events("finished") and counted(attached) == counted(script.alone()) == [18 * (kind == "plain")] * 2

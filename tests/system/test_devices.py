"""The code for accelerators, on a simulated one."""

import copy
import hashlib
import os
import random
import sys
from pathlib import Path

import pytest
import simulated_device
import torch
from processes import Forked, cli, die, first_time, on_two_ranks
from simulated_device import state as simulated
from torch import nn
from torch.utils.data import DataLoader
from training import assert_equal, events, quarantined, status

import onward
from onward.data.owned import worker_pool
from onward.rundir import step_log
from onward.rundir.layout import Folder
from onward.utils import digests

pytestmark = pytest.mark.usefixtures("in_tmp_path")


class Network(nn.Module):
    """Its halves may be on two devices."""

    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second
        self.body = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3)).to(first)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(8, 1)).to(second)

    def forward(self, points):
        return self.head(self.body(points.to(self.first)).to(self.second)).square().mean()


def _train(directory, first, second, trouble=None, *, deterministic=True, **options):
    simulated_device.install()
    onward.seed(0, deterministic=deterministic)
    model, trouble = Network(first, second), trouble or {}
    optimizer, state = torch.optim.Adam(model.parameters()), onward.State(total=torch.zeros(2, device=second))

    def loss_fn(batch):
        loss = model(batch)
        kind = trouble.get(run.position.step)
        kind = kind if kind and first_time(f"{kind} {run.position.step}") else None
        if kind == "kill":
            die()
        if kind == "spoil":
            model.head[1].bias.data.fill_(torch.nan)
        simulated.ruined = kind == "ruin"
        return loss * torch.nan if kind == "nan" else loss

    with onward.Run(directory, {"model": model, "optimizer": optimizer, "state": state}, every=2, **options) as run:
        for batch in run.steps(lambda _: torch.randn(4, 3), 10):
            run.step(loss_fn, batch, clip=0.1)
            state.total = state.total + model.head[1].bias.detach()
            if trouble.get(run.position.step) == "flip" and first_time("flipped"):
                model.body[0].weight.data.view(torch.int32).bitwise_xor_(1)


@pytest.mark.parametrize("places", [("sim:1", "sim:1"), ("sim:1", "sim:0"), ("cpu", "sim:1")], ids=str)
def test_a_model_on_any_devices_survives_with_the_same_bits(places):
    Forked(_train, "calm", *places).ok()
    trouble = {2: "nan", 3: "kill", 5: "ruin", 7: "spoil"}
    assert [Forked(_train, "run", *places, trouble).wait().code for _ in range(3)] == [-9, 1, 0]
    assert_equal(onward.load("run"), onward.load("calm"))
    assert [one["kind"] for one in events("run", "crashed")] == ["device"] and len(events("run", "rolled_back")) == 1
    assert not status("run")["inexact"] and not quarantined("run") and not events("run", "notice")


def test_a_run_may_move_to_another_device():
    Forked(_train, "calm", "sim:0", "sim:0").ok()
    Forked(_train, "run", "sim:1", "sim:1", {5: "kill"}).wait()
    Forked(_train, "run", "sim:0", "sim:0").ok()
    assert_equal(onward.load("run"), onward.load("calm"))


def test_a_run_says_at_its_start_that_its_kernels_are_not_deterministic(monkeypatch):
    assert "Deterministic kernels are off" in Forked(_train, "run", "sim:0", "sim:0", deterministic=False).ok().err
    monkeypatch.setenv("ONWARD_DETERMINISTIC", "1")
    assert not Forked(_train, "other", "sim:0", "sim:0", deterministic=False).ok().err


def test_onward_run_passes_the_switch_on():
    code = "import os; print(os.environ['ONWARD_DETERMINISTIC'], os.environ['CUBLAS_WORKSPACE_CONFIG'])"
    assert cli("run", "--deterministic", "--", sys.executable, "-c", code).ok().out == "1 :4096:8\n"


def _count_reads(scaled):
    simulated_device.install()
    model, reads = Network("sim:1", "sim:1"), []
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("sim", 8.0, enabled=scaled)
    with onward.Run("run", {"model": model, "optimizer": optimizer, "scaler": scaler}, every=100) as run:
        for batch in run.steps(lambda _: torch.randn(4, 3), 20):
            run.log(loss=run.step(model, batch, clip=0.1).loss)
            reads.append(simulated.reads)
    assert reads[-1] - reads[9] == 10


@pytest.mark.parametrize("scaled", [False, True])
def test_a_healthy_step_reads_from_the_device_once(scaled):
    Forked(_count_reads, scaled).ok()


def _pin_on_a_ruined_device(workers):
    simulated_device.install()
    worker_pool.pin_memory = lambda batch: simulated_device.check() or batch
    with onward.Run("run", {"weight": torch.zeros(1)}) as run:
        for _ in run.batches(DataLoader(torch.zeros(99, 1), num_workers=workers, pin_memory=True)):
            simulated.ruined = True


@pytest.mark.parametrize("workers", [0, 1])
def test_a_ruined_device_that_shows_while_pinning_is_no_outage(workers):
    assert "device-side assert" in Forked(_pin_on_a_ruined_device, workers).wait(30).err
    assert [one["event"] for one in events("run") if one["event"] != "saved"] == ["started", "crashed"]
    assert events("run", "crashed")[0]["kind"] == "device"


@pytest.mark.parametrize("kind", ["Adam", "SGD"])
def test_a_rollback_keeps_the_memory_that_a_captured_graph_uses(kind):
    model = nn.Linear(3, 1)
    optimizer = getattr(torch.optim, kind)(
        model.parameters(), **{"momentum": 0.9} if kind == "SGD" else {"fused": True}
    )
    optimizer.param_groups[0]["capturable" if kind == "Adam" else "unused"] = True
    addresses, values = set(), {}
    with onward.Run("run", {"model": model, "optimizer": optimizer}, every=2) as run:
        for batch in run.steps(lambda _: torch.randn(4, 3), 8):
            optimizer.zero_grad(set_to_none=False)
            model(batch).sum().backward()
            optimizer.step()
            held = [model.weight.grad, *optimizer.state[model.weight].values()]
            addresses.add(tuple(one.data_ptr() for one in held))
            assert_equal(values.setdefault(run.position.step, [one.clone() for one in held]), held)
            if run.position.step == 5 and first_time("spoilt"):
                kept = held  # noqa: F841 (so that no new tensor can get the same address)
                model.bias.data.fill_(torch.nan)
    assert len(events("run", "rolled_back")) == 1 and len(addresses) == 1


def spin():
    simulated_device.install()
    model = Network("sim:0", "sim:0")
    with onward.Run("run", {"model": model, "optimizer": torch.optim.SGD(model.parameters())}) as run:
        for batch in run.steps(lambda _: torch.randn(4, 3), 3):
            run.step(model, batch)
            if run.position.step == 1 and first_time("hung"):
                simulated.busy = True
                hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)  # it spins without the GIL


@pytest.mark.slow
def test_a_wait_for_the_device_that_spins_is_a_hang(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    script = "import test_devices; test_devices.spin()"
    cli("run", "--hang-timeout", "4", "--", sys.executable, "-c", script).ok()
    assert [one["cause"] for one in events("run", "crashed")] == ["hang"]


def _digest_on_devices():
    simulated_device.install()
    digests._WORDS_AT_ONCE = 16
    digests._bytes_of = None  # it would copy the tensor to the host
    for seed in range(300):
        draw = random.Random(seed)
        dtype = draw.choice([torch.float32, torch.bfloat16, torch.float64, torch.uint8, torch.complex64])
        raw = torch.tensor(list(draw.randbytes(dtype.itemsize * 6 * draw.randrange(1, 20))), dtype=torch.uint8)
        flipped, negated, swapped = raw.clone(), raw.clone(), raw.view(2, -1).flip(0).flatten()
        flipped[draw.randrange(len(raw))] ^= 1 << draw.randrange(8)
        negated[dtype.itemsize - 1 :: dtype.itemsize] ^= 0x80
        whole, *others = (one.view(dtype).view(2, -1) for one in (raw, flipped, negated, swapped))
        found = [digests.on_its_device(one.to("sim:0")) for one in (whole, *others, whole.view(3, -1))]
        assert len(set(found)) == 5
        assert digests.on_its_device(whole.t().contiguous().to("sim:1").t()) == found[0]


def test_a_tensor_is_digested_on_its_device_by_every_bit_and_its_place():
    Forked(_digest_on_devices).ok()


def test_an_audit_sees_weights_that_have_flipped_on_the_device():
    Forked(_train, "calm", "sim:1", "sim:0", policy=onward.Policy(audit=1)).ok()
    Forked(_train, "run", "sim:1", "sim:0", {6: "flip"}, policy=onward.Policy(audit=1)).ok()
    assert_equal(onward.load("run"), onward.load("calm"))
    assert [len(events(name, "corruption")) for name in ("calm", "run")] == [0, 1]


def _on_other_data(attempt):
    simulated_device.install()
    onward.seed(0)
    model = nn.Linear(16, 16).to("sim:0")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def batch_for(step):
        return torch.randn(16384, 16, generator=torch.Generator().manual_seed(100 * attempt + step)).to("sim:0")

    with onward.Run("run", {"model": model, "optimizer": optimizer}, every=100) as run:
        for batch in run.steps(batch_for, 4):
            run.step(lambda one: model(one).square().mean(), batch)
            assert attempt or run.position.step < 2


def test_a_resume_on_other_data_is_not_put_down_to_kernels_that_repeat_themselves():
    assert [Forked(_on_other_data, attempt).wait().code for attempt in (0, 1)] == [1, 0]
    assert [one.get("cause") for one in events("run", "inexact")] == ["replay"]


def _sample_after_a_bad_update():
    simulated_device.install()
    onward.seed(0)
    model = nn.Linear(3, 1).to("sim:0")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with onward.Run("run", {"model": model, "optimizer": optimizer}, every=100) as run:
        for step in run.steps(lambda step: step, 9):
            optimizer.zero_grad()
            mean = torch.distributions.Normal(model(torch.ones(3, device="sim:0")), 1).mean  # it refuses a NaN
            (mean * (torch.nan if step == 5 else 1)).sum().backward()
            optimizer.step()


def test_an_error_that_follows_from_an_unchecked_update_is_no_bug():
    assert "In step 5, a loss, a gradient" in Forked(_sample_after_a_bad_update).wait().err
    assert [one["kind"] for one in events("run", "crashed")] == ["non-finite"]
    Forked(_sample_after_a_bad_update).ok()
    assert onward.load("run")["model"]["weight"].isfinite().all()


def _late_on_one_rank(directory, bad_step):
    simulated_device.install()
    torch.distributed.init_process_group("gloo")
    onward.seed(0)
    model = nn.Linear(3, 1).to("sim:0")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with onward.Run(directory, {"model": model, "optimizer": optimizer}, every=100) as run:
        for step in run.steps(lambda step: step, 12):
            optimizer.zero_grad()
            is_bad = step == bad_step and torch.distributed.get_rank() == 1 and first_time("spoilt")
            (model(torch.ones(3, device="sim:0")) * (torch.nan if is_bad else step)).sum().backward()
            optimizer.step()


@pytest.mark.parametrize("bad_step", [5, 11])
def test_all_ranks_go_back_for_a_fault_that_one_has_read_late(bad_step):
    for directory, step in (("calm", None), ("run", bad_step)):
        assert all(one.ok() for one in on_two_ranks(_late_on_one_rank, directory, step))
    assert_equal(onward.load("run"), onward.load("calm"))
    assert [one["step"] for one in events("run", "rolled_back")] == [bad_step]


def _unread(directory, trouble, *, reads=False, source=lambda batches: batches):
    """Keeps each step's result, and reads them only after the loop."""
    simulated_device.install()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    rank = int(os.environ.get("RANK", 0))
    onward.seed(0, deterministic=True)
    model, results = Network("sim:0", "sim:0"), []
    optimizer, batches = torch.optim.Adam(model.parameters()), list(torch.randn(24, 4, 3))

    def loss_fn(batch):
        kind = trouble.get(run.position.step) if rank == int(os.environ.get("WORLD_SIZE", 1)) - 1 else None
        kind = kind if kind and first_time(f"{directory} {run.position.step}") else None
        return die() if kind == "kill" else model(batch) * (torch.nan if kind == "nan" else 1)

    with onward.Run(directory, {"model": model, "optimizer": optimizer}, every=10) as run:
        for batch in run.batches(source(batches)):
            results.append(run.step(loss_fn, batch, clip=0.1))
            if reads and not rank:
                assert results[-1].applied
            if not rank:
                torch.save(model.head[1].weight.cpu(), f"{directory}-{run.position.step}.pt")
    print([(loss, aux, one.grad_norm, one[3]) for one in results for loss, aux, *_ in [one]])


def _logged(directory):
    return [(one.step, one.loss, one.norm) for one in step_log.read(Folder(Path(directory)))]


@pytest.mark.parametrize("trouble", [{}, {16: "kill"}, {16: "nan"}, {23: "nan"}], ids=str)
def test_results_that_are_read_late_are_those_that_are_read_at_once(trouble):
    at_once = Forked(_unread, "calm", {}, reads=True).ok()
    assert "kill" not in trouble.values() or Forked(_unread, "run", trouble).wait().code == -9
    assert Forked(_unread, "run", trouble).ok().out == at_once.out and "nan" not in at_once.out
    assert_equal(onward.load("run"), onward.load("calm"))
    assert_equal(*([torch.load(f"{name}-{step}.pt") for step in range(24)] for name in ("run", "calm")))
    assert _logged("run") == _logged("calm") and not events("run", "inexact")
    assert [one["step"] for one in events("run", "rolled_back")] == [n for n in trouble if trouble[n] == "nan"]


@pytest.mark.parametrize("options", [{"reads": True}, {"source": iter}], ids=["it is read", "there is no way back"])
def test_a_step_that_must_be_waited_for_is_retried_in_place(options):
    Forked(_unread, "run", {16: "nan"}, **options).ok()
    assert [one["step"] for one in events("run", "transient")] == [16] and not events("run", "rolled_back")


def _first_rank_reads(directory, trouble):
    _unread(directory, trouble, reads=True)


def test_one_rank_may_read_its_results_while_another_does_not():
    for directory, trouble in (("calm", {}), ("run", {16: "nan"})):
        assert all(one.ok() for one in on_two_ranks(_first_rank_reads, directory, trouble))
    assert_equal(onward.load("run"), onward.load("calm"))
    assert [one["step"] for one in events("run", "rolled_back")] == [16]


def _overflowing(directory, *, reads, drifts=False, until=None, nan_at=None):
    """Its scale grows too high every few steps."""
    simulated_device.install()
    onward.seed(0, deterministic=True)
    model, applied = Network("sim:0", "sim:0"), []
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("sim", 2.0**10, 8.0, 0.125, 3)

    def loss_fn(batch):
        loss = model(batch).half().float() * (1 + drifts * run.position.step / 100)
        return loss * torch.nan if run.position.step == nan_at and first_time("spoilt") else loss

    with onward.Run(directory, {"model": model, "optimizer": optimizer, "scaler": scaler}, every=100) as run:
        for batch in run.steps(lambda _: torch.randn(4, 3), 30):
            applied.append(run.step(loss_fn, batch, clip=0.1))
            assert not reads or applied[-1].loss
            if run.position.step == until:
                break
    print([(one.loss, one.applied) for one in applied])


@pytest.mark.parametrize("options", [{}, {"drifts": True}, {"until": 14}], ids=str)
def test_an_overflow_costs_a_replay_only_if_its_pass_cannot_be_repeated_and_then_only_once(options):
    at_once = Forked(_overflowing, "calm", reads=True, **options).ok()
    assert Forked(_overflowing, "run", reads=False, **options).ok().out == at_once.out
    assert at_once.out.count("False") > 2 and ("until" not in options or at_once.out.endswith("False)]\n"))
    assert_equal(onward.load("run"), onward.load("calm"))
    assert len(events("run", "rolled_back")) == ("drifts" in options)
    assert_equal(*([one.applied for one in step_log.read(Folder(Path(name)))] for name in ("run", "calm")))


def test_a_break_just_after_an_unchecked_fault_halts_and_the_next_start_ends_rightly():
    Forked(_overflowing, "calm", reads=True, until=13).ok()
    assert "Run again" in Forked(_overflowing, "run", reads=False, until=13, nan_at=13).wait().err
    Forked(_overflowing, "run", reads=False, until=13, nan_at=13).ok()
    assert_equal(onward.load("run"), onward.load("calm"))


def _as_a_tuple():
    simulated_device.install()
    model = Network("sim:0", "sim:0")
    with onward.Run("run", {"model": model, "optimizer": torch.optim.SGD(model.parameters())}, every=100) as run:
        for batch in run.steps(lambda _: torch.randn(4, 3), 9):
            step = run.step(lambda one: (model(one), "aux"), batch)
            if run.position.step == 7:
                stalls = simulated.stalls
                assert step.aux == "aux" and simulated.stalls == stalls
                plain = onward.Step(*step)
                assert simulated.stalls == stalls + 1 and plain.applied and plain.loss > 0
                assert (len(step), repr(step), copy.copy(step)) == (4, repr(plain), plain)
                assert step._asdict() == plain._asdict() and not hasattr(step, "norm")


def test_a_result_that_is_still_on_the_device_reads_as_a_step():
    Forked(_as_a_tuple).ok()


def _overflow_down_to_the_least_scale(directory, reads):
    simulated_device.install()
    onward.seed(0, deterministic=True)
    model = nn.Linear(3, 1).to("sim:0")
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), torch.amp.GradScaler("sim", 1.0)
    tracked, policy = {"model": model, "optimizer": optimizer, "scaler": scaler}, onward.Policy(min_scale=1.0)
    with onward.Run(directory, tracked, every=100, policy=policy) as run:
        for batch in run.batches([torch.full([1, 3], float(step != 9)) for step in range(14)]):
            step = run.step(lambda one: (model(one.to("sim:0")) - model.bias).abs().sqrt().sum(), batch)
            assert not reads or step.loss is not None


def test_an_overflow_at_the_least_scale_is_a_fault_even_if_it_is_seen_late():
    for directory in ("calm", "run"):
        Forked(_overflow_down_to_the_least_scale, directory, directory == "calm").ok()
    assert_equal(onward.load("run"), onward.load("calm"))
    assert quarantined("run") == quarantined("calm") == [9] and len(events("run", "rolled_back")) == 1

"""The code that only CUDA reaches, against stand-ins that claim to be it."""

import os
import time

import pytest
import simulated_device
import stand_in_cuda
import torch
from processes import Forked, die, first_time
from stand_in_cuda import cuda
from torch import nn
from training import events, status

import onward
from onward.checkpoint import device_to_host, staging, tensor_file
from onward.errors import UsageError

pytestmark = pytest.mark.usefixtures("in_tmp_path")
PINNED = 1 << 20


def _transfer(free, left_out):
    stand_in_cuda.install(free=free, left_out=left_out)
    staging._CHECKED = 0
    weights, lender = torch.arange(PINNED * 1.0).to("sim:0"), staging.Staging(print)
    weights.add_(1)
    contents = lender.copy(tensor_file.blocks({"weights": weights}))
    weights.add_(1)
    if left_out != "wait in the writer":
        contents.wait()
    is_right = torch.equal(contents.tensors[0].view(torch.float32), torch.arange(PINNED) + 1.0)
    print(len(cuda.pinned), "race" if cuda.races else "right" if is_right else "wrong")


@pytest.mark.parametrize(
    ("free", "left_out", "expected"),
    [
        (1 << 40, "", "right"),
        (0, "", "right"),
        (0, "wait for training", "race"),
        (0, "wait for the side stream", "race"),
        (1 << 40, "record_stream", "wrong"),
        (1 << 40, "wait in the writer", "wrong"),
    ],
)
def test_a_transfer_is_right_and_needs_each_of_its_waits(free, left_out, expected):
    assert Forked(_transfer, free, left_out).ok().out == f"1 {expected}\n"


def _count(facts, on_step=lambda step: None):
    stand_in_cuda.install(**facts)
    weights = torch.arange(PINNED * 1.0).to("sim:0")
    with onward.Run("run", {"weights": weights}, every=2, keep=20) as run:
        for step in run.steps(lambda step: step, 9):
            weights.add_(1)
            on_step(step)
    assert not (cuda.races or cuda.illegal or cuda.pinned), cuda


def _saved_steps():
    steps = [one["step"] for one in status("run")["checkpoints"]]
    assert all(torch.equal(onward.load("run", step)["weights"], torch.arange(PINNED * 1.0) + step) for step in steps)
    return steps


@pytest.mark.parametrize("facts", [{}, {"free": 0}, {"can_pin": False}], ids=str)
def test_each_checkpoint_has_the_weights_of_its_step(facts):
    Forked(_count, facts).ok()
    assert len(_saved_steps()) >= 3 and not events("run", "warning")


@pytest.mark.parametrize("transfer", [1, 2])
def test_a_copy_that_comes_out_wrong_is_never_published(transfer):
    said = Forked(_count, {"garbles": range(transfer, 99)}).ok().err
    steps = _saved_steps()
    assert said.count("has other bytes than the device") == 1 and (steps[0], steps[-1]) == (0, 9)


def _without_streams():
    def refuse(*_):
        raise TypeError("no such call")

    device_to_host.DeviceToHost._start_on = refuse
    _count({})


def test_a_call_that_the_real_device_refuses_leads_to_the_plain_copy():
    assert "failed (TypeError: no such call)" in Forked(_without_streams).ok().err and _saved_steps()[-1] == 9


def _slowly():
    device_to_host._PATIENCE, stand_in_cuda._LATENCY = 0, 0.3
    _count({})


def test_a_transfer_that_takes_long_is_waited_for_on_its_stream():
    Forked(_slowly).ok()
    assert _saved_steps()[-1] == 9


def _capture_while_writing():
    write = tensor_file.write_synced
    tensor_file.write_synced = lambda *given: time.sleep(0.02) or write(*given)

    def capture(step):
        with stand_in_cuda.capturing():
            time.sleep(0.1)

    _count({}, capture)


def test_the_writer_makes_no_call_that_would_spoil_a_capture():
    Forked(_capture_while_writing).ok()
    assert _saved_steps()[-1] == 9


def _capture_a_step(guarded):
    stand_in_cuda.install()
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 1)).to("sim:0")
    optimizer, ids = torch.optim.SGD(model.parameters(), 0.1), torch.tensor([1, 2]).to("sim:0")
    with onward.Run("run", {"model": model, "optimizer": optimizer}) as run:
        for _ in run.steps(lambda step: step, 3):
            with stand_in_cuda.capturing():
                if guarded:
                    with pytest.raises(UsageError, match="CUDA graph"):
                        run.step(lambda _: model(ids).sum(), None)
                model(ids).sum().backward()
                optimizer.step()
    assert not cuda.illegal, cuda.illegal


@pytest.mark.parametrize("guarded", [False, True])
def test_nothing_is_read_from_the_device_in_a_step_that_is_captured(guarded):
    Forked(_capture_a_step, guarded).ok()


def _recurrent(deterministic):
    stand_in_cuda.install()
    onward.seed(0, deterministic=deterministic)
    model = nn.ModuleList([nn.Linear(2, 1).to("sim:0"), layer := nn.LSTM(2, 2, 2, dropout=0.5)])
    layer.weight_ih_l0 = nn.Parameter(layer.weight_ih_l0.detach().to("sim:0"))
    torch.__future__.set_swap_module_params_on_conversion(False)
    with onward.Run("run", {"model": model, "optimizer": torch.optim.SGD(model[0].parameters())}, every=2) as run:
        for batch in run.steps(lambda _: torch.randn(3, 2), 6):
            run.step(lambda one: model[0](one.to("sim:0")).sum(), batch)
            if run.position.step == 3 and first_time("killed"):
                onward.load("run")
                die()
    print(cuda.seedings)


@pytest.mark.parametrize("deterministic", [False, True])
def test_cudnn_is_seeded_in_each_step_only_for_deterministic_kernels_and_else_a_resume_says_so(deterministic):
    assert Forked(_recurrent, deterministic).wait().code == -9
    assert Forked(_recurrent, deterministic).ok().out == f"{4 * deterministic}\n"
    assert ["cuDNN" in one["reason"] for one in events("run", "inexact")] == [True] * (not deterministic)


def _with_a_frozen_base():
    simulated_device.install()
    onward.seed(0)
    model = nn.Sequential(nn.Linear(1024, 1024).requires_grad_(False), nn.Linear(1024, 2)).to("sim:0")
    optimizer, scaler = torch.optim.SGD(model[1].parameters(), 1e-3), torch.amp.GradScaler("sim", 2.0**10)

    def loss_fn(batch):
        (loss := model(batch.to("sim:0")).square().mean()).register_hook(
            lambda scale: scale * (torch.inf if run.position.step == 5 and float(scale) > 600 else 1)
        )
        return loss

    with onward.Run("run", {"model": model, "optimizer": optimizer, "scaler": scaler}, every=2) as run:
        for batch in run.steps(lambda _: torch.randn(2, 1024), 10):
            run.step(loss_fn, batch)
            if run.position.step == 7 and first_time("killed"):
                print(simulated_device.state.bytes_to_host / model[0].weight.nbytes, flush=True)
                os._exit(1)
    assert scaler.get_scale() == 2.0**9
    print(simulated_device.state.bytes_to_host / model[0].weight.nbytes)


def test_frozen_weights_cross_to_the_host_once_in_a_run():
    first, second = float(Forked(_with_a_frozen_base).wait().out), float(Forked(_with_a_frozen_base).ok().out)
    assert 1 < first < 1.1 and second < 0.1 and not status("run")["inexact"]


def _ruined_while_starting():
    stand_in_cuda.install()
    weights, lender = torch.arange(PINNED * 1.0).to("sim:0"), staging.Staging(print)
    simulated_device.state.ruined = True
    with pytest.raises(torch.AcceleratorError):
        lender.copy(tensor_file.blocks({"weights": weights}))


def test_a_ruined_device_is_not_taken_for_a_copy_that_cannot_be_trusted():
    assert not Forked(_ruined_while_starting).ok().out

"""What only a GPU can show."""

import warnings

import pytest
import torch
from processes import Forked
from training import assert_equal, make_model

import onward
from onward.utils import digests

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")


def _train(directory, steps, every, reads=None, device="cuda"):
    onward.seed(0, deterministic=True)
    model = make_model(200_000).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    with onward.Run(directory, {"model": model, "optimizer": optimizer}, every=every, keep=9) as run:
        for batch in run.steps(lambda _: torch.randn(8, 6), steps):
            with warnings.catch_warnings(record=True) as waits:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                step = run.step(lambda one: model(one.to(device, non_blocking=True)).square().mean(), batch, clip=0.1)
                assert not reads or step.loss > 0
                torch.cuda.set_sync_debug_mode("default")
            if reads is not None and run.position.step > 5:
                assert sum("synchronizing" in str(one.message) for one in waits) == int(reads)


@pytest.mark.parametrize("reads", [False, True])
def test_a_healthy_step_waits_for_the_device_only_if_its_loss_is_read(tmp_path, reads):
    Forked(_train, tmp_path, 10, 100, reads=reads).ok()


@pytest.mark.parametrize("index", range(min(2, torch.cuda.device_count())))
def test_a_snapshot_is_not_touched_by_the_steps_after_it_and_resumes_exactly(tmp_path, index):
    Forked(_train, tmp_path / "whole", 6, 1).ok()
    for steps in (3, 6):
        Forked(_train, tmp_path / "parts", steps, "auto", device=f"cuda:{index}").ok()
        assert_equal(dict(onward.load(tmp_path / "parts")), dict(onward.load(tmp_path / "whole", steps)))


def _digest(dtype):
    values = torch.randn(3_000_001).to(dtype)
    assert digests.sums([values.cuda()]) == digests.sums([values])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_sums_of_a_digest_wrap_round_as_on_the_host(dtype):
    Forked(_digest, dtype).ok()

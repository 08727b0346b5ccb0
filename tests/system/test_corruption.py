"""A machine that computes wrongly."""

import random
import socket
import time

import pytest
import torch
from processes import first_time
from test_distributed import assert_same_weights, succeed
from training import assert_equal, events, fit, fixed_batches, small_model, status, train

import onward
from onward.drill import bit_flips

pytestmark = pytest.mark.usefixtures("in_tmp_path")
EVERY_STEP = onward.Policy(audit=1.0)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def flipping(kind, steps, seed=0):
    draws = random.Random(seed)

    def loss(run, model, scores, batch):
        if run.position.step in steps and first_time(f"{run.directory}-{run.position.step}"):
            if kind == "gradient":
                handle = bit_flips.in_gradient(model[0].weight, draws, lambda: not handle.remove())
            else:
                bit_flips.flip(scores if kind == "activation" else model[0].weight, draws)
        return torch.nn.functional.cross_entropy(scores, batch[1])

    return loss


@pytest.mark.parametrize("kind", ["gradient", "activation", "weight"])
@pytest.mark.quick("gradient")
def test_a_flipped_bit_is_never_applied_and_the_machine_is_named(kind, deterministic):
    expected = train("calm")
    for seed in range(4):
        assert_equal(train(folder := f"run-{seed}", policy=EVERY_STEP, loss=flipping(kind, [7], seed)), expected)
        assert all(socket.gethostname() in event["machine"] for event in events(folder, "corruption"))
    assert sum(len(events(f"run-{seed}", "corruption")) for seed in range(4)) >= 3  # a low bit may be rounded away


def test_repeated_faults_halt(deterministic):
    with pytest.raises(
        onward.Halt, match=f"3 audited steps came out wrong on this machine .{socket.gethostname()}, cpu"
    ):
        train("run", policy=EVERY_STEP, loss=flipping("gradient", [2, 4, 6]))
    assert_equal(train("run"), train("calm"))


def test_a_healthy_audited_run_has_the_same_bits_and_no_alarm(deterministic):
    assert_equal(train("run", policy=EVERY_STEP, group=2), train("calm", group=2))
    assert {event["event"] for event in events("run")} == {"started", "saved", "finished"}


@pytest.mark.parametrize("share", [1.0, 0.3])
def test_kernels_that_are_not_deterministic_raise_no_alarm(share):
    noise = random.SystemRandom()
    fit(
        "run",
        small_model(),
        policy=onward.Policy(audit=1.0),
        loss=lambda _, value: value * (1 + 1e-5 * noise.random() * (noise.random() < share)),
    )
    assert not events("run", "corruption") and status("run")["state"] == "finished"


@pytest.mark.parametrize("first", [0, 9])
def test_a_script_that_changes_its_own_weights_is_not_taken_for_the_hardware(first):
    def script(directory, **options):
        model = small_model()

        def clamp(run):
            for parameter in model.parameters() if run.position.step >= first else ():
                parameter.data.mul_(0.99)

        return fit(directory, model, body=clamp, epochs=4, **options)

    assert_equal(script("run", policy=EVERY_STEP), script("calm"))
    assert not events("run", "corruption") and len(events("run", "rolled_back")) == bool(first)


def test_audits_keep_to_their_share_of_the_time(monkeypatch):
    clock, model = onward.ignore([0.0]), small_model()
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    model.register_forward_hook(lambda *_: clock.__setitem__(0, clock[0] + 1))
    fit("run", model, source=fixed_batches(200), epochs=1, every=1000, policy=onward.Policy(audit=0.05))
    assert 8 <= clock[0] - 200 <= 10


def test_a_replica_that_differs_is_named_and_the_run_goes_back():
    succeed("calm")
    succeed("run", flip=[[2, 5]])
    assert_same_weights("run", "calm")
    (rollback,), (verdict,) = events("run", "rolled_back"), events("run", "corruption")
    assert rollback["to"] == 4 and verdict["machine"] == f"rank 2 ({socket.gethostname()}, cpu)"


def test_replicas_that_the_script_itself_sets_apart_cost_one_replay():
    succeed("run", 2, apart=5)
    assert len(events("run", "rolled_back")) == 1 and not events("run", "corruption")
    assert "the script does that" in events("run", "warning")[0]["message"]


@pytest.mark.parametrize("fsdp", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["ddp", "fsdp"])
def test_several_ranks_audit_together(fsdp):
    succeed("calm", 2, fsdp=fsdp, epochs=1)
    succeed("run", 2, fsdp=fsdp, epochs=1, policy={"audit": 1.0}, wrong_loss=[[1, 3]])
    assert_same_weights("run", "calm")
    assert events("run", "corruption")[0]["machine"].startswith("rank 1 ")

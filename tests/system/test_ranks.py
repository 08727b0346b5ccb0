"""Ranks that differ, fall out of step, or change in number."""

import contextlib
import functools
import json
import math
import os
import random
import signal
import socket
import tempfile
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import Forked
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils import data
from training import assert_equal, crash_at, crashed, events, fixed_batches, small_model, status, told

import onward
from onward.distributed import comm, sockets, stragglers
from onward.distributed.sockets import Sockets
from onward.utils import digests

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def _rank(function, rank, world, meeting, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{meeting}/here", rank=rank, world_size=world)
    comm.TICK = stragglers.TICK = 0.25
    stragglers._DEADLOCK_AFTER, stragglers._REPORT_AFTER = 1.5, 3.0
    function(rank, *arguments)


def on_ranks(function, *arguments, world=2):
    with tempfile.TemporaryDirectory() as meeting:
        ranks = [Forked(_rank, function, rank, world, meeting, arguments) for rank in range(world)]
        try:
            return [rank.wait(60) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill() if rank.is_alive() else None


def all_succeed(function, *arguments, world=2):
    return [rank.ok() for rank in on_ranks(function, *arguments, world=world)]


def _nearly_equal(rank):
    def script(stop=None):
        weight = torch.ones(4096, requires_grad=True)
        with onward.Run("run", {"weight": weight}, every=1) as run:
            for _ in run.steps([0], 3):
                crash_at(stop)(run)
                weight.data[1 + rank] += 2**-20  # the ranks' sums stay equal
        return weight

    crashed(script, 2)
    assert (script() != 1).nonzero().tolist() == [[1 + rank]]


def test_tensors_that_differ_in_one_bit_between_ranks_are_both_stored():
    all_succeed(_nearly_equal)


def _wrapped_shards(rank):
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.two_tensor import TwoTensor
    from torchao.float8 import LinearMMConfig
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

    mesh = dist.init_device_mesh("cpu", (2,))

    def weights(wrap, scale):
        pieces = {name: wrap(torch.full((2, 3), scale * (number + rank / 2))) for number, name in enumerate("ab", 1)}
        return {name: DTensor.from_local(piece, mesh, [Shard(0)], run_check=False) for name, piece in pieces.items()}

    wraps = {
        "float8": lambda one: WeightWithDynamicFloat8CastTensor(one, LinearMMConfig(), torch.float8_e4m3fn),
        "two": lambda one: TwoTensor(one, -one),
    }
    for name, wrap in wraps.items():
        for scale in (1.0, 0.0):
            with onward.Run(name, tracked := weights(wrap, scale), accept="model") as run:
                list(run.steps([0], 1))
        assert digests.of(tracked) == digests.of(weights(wrap, 1.0))


def test_sharded_subclasses_of_one_shape_are_each_stored():
    pytest.importorskip("torchao")
    all_succeed(_wrapped_shards)
    assert {name: one[:, 0].tolist() for name, one in onward.load("float8").items()} == {
        "a": [1, 1, 1.5, 1.5],
        "b": [2, 2, 2.5, 2.5],
    }


def _drawing(rank, epochs):
    onward.seed(0)
    with onward.Run("run", {}) as run:
        for _ in run.epochs(epochs):
            for _ in run.batches([0]):
                print(torch.rand(()).item())


def test_a_rank_that_is_new_gets_a_random_stream_of_its_own():
    all_succeed(_drawing, 1, world=1)
    assert len({rank.out for rank in all_succeed(_drawing, 2, world=3)}) == 3


def _zero(rank, directory, stop=None):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(small_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    with onward.Run(directory, {"model": model, "optimizer": optimizer, "schedule": schedule}, every=1) as run:
        for batch in run.steps(fixed_batches(8)[rank::2], 8):
            crash_at(stop)(run)
            run.step(lambda x: model(x).square().mean(), batch)
            schedule.step()


def test_zero_resumes_exactly_and_refuses_another_number_of_ranks():
    all_succeed(_zero, "calm")
    on_ranks(_zero, "run", 3)
    (alone,) = on_ranks(_zero, "run", world=1)
    assert alone.code == 3 and "shared out among 2 ranks" in alone.err
    all_succeed(_zero, "run")
    assert_equal(onward.load("run"), onward.load("calm"))


def _straying(rank, how, by_hand=False, buffers=False, **policy):
    model = nn.parallel.DistributedDataParallel(small_model(*[nn.BatchNorm1d(6)] * buffers))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    points = torch.cat(fixed_batches(8))
    loader = data.DataLoader(points, 4, sampler=None if how == "no sampler" else data.DistributedSampler(points))

    def loss_fn(batch):
        loss = model(batch).square().mean()
        if strays and how in ("constant", "detached"):
            return torch.zeros((), requires_grad=how == "detached")
        return loss

    with onward.Run("run", {"model": model, "optimizer": optimizer}, policy=onward.Policy(**policy)) as run:
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                strays = rank == 1 and run.position.step == 2
                if strays and how == "continue":
                    continue
                if strays and how == "break":
                    break
                if strays and how == "slow":
                    time.sleep(5)
                if strays and how == "frozen":
                    os.kill(os.getpid(), signal.SIGSTOP)
                if by_hand:
                    loss_fn(batch).backward()
                    optimizer.step()
                else:
                    run.step(loss_fn, batch)


@pytest.mark.parametrize(
    ("how", "by_hand", "buffers"),
    [("continue", False, False), ("continue", False, True), ("continue", True, False), ("break", False, False)],
)
def test_a_rank_that_takes_another_path_is_named_with_its_place(how, by_hand, buffers):
    ranks = on_ranks(_straying, how, by_hand, buffers)
    assert all(rank.code for rank in ranks) and ranks[1].code == 3
    (halt,) = events("run", "halted")
    assert all(
        words in halt["message"].lower() for words in ("out of step", "rank 0", "rank 1", "step 2", "test_ranks.py")
    )


@pytest.mark.parametrize("how", ["constant", "detached"])
def test_a_loss_that_reaches_no_parameter_on_one_rank_skips_the_step_on_all(how):
    ranks = on_ranks(_straying, how)
    assert [rank.code for rank in ranks] == [0, 0] or how == "constant"
    assert "depends on no parameter on rank 1" in ranks[0].err or "does not require grad" in ranks[1].err


def test_a_slow_rank_is_named_and_waited_for():
    all_succeed(_straying, "slow")
    (notice,) = events("run", "notice")
    assert "for rank 1, which is in the loop's body in step 2" in notice["message"] and status("run")["step"] == 8


def _giving_up(rank):
    _straying(rank, "frozen", rank_wait=2)


@pytest.mark.parametrize("on_each_machine", ["1", "2"])
def test_the_wait_for_a_rank_that_does_not_answer_ends(on_each_machine, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", on_each_machine)
    with tempfile.TemporaryDirectory() as meeting:
        first, second = (Forked(_rank, _giving_up, rank, 2, meeting, ()) for rank in range(2))
        try:
            assert "for rank 1, which does not answer" in first.wait(60).err
        finally:
            second.kill()
    assert events("run", "crashed")[0]["kind"] == "peer"


def test_ranks_with_the_same_samples_get_a_warning():
    all_succeed(_straying, "no sampler")
    assert "Ranks 0 and 1 have the same samples" in told("run")


class _Hidden(torch.autograd.Function):
    """Gives a NaN loss with finite gradients."""

    forward = staticmethod(lambda _, loss: loss * torch.nan)
    backward = staticmethod(lambda _, gradient: gradient)


def _voting(rank, directory, trouble, kind="ddp", **options):
    """Prints a healthy step's votes, those of them between its passes, and those that were all-reduces of gloo's."""
    onward.seed(0)
    onward.ignore(trouble)
    if kind.endswith("machines"):
        os.environ["LOCAL_WORLD_SIZE"] = "1"
        sockets._MOST_OVER_TCP = 1 if kind == "many machines" else 2
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model.register_buffer("mask", torch.full((9,), torch.finfo(torch.float32).min))
    if kind == "fsdp":
        network = fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    elif kind.startswith("unused"):
        model.spare = nn.Parameter(torch.ones(1))
        network = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)
    else:
        network = nn.parallel.DistributedDataParallel(model)
    optimizer, counts, inside = torch.optim.AdamW(model.parameters()), [], onward.ignore(set())
    if kind == "unused and zeroed":
        optimizer.zero_grad = functools.partial(optimizer.zero_grad, set_to_none=False)

    def loss_fn(batch):
        fault = trouble.pop(run.position.step, "") if rank else ""
        if fault == "before":
            raise ValueError(fault)
        loss = network(batch).square().mean()
        if fault == "after":
            raise ValueError(fault)
        if fault == "buffer":
            model[1].running_mean.data[0] = torch.inf
        before = spy.call_count
        loss.register_hook(lambda _: inside.add(spy.call_count - before) if run.position.step > 4 else None)
        return _Hidden.apply(loss) if fault == "loss" else loss * math.nan if fault == "gradient" else loss

    def by_hand(batch):
        optimizer.zero_grad()
        (loss := loss_fn(batch)).backward()
        optimizer.step()
        return loss

    vote = comm.Communicator._all_reduce
    with (
        mock.patch.object(comm.Communicator, "_all_reduce", autospec=True, side_effect=vote) as spy,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as gloo,
        mock.patch("onward.session.votes._LONG_STEP", 99),
        onward.Run(directory, {"model": model, "optimizer": optimizer}, every=100, **options) as run,
    ):
        for batch in run.steps(lambda _: torch.randn(4, 6), 16):
            run.log(loss=by_hand(batch) if kind == "by hand" else run.step(loss_fn, batch, clip=0.1).loss)
            counts.append((spy.call_count, gloo.call_count))
    votes, through_gloo = ((last - earlier) / 3 for last, earlier in zip(counts[-1], counts[-4], strict=True))
    print(json.dumps([votes, max(inside), through_gloo]))


@pytest.mark.parametrize(
    ("kind", "options", "votes"),
    [
        ("ddp", {}, [1, 0, 0]),
        ("two machines", {}, [1, 0, 0]),
        ("many machines", {}, [1, 0, 1]),
        ("by hand", {}, [1, 0, 0]),
        ("ddp", {"best": "max:other"}, [2, 0, 0]),
        ("ddp", {"policy": onward.Policy(spikes="skip")}, [2, 0, 0]),
        ("unused", {}, [2, 0, 0]),
        ("fsdp", {}, [2, 1, 0]),
    ],
)
def test_the_votes_of_a_healthy_step(kind, options, votes):
    for rank in on_ranks(functools.partial(_voting, **options), "run", {}, kind):
        assert json.loads(rank.ok().out) == votes


@pytest.mark.parametrize(
    "kind",
    [
        "ddp",
        "two machines",
        "unused",
        "unused and zeroed",
        pytest.param("fsdp", marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="it needs torch 2.13")),
    ],
)
def test_every_kind_of_failure_reaches_the_other_ranks_through_the_gradients(kind):
    all_succeed(_voting, "calm", {}, kind)
    all_succeed(_voting, "run", {3: "before", 5: "after", 7: "buffer", 9: "loss", 11: "gradient"}, kind)
    assert_equal(onward.load("run"), onward.load("calm"))
    assert [one["step"] for one in events("run", "transient")] == [3, 5, 7, 9, 11]
    assert not events("run", "rolled_back")


@pytest.mark.parametrize("step", [6, 15], ids=["before a fetch", "before the last checkpoint"])
def test_a_step_by_hand_that_fails_on_one_rank_is_rolled_back_on_all(step):
    all_succeed(_voting, "calm", {}, "by hand")
    all_succeed(_voting, "run", {step: "gradient"}, "by hand")
    assert_equal(onward.load("run"), onward.load("calm"))
    assert [one["step"] for one in events("run", "rolled_back")] == [step]


def _maxima(rank, temporary):
    tempfile.tempdir = temporary if rank == 2 else None
    with contextlib.closing(comm.Communicator(print)) as ranks:
        for seed in range(200):
            draw = random.Random(seed)
            count = draw.randrange(11)
            rows = [[draw.randrange(-(2**63), 2**63) for _ in range(count)] for _ in range(ranks.world)]
            assert ranks.all_reduce_max(rows[rank]) == list(map(max, *rows))
        print(ranks._sockets is not None)


@pytest.mark.parametrize(("temporary", "local"), [(None, "True"), ("missing", "False"), ("long" * 30, "False")])
def test_votes_give_the_maxima_and_all_ranks_use_gloo_if_one_can_have_no_socket(temporary, local, tmp_path):
    (tmp_path / ("long" * 30)).mkdir()
    folder = temporary and str(tmp_path / temporary)
    assert [rank.out.strip() for rank in all_succeed(_maxima, folder, world=3)] == [local] * 3
    assert not list((tmp_path / ("long" * 30)).iterdir())


def test_a_connection_without_the_token_is_not_taken_for_a_rank():
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for said in (b"GET / HTTP/1.1\r\n", b"", b"token, vote"):
            stack.enter_context(socket.create_connection(listener.getsockname())).sendall(said)
        assert sockets._accept(listener, b"token", stack).recv(9) == b", vote"


def test_a_vote_that_was_interrupted_does_not_pair_with_a_later_one():
    first, second = (Sockets([end]) for end in socket.socketpair())
    for end in first._sockets + second._sockets:
        end.settimeout(0.01)
    interrupt = mock.Mock(side_effect=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        first.all_reduce_max([90], interrupt)
    assert second.all_reduce_max([80], interrupt) == [90]
    with pytest.raises(KeyboardInterrupt):
        second.all_reduce_max([2], interrupt)
    assert first.all_reduce_max([1], interrupt) == [2]
    second.close()
    with pytest.raises(ConnectionError):
        first.all_reduce_max([1], interrupt)
    first.close()

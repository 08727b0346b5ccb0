"""Each faster way gives what the ordinary one does."""

import os
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from processes import Forked
from torch import nn
from torch.nn.utils import parametrizations, prune
from training import assert_equal, events, flip_bit

import onward
from onward.checkpoint import tensor_file
from onward.checkpoint.staging import Staging
from onward.guard import gradients
from onward.state import rng
from onward.state.handlers.module import ModuleHandler

DRAWS = [
    random.random, lambda: random.gauss(0, 1), np.random.random, np.random.normal, lambda: torch.randn(()).item(),
    lambda: random.seed(1), lambda: np.random.seed(1), lambda: random.getrandbits(624 * 32),
]  # fmt: skip


@given(st.lists(st.tuples(st.lists(st.sampled_from(DRAWS), max_size=3), st.sampled_from(DRAWS)), max_size=12))
def test_draws_in_a_preserved_block_leave_no_trace(rounds):
    rng.seed(0)
    expected = [outside() for _, outside in rounds]
    rng.seed(0)
    for (insides, outside), value in zip(rounds, expected, strict=True):
        with rng.Preserved():
            for draw in insides:
                draw()
                assert rng.capture()["python"] == random.getstate()
        assert outside() == value


def _with_another_bit_generator():
    for bits in (np.random.MT19937(1), np.random.PCG64(2), np.random.MT19937(3)):
        np.random.set_bit_generator(bits)
        state, expected = rng.capture(), np.random.random()
        rng.restore(state)
        assert np.random.random() == expected


def test_numpys_global_generator_may_be_replaced():
    Forked(_with_another_bit_generator).ok()


@given(
    st.lists(st.sampled_from([torch.float32, torch.bfloat16, torch.float64]), min_size=1, max_size=3),
    st.floats(0.9, 1.1), st.sampled_from([1e-6, 1.0, 1e6]),
)  # fmt: skip
def test_the_norm_and_clipping_have_torchs_bits(dtypes, limit, scale):
    torch.manual_seed(0)
    ours, theirs = ([torch.zeros(50, dtype=dtype, requires_grad=True) for dtype in dtypes] for _ in range(2))
    for own, other in zip(ours, theirs, strict=True):
        other.grad = scale * torch.randn_like(own)
        own.grad = other.grad.clone()
    norm = gradients.norm_of(ours)
    gradients.clip(ours, limit * norm.item(), norm, norm.item())
    assert torch.equal(norm, torch.nn.utils.clip_grad_norm_(theirs, limit * norm.item()))
    assert all(torch.equal(own.grad, other.grad) for own, other in zip(ours, theirs, strict=True))


def test_an_optimizers_own_zero_grad_is_called():
    class Keeping(torch.optim.SGD):
        def zero_grad(self):
            super().zero_grad(set_to_none=False)

    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    gradients.clear(Keeping([weight]))
    assert weight.grad.tolist() == [0, 0]


def bytes_of(contents):
    return b"".join(contents)


@pytest.mark.parametrize("size", [3, 1_200_000])
def test_a_snapshot_keeps_its_bytes_while_later_ones_come_and_go(size):
    staging = Staging()
    live = {"odd": torch.ones(3, dtype=torch.bool), "big": torch.rand(size), "turned": torch.rand(2, 3).double().t()}
    contents = tensor_file.blocks(live | {"scalar": torch.tensor(1), "empty": torch.ones(0)})
    held, expected = staging.copy(contents), bytes_of(contents)
    for _ in range(3):
        live["big"] += 1
        assert bytes_of(staging.copy(contents)) == bytes_of(contents) != expected
    assert bytes_of(held) == expected


def _across_a_fork():
    staging, contents = Staging(), tensor_file.blocks({"big": torch.rand(1_200_000)})
    first = staging.copy(contents)
    address = first.tensors[0].data_ptr()
    if not (child := os.fork()):
        del first
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and bytes_of(first) == bytes_of(contents)
    del first
    assert staging.copy(contents).tensors[0].data_ptr() == address


def test_a_snapshots_memory_is_used_again_and_a_worker_cannot_spoil_it():
    Forked(_across_a_fork).ok()


@pytest.mark.parametrize("place", [0, 2_500_000, -1])
def test_a_nan_in_a_large_weight_is_seen_before_it_is_saved(tmp_path, place):
    weight, pending = torch.zeros(5_000_001, requires_grad=True), onward.ignore([torch.nan])
    with onward.Run(tmp_path, {"weight": weight, "other": torch.ones(100_000)}, every=1, keep=9) as run:
        for _ in run.steps([0], 3):
            if run.position.step == 1 and pending:
                weight.data[place] = pending.pop()
    assert len(events(tmp_path, "rolled_back")) == 1
    assert all(onward.load(tmp_path, step)["weight"].isfinite().all() for step in range(4))


def test_a_load_gives_each_byte_and_misses_no_flipped_bit(tmp_path):
    tracked = {str(number): torch.rand(size) for number, size in enumerate([3_000_001, 0, *range(1200), 1_500_000])}
    with onward.Run(tmp_path, tracked) as run:
        list(run.steps([0], 0))
    (path,) = tmp_path.rglob("state.safetensors")
    assert_equal(dict(onward.load(path.parent)), tracked)
    for place in (0.1, 0.7, 0.999):
        flip_bit(path, place)
        with pytest.raises(onward.Halt, match="does not match its checksum"):
            onward.load(path.parent)
        flip_bit(path, place)


@given(st.lists(st.tuples(st.integers(0, 90), st.sampled_from([torch.uint8, torch.float32, torch.float64]))), st.data())
def test_a_file_that_is_read_in_stretches_comes_back_whole_or_not_at_all(tmp_path_factory, sizes, data):
    tensors = {str(n): torch.arange(n, n + size).to(dtype) for n, (size, dtype) in enumerate(sizes)}
    entry = tensor_file.write_synced(path := tmp_path_factory.getbasetemp() / "stretches", tensor_file.blocks(tensors))
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(tensor_file, "_BLOCK", data.draw(st.integers(1, 300)) + 20)
        assert_equal(dict(sorted(tensor_file.read_verified(path, entry).items())), dict(sorted(tensors.items())))
        (damaged := bytearray(path.read_bytes()))[data.draw(st.integers(0, entry["bytes"] - 1))] ^= 1
        path.write_bytes(damaged)
        assert tensor_file.read_verified(path, entry) is None


def _rename_a_weight(model):
    layer = model["table"]
    layer._parameters = {name + "_": one for name, one in layer._parameters.items()}


def _resize_a_weight(model):
    weight = next(model["table"].parameters())
    weight.data = torch.zeros(len(weight) + 1, 2)


EDITS = [
    _rename_a_weight,
    _resize_a_weight,
    lambda model: model["body"].append(nn.BatchNorm1d(2)),
    lambda model: model["body"].insert(0, nn.LazyLinear(2)),
    lambda model: [one(torch.ones(1, 2)) for one in model["body"] if isinstance(one, nn.LazyLinear)],
    lambda model: model["body"].__delitem__(slice(1, 2)),
    lambda model: model["body"].register_forward_hook(print),
    lambda model: model["body"]._forward_hooks.clear(),
    lambda model: model["body"].register_buffer("count", None),
    lambda model: setattr(model["body"], "_buffers", {"other": None}),
    lambda model: model.update({"head": nn.Linear(2, 2)}),
    lambda model: model.update({"wrapped": nn.DataParallel(model["head"])}),
    lambda model: model.update({"own": Unlisted(nn.Linear(2, 2))}),
    lambda model: [setattr(one, "hides", not one.hides) for one in model.children() if isinstance(one, Unlisted)],
    lambda model: setattr(model["head"], "bias", nn.Parameter(torch.zeros(2))),
    lambda model: setattr(model["head"], "bias", None),
    lambda model: next(model["table"].parameters()).register_hook(print),
    lambda model: model.update({"head": prune.identity(nn.Linear(2, 2), "weight")}),
    lambda model: "weight" in model["head"]._parameters and parametrizations.weight_norm(model["head"]),
    lambda model: setattr(model["table"], "__class__", type("Other", (nn.Embedding,), {})),
]


class Unlisted(nn.Sequential):
    hides = False

    def named_modules(self, *given, **named):
        return list(super().named_modules(*given, **named))[: 1 if self.hides else None]


def _described(handler):
    layers = handler.layers()
    tables = dict(layers.named), layers.modules, layers.parameters
    ids = [[(key, id(one)) for key, one in table.items()] for table in tables]
    return ids, list(layers.buffer_slots.items()), list(layers.structure().items())


@given(st.lists(st.sampled_from(EDITS), max_size=8))
def test_what_is_remembered_of_a_models_layers_follows_every_edit(edits):
    model = nn.ModuleDict({"table": nn.Embedding(2, 2), "body": nn.Sequential(nn.ReLU()), "head": nn.Linear(2, 2)})
    handler = ModuleHandler("model", model)
    assert handler.layers() is handler.layers()
    for edit in edits:
        _described(handler)
        edit(model)
        assert _described(handler) == _described(ModuleHandler("model", model))

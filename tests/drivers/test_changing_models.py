"""A loop that changes its optimizer's groups, or rewires its model, has the bits of plain PyTorch through any fault."""

import random
import re
import time
import uuid
from contextlib import suppress

import pytest
import torch
from loops import Script
from processes import Forked
from torch import nn
from training import Crash, assert_equal, assert_exact, crashed, events, fixed_batches, status

import onward

STEPS = 12


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.dropout = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4))), nn.Dropout(0.1)
        self.register_buffer("shift", torch.ones(6))
        self.blocks[3].register_forward_hook(lambda _, __, output: 0.9 * output)

    def forward(self, batch):
        hidden = self.dropout(self.blocks(batch))
        for buffer in self.buffers():
            hidden = hidden + buffer.add_(0.1)
        return hidden.square().mean()


def train(directory, change, *, at_head=False, crash=None, nan=None, spoil=None, loops=1, edit=lambda groups: groups):
    """`change` gets the model, the optimizer and the step. With no directory, this is plain PyTorch."""
    onward.seed(0)
    model, batches, trouble = Network(), fixed_batches(3), onward.ignore({"nan": nan, "spoil": spoil})
    groups = [{"params": list(model.blocks[n].parameters()), "lr": rate} for n, rate in ((0, 0.01), (1, 0.03))]
    optimizer = torch.optim.Adam(edit(groups))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def loss(batch):
        if trouble["spoil"] == run.position.step:
            trouble["spoil"], model.blocks[0].weight.data[0] = None, torch.nan
        if trouble["nan"] == run.position.step:
            trouble["nan"] = None
            return model(batch) * torch.nan
        return model(batch)

    if directory is None:
        for step, batch in enumerate(batches * 4):
            change(model, optimizer, step) if at_head and step % 3 == 0 else None
            optimizer.zero_grad()
            model(batch).backward()
            held = [one for group in optimizer.param_groups for one in group["params"]]
            nn.utils.clip_grad_norm_([one for one in model.parameters() if one in set(held)] + loose(model, held), 0.5)
            optimizer.step()
            None if at_head else change(model, optimizer, step)
            schedule.step() if step % 3 == 2 else None
        return model.state_dict()
    with onward.Run(directory, {"model": model, "optimizer": optimizer, "schedule": schedule}, every=1, keep=9) as run:
        for loop in range(1, loops + 1):
            for epoch in run.epochs(4 * loop // loops):
                change(model, optimizer, 3 * epoch) if at_head else None
                for batch in run.batches(batches):
                    if run.position.step == crash:
                        raise Crash
                    run.step(loss, batch, clip=0.5)
                    None if at_head else change(model, optimizer, run.position.step)
                schedule.step()
    return model.state_dict()


def loose(model, held):
    return [one for one in held if one not in set(model.parameters())]


def regrouping(seed):
    def change(model, optimizer, step):
        draw, groups = random.Random(100 * seed + step), optimizer.param_groups
        held = {one for group in groups for one in group["params"]}
        free, group = [one for one in model.parameters() if one not in held], draw.choice(groups)
        match draw.choice(["swap", "add", "grow", "drop", "move", "pop", "reverse", "forget", "nothing"]):
            case "swap" if len(free) >= len(group["params"]):
                group["params"] = draw.sample(free, len(group["params"]))
            case "add" if free:
                optimizer.add_param_group({"params": draw.choice(free), "lr": 0.02, "betas": (0.5, 0.9)})
            case "grow" if free:
                group["params"].append(draw.choice(free))
            case "drop" if len(group["params"]) > 1:
                group["params"].pop(0)
            case "move" if len(group["params"]) > 1:
                draw.choice(groups)["params"].insert(0, group["params"].pop(0))
            case "pop" if len(groups) > 2:
                groups.pop(draw.randrange(len(groups)))
            case "reverse":
                groups.reverse()
            case "forget":
                optimizer.state.clear()

    return change


@pytest.mark.parametrize("seed", [pytest.param(n, marks=pytest.mark.slow if n > 3 else ()) for n in range(24)])
def test_any_changes_of_the_groups_come_back_at_a_resume_and_go_at_a_rollback(tmp_path, seed):
    change, options = regrouping(seed), {"at_head": seed % 4 == 3, "loops": (1, 2, 4)[seed % 3]}
    plain = train(None, change, **options)
    assert_equal(train(tmp_path / "faults", change, nan=4, spoil=7, **options), plain)
    assert events(tmp_path / "faults", "rolled_back")
    for step in range(1 + seed % 2, STEPS, 2):
        crashed(train, tmp_path / "run", change, crash=step, **options)
    assert_equal(train(tmp_path / "run", change, **options), plain)
    assert_exact(tmp_path / "faults")
    assert_exact(tmp_path / "run")


def at(step, function):
    return lambda model, optimizer, now: function(model, optimizer) if now == step else None


def swap_block(model, optimizer):
    optimizer.param_groups[0]["params"] = list(model.blocks[2].parameters())


def test_an_edited_rate_reaches_a_group_whose_parameters_were_swapped(tmp_path):
    crashed(train, tmp_path, at(2, swap_block), crash=5)
    before = onward.load(tmp_path)["model"]
    after = train(tmp_path, at(2, swap_block), edit=lambda groups: [groups[0] | {"lr": 0.0}, groups[1]])
    assert torch.equal(after["blocks.2.weight"], before["blocks.2.weight"])
    assert not torch.equal(after["blocks.1.weight"], before["blocks.1.weight"])


def test_a_swap_that_an_edited_script_cannot_take_over_is_named(tmp_path):
    crashed(train, tmp_path, at(2, swap_block), crash=5)
    train(tmp_path, at(2, swap_block), edit=lambda groups: groups[::-1])
    assert "the parameter groups of optimizer" in str(status(tmp_path)["inexact"])


def exchange_layers(model, _):
    model.blocks[0], model.blocks[2] = model.blocks[2], model.blocks[0]


def tie(model, _):
    model.blocks[3].weight = model.blocks[0].weight


def new_layer_beside_the_old(model, optimizer):
    model.blocks[1] = nn.Linear(6, 6)
    optimizer.add_param_group({"params": model.blocks[1].parameters(), "lr": 0.002})


def reorder(model, _):
    model.blocks._modules["0"] = model.blocks._modules.pop("0")


def exchange_hook(model, _):
    model.blocks[3]._forward_hooks.clear()
    model.blocks[3].register_forward_hook(lambda _, __, output: 0.5 * output)


def hook_on_a_gradient(model, _):
    model.blocks[0].weight.register_post_accumulate_grad_hook(lambda one: setattr(one, "grad", -one.grad))


def wrap_step(model, optimizer):
    def step():
        inner()
        model.blocks[0].bias.data.mul_(0.9)

    inner, optimizer.step = optimizer.step, step


@pytest.mark.filterwarnings("ignore:.*optimizer.step")
@pytest.mark.parametrize(
    "rewire", [exchange_layers, tie, new_layer_beside_the_old, reorder, exchange_hook, hook_on_a_gradient, wrap_step]
)
def test_rewiring_is_done_again_at_an_epochs_head_and_named_in_a_step(tmp_path, rewire):
    for step in (4, 8):
        crashed(train, tmp_path / "head", at(3, rewire), at_head=True, crash=step)
    assert_equal(train(tmp_path / "head", at(3, rewire), at_head=True), train(None, at(3, rewire), at_head=True))
    assert not status(tmp_path / "head")["inexact"]
    crashed(train, tmp_path / "step", at(3, rewire), crash=8)
    train(tmp_path / "step", at(3, rewire))
    assert "had changed the layers or hooks of" in str(status(tmp_path / "step")["inexact"])


def share_memory(model, _):
    model.blocks[2].weight.data = model.blocks[0].weight.data


def transpose_memory(model, _):
    model.blocks[0].weight.data = model.blocks[0].weight.data.t().contiguous().t()


@pytest.mark.parametrize("change", [share_memory, transpose_memory])
def test_how_weights_lie_in_memory_comes_back(tmp_path, change):
    crashed(train, tmp_path, at(3, change), crash=8)
    resumed, plain = train(tmp_path, at(3, change)), train(None, at(3, change))
    assert_equal(resumed, plain)
    assert [one.stride() for one in resumed.values()] == [one.stride() for one in plain.values()]
    assert_exact(tmp_path)


def new_dropout(model, _):
    model.dropout = nn.Dropout(0.5)


def new_buffer(model, _):
    model.register_buffer("later", torch.ones(6))


def rename_buffer(model, optimizer):
    del model.shift
    new_buffer(model, optimizer)


UNDONE = (new_buffer, rename_buffer, share_memory, transpose_memory)


@pytest.mark.parametrize("change", [*UNDONE, new_dropout, exchange_layers, tie, exchange_hook])
def test_a_rollback_takes_a_change_back_or_asks_for_a_new_process(tmp_path, change):
    def spoiling(model, optimizer, step):
        at(4, change)(model, optimizer, step)
        if step == 4 and not events(tmp_path, "rolled_back"):
            model.blocks[0].weight.data[0] = torch.nan

    with suppress(onward.Halt):
        train(tmp_path, spoiling, nan=6)
    assert (status(tmp_path)["state"] == "finished") == (change in UNDONE)
    found = onward.load(tmp_path)["model"] if status(tmp_path)["state"] == "finished" else train(tmp_path, spoiling)
    assert_equal(dict(found), dict(train(None, at(4, change))))


@pytest.mark.usefixtures("in_tmp_path")
def test_an_unedited_loop_that_trains_its_blocks_in_turn_resumes(scripts):
    text = """
        model = network()
        optimizer = torch.optim.Adam(model[0].parameters(), 0.01)
        for step in range(16):
            if step % 3 == 2:
                optimizer.param_groups[0]["params"] = list(model[(4, 1, 0)[step // 3 % 3]].parameters())
            update(model, optimizer, (torch.randn(4, 4), torch.randn(4)))
        report(model)
    """
    Script(scripts, text).assert_resumes()


def in_two_stages(directory, between, *, first=None, rate=0.1, order=1, crash=None):
    """`between` and `first` get the model and the optimizer before the second loop and the first."""
    onward.seed(0)
    model, batches = Network(), fixed_batches(3)
    optimizer = torch.optim.SGD([{"params": model.blocks[n].parameters()} for n in (0, 1)][::order], rate)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with onward.Run(directory, {"model": model, "optimizer": optimizer, "schedule": schedule}, every=1) as run:
        for epochs, prepare in ((2, first), (5, between)):
            prepare and prepare(model, optimizer)
            for _ in run.epochs(epochs):
                for batch in run.batches(batches):
                    if run.position.step == crash:
                        raise Crash
                    run.step(model, batch)
                schedule.step()
    return [one["message"] for one in events(directory, "notice")]


def rate_of(rate):
    return lambda _, optimizer: optimizer.param_groups[0].update(lr=rate)


def halve(_, optimizer):
    for group in optimizer.param_groups:
        group["lr"] /= 2


def drop_a_group(_, optimizer):
    del optimizer.param_groups[1]


def freeze(model, _):
    model.blocks[1].requires_grad_(False)


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (rate_of(0.02), rate_of(0.05), "blocks.0.bias now begins as 0.05 (it was 0.02), and goes on from 0.018"),
        (rate_of(0.02), None, "now begins as 0.081 (it was 0.02)"),
        (None, drop_a_group, "which parameters optimizer has"),
        (drop_a_group, None, "which parameters optimizer has"),
        (None, freeze, "which parameters of model are frozen"),
        (freeze, None, "which parameters of model are frozen"),
    ],
)
def test_an_edit_between_two_loops_is_not_overridden_in_silence(tmp_path, before, after, said):
    crashed(in_two_stages, tmp_path, before, crash=10)
    assert said in "".join(in_two_stages(tmp_path, after))


def test_an_edit_before_the_first_loop_is_not_overridden_in_silence(tmp_path):
    crashed(in_two_stages, tmp_path, None, first=rate_of(0.02), crash=4)
    assert "begins as 0.05 (it was 0.02)" in "".join(in_two_stages(tmp_path, None, first=rate_of(0.05)))


@pytest.mark.parametrize("crash", [4, 10])
@pytest.mark.parametrize("edit", [{}, {"rate": 0.2}, {"order": -1}])
@pytest.mark.parametrize("between", [None, halve, freeze])
def test_code_between_two_loops_that_is_as_it_was_is_taken_for_no_edit(tmp_path, between, edit, crash):
    crashed(in_two_stages, tmp_path, between, crash=crash)
    assert not in_two_stages(tmp_path, between, **edit)


SETTINGS = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "newer precision": (
        lambda: torch.backends.mkldnn.matmul.fp32_precision,
        lambda value: setattr(torch.backends.mkldnn.matmul, "fp32_precision", value),
        "bf16",
    ),
    "kernels": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True),
    "oneDNN": (lambda: torch.backends.mkldnn.enabled, lambda on: setattr(torch.backends.mkldnn, "enabled", on), False),
}


def _with_a_setting(directory, name, **faults):
    (get, set_to, later), seen = SETTINGS[name], onward.ignore({})
    first = get()

    def change(model, optimizer, step):
        seen[step] = get()
        set_to(later) if step == 5 else None

    with suppress(Crash):
        train(directory, change, **faults)
    assert seen == {step: first if step <= 5 else later for step in seen} and max(seen) > 5


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_of_torchs_that_the_loop_changes_is_as_it_was_at_each_step(tmp_path, name):
    for faults in ({"crash": 8}, {}):
        Forked(_with_a_setting, tmp_path / "resumed", name, **faults).ok()
    assert_exact(tmp_path / "resumed")


def with_constants(directory, *, weight=2.0, blend=0.5, interval=100, mode="mixup", scale=1.0, seed=0, crash=None):
    torch.seed() if seed is None else onward.seed(seed)
    model, state = Network(), onward.State(blend=blend, count=0, mode=mode, name=uuid.uuid4().hex, began=time.time())
    model.register_buffer("class_weights", torch.full([6], weight), persistent=True)
    model.blocks[2].requires_grad_(False).bias.fill_(scale), model.blocks[2].weight.fill_(0.1)
    model.register_buffer("projection", torch.randn(6))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", growth_interval=interval)
    with onward.Run(
        directory, {"model": model, "optimizer": optimizer, "state": state, "scaler": scaler}, every=1
    ) as run:
        for batch in run.steps(fixed_batches(3), 6):
            if run.position.step == crash:
                raise Crash
            run.step(lambda one: model.blocks(one).mean(), batch)
            state.count += 1
    return "".join(one["message"] for one in events(directory, "warning"))


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ({"weight": 3.0}, "model.class_weights has other values"),
        ({"blend": 0.7}, "state['blend'] is now 0.7 (it was 0.5)"),
        ({"mode": "cutmix"}, "state['mode'] is now 'cutmix' (it was 'mixup')"),
        ({"scale": 2.0}, "frozen weights have other values, such as model.blocks.2.bias"),
        ({"interval": 200}, "scaler['growth_interval'] is now 200 (it was 100)"),
    ],
)
def test_an_edit_that_loading_overwrites_is_named_and_gets_no_finished_run(tmp_path, edit, said):
    crashed(with_constants, tmp_path, crash=3)
    assert said in with_constants(tmp_path, **edit)
    with pytest.raises(onward.Halt, match=re.escape(said)):
        with_constants(tmp_path, **edit)


@pytest.mark.parametrize("seed", [0, None])
def test_buffers_that_are_drawn_are_taken_for_no_edit(tmp_path, seed):
    crashed(with_constants, tmp_path, seed=seed, crash=3)
    assert not with_constants(tmp_path, seed=seed) + with_constants(tmp_path, seed=seed)


@pytest.mark.usefixtures("in_tmp_path")
def test_an_unedited_loop_may_change_torchs_settings(scripts):
    text = """
        USUAL
        seen = []
        for epoch in range(4):
            if epoch == 1:
                torch.set_float32_matmul_precision("high")
            for step in range(4):
                update(model, optimizer, (torch.randn(4, 4).float(), torch.randn(4).float()))
                if (epoch, step) == (2, 0):
                    torch.set_default_dtype(torch.float64)
            seen.append(torch.get_float32_matmul_precision())
        report(model, seen)
    """
    Script(scripts, text).assert_resumes()

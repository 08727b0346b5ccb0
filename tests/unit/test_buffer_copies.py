"""The copy of a model's buffers follows whatever a script does to them between two steps, or in one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from onward.guard.undo import Undo
from onward.state.tracked import Tracked

CHANGES = {
    "in place": lambda model: model.first.add_(1),
    "assigned": lambda model: setattr(model, "first", model.first + 1),
    "other data": lambda model: setattr(model.first, "data", model.first + 1),
    "other type": lambda model: setattr(model.first, "data", model.first.double() + 1),
    "transposed": lambda model: model.first.transpose_(0, -1),
    "reshaped": lambda model: model.first.unsqueeze_(0),
    "grown": lambda model: model.first.resize_(2 * model.first.numel()).fill_(3),
    "swapped": lambda model: model._buffers.update(first=model.second, second=model.first),
}
_changes = st.lists(st.sampled_from(list(CHANGES)), max_size=2)


def _watched():
    model = nn.Module()
    model.register_buffer("first", torch.arange(4.0).view(2, 2).clone())
    model.register_buffer("second", torch.ones(2, 2))
    (undo := Undo(Tracked({"model": model}))).refresh()
    return model, undo


@given(st.lists(st.tuples(_changes, _changes), min_size=1, max_size=3))
def test_a_pass_is_undone(steps):
    model, undo = _watched()
    for between, within in steps:
        for name in between:
            CHANGES[name](model)
        before = {name: one.clone() for name, one in model.named_buffers()}
        undo.save()
        for name in within:
            CHANGES[name](model)
        undo.restore()
        torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", CHANGES)
def test_a_nan_is_seen_wherever_a_pass_has_moved_the_buffer(name):
    model, undo = _watched()
    undo.save()
    CHANGES[name](model)
    assert undo.magnitude(torch.device("cpu")).isfinite()
    model.first[(-1,) * model.first.ndim] = torch.nan
    assert undo.magnitude(torch.device("cpu")).isnan()


def test_a_table_of_buffers_may_be_replaced_between_two_steps():
    model, undo = _watched()
    model._buffers = {"first": torch.ones(2)}
    undo.refresh()
    undo.save()
    model.first.add_(1)
    undo.restore()
    assert model.first.tolist() == [1, 1]

"""A few draws of the differential test. `make differential` runs thousands."""

import pytest
from processes import Forked

from differential import harness


def _draws(seeds):
    kinds = [verdict.kind for verdict in harness.run(seeds).values()]
    assert "wrong" not in kinds and kinds.count("exact") > len(kinds) / 2, kinds


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 200), marks=pytest.mark.slow)], ids=str)
def test_no_draw_is_wrong(seeds):
    process = Forked(_draws, seeds).wait(850)
    assert process.code == 0, process.out + process.err[-2000:]


def _with_a_planted_fault():
    from onward.state.handlers.optimizer import OptimizerHandler

    harness.warm_up()
    OptimizerHandler._load = lambda *_: None
    draw = harness.Draw(
        "batch norm", schedule="step", clip=True, faults=(("nan", 2, "after", 0), ("term", 5, "after", 0))
    )
    assert harness.judge(draw).kind == "wrong"
    assert harness.shrink(draw) == harness.Draw(faults=(("term", 5, "after", 0),))


@pytest.mark.slow
def test_a_planted_fault_is_found_and_shrunk():
    Forked(_with_a_planted_fault).wait(200).ok()

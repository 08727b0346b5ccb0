"""Onward deletes, empties and overwrites only what it has written, whatever other files are called."""

import os
import random
import re
import shutil
from pathlib import Path

import pytest
from processes import cli
from torch import nn
from training import crashed, files_in, fit, nan_once, small_model, steps_saved

import onward
from onward.errors import Halt, UsageError
from onward.rundir import fresh

pytestmark = pytest.mark.usefixtures("in_tmp_path")
LOOKALIKES = """
    checkpoints/step-30/model.pt checkpoints/step-000000003/model.pt checkpoints/step-000000006/manifest.json
    checkpoints/step-000000009.1/state.json checkpoints/.partial-step-000000005/state.safetensors
    checkpoints/.trash-step-000000001/notes checkpoints/damaged-step-000000002/a checkpoints/superseded-step-1/a
    checkpoints/frozen/encoder.safetensors checkpoints/outputs/predictions.csv checkpoints/epoch_3-deadbeef-1.pt
    logs/train_2024-deadbeef-1.log logs/journal.jsonl_1-0123abcd-1.0 index/000001-0123abcd.claim index/a.json
    steps/plan.txt journals/mine.jsonl reproductions/step-000000003/notes tensorboard/events.out.tfevents.1.host
    set-aside/after-step-3/model.pt ledger/accounts.jsonl first-draws/lottery.json fingerprints-old.bin
    spare-parts/list model.pt
"""


def _like(name, draw):
    """Returns a name that Onward might have given, with one of its numbers or checksums changed.

    A stranger does not know the random token by which a mirror records what a trainer has written.
    """
    name = re.sub(
        r"(?<=\d-)[0-9a-f]{8}(?=[-.])", "0123abcd", name
    )  # a trainer's random token is the record of its writing
    if not (found := list(re.finditer(r"[0-9a-f]{32}|(?<=-)[0-9a-f]{8}(?=[-.])|\d{9}", name))):
        return f"{name}.bak"
    one = draw.choice(found)
    other = f"{draw.randrange(20):09}" if len(one[0]) == 9 else "".join(draw.choices("0123456789abcdef", k=len(one[0])))
    return name[: one.start()] + other + name[one.end() :]


def strew(root, draw, strangers):
    present = sorted(files_in(root))
    names = draw.sample(LOOKALIKES.split(), 8) + [
        _like(name, draw) for name in draw.sample(present, min(8, len(present)))
    ]
    names += [os.path.join(os.path.dirname(name), "notes.txt") for name in draw.sample(present, min(2, len(present)))]
    for path in (Path(root, name) for name in names):
        if (
            not os.path.lexists(path)
            and path.parts[:2] != ("run", "index")
            and not any(up.is_file() for up in path.parents)
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            # Not by `open`, since what this process writes with that is its script's.
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
            os.write(descriptor, text := f"A stranger's {draw.random()}\n".encode())
            os.close(descriptor)
            strangers[text] = path


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.quick("0", "1")
def test_whatever_is_done_to_a_run_and_its_mirror_no_stranger_s_file_is_lost(seed, monkeypatch):
    draw, strangers, url, reached = random.Random(seed), {}, Path("mirror").absolute().as_uri(), [0]

    def train(**options):
        onward.seed(0)
        model = small_model(nn.Linear(6, 12_000).requires_grad_(False), nn.Linear(12_000, 6).requires_grad_(False))
        with open("model.log", "a") as log:
            fit("run", model, keep=2, mirror=url, tensorboard=True, body=lambda _: log.write("row\n"), **options)

    def go_on():
        reached[0] += draw.randint(3, 6)
        while True:
            try:
                return crashed(train, epochs=99, stop=reached[0], loss=nan_once(reached[0] - 1))
            except Halt as halt:
                taken = Path(re.fullmatch(r"(.*) is not Onward's, and the mirror has a checkpoint .*", str(halt))[1])
                for path in taken.parent.glob(f"*{taken.name}"):
                    path.rename(f"moved-{draw.random()}")

    def move_to_a_new_machine():
        os.rename("run", f"run-{draw.random()}")
        strew("run", draw, strangers)
        go_on()

    def start_afresh():
        with monkeypatch.context() as patch:
            patch.setenv(fresh.FRESH, f"{draw.random()}")
            patch.setenv("ONWARD_DIR", "run")
            fresh.move_aside(Path("run").absolute())
            train(epochs=1)

    actions = [
        go_on, go_on, move_to_a_new_machine, start_afresh,
        lambda: cli("checkpoints", "run", "--prune").ok(),
        lambda: cli("rewind", "run", steps_saved("run")[0], "--yes").ok(),
    ]  # fmt: skip
    for action in [go_on, *draw.sample(actions, len(actions)), go_on]:
        for root in ("run", "mirror"):
            strew(root, draw, strangers)
        action()
        found = set(files_in(".").values())
        assert [str(path) for text, path in strangers.items() if text not in found] == []
        assert all(path.read_bytes() == text for text, path in strangers.items() if path.parts[0] == "mirror")
    shutil.rmtree("run")
    assert cli("status", url).ok().out


@pytest.mark.parametrize("name", ["metrics.jsonl", "journal.jsonl", "course.jsonl", "output.log", "identity.json"])
def test_a_folder_in_which_the_user_has_a_file_of_onward_s_name_is_refused(name):
    os.mkdir("run")
    Path("run", name).write_text('{"mine": 1}\n')
    with pytest.raises(UsageError, match=f"has a {name} that Onward did not write"):
        fit("run", small_model())
    assert cli("run", "--dir", "run", "--", "true").code == 2
    assert files_in("run") == {name: b'{"mine": 1}\n'}

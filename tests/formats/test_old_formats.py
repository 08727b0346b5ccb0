"""What each format version stored still opens whole, and trains on.

To write the present version's folder, run this file with PYTHONPATH=tests/support.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from processes import Forked
from torch import nn
from torch.utils.data import DataLoader
from training import Crash, crash_at, events, quarantined, status

import onward
from onward.rundir import checkpoint_index

FOLDERS = Path(__file__).parent


def script(directory, stop=None):
    """Its arithmetic is exact, so the result is the same on every machine."""
    model, state = nn.Linear(1, 1, bias=False), onward.State(seen=0)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.25, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], 0.5)
    loader = DataLoader([torch.tensor([float("nan") if n == 1 else float(n)]) for n in range(6)], 2)
    tracked = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "state": state}
    with onward.Run(directory, tracked, every=4, keep=1, config={"rate": 0.25}, seed=0) as run:
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                crash_at(stop)(run)
                run.log(loss=run.step(lambda inputs: model(inputs).sum(), batch).loss)
                state.seen += len(batch)
            scheduler.step()
    return model.weight.item(), state.seen


def test_the_present_version_has_a_folder():
    assert (FOLDERS / str(checkpoint_index.FORMAT)).is_dir()


@pytest.mark.parametrize("folder", sorted(FOLDERS.glob("[0-9]")), ids=lambda path: path.name)
def test_a_stored_run_resumes(tmp_path, folder):
    shutil.copytree(folder, tmp_path / "run")
    assert (onward.load(folder).step, onward.load(folder).config, quarantined(folder)) == (4, {"rate": 0.25}, [1])
    assert script(tmp_path / "run") == script(tmp_path / "calm")
    assert [event["step"] for event in events(tmp_path / "run", "resumed")] == [4]
    assert status(tmp_path / "run")["metrics"] == status(tmp_path / "calm")["metrics"]


OPTIONAL = tuple(
    f"/tree/object/{key}"
    for key in ("run/object/came_trained", "run/object/began", "layouts", "origin/object/constants")
)
"""A release of this format may leave these out, as the stored folder does. Ignoring them misreads nothing else."""


def _keys(value, path=""):
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in {f"{path}/{key}", *_keys(item, f"{path}/{key}")}}
    return {found for item in value for found in _keys(item, path)} if isinstance(value, list) else set()


@pytest.mark.parametrize("name", ["checkpoints/*4/manifest.json", "checkpoints/*4/state.json", "quarantine.jsonl"])
def test_the_keys_that_are_written_are_those_of_the_stored_folder(tmp_path, name):
    assert Crash.__name__ in Forked(script, tmp_path, stop=5).wait().err  # a process with no files on record
    written, stored = (
        next(folder.glob(name)).read_text() for folder in (tmp_path, FOLDERS / str(checkpoint_index.FORMAT))
    )
    assert {key for key in _keys(json.loads(written)) if not key.startswith(OPTIONAL)} == _keys(json.loads(stored))


if __name__ == "__main__":
    target = FOLDERS / str(checkpoint_index.FORMAT)
    with pytest.raises(Crash):
        script(target, stop=5)
    shutil.rmtree(target / "reproductions")
    (target / "trainer.lock").unlink()
    (identity := target / "identity.json").write_text(identity.read_text().replace(str(target.absolute()), "run"))
    journal = [json.dumps(event).replace(str(target.absolute()), "run") for event in events(target)[:-1]]
    (target / "journal.jsonl").write_text("\n".join(journal) + "\n")

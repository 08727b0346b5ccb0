"""The four failures, in a loop that has not been edited."""

import os
from pathlib import Path

import pytest
import torch
from loops import Script
from processes import cli
from training import status

from onward.cli.supervising import _budget

pytestmark = pytest.mark.usefixtures("in_tmp_path")

WORDS = """
    class Words(Points):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            kind = self.bad.get(row)
            return {"x": x, "word": 99 if kind == "id" else row % 5, "y": y, "weight": -1.0 if kind == "loss" else 1.0}

    model, table = network(), nn.Embedding(5, 4)
    optimizer = torch.optim.Adam([*model.parameters(), *table.parameters()], 0.01)
    loader, total = DataLoader(Words(26, BAD), 4, shuffle=True, drop_last=True, num_workers=WORKERS), 0

    def step(batch):
        errors = (model(batch["x"] + table(batch["word"])) - batch.pop("y")).square()
        optimizer.zero_grad()
        (loss := (errors * batch["weight"].sqrt()).mean()).backward()
        optimizer.step()
        return loss.item()
"""
LOOPS = {
    "for": """
    def train():
        global total
        for number, batch in enumerate(loader):
            total += step(batch)
    for epoch in range(3):
        train()
    """,
    "next": """
    batches = (batch for _ in itertools.count() for batch in loader)
    for number in range(18):
        total += step(next(batches))
    """,
    "accelerate": """
    from accelerate import Accelerator
    loader = Accelerator(cpu=True).prepare(loader)
    for epoch in range(3):
        for batch in loader:
            total += step(batch)
    """,
}
ROWS = """
    USUAL
    table, data, words = nn.Embedding(5, 4), torch.randn(48, 4), torch.arange(48) % 5
    SPOIL
    for epoch in range(2):
        for start in range(0, 48, 4):
            x = data[start : start + 4] + table(words[start : start + 4])
            update(model, optimizer, (x, torch.ones(4)))
    assert all(one.isfinite().all() for one in model.state_dict().values())
    report(model)
"""


def words(scripts, loop="for", bad=None, workers=0, **options):
    text = WORDS.replace("BAD", repr(bad or {})).replace("WORKERS", str(workers)) + LOOPS[loop]
    return Script(scripts, text + "\n    assert total == total\n    report(model, table, total)\n", **options)


@pytest.mark.parametrize(("loop", "workers"), [("for", 0), ("next", 2), ("accelerate", 0)])
@pytest.mark.quick("for-0", "accelerate-0")
def test_bad_samples_are_named_and_set_aside_and_a_kill_changes_nothing(scripts, loop, workers):
    script = words(scripts, loop, {3: "unreadable", 8: "nan", 14: "id", 21: "loss"}, workers)
    calm = script.start("calm", every=100).ok()
    found = {one["index"]: one["message"] for one in calm.events("quarantined")}
    assert sorted(found) == [3, 8, 14, 21] and all(f"points/{index}.npy" in found[index] for index in found), calm.err
    assert "truncated file" in found[3] and "in the input" in found[8] and "NaN loss" in found[21]
    assert "has the id 99, and table (Embedding) has 5 rows" in found[14]
    assert status(calm.run)["step"] == 18 and calm.is_exact() and "Traceback" not in calm.err
    killed = script.through({calm.backwards // 2: "kill"}, every=3)
    assert killed.result == calm.result and killed.is_exact()


def test_a_loop_that_needs_full_batches_gets_them(scripts):
    script = words(scripts, bad={3: "unreadable"})
    script.edit("errors * batch", "errors.view(4) * batch")
    outcome = script.start().ok()
    assert "filled with repeats" in outcome.err and [one["index"] for one in outcome.events("quarantined")] == [3]


def test_passing_faults_change_no_bit(scripts):
    script = words(scripts)
    expected = script.alone().result
    script.edit("    optimizer.zero_grad()\n    (loss", "    once()\n    optimizer.zero_grad()\n    (loss")
    script.edit(
        "def step",
        """def once():
    if 14 < total and not os.path.exists("../raised"):
        open("../raised", "w").close()
        raise RuntimeError("a passing fault")

def step""",
    )
    outcome = script.through({1: "nan", 17: "nan", 24: "segv"})
    assert outcome.result == expected and outcome.is_exact() and not outcome.events("quarantined")
    assert len(outcome.events("rolled_back")) == 3 and "SIGSEGV" in outcome.err


def test_a_bug_surfaces_at_once_with_its_own_traceback(scripts):
    script = words(scripts)
    script.edit("errors = (", "assert total < 20, 'a bug'\n    errors = (")
    alone, outcome = script.start("alone", attach=False), script.start()
    assert outcome.code == 1 and not outcome.events("resumed") and not outcome.events("quarantined")
    assert outcome.err.partition("Traceback")[2] == alone.err.partition("Traceback")[2].replace("/alone/", "/attached/")
    assert "AssertionError: a bug" in outcome.err and status(outcome.run)["state"] == "crashed"


def test_an_error_that_the_script_handles_is_left_to_it(scripts):
    script = words(scripts, bad={14: "id"})
    script.edit("    train()", "    try:\n        train()\n    except IndexError:\n        total += 100")
    outcome = script.through({9: "kill"})
    assert outcome.result == script.alone().result and not outcome.events("quarantined") and outcome.is_exact()


def test_a_nan_loss_that_does_no_harm_is_left_alone(scripts):
    script = Script(
        scripts,
        ROWS.replace("SPOIL", "mse = F.mse_loss\n    F.mse_loss = lambda *own: mse(*own) + torch.ones(0).mean()"),
    )
    assert (outcome := script.start()).result == script.alone().result and not outcome.events("rolled_back")


@pytest.mark.parametrize("spoil", ["data[21, 2] = torch.nan", "words[21] = 99"])
def test_a_bad_batch_that_no_loader_has_made_is_named_and_skipped(scripts, spoil):
    script = Script(scripts, ROWS.replace("SPOIL", spoil))
    calm = script.start("calm").ok()
    names = [one["name"] for one in calm.events("quarantined")]
    assert names in (["the batch of step 5", "the batch of step 17"], ["the batch in turn 5 of its loop"] * 2)
    assert script.through({calm.backwards - 3: "kill"}, every=100).result == calm.result


def test_a_bad_gradient_is_traced_to_its_sample(scripts):
    script = words(scripts, bad={21: "loss"})
    script.edit('(errors * batch["weight"].sqrt())', '(errors * batch["weight"].relu()).sqrt()')
    outcome = script.start().ok()
    (found,) = outcome.events("quarantined")
    assert found["index"] == 21 and "gradient" in found["reason"]


def test_divergence_rolls_back_and_then_halts(scripts):
    text = """
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1), nn.Flatten(0))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(40):
            optimizer.param_groups[0]["lr"] = 1e30 if step in STEPS else 0.01
            update(model, optimizer, (torch.randn(4, 4), torch.randn(4)))
        assert all(one.isfinite().all() for one in model.parameters())
    """
    mended = Script(scripts, text.replace("STEPS", "[25]")).start().ok()
    assert any(one["skipped"] for one in mended.events("rolled_back")) and status(mended.run)["step"] == 40
    halted = Script(
        scripts,
        text.replace("STEPS", "range(40)")
        .replace("range(40):", "range(400):")
        .replace("in range(40) ", "in range(400) "),
    ).start("halted")
    assert halted.code == 3 and "did not help" in halted.err and "Traceback" not in halted.err


@pytest.mark.parametrize(
    "save",
    [
        "torch.save(state, path)",
        "file = open(path, 'wb'); torch.save(state, file); file.close()",
        "torch.save(state, path + '.tmp'); os.replace(path + '.tmp', path)",
    ],
    ids=["path", "file", "rename"],
)
def test_a_full_disk_under_the_scripts_save_ends_nothing_and_spoils_nothing(scripts, small_disk, save):
    disk = small_disk("1m")
    text = f"""
        USUAL
        path = "{disk}/model.pt"
        for epoch in range(4):
            update(model, optimizer, (torch.randn(4, 4), torch.randn(4)))
            if epoch == 1:
                os.system("cat /dev/zero > {disk}/ballast 2> /dev/null")
            if epoch == 3:
                os.system("cp {disk}/model.pt ../meanwhile.pt; rm {disk}/ballast")
                break
            state = {{"epoch": epoch, "padding": torch.zeros(50_000)}}
            {save}
    """
    outcome = Script(scripts, text).start().ok()
    assert "no room for the script's" in outcome.err and "Traceback" not in outcome.err
    assert torch.load("attached/meanwhile.pt")["epoch"] == 0 and torch.load(disk / "model.pt")["epoch"] == 2
    assert os.listdir(disk) == ["model.pt"]


def test_a_sample_that_kills_its_worker_is_set_aside(scripts):
    script = words(scripts, bad={17: "deadly"}, workers=1)
    script.edit("        return {", "        os.kill(os.getpid(), 11) if kind == 'deadly' else None\n        return {")
    assert [one["index"] for one in script.start().ok().events("quarantined")] == [17]


def test_a_batch_that_kills_the_trainer_is_skipped(scripts):
    script = words(scripts, bad={21: "loss"})
    script.edit(
        "    errors = (",
        "    os.abort() if epoch == 1 and min(batch['weight']) < 0 else batch['weight'].abs_()\n    errors = (",
    )
    outcome = script.start(max_restarts=8).ok()
    assert "kills the trainer" in outcome.events("quarantined")[0]["reason"]


def test_a_bad_sample_in_validation_fails_as_it_would_alone(scripts):
    script = words(scripts)
    script.edit("    train()", "    train()\n    list(DataLoader(Points(8, {2: 'unreadable'}), 4))")
    outcome = script.start()
    assert outcome.code == 1 and "OSError: truncated file" in outcome.err and not outcome.events("quarantined")


def test_a_loss_that_is_read_steps_later_still_leads_to_its_sample(scripts):
    """So it goes on a device, where reading the loss at once would wait."""
    script = words(scripts, bad={8: "nan"})
    expected = script.start("calm").result
    script.edit(
        "class Words", "import onward.drivers.script.steps as late\nlate.is_at_hand = lambda loss: False\nclass Words"
    )
    outcome = script.start(every=100)
    assert outcome.result == expected and [one["index"] for one in outcome.events("quarantined")] == [8]
    lines = [len(Path(name, "run/metrics.jsonl").read_text().splitlines()) for name in ("calm", "attached")]
    assert lines == [18, 18]


def test_a_budget_is_set_from_the_command_line(scripts):
    text = """
        USUAL
        for batch in DataLoader(Points(bad={5: "unreadable"}), 4):
            update(model, optimizer, batch)
    """
    outcome = Script(scripts, text).start(settings={"policy": dict(map(_budget, ["strict=True", "spikes=skip"]))})
    assert outcome.code == 3 and "strict" in outcome.err
    for wrong, said in {"rollback=2": "one of these names", "skips=many": "a number", "strict": "a number"}.items():
        refused = cli("run", "--policy", wrong, "--", "true")
        assert refused.code == 2 and said in refused.err


SAVES = {
    "in place": "torch.save(model.state_dict(), 'last.pt')",
    "to an open file": "with open('last.pt', 'wb') as file: torch.save(model.state_dict(), file)",
    "through a draft": "torch.save(model.state_dict(), 'last.tmp'); os.replace('last.tmp', 'last.pt')",
    "through another model": "torch.save(model.state_dict(), 'new.pt'); os.replace('new.pt', 'last.pt')",
    "under a new name": "torch.save(model.state_dict(), f'{step}.pt')",
}
HEADERS = {"unedited": "for step in range(8):", "run": "for step in run.steps(lambda step: step, 8):"}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("loop", HEADERS)
@pytest.mark.quick("*in place", "run-through a draft", "unedited-under*")
def test_weights_that_have_gone_bad_never_reach_the_scripts_files(scripts, loop, save):
    text = f"""
        import contextlib, glob
        USUAL
        with contextlib.nullcontext() as run:
            {HEADERS[loop]}
                update(model, optimizer, (torch.randn(4, 4), torch.randn(4)))
                if step == 5 and "SPOIL" in os.environ and not os.path.exists("../spoilt"):
                    os.mkdir("../spoilt")
                    model[0].weight.data[0] = torch.nan
                {SAVES[save]}
                for name in filter(os.path.getsize, glob.glob("*.pt")):
                    print(all(one.isfinite().all() for one in torch.load(name).values()), flush=True)
        report(model)
    """
    if loop == "run":
        opening = "__import__('onward').Run('../run', dict(model=model, optimizer=optimizer), every=2)"
        text = text.replace("contextlib.nullcontext()", opening)
    script, options = Script(scripts, text), {"attach": loop != "run"}
    calm = script.start("calm", **options).ok()
    script.edit('"SPOIL" in os.environ', "True")
    outcome = script.start(**options).ok()
    assert "True" in outcome.out and "False" not in outcome.out
    assert outcome.result == calm.result and outcome.files == calm.files
    assert any(
        not torch.load(one)["0.weight"].isfinite().all() for one in outcome.run.glob("set-aside/not-finite*/[!.]*")
    )


def test_a_model_that_is_saved_with_a_mask_of_infinities_is_written(scripts):
    text = """
        USUAL
        for step in range(4):
            update(model, optimizer, (torch.randn(4, 4), torch.randn(4)))
            bias, model[0].bias.data = model[0].bias.data, torch.full([16], -torch.inf)
            torch.save(model.state_dict(), f"{step}.pt")
            model[0].bias.data = bias
    """
    script = Script(scripts, text)
    assert len(files := script.start().ok().files) == 4 and files == script.alone().files

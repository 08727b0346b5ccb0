"""A script that saves checkpoints of its own, and loads one when it is started again."""

import signal

import pytest
from loops import Script
from processes import cli

pytestmark = pytest.mark.usefixtures("in_tmp_path")

OWN_RESUME = """
    USUAL
    scheduler, loader = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), DataLoader(Points(), 4, shuffle=True)
    start, waited, history = 0, 0, []
    if os.path.exists("last.pt"):
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])
        start, waited, history = saved["epoch"] + 1, saved["waited"], saved["history"]
    for epoch in range(start, start + 5):
        for batch in loader:
            loss = update(model, optimizer, batch) + waited
        scheduler.step()
        waited = 1 - waited
        history.append(loss)
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        parts = {name: one.state_dict() for name, one in parts.items()}
        torch.save(parts | {"epoch": epoch, "waited": waited, "history": history}, "last.pt")
    report(model, history)
"""


@pytest.mark.parametrize("every", [1, 100])
def test_a_script_that_resumes_by_itself(scripts, every):
    script = Script(scripts, OWN_RESUME)
    outcome = script.through({8: "kill", 15: "stop", 22: "kill", 27: "stop"}, every=every)
    assert outcome.result == script.alone().result and outcome.is_exact() and "its own last.pt" in outcome.err


def resuming_from(path):
    return OWN_RESUME.replace("last.pt", str(path)).replace("start, start + 5", "start, 5")


@pytest.mark.quick("outside", "no-suffix")
@pytest.mark.parametrize(
    ("name", "before", "options"),
    [
        pytest.param("../last.pt", "", {}, id="outside"),
        pytest.param("checkpoint", "", {}, id="no-suffix"),
        pytest.param("../checkpoint", "", {}, id="outside-with-no-suffix"),
        pytest.param("cache/last.pt", "os.makedirs('cache', exist_ok=True)", {}, id="in-a-cache"),
        pytest.param("last.pt", "", {"settings": {"exclude": ["*.pt"]}}, id="excluded"),
        pytest.param(
            "last.pt",
            "[os.close(os.open(f'../{n}.npy', os.O_CREAT)) or open(f'../{n}.npy').close() for n in range(10_001)]",
            {},
            id="after-many-reads",
        ),
        pytest.param(
            "last.pt",
            "os.path.exists('20000.npy') or [open(f'{n}.npy', 'w').close() for n in range(20_001)]",
            {},
            id="after-many-writes",
        ),
    ],
)
def test_a_script_resumes_by_itself_from_a_file_of_any_name_and_place(scripts, name, before, options):
    script = Script(scripts, f"\n    {before}{resuming_from(name)}")
    outcome = script.through({15: "kill", 22: "stop"}, **options)
    assert outcome.result == script.alone().result and outcome.is_exact()
    assert outcome.err.count("has loaded its own") == 2


def resuming_into(epochs):
    """The script makes what its loop goes through after it has loaded its checkpoint, and before that loop."""
    made = f"from tqdm import trange\n    epochs = {epochs}\n    for epoch in epochs:"
    return OWN_RESUME.replace("for epoch in range(start, start + 5):", made)


EARLY, LATE, AHEAD = ({15: "kill"}, 2), ({22: "stop", 29: "kill"}, 2), ({15: "kill"}, 100)
MOMENTS = pytest.mark.parametrize(("trouble", "every"), [EARLY, LATE, AHEAD], ids=["early", "late", "ahead"])


@pytest.mark.quick("bar-late", "range-ahead")
@MOMENTS
@pytest.mark.parametrize(
    "epochs", ["trange(start, 5)", "range(start, 5)", "list(range(start, 5))"], ids=["bar", "range", "list"]
)
def test_a_loop_that_begins_where_the_scripts_checkpoint_ends_leaves_no_epoch_out(scripts, epochs, trouble, every):
    outcome = (script := Script(scripts, resuming_into(epochs))).through(trouble, every=every)
    assert outcome.result == script.alone().result and outcome.is_exact()


@pytest.mark.quick("ahead")
@MOMENTS
def test_a_loop_whose_earlier_items_are_not_known_halts_and_goes_on_without_the_scripts_file(scripts, trouble, every):
    script = Script(scripts, resuming_into("tuple(range(start, 5))"))
    halted = script.through(trouble, every=every)
    assert halted.code == 3 and "without its own resume" in halted.err
    (halted.folder / "work/last.pt").unlink()
    outcome = script.start(every=every)
    assert outcome.result == script.alone().result and outcome.is_exact()


@pytest.mark.slow
def test_a_loop_whose_end_has_moved_with_its_start_says_so_and_a_raised_count_is_trained(scripts):
    moved = Script(scripts, resuming_into("trange(start, start + 5)")).through({15: "kill"}, "moved").ok()
    assert "now ends before 7, where it ended before 5" in moved.events("inexact")[0]["reason"]
    script = Script(scripts, resuming_into("trange(start, 5)"))
    first = script.start().result
    assert script.start().result == first
    script.edit("start, 5", "start, 10")
    assert (longer := script.start()).result == script.alone().result and longer.is_exact() and longer.backwards == 60


def test_a_checkpoint_that_another_program_has_copied_is_known_by_the_optimizers_state(scripts):
    text = resuming_from("last.pt").replace('}, "last.pt")', '}, "new.pt")\n        os.system("cp new.pt last.pt")')
    outcome = (script := Script(scripts, text)).through({15: "kill", 22: "stop"})
    assert outcome.result == script.alone().result and outcome.is_exact() and "its own checkpoint" in outcome.err


LOADING_BY_HAND = """
    USUAL
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    for name, state in torch.load("../last.pt").items() if os.path.exists("../last.pt") else ():
        parts[name].load_state_dict(state)
    def save():
        torch.save({name: one.state_dict() for name, one in parts.items()}, "../last.pt")
"""
DRIVEN = {
    "run": """
    import onward
    with onward.Run("../run", parts, every=2) as run:
        for epoch in run.epochs(4):
            for batch in run.batches(DataLoader(Points(), 4)):
                run.step(lambda one: F.mse_loss(model(one[0]), one[1]), batch)
                scheduler.step()
            save()
    """,
    "transformers": """
    import onward, transformers
    "attached" in os.getcwd() and onward.attach("../run", every=2)
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, batch, **_):
            return F.mse_loss(model(batch["x"]), batch["y"])
    class Save(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            save()
    options = {"save_strategy": "no", "use_cpu": True, "report_to": [], "remove_unused_columns": False}
    arguments = transformers.TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=4, **options)
    rows = [dict(zip("xy", Points()[row])) for row in range(22)]
    Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, scheduler), callbacks=[Save()]).train()
    """,
    "lightning": """
    import lightning, onward
    "attached" in os.getcwd() and onward.attach("../run", every=2)
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return F.mse_loss(self.model(batch[0]), batch[1])
        def on_train_epoch_end(self):
            save()
        def configure_optimizers(self):
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
    (module := Module()).model = model
    lightning.Trainer(max_epochs=4, logger=False, enable_checkpointing=False).fit(module, DataLoader(Points(), 4))
    """,
}


@pytest.mark.quick("run")
@pytest.mark.parametrize("driver", DRIVEN)
def test_a_schedule_that_the_script_loads_from_its_own_checkpoint_is_no_edit(scripts, driver):
    script = Script(scripts, f"{LOADING_BY_HAND}{DRIVEN[driver]}report(model)")
    outcome = script.through({10: "stop", 17: "kill"})
    assert outcome.result == script.alone().result and outcome.is_exact(), outcome.err
    assert outcome.err.count("its own checkpoint") == 2 and "edited" not in outcome.err


def test_a_fork_neither_loads_nor_replaces_what_its_parent_has_saved_elsewhere(scripts, tmp_path):
    script = Script(scripts, resuming_from(path := tmp_path / "last.pt"))
    parent = script.start(every=6, settings={"keep": 10})
    result, saved = parent.result, path.stat()
    assert cli("fork", "attached/run", "attached/fork", "--step", "12").code == 0
    fork = script.start(directory=parent.folder / "fork")
    assert fork.result == result and fork.backwards == 30 + 18 and "will not" not in fork.err, fork.err
    assert path.stat().st_mtime_ns == saved.st_mtime_ns


SLOW_DISK = """
    from onward.checkpoint import save_policy, store
    store.Store.write = lambda *given, write=store.Store.write: time.sleep(0.1) or write(*given)
    save_policy._SPARE_AT_FIRST = 2.0
"""
BY_HAND = """
    for epoch in range(4):
        for batch in DataLoader(Points(), 4):
            update(model, optimizer, batch)
            scheduler.step()
        save()
    """
KILLED_AFTER_A_SAVE = """
    def kill(*_):
        if (step := scheduler.last_epoch) in (6, 18) and "attached" in os.getcwd() and not os.path.exists(f"../{step}"):
            os.close(os.open(f"../{step}", os.O_CREAT))
            os.kill(os.getpid(), 9)
    optimizer.register_step_pre_hook(kill)
"""


@pytest.mark.quick("run", "hand-written")
@pytest.mark.parametrize("driver", [*DRIVEN, "hand-written"])
def test_a_kill_just_after_the_scripts_own_save_loses_no_step(scripts, driver):
    loop = DRIVEN.get(driver, BY_HAND).replace("every=2", "every='auto'")
    text = f"{SLOW_DISK}{LOADING_BY_HAND}{KILLED_AFTER_A_SAVE}{loop}report(model)"
    outcome = (script := Script(scripts, text.replace("last.pt", "checkpoint"))).start(every="auto")
    assert outcome.result == script.alone().result and outcome.is_exact(), outcome.err
    assert [one["step"] for one in outcome.events("resumed")] == [6, 18]


def test_a_script_that_saves_at_every_step_is_not_held_up_for_as_many_checkpoints(scripts):
    text = """
    USUAL
    for step in range(100):
        update(model, optimizer, (torch.randn(4, 4), torch.randn(4)))
        torch.save(model.state_dict(), "last.pt")
    """
    saved = Script(scripts, SLOW_DISK + text).start(every="auto").ok()
    assert [one["step"] for one in saved.events("saved")][:2] == [0, 1] and len(saved.events("saved")) < 30
    assert saved.events("saved")[1]["total_steps"] == 100


def test_another_machine_goes_on_from_the_mirror(scripts, tmp_path):
    script, mirror = Script(scripts, OWN_RESUME), f"file://{tmp_path}/bucket"
    assert script.start("first", {15: "stop"}, mirror=mirror).code == 128 + signal.SIGTERM
    second = script.start("second", mirror=mirror)
    assert second.result == script.alone().result and second.backwards == 15 and second.is_exact()

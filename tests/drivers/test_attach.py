"""Onward attached to Lightning and to the Hugging Face Trainer, against the same scripts run alone."""

import csv
import importlib.util
import os
import signal
from dataclasses import replace
from pathlib import Path

import framework_scripts
import pytest
import torch
from framework_scripts import Case, both
from training import assert_equal, assert_exact, events, quarantined, status

import onward

pytestmark = pytest.mark.usefixtures("in_tmp_path")
slow = pytest.mark.slow


@slow
def test_a_retry_reduces_each_micro_batch_if_the_script_does(scripts):
    each = {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}}
    case = Case("transformers", rows=48, accumulate=3, options=each)
    assert_equal(scripts.result(case.attached(trouble={2: "nan", 6: "error"}), 2), scripts.alone(case, 2))


@both
@slow
def test_a_script_that_resumes_by_itself_is_taken_over(scripts, framework):
    case = Case(framework, options={"save_steps": 8} if framework == "transformers" else {})
    scripts.attempt(replace(case, output="first", trouble={12: "kill"}))
    case = replace(case, resume="first/checkpoint-8" if framework == "transformers" else "first/checkpoints/last.ckpt")
    killed = case.attached(every=1, trouble={3: "kill", 7: "kill"})
    assert_equal(scripts.result(killed, restarts=2), scripts.alone(case))
    assert_exact()


@both
def test_a_full_disk_under_the_script_s_own_checkpoints_does_not_end_the_run(scripts, framework, small_disk):
    disk = small_disk("3m")
    case = Case(
        framework, options={"val_check_interval": 6, "limit_val_batches": 0} if framework == "lightning" else {}
    )
    full = case.attached(output=str(disk / "out"), trouble={5: "fill", 15: "free"})
    assert_equal(scripts.result(full), scripts.alone(case))
    assert "The disk has no room for" in scripts.said


def test_manual_optimization_replays_an_accident_and_sets_a_bad_batch_aside(scripts):
    case = Case("lightning", options={"by_hand": True})
    assert_equal(scripts.result(case.attached(trouble={4: "nan", 9: "kill"}), restarts=1), scripts.alone(case))
    assert_exact()
    result = scripts.result(case.attached("bad", output="other", bad={5: "nan"}))
    assert quarantined("bad") == [5] and result["table.weight"].isfinite().all()


def _entries(tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (folder,) = {file.parent for file in Path("out").rglob("events.out.*")}
    return [one.step for one in EventAccumulator(str(folder), purge_orphaned_data=False).Reload().Scalars(tag)]


def test_the_trainer_s_loggers_go_on_with_no_step_doubled(scripts, monkeypatch):
    case = Case("transformers", options={"report_to": ["tensorboard"], "logging_steps": 1})
    scripts.result(case.attached(every=5, trouble={9: "kill"}), restarts=1)
    assert _entries("train/loss") == list(range(1, 19))


def test_lightning_s_loggers_and_model_files_go_on_with_nothing_doubled(scripts):
    loggers = [(kind, {"save_dir": "out", "name": kind}) for kind in ("CSVLogger", "TensorBoardLogger")]
    case = Case("lightning", options={"logger": loggers, "log_every_n_steps": 1})
    scripts.result(case.attached(every=100, trouble={11: "kill"}), restarts=1)
    (version,) = Path("out/CSVLogger").iterdir()
    with open(version / "metrics.csv") as file:
        assert [int(row["step"]) for row in csv.DictReader(file) if row["loss_step"]] == list(range(18))
    assert _entries("loss_step") == list(range(18))
    assert len(list(version.glob("checkpoints/*"))) == 2 and not list(version.glob("checkpoints/*-v1*"))


def _tracked_steps(tracker):
    """Returns the steps of the loss in the one run that the tracker has."""
    if tracker == "mlflow":
        (file,) = [one for one in Path("tracker").glob("*/*/metrics/*") if one.name in ("loss", "loss_step")]
        return sorted(int(line.split()[2]) for line in file.read_text().splitlines())  # several threads write it
    from wandb.proto.wandb_internal_pb2 import Record

    files, steps = sorted(Path("tracker").glob("wandb/offline-run-*/*.wandb")), []
    assert len({file.name for file in files}) == 1
    for data in (file.read_bytes()[7:] for file in files):
        while data:  # records of a checksum, a length, a kind and a message
            size = int.from_bytes(data[4:6], "little")
            record, data = Record.FromString(data[7 : 7 + size]), data[7 + size :]
            row = {item.key or item.nested_key[0]: item.value_json for item in record.history.item}
            steps += [int(row[key]) for key in row if "global_step" in key and row.keys() & {"train/loss", "loss_step"}]
    return steps


@both
@slow
@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
def test_a_tracker_goes_on_in_the_same_run(scripts, monkeypatch, framework, tracker):
    if not importlib.util.find_spec(tracker):
        pytest.skip(f"It needs {tracker}, which `make test-all` installs.")
    folder = Path("tracker").absolute()
    if tracker == "wandb":
        folder.mkdir()
    offline = {"WANDB_MODE": "offline", "WANDB_DIR": folder, "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
    for name, value in (offline | {"MLFLOW_TRACKING_URI": folder.as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}).items():
        monkeypatch.setenv(name, str(value))
    options, first = {"report_to": [tracker], "logging_steps": 1}, 1
    if framework == "lightning":
        logger = ("WandbLogger", {"save_dir": "tracker"}) if tracker == "wandb" else ("MLFlowLogger", {})
        logger[1].update({"tracking_uri": folder.as_uri()} if tracker == "mlflow" else {})
        options, first = {"logger": [logger], "log_every_n_steps": 1}, 0
    scripts.result(Case(framework, options=options).attached(every=5, trouble={9: "kill"}), restarts=1)
    assert _tracked_steps(tracker) == list(range(first, first + 18))


def _twice(case):
    onward.attach("run")
    for rate in (0.01, 0.02):
        framework_scripts.script(
            replace(case, output=str(rate), rate=rate, trouble={8: "kill"} if rate == 0.02 else {})
        )


@both
@slow
def test_a_second_training_gets_a_folder_of_its_own(scripts, framework):
    case = Case(framework, epochs=2)
    assert scripts.call(_twice, case).code == -signal.SIGKILL
    scripts.call(_twice, case).ok()
    assert_equal(torch.load("result.pt"), scripts.alone(replace(case, rate=0.02)))
    assert_exact("run/run-2")


@both
@slow
@pytest.mark.parametrize("sharding", ["fsdp", "fsdp2", "zero1", "zero2", "zero3"])
def test_a_sharded_model_resumes_and_rolls_back_to_the_same_bits(scripts, framework, sharding):
    if sharding.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("It needs deepspeed, which `make test-all` installs.")
    case = Case(framework, rows=48, accumulate=2, sharding=sharding)
    trouble = {3: "stop", 8: "nan", 9: "kill", 15: "nan", 18: "nan"}
    assert_equal(scripts.result(case.attached(every=2, trouble=trouble), 2, restarts=2), scripts.alone(case, 2))
    assert_exact()
    assert len(events("run", "resumed")) == 2


def _with_state_in_odd_places(directory, stop=None):
    import lightning

    onward.seed(0)
    calls = 0

    class Chunks(lightning.LightningDataModule):
        chunk = 0

        def train_dataloader(self):
            self.chunk += 1
            return torch.utils.data.DataLoader(torch.full((12, 4), self.chunk / 4), 4)

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            nonlocal calls
            calls += 1
            if self.global_step == stop:
                os.kill(os.getpid(), signal.SIGTERM)
            return (self.layer(batch.mul_(2)) * calls / 9).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    if directory:
        onward.attach(directory)
    (module := Module()).layer = torch.nn.Linear(4, 1)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=6, reload_dataloaders_every_n_epochs=2, **quiet).fit(module, datamodule=Chunks())
    torch.save(module.state_dict(), f"{directory}.pt")


def test_a_closure_s_counter_and_a_loader_that_is_made_anew_come_back_and_the_stop_is_checked(scripts):
    scripts.call(_with_state_in_odd_places, None).ok()
    assert [scripts.call(_with_state_in_odd_places, "run", stop).code for stop in (3, 9, None)] == [143, 143, 0]
    assert_equal(torch.load("run.pt"), torch.load("None.pt"))
    assert status("run")["check"] == "matches"


def _trains_on_every_second_batch_twice():
    import transformers

    class Buffering(transformers.Trainer):
        calls, held = 0, None

        def training_step(self, model, inputs, *given):
            self.held = self.held if self.calls % 2 else inputs
            self.calls += 1
            return super().training_step(model, self.held, *given)

    onward.attach("run")
    case, arguments = Case("", trouble={0: "memory"}), transformers.TrainingArguments("out", report_to=[])
    Buffering(framework_scripts.Network(case), arguments, train_dataset=framework_scripts.Rows(case)).train()


def test_a_batch_is_not_split_under_a_trainer_that_counts_its_calls(scripts):
    ended = scripts.call(_trains_on_every_second_batch_twice)
    assert ended.code == 3 and "cannot be trained in parts: Buffering" in ended.err


def test_running_out_of_memory_is_left_to_a_trainer_that_finds_its_batch_size(scripts):
    case = Case("transformers", epochs=1, trouble={0: "memory"}, options={"auto_find_batch_size": True})
    assert_equal(scripts.result(case.attached(trouble={0: "memory", 8: "kill"}), restarts=1), scripts.alone(case))
    assert not events("run", "split")

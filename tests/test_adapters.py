"""Onward inside Lightning and the Hugging Face Trainer."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
from processes import Forked, cli, die, first_time, on_two_ranks, until
from training import assert_equal, events, flip_bit, status, steps_saved

import onward

pytestmark = pytest.mark.usefixtures("in_tmp_path")


class Network(torch.nn.Module):
    def __init__(self, dropout, trouble):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 3000), torch.nn.Dropout(dropout), torch.nn.Linear(3000, 1))
        self.trouble, self.calls = trouble, 0

    def forward(self, points, labels):
        self.calls += self.training
        self.trouble(self)
        return {"loss": (self.layers(points)[:, 0] - labels).square().mean()}


def samples():
    return [{"points": one, "labels": one.sum()} for one in torch.randn(24, 4)]


def under_transformers(directory, trouble):
    from transformers import Trainer, TrainingArguments

    from onward.adapters.transformers import train

    arguments = TrainingArguments(
        directory, per_device_train_batch_size=4, num_train_epochs=3, eval_strategy="steps", eval_steps=4, save_steps=2,
        logging_steps=2, disable_tqdm=True, use_cpu=True,
    )  # fmt: skip
    train(Trainer(Network(0.2, trouble), arguments, train_dataset=samples(), eval_dataset=samples()), every=2)


def under_lightning(directory, trouble):
    import lightning

    from onward.adapters.lightning import fit

    class Module(lightning.LightningModule):
        def __init__(self, trouble):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.network = Network(0, trouble)

        def training_step(self, batch):
            self.log("loss", loss := self.network(**batch)["loss"])
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    loader = torch.utils.data.DataLoader(samples()[:4] * 6, 4)  # Lightning starts an epoch's data again on a resume
    trainer = lightning.Trainer(
        max_epochs=3, default_root_dir=directory, logger=False, log_every_n_steps=2, enable_progress_bar=False,
        accelerator="cpu", devices=int(os.environ.get("WORLD_SIZE", 1)),
    )  # fmt: skip
    fit(trainer, Module(trouble), loader, directory=directory, every=2)


def _fill(disk):
    with pytest.raises(OSError), open(disk / "ballast", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def suffer(network):
    """By the steps of each attempt."""
    disk = Path(os.environ["DISK"])
    if network.calls == 6 and first_time("killed"):
        until(lambda: 4 in steps_saved(disk / "run"))
        die()
    if network.calls == 7 and first_time("stopped"):
        os.kill(os.getpid(), signal.SIGTERM)
    elif network.calls == 1 and os.path.exists("stopped") and first_time("filled"):
        _fill(disk)
    elif network.calls == 6 and os.path.exists("filled") and first_time("freed"):
        time.sleep(0.1)
        os.remove(disk / "ballast")


def spoil(network):
    if network.calls == 3:
        network.layers[0].weight.data[0] = torch.nan


def overflow(network):
    if network.calls == 4:
        network.register_buffer("total", torch.tensor(torch.inf))


def rest(_):
    pass


def _attempt(trainer, directory, trouble):
    onward.seed(0)
    trainer(str(directory), trouble)


def _all_of_it(trainer, disk):
    """Each attempt is forked from here, since importing these libraries takes seconds."""
    import multiprocessing

    def attempt(directory, trouble):
        process = multiprocessing.Process(target=_attempt, args=(trainer, directory, trouble))
        process.start()
        process.join()
        return process.exitcode

    if trainer is under_lightning:
        import lightning  # noqa: F401
    else:
        from transformers import Trainer  # noqa: F401

    os.environ["DISK"], run = str(disk), disk / "run"
    assert attempt("calm", rest) == 0
    assert attempt(run, suffer) == -signal.SIGKILL
    flip_bit(Path(status(run)["checkpoints"][-1]["path"], "state.safetensors"))
    assert [attempt(run, suffer) for _ in range(3)] == [128 + signal.SIGTERM, 0, 0]
    assert attempt("spoilt", spoil) != 0 != attempt("infinite", overflow)


@pytest.mark.parametrize("trainer", [under_transformers, under_lightning])
def test_a_kill_a_flipped_bit_a_signal_and_a_full_disk_change_no_weight(trainer, small_disk):
    disk = small_disk("3m")
    Forked(_all_of_it, trainer, disk).ok()
    run = disk / "run"
    assert_equal(onward.load(run)["model"], onward.load("calm")["model"])
    assert events(run, "damaged") and events(run, "stopped")[0]["saved"]
    assert events(run, "save_failed") or any("made room" in one.get("message", "") for one in events(run, "saved"))
    assert (status(run)["state"], status(run)["step"]) == ("finished", 18) and "loss" in status(run)["metrics"]
    assert status("spoilt")["state"] == "halted"
    assert all(one.isfinite().all() for one in onward.load("spoilt")["model"].values())
    assert "total is infinite" in status("infinite")["message"]
    assert "calls" in status("calm")["untracked"][0] and status("calm")["exact"]
    reasons = " ".join(one["reason"] for one in status(run)["inexact"])
    assert "calls" in reasons and ("Lightning keeps no random state" in reasons) == (trainer is under_lightning)
    cli("export", run, "weights.safetensors").ok()


def stop_the_second_rank(network):
    if network.calls == 3 and os.environ["RANK"] == "1" and first_time("stopped"):
        os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("trainer", [under_transformers, under_lightning])
def test_two_ranks_save_on_a_signal_to_one_and_resume(trainer):
    for directory, trouble, code in (("calm", rest, 0), ("run", stop_the_second_rank, 143), ("run", rest, 0)):
        for rank in on_two_ranks(_attempt, trainer, directory, trouble):
            assert rank.code == code, rank.err
    assert events("run", "resumed") and (status("run")["state"], status("run")["step"]) == ("finished", 9)
    assert_equal(onward.load("run")["model"], onward.load("calm")["model"])


def _edited():
    from transformers import Trainer, TrainingArguments

    from onward.adapters.transformers import train

    class Noisy(list):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"points": torch.randn(4)}

    for steps, rate in ((2, 0.1), (4, 0.2)):
        arguments = TrainingArguments("run", max_steps=steps, learning_rate=rate, disable_tqdm=True, use_cpu=True)
        trainer = Trainer(Network(0, rest), arguments, train_dataset=Noisy(samples()))
        train(trainer, policy=onward.Policy(spikes="skip"))


def test_what_an_adapter_cannot_honour_is_said():
    Forked(_edited).ok()
    said = " ".join(one["message"] for one in events("run", "warning") + events("run", "inexact"))
    for words in ("Policy(spikes=...) has no effect", "learning rate is now 0.2", "loading draws random numbers"):
        assert words in said

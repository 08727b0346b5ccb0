"""One script for each driver, and a warm process to fork them from."""

import functools
import gc
import importlib
import multiprocessing
import os
import random
import signal
import socket
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import hidden
import numpy as np
import processes
import pytest
import sharded_on_cpu
import simulated_device
import torch
from processes import die, first_time
from torch.nn.utils import prune
from training import fill

import onward

both = pytest.mark.parametrize("framework", ["transformers", "lightning"])
every_driver = pytest.mark.parametrize("framework", ["run", "transformers", "lightning"])


@dataclass(frozen=True)
class Case:
    """What the script trains, and what befalls it. A `trouble` is keyed by the number of the forward pass."""

    framework: str
    """One of run, transformers, lightning and pytorch_lightning."""
    rows: int = 22
    accumulate: int = 1
    workers: int = 0
    persistent: bool = False
    stream: bool = False
    epochs: int = 3
    rate: float = 0.01
    patience: int = 0
    bad: dict = field(default_factory=dict)
    trouble: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    """For the framework."""
    resume: str | None = None
    output: str = "out"
    attach: dict | None = None
    hidden: tuple = ()
    """Of (kind, place, caller), as in `hidden.py`. A caller is the forward pass, a callback or the collator."""
    prunes_at: int | None = None
    in_turns: bool = False
    """Whether the optimizer's only parameters are those of one layer, and every few steps of another."""
    sharding: str = ""
    """One of fsdp, fsdp2, zero1, zero2 and zero3."""
    noise: float | None = None
    """With a number, it trains on the simulated device, whose kernels then differ by that much."""
    scaler: str = ""
    """One of plain and fused, for its optimizer. The gradients then overflow every few steps, unless it is `calm`."""
    calm: bool = False

    def attached(self, directory="run", every=2, **changes):
        policy = changes.pop("policy", None)
        return replace(self, attach={"directory": directory, "every": every, "policy": policy}, **changes)


def _sample(case, row):
    if case.bad.get(row) == "unreadable" and not os.path.exists("mended"):
        raise OSError("truncated file")
    if case.bad.get(row) == "deadly":
        die(signal.SIGSEGV)
    points = torch.randn(4, generator=torch.Generator().manual_seed(row))
    noise = 0.01 * (torch.rand(4) + random.random() + np.random.rand())
    return {
        "points": points * torch.nan if case.bad.get(row) == "nan" else points + noise,
        "ids": torch.tensor(99 if case.bad.get(row) in ("id", "gradient") else row % 5),
        "labels": points.sum(),
    }


class Collator:
    def __init__(self, case):
        self.factor = hidden.factors(case.hidden, "collator")

    def __call__(self, samples):
        batch = torch.utils.data.default_collate(samples)
        return batch | {"points": batch["points"] * self.factor()}


class Rows(torch.utils.data.Dataset):
    def __init__(self, case):
        self.case, self.samples = case, [(f"points/{row}.npy", 0) for row in range(case.rows)]

    def __len__(self):
        return self.case.rows

    def __getitem__(self, row):
        return _sample(self.case, row)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, case):
        self.case = case

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        rows = list(range(self.case.rows))[slice(worker.id, None, worker.num_workers) if worker else slice(None)]
        random.shuffle(rows)
        return map(functools.partial(_sample, self.case), rows)


def _flush_wandb():
    """It holds entries in memory, and a forked process runs no `atexit`."""
    if "WANDB_DIR" in os.environ:
        importlib.import_module("wandb").teardown()


class Network(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.calls, self.gain, self.factor = case, 0, 1.0, hidden.factors(case.hidden, "forward")
        self.table = torch.nn.Embedding(5, 4)
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout(0.2), torch.nn.Linear(64, 1))

    def forward(self, points, ids, labels):
        self.calls += self.training
        points, ids, labels = (one.to(self.table.weight.device) for one in (points, ids, labels))
        if self.training and self.case.noise is not None:
            torch.__future__.set_swap_module_params_on_conversion(False)  # it has moved, and DDP holds its parameters
            with open(".stalls", "a") as stalls:
                print(simulated_device.state.stalls, simulated_device.state.waits, file=stalls)
            labels = labels * float(os.environ.get("UNSTORED", 1))
        found = self.layers(points + self.table(ids % 5 if self.case.scaler else ids))[:, 0]
        loss = ((found.half().float() if self.case.scaler else found) - labels).square().mean()
        if "gradient" in self.case.bad.values():  # the root of 0 has no slope
            loss = loss + (found * (ids < 5)).abs().sqrt().mean() * 0.01
        loss = loss * self.gain * self.factor() if self.training and self.case.hidden else loss
        kind = self.case.trouble.get(self.calls if self.training else -self.calls, "")
        if self.training and "memory" in self.case.trouble.values() and len(points) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        if kind and last_rank and "STOPPING" not in os.environ and first_time(f"trouble {self.calls} {self.training}"):
            match kind:
                case "kill":
                    _flush_wandb()
                    die()
                case "stop":
                    os.environ["STOPPING"] = "1"  # the step that is rehearsed leaves its trouble to the next attempt
                    os.kill(os.getpid(), signal.SIGTERM)
                case "nan":
                    loss = loss * torch.nan
                case "error":
                    raise RuntimeError("a passing fault")
                case "spoil":
                    self.layers[0].weight.data[0] = torch.nan
                case "fill":
                    fill(Path(self.case.output).parent)
                case "mend":
                    Path("mended").touch()
                case "free":
                    Path(self.case.output).with_name("ballast").unlink()
        return {"loss": loss}


class Averages:
    """Copies of a layer, kept in each way that scripts keep them."""

    def __init__(self):
        layers = [torch.nn.Linear(5, 4).requires_grad_(False) for _ in range(4)]
        self.plain, self.listed, self.inner = layers[0], {"all": [layers[1]]}, SimpleNamespace(layer=layers[2])
        self.parameters = list(layers[3].parameters())

    def update(self):
        weights = [self.plain.weight, self.listed["all"][0].weight, self.inner.layer.weight, self.parameters[0]]
        for weight in weights:
            weight.data.lerp_(torch.rand(4, 5), 0.1)
        return torch.stack(weights).sum()


class AfterStep:
    """What each script's callback does."""

    def __init__(self, case):
        self.factor, self.prunes_at = hidden.factors(case.hidden, "callback"), case.prunes_at
        self.in_turns = case.in_turns

    def __call__(self, network, optimizer, steps):
        network.gain = self.factor()
        if steps == self.prunes_at:
            prune.l1_unstructured(network.layers[0], "weight", 0.3)
        if self.in_turns and steps % 4 == 1:
            for group in optimizer.param_groups:
                group["params"] = []
            optimizer.param_groups[0]["params"] = list(network.layers[steps // 4 % 2 * 2].parameters())


def _loader(case, dataset, **options):
    workers = {"num_workers": case.workers, "persistent_workers": case.persistent}
    return torch.utils.data.DataLoader(dataset, 4, **workers, **options)


def _training_loader(case):
    dataset = (Stream if case.stream else Rows)(case)
    return _loader(case, dataset, shuffle=not case.stream, collate_fn=Collator(case))


def _adam(case, parameters):
    return torch.optim.Adam(parameters, case.rate, fused=case.scaler == "fused" or None)


def _scaler(case):
    device, growth = "cpu" if case.noise is None else "sim", 1000 if case.calm else 3
    return torch.amp.GradScaler(device, 2.0**10, 8.0, 0.125, growth) if case.scaler else None


def _scale_of(scaler):
    return {} if scaler is None else {"scaler": scaler.state_dict()}


def _own_loop(case):
    """Without `attach` it is an undisturbed run, since a `Run` draws the order of the data in its own way."""
    network = trained = Network(case).to("cpu" if case.noise is None else "sim:0")
    loader, averages, after_step, history = _training_loader(case), Averages(), AfterStep(case), []
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        torch.distributed.init_process_group("gloo")
        trained, sampler = torch.nn.parallel.DistributedDataParallel(network), torch.utils.data.DistributedSampler
        loader = _loader(case, Rows(case), sampler=sampler(Rows(case)), collate_fn=Collator(case))
    optimizer, scaler = _adam(case, network.parameters()), _scaler(case)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    options = {key: one for key, one in (case.attach or {"directory": case.output}).items() if one is not None}
    tracked = {"model": network, "optimizer": optimizer, "scaler": scaler}
    with onward.Run(tracked=tracked, progress=False, **options) as run:
        for _ in run.epochs(case.epochs):
            for batch in run.batches(loader, group=case.accumulate):
                if case.options.get("by_hand"):
                    optimizer.zero_grad()
                    trained(**batch)["loss"].backward()
                    optimizer.step()
                else:
                    step = run.step(lambda one: trained(**one)["loss"], batch)
                    run.log(loss=step.loss) if case.options.get("reads") else None
                after_step(network, optimizer, run.position.step + 1)
            schedule.step()
            history.append(float(averages.update()))
            if len(history) > case.patience > 0:
                break
    return network.state_dict() | {"history": history, "steps": run.position.step} | _scale_of(scaler)


def _transformers(case):
    from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

    class Average(TrainerCallback):
        def __init__(self):
            self.total, self.averages = torch.zeros(()), Averages()
            self.after_step = AfterStep(case)

        def on_step_end(self, args, state, control, model, optimizer, **_):
            self.after_step(model, optimizer, state.global_step)
            self.total = 0.9 * self.total + self.averages.update()
            self.total += 0 if case.sharding or case.noise is not None else model.table.weight.data.sum()

    options = {
        "per_device_train_batch_size": 4, "gradient_accumulation_steps": case.accumulate, "learning_rate": case.rate,
        "num_train_epochs": case.epochs, "max_steps": 5 * case.epochs if case.stream else -1, "eval_strategy": "steps",
        "eval_steps": 4, "save_steps": 4, "logging_steps": 3, "disable_tqdm": True, "report_to": [],
        "use_cpu": case.noise is None,
        "dataloader_num_workers": case.workers, "dataloader_persistent_workers": case.persistent,
        "dataloader_pin_memory": False, "load_best_model_at_end": bool(case.patience),
    }  # fmt: skip
    callbacks = [average := Average(), *([EarlyStoppingCallback(case.patience, 10.0)] if case.patience else [])]
    options |= sharded_on_cpu.trainer_options(case.sharding)
    trainer = Trainer(
        Network(case), TrainingArguments(case.output, **options | case.options), callbacks=callbacks,
        train_dataset=(Stream if case.stream else Rows)(case), eval_dataset=Rows(Case("", rows=8)),
        data_collator=Collator(case),
    )  # fmt: skip
    if case.scaler:  # Accelerate makes one only for a GPU
        trainer.optimizer, trainer.accelerator.scaler = _adam(case, trainer.model.parameters()), _scaler(case)
    ended = trainer.train(case.resume)
    history = [
        {key: one[key] for key in ("step", "loss", "eval_loss") if key in one} for one in trainer.state.log_history
    ]
    facts = {"history": history, "steps": ended.global_step, "loss": ended.training_loss, "average": average.total}
    facts |= _scale_of(trainer.accelerator.scaler)
    return (
        sharded_on_cpu.weights(trainer.model) | facts | {"best": Path(trainer.state.best_model_checkpoint or "").name}
    )


def _lightning(case):
    import torchmetrics

    library = (
        __import__("pytorch_lightning") if case.framework == "pytorch_lightning" else __import__("lightning").pytorch
    )

    class Callback(library.Callback):
        after_step = AfterStep(case)

        def on_train_batch_end(self, trainer, module, *_):
            if not trainer.fit_loop._should_accumulate():
                self.after_step(module.network, trainer.optimizers[0], trainer.global_step)

    class Module(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.mean, self.history = Network(case), torchmetrics.MeanMetric(), []
            self.averages = Averages()
            self.automatic_optimization = not case.options.get("by_hand")

        def configure_model(self):
            if case.sharding == "fsdp2":
                torch.distributed.fsdp.fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

        def train_dataloader(self):
            return _training_loader(case)

        def val_dataloader(self):
            return _loader(case, Rows(Case("", rows=8)))

        def training_step(self, batch):
            loss = self.network(**batch)["loss"]
            self.mean(loss.detach().nan_to_num())
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            if not self.automatic_optimization:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def validation_step(self, batch):
            self.log("val", self.network(**batch)["loss"], sync_dist=True)

        def on_train_epoch_end(self):
            self.history.append(float(self.averages.update()))
            self.history.append({name: float(value) for name, value in self.trainer.callback_metrics.items()})

        def configure_optimizers(self):
            if case.workers:  # as for a one-cycle schedule; it opens the loader early
                assert self.trainer.estimated_stepping_batches
            optimizer = _adam(case, self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    best = library.callbacks.ModelCheckpoint(
        monitor="val" if case.options.get("limit_val_batches", 1) else None, save_last=True,
        mode=case.options.get("ships", "min"), save_weights_only=case.in_turns,  # such an optimizer has no state dict
    )  # fmt: skip
    stopping = [library.callbacks.EarlyStopping("val", 10.0, case.patience)] if case.patience else []
    options = {
        "max_epochs": case.epochs, "accumulate_grad_batches": case.accumulate, "val_check_interval": 4, "logger": False,
        "log_every_n_steps": 2, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu",
        "devices": int(os.environ.get("WORLD_SIZE", 1)), "callbacks": [Callback(), best, *stopping],
    } | {key: value for key, value in case.options.items() if key not in ("by_hand", "ships")}  # fmt: skip
    if isinstance(options["logger"], list):
        options["logger"] = [getattr(library.loggers, kind)(**named) for kind, named in options["logger"]]
    options |= sharded_on_cpu.lightning_options(case.sharding)
    options |= {} if case.noise is None else simulated_device.lightning_options(library)
    if (scaler := _scaler(case)) is not None:
        options["plugins"] = library.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    trainer, module = library.Trainer(default_root_dir=case.output, **options), Module()
    trainer.fit(module, ckpt_path=case.resume)
    if "ships" in case.options:
        trainer.validate(module, ckpt_path="best", verbose=False)
    facts = {"history": module.history, "steps": trainer.global_step, "best": Path(best.best_model_path).name}
    return sharded_on_cpu.weights(module.network) | facts | _scale_of(scaler)


def script(case):
    if case.noise is not None:
        simulated_device.install(case.noise)
        os.environ["ACCELERATE_TORCH_DEVICE"] = "sim:0"
    onward.seed(0)
    if case.attach is not None and case.framework != "run":
        onward.attach(**case.attach)
    result = {"run": _own_loop, "transformers": _transformers}.get(case.framework, _lightning)(case)
    _flush_wandb()
    if os.environ.get("RANK", "0") == "0":
        result = {key: one.cpu() if isinstance(one, torch.Tensor) else one for key, one in result.items()}
        torch.save(result | {"draw": torch.rand(1)}, "result.pt")


def warm_up():
    for name in (
        "lightning",
        "onward.drivers.transformers.entry",
        "onward.drivers.lightning.entry",
        "onward.drivers.run.run",
    ):
        importlib.import_module(name)
    for name in ("deepspeed", "s3fs", "gcsfs", "adlfs"):  # the frameworks import these in each attempt, where they can
        with suppress(ImportError):
            importlib.import_module(name)
    importlib.import_module("transformers").EarlyStoppingCallback()
    gc.freeze()
    torch.set_num_threads(1)


@dataclass
class Ended:
    code: int
    err: str

    def ok(self):
        assert self.code == 0, self.err
        return self


def fork(function, args, ranks, environment, directory):
    """Runs in the warm process. A rank that fails ends the others, as under torchrun."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    with tempfile.NamedTemporaryFile() as err:
        waiting = []
        for rank in map(str, range(ranks)):
            own = environment | (meeting | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {})
            arguments = (function, args, {}, os.devnull, err.name, own, directory)
            waiting.append(multiprocessing.get_context("fork").Process(target=processes._main, args=arguments))
            waiting[-1].start()
        for process in reversed(waiting):
            process.join(1 if waiting[-1].exitcode == -signal.SIGKILL else 90)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        return Ended(next((one.exitcode for one in reversed(waiting) if one.exitcode), 0), Path(err.name).read_text())


class Scripts:
    """Forks each attempt from one process, since importing these libraries takes seconds."""

    def __init__(self, pool):
        self._pool = pool

    def call(self, function, *args, ranks=1):
        return self._pool.submit(fork, function, args, ranks, dict(os.environ), os.getcwd()).result()

    def import_ahead(self, name):
        self._pool.submit(exec, f"import {name}").result()

    def attempt(self, case, ranks=1):
        return self.call(script, case, ranks=ranks)

    def result(self, case, ranks=1, restarts=0):
        for _ in range(restarts):
            ended = self.attempt(case, ranks)
            assert ended.code in (-signal.SIGKILL, 128 + signal.SIGTERM), ended.err
        self.said = self.attempt(case, ranks).ok().err
        return torch.load("result.pt")

    def alone(self, case, ranks=1):
        self.attempt(replace(case, output="alone"), ranks).ok()
        return torch.load("result.pt")

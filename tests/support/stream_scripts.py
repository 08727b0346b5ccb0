"""Trainings on the streams of `datasets` and WebDataset, under each driver. They count the rows that are read."""

import io
import os
import random
import signal
import tarfile
from dataclasses import dataclass

import torch
from counted_rows import BUFFER, Lines, count_rows_in, counted
from processes import die, first_time, wait_for_checkpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import onward

BATCH = 4


@dataclass(frozen=True)
class Case:
    driver: str
    stream: str = "shuffled"
    rows: int = 1200
    workers: int = 0
    persistent: bool = False
    epochs: int = 1
    stops: tuple = ()
    """The forward passes at which the last rank is stopped."""
    spoils: tuple = ()
    """Those at which a weight becomes NaN."""
    directory: str | None = None
    stateful: bool = False
    """Whether the loader is torchdata's."""
    release: str | None = None
    """What `datasets` claims to be."""


def generate(shards, size):
    for shard in shards:
        for row in range(size(shard)):
            yield counted() and {"n": shard * 10_000 + row}


def as_sample(row):
    """It augments, so each row takes draws."""
    points = torch.tensor([row["n"] % 7, row["n"] % 11, row["n"] % 13, row["n"] % 17]) / 10
    return {"points": points + 0.01 * (torch.rand(4) + random.random()), "labels": points.sum()}


def pack(batch):
    return {"n": [one + other for one, other in zip(batch["n"], batch["n"][1:], strict=False) if one % 9]}


def _table(rows, first=0, shards=24, longer=1):
    import datasets

    def size(shard):
        return rows // shards * (1 if shard % 2 else longer)

    options = {"shards": list(range(first, first + shards)), "size": size}
    return datasets.IterableDataset.from_generator(generate, gen_kwargs=options)


def _tars(rows):
    import webdataset

    for shard in range(24):
        if not os.path.exists(path := f"../shard-{rows}-{shard}.tar"):
            with tarfile.open(f"{path}.{os.getpid()}", "w") as archive:
                for row in range(rows // 24):
                    member = tarfile.TarInfo(f"{row}.n")
                    member.size = len(text := str(shard * 10_000 + row).encode())
                    archive.addfile(member, io.BytesIO(text))
            os.rename(f"{path}.{os.getpid()}", path)
    return webdataset.WebDataset(
        f"../shard-{rows}-{{0..23}}.tar", shardshuffle=5, detshuffle=True, seed=0, select_files=counted,
        nodesplitter=None,
    )  # fmt: skip


def dataset_of(case):
    import datasets

    if case.stream.endswith("lines"):
        return Lines(case.rows, case.stream)
    datasets.__version__ = case.release or datasets.__version__
    shuffled = {"seed": 0, "buffer_size": BUFFER, "max_buffer_input_shards": 1}
    match case.stream:
        case "shuffled":
            stream = _table(case.rows).shuffle(**shuffled)
        case "uneven":  # the second worker's share ends long before the first one's
            stream = _table(case.rows // 2, longer=3)
        case "packed":
            parts = [_table(case.rows // 2, first).shuffle(**shuffled) for first in (0, 50)]
            stream = datasets.interleave_datasets(parts, [0.5, 0.5], seed=1).map(pack, batched=True, batch_size=20)
        case "drawn":  # the buffer holds rows that have taken draws
            stream = _table(case.rows).map(lambda row: {"n": row["n"] + (random.random() < 0.3)})
            stream = stream.shuffle(**shuffled)
        case "remembering":
            seen = set()
            stream = _table(case.rows).shuffle(**shuffled)
            stream = stream.filter(lambda row: row["n"] % 97 or (row["n"] % 2 not in seen, seen.add(row["n"] % 2))[0])
        case "tars" | "unseeded tars":
            stream = _tars(case.rows).shuffle(BUFFER, seed=1 if case.stream == "tars" else None)
            return stream.map(lambda row: as_sample({"n": int(row["n"])})).to_tuple("points", "labels").map(_named)
    return stream.map(as_sample, remove_columns=["n"])


def _named(pair):
    return {"points": pair[0], "labels": pair[1]}


def loader_of(case):
    dataset, world = dataset_of(case), int(os.environ.get("WORLD_SIZE", 1))
    if world > 1:
        from datasets.distributed import split_dataset_by_node

        dataset = split_dataset_by_node(dataset, int(os.environ["RANK"]), world)
    kind = StatefulDataLoader if case.stateful else DataLoader
    return kind(dataset, BATCH, num_workers=case.workers, persistent_workers=case.persistent)


class Network(torch.nn.Module):
    def __init__(self, stops=(), spoils=()):
        super().__init__()
        self.stops, self.spoils, self.calls = stops, spoils, 0
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))

    def forward(self, points, labels):
        self.calls += 1
        is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        if self.calls in self.stops and is_last and first_time(f"stop {self.calls}"):
            wait_for_checkpoint()
            die(signal.SIGKILL)
        if self.calls in self.spoils and first_time(f"spoil {self.calls}"):
            self.layers[0].weight.data[0] = torch.nan
        return {"loss": (self.layers(points)[:, 0] - labels).square().mean()}


def _run(case, network):
    trained, loader = network, loader_of(case)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        torch.distributed.init_process_group("gloo")
        trained = torch.nn.parallel.DistributedDataParallel(network)
    tracked = {"model": network, "optimizer": torch.optim.SGD(network.parameters(), 0.01)}
    with onward.Run(case.directory or "alone", tracked, every=15, progress=False) as run:
        for _ in run.epochs(case.epochs):
            for batch in run.batches(loader):
                run.step(lambda one: trained(**one)["loss"], batch)


def _transformers(case, network):
    from transformers import Trainer, TrainingArguments

    steps = case.epochs * case.rows // BATCH // int(os.environ.get("WORLD_SIZE", 1)) + 3
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=BATCH, max_steps=steps, save_strategy="no", disable_tqdm=True, use_cpu=True,
        report_to=[], dataloader_num_workers=case.workers, dataloader_persistent_workers=case.persistent,
        dataloader_pin_memory=False, learning_rate=0.01,
    )  # fmt: skip
    trainer = Trainer(network, arguments, train_dataset=dataset_of(case))
    if case.stateful:
        trainer.get_train_dataloader = lambda: loader_of(case)
    trainer.train()


def _lightning(case, network):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.network(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    (module := Module()).network = network
    lightning.Trainer(
        max_epochs=case.epochs, logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu",
        enable_model_summary=False, devices=int(os.environ.get("WORLD_SIZE", 1)),
    ).fit(module, loader_of(case))  # fmt: skip


def script(case):
    count_rows_in("../rows")
    onward.seed(0)
    if case.directory and case.driver != "run":
        onward.attach(case.directory, every=15)
    network = Network(case.stops, case.spoils)
    {"run": _run, "transformers": _transformers, "lightning": _lightning}[case.driver](case, network)
    if os.environ.get("RANK", "0") == "0":
        torch.save(network.state_dict() | {"draw": torch.rand(1)}, "../result.pt")

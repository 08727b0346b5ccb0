"""What it takes to resume a shuffled stream, at one position and at ten times that, under each driver.

Each training is stopped at 9% and at 90% of its only epoch. Rows are counted where they leave their shards.
The floor is what any resume reads that has stored no row: all from the oldest one that was still in a buffer.
"""

import argparse
import io
import os
import random
import signal
import subprocess
import sys
import tarfile
import time
from array import array
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import sized

ROWS, SHARD, BUFFER, BATCH = sized((100_000, 250, 1000, 50), (4000, 20, 20, 4))
STOPS = [ROWS // BATCH * share // 100 for share in (9, 90)]
DRIVERS = ("run", "transformers", "lightning", "hand-written")
LIBRARIES = ("datasets", "webdataset", "torchdata")


def note(file, *rows):
    return os.write(file, array("I", rows))


def noted(path):
    return array("I", path.read_bytes())


def generate(shards, counter):
    for shard in shards:
        for row in range(shard * SHARD, (shard + 1) * SHARD):
            note(counter, row)
            yield {"cls": row}


def write_shards(folder):
    for shard in range(ROWS // SHARD):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for row in range(shard * SHARD, (shard + 1) * SHARD):
                member = tarfile.TarInfo(f"{row}.cls")
                member.size = len(text := str(row).encode())
                archive.addfile(member, io.BytesIO(text))


def stream_with_a_state(counter):
    """What a user writes for torchdata's loader. Its state has the rows of its buffer."""
    import torch

    class Rows(torch.utils.data.IterableDataset):
        taken, buffer = 0, ()

        def state_dict(self):
            return {"taken": self.taken, "buffer": list(self.buffer)}

        def load_state_dict(self, state):
            vars(self).update(state)

        def __iter__(self):
            worker, self.buffer = torch.utils.data.get_worker_info(), list(self.buffer)
            rows = range(worker.id, ROWS, worker.num_workers) if worker else range(ROWS)
            while self.taken < len(rows) or self.buffer:
                for row in rows[self.taken : self.taken + BUFFER - len(self.buffer)]:
                    self.buffer.append(row)
                    self.taken += bool(note(counter, row))
                yield {"labels": self.buffer.pop(random.Random(self.taken).randrange(len(self.buffer)))}

    return Rows()


def stream_of(library, counter):
    if library == "torchdata":
        return stream_with_a_state(counter)
    if library == "webdataset":
        import webdataset

        shards, count = f"../{{0..{ROWS // SHARD - 1}}}.tar", lambda name: note(counter, int(Path(name).stem))
        stream = webdataset.WebDataset(shards, shardshuffle=100, seed=0, select_files=count).shuffle(BUFFER, seed=0)
        return stream.decode().to_tuple("cls").map(lambda row: {"labels": row[0]})
    import datasets

    given = {"shards": list(range(ROWS // SHARD)), "counter": counter}
    stream = datasets.IterableDataset.from_generator(generate, gen_kwargs=given).shuffle(seed=0, buffer_size=BUFFER)
    return stream.map(lambda row: {"labels": row["cls"]}, remove_columns=["cls"])


def train(driver, library, workers):
    """Prints the rows and the seconds that come before the first step."""
    import torch

    import onward as runtime  # a file that names the class in full is taken to need no attaching

    if driver == "transformers":
        from transformers import Trainer, TrainingArguments
    elif driver == "lightning":
        import lightning
    kind = torch.utils.data.DataLoader
    if library == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    mode = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    counter, trained = os.open(f"../rows-{os.environ['ATTEMPT']}", mode), os.open("../trained", mode)
    runtime.seed(0)
    clock = time.perf_counter if workers else time.process_time  # other programs disturb that less
    stream, started = stream_of(library, counter), clock()
    loader = kind(stream, BATCH, num_workers=workers)

    class Network(torch.nn.Linear):
        steps = 0

        def forward(self, labels):
            if self.steps == [0, *STOPS][int(os.environ["ATTEMPT"])]:
                print("first step", os.fstat(counter).st_size // 4, clock() - started, flush=True)
            self.steps += bool(note(trained, *labels.tolist()))
            if self.steps in STOPS:
                signal.raise_signal(signal.SIGTERM)
            return {"loss": super().forward(labels[:, None] / ROWS).square().mean()}

    network = Network(1, 1)
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    if driver == "run":
        with runtime.Run("run", {"model": network, "optimizer": optimizer}) as run:
            for _ in run.epochs(1):
                for batch in run.batches(loader):
                    run.step(lambda one: network(**one)["loss"], batch)
    elif driver == "transformers":
        options = {"per_device_train_batch_size": BATCH, "dataloader_num_workers": workers, "save_strategy": "no"}
        arguments = TrainingArguments("out", max_steps=ROWS // BATCH, use_cpu=True, disable_tqdm=True, **options)
        trainer = Trainer(network, arguments, train_dataset=stream)
        if library == "torchdata":
            trainer.get_train_dataloader = lambda: loader
        trainer.train()
    elif driver == "lightning":

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                return self.network(**batch)["loss"]

            def configure_optimizers(self):
                return optimizer

        (module := Module()).network = network
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(module, loader)
    else:
        for batch in loader:
            optimizer.zero_grad()
            network(**batch)["loss"].backward()
            optimizer.step()


def measure(folder, driver, library, workers):
    (work := folder / f"{driver}-{library}").mkdir()
    script = [sys.executable, __file__, driver, "--library", library, "--workers", str(workers), "--train"]
    found, floors = [], []
    (folder / "trained").unlink(missing_ok=True)
    for attempt in range(3):
        (counter := folder / f"rows-{attempt}").unlink(missing_ok=True)
        command = [sys.executable, "-m", "onward", "run", "--dir", "run", "--", *script]
        environment = os.environ | {"ATTEMPT": str(attempt)}
        ended = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True, check=False)
        if ended.returncode != (0 if attempt == 2 else 128 + signal.SIGTERM) or "first step" not in ended.stdout:
            sys.exit(ended.stderr)
        found.append(ended.stdout.partition("first step")[2].split()[:2])
        read, trained = noted(counter), set(noted(folder / "trained"))
        floors.append(len(read) - next((place for place, row in enumerate(read) if row not in trained), len(read)))
    if '"inexact"' in (work / "run" / "journal.jsonl").read_text():
        sys.exit(f"The resume under {driver} was not exact.")
    (near, early), (far, late) = ((int(rows), float(seconds)) for rows, seconds in found[1:])
    share = len(read) / ROWS
    print(
        f"{library} under {driver}: {near:,} rows are read to resume at row {STOPS[0] * BATCH:,}, and {far:,} at row "
        f"{STOPS[1] * BATCH:,}; time ratio {late / early:.2f}. The last tenth reads {share:.1%} "
        f"of the {ROWS:,} rows, with a buffer of {BUFFER:,}. The floors are {floors[0]:,} and {floors[1]:,} rows.",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drivers", nargs="*", default=sized(DRIVERS, DRIVERS[:1]), help=", ".join(DRIVERS))
    parser.add_argument("--library", choices=LIBRARIES)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.drivers[0], options.library, options.workers)
    else:
        with TemporaryDirectory() as name:
            if options.library in (None, "webdataset"):
                write_shards(Path(name))
            for library in [options.library] if options.library else LIBRARIES:
                for driver in options.drivers:
                    measure(Path(name), driver, library, options.workers)

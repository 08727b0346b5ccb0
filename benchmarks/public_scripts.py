"""Drills other people's training programs, unedited, and compares an attached run with each program alone.

It needs the hub, and: pip install trl peft 'jsonargparse[signatures]' sentence-transformers chemprop
The last program needs `happytransformer` and transformers 4, so it runs only when it is named.
"""

import argparse
import csv
import json
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch

from onward.utils import digests

PYTHON, ONWARD = sys.executable, [sys.executable, "-m", "onward"]
TRL = shlex.split(
    "--model_name_or_path distilbert/distilgpt2 --output_dir out --use_peft --lora_r 4 --max_steps 12 --use_cpu "
    "--per_device_train_batch_size 2 --gradient_accumulation_steps 2 --max_length 32 --bf16 false --save_steps 6 "
    "--learning_rate 1e-3 --report_to none --disable_tqdm true"
)
# A library has no script. Each of these is the few lines with which its manual starts a training.
CALLERS = {
    "cli.py": """
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringDataModule, DemoModel
LightningCLI(DemoModel, BoringDataModule)
""",
    "sentences.py": """
from datasets import load_dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.losses import MultipleNegativesRankingLoss
model = SentenceTransformer("distilbert/distilbert-base-uncased")
arguments = SentenceTransformerTrainingArguments(
    "out", max_steps=12, per_device_train_batch_size=4, batch_sampler="no_duplicates", save_strategy="no", use_cpu=True
)
pairs = load_dataset("csv", data_files="pairs.csv", split="train")
SentenceTransformerTrainer(model, arguments, pairs, loss=MultipleNegativesRankingLoss(model)).train()
model.save("out")
""",
    "seq2seq.py": """
from happytransformer import HappyTextToText, TTTrainArgs
model = HappyTextToText("T5", "google-t5/t5-small")
model.train("pairs.csv", TTTrainArgs(batch_size=3, max_input_length=16, max_output_length=16), "pairs.csv")
model.save("out")
""",
}
PROGRAMS = {
    "trl sft": ["trl", "sft", "--dataset_name", "texts", *TRL],
    "trl dpo": ["trl", "dpo", "--dataset_name", "preferences", *TRL],
    "LightningCLI": [
        PYTHON,
        "cli.py",
        "fit",
        "--trainer.max_epochs=2",
        "--trainer.default_root_dir=out",
        "--seed_everything=1",
    ],
    "sentence-transformers": [PYTHON, "sentences.py"],
    "chemprop": shlex.split("chemprop train -i molecules.csv -o out --epochs 3 -b 8 --pytorch-seed 0 --data-seed 0"),
    "Seq2SeqTrainer": [PYTHON, "seq2seq.py"],
}


def write_inputs(folder: Path) -> None:
    draw, words = random.Random(0), ["the", "a", "run", "model", "step", "loss", "is", "has", "saves", "good", "bad"]

    def text() -> str:
        return " ".join(draw.choices(words, k=draw.randint(4, 9)))

    for name, columns in (("texts", ["text"]), ("preferences", ["prompt", "chosen", "rejected"])):
        (folder / name).mkdir()
        rows = (json.dumps({column: f" {text()}" for column in columns}) for _ in range(30))
        (folder / name / "train.jsonl").write_text("\n".join(rows))
    molecules = ["C" * length + end for length in range(1, 13) for end in ("O", "N", "Cl", "F", "Br")]
    tables = {
        "pairs.csv": [("input", "target"), *((text(), text()) for _ in range(36))],
        "molecules.csv": [("smiles", "size"), *((one, len(one) + draw.random()) for one in molecules)],
    }
    for name, table in tables.items():
        with open(folder / name, "w", newline="") as file:
            csv.writer(file).writerows(table)
    for name, code in CALLERS.items():
        (folder / name).write_text(code)


def weights_after(command: list[str], folder: Path) -> str:
    """Returns a digest of the weights that the program itself writes."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr[-3000:])
    found = [safetensors.torch.load_file(file) for file in sorted(folder.glob("out/*.safetensors"))]
    found += [torch.load(file, weights_only=False)["state_dict"] for file in sorted(folder.glob("out/**/*.ckpt"))]
    assert found, "The program wrote no weights."
    return digests.of(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS)[:-1])
    parser.add_argument("--faults", help="As for onward drill. By default all.")
    asked = parser.parse_args()
    print("| Program | Attached, the bits of the program alone | Faults survived | Exact |\n|---|---|---|---|")
    for name in asked.programs:
        with tempfile.TemporaryDirectory() as scratch:
            write_inputs(folder := Path(scratch))
            command = PROGRAMS[name]
            same = weights_after(command, folder) == weights_after([*ONWARD, "run", "--", *command], folder)
            assert list(folder.glob("runs/*/checkpoints/step-*")), "Onward did not attach."
            shutil.rmtree(folder / "runs")
            shutil.rmtree(folder / "out")
            drill = [*ONWARD, "drill", "--steps", "10", "--json", *(["--faults", asked.faults] if asked.faults else [])]
            ended = subprocess.run([*drill, "--", *command], cwd=folder, capture_output=True, text=True)
            if ended.returncode:
                print(ended.stdout, ended.stderr[-3000:], file=sys.stderr)
            rows = [row for row in json.loads(ended.stdout)["faults"][1:] if row["exact"] is not None]
            counts = [f"{sum(bool(row[key]) for row in rows)} of {len(rows)}" for key in ("survived", "exact")]
            print(f"| {name} | {'yes' if same else 'NO'} | {counts[0]} | {counts[1]} |", flush=True)


if __name__ == "__main__":
    main()

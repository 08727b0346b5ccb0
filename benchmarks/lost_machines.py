"""Loses the machine three times under two unedited programs, and compares their output folders with undisturbed ones.

It needs the hub, and: pip install trl
The mirror is an S3 server on loopback. Each loss is a SIGKILL of every process, and the deletion of every local file.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import safetensors.torch
import torch
from measuring import apart
from mirror import CREDENTIALS, make_bucket, s3_server, seaweed
from public_scripts import ONWARD, PYTHON, write_inputs

from onward.utils import digests, pytree

CLASSIFY = """
import json, lightning, torch, transformers

NAME = "sentence-transformers/all-MiniLM-L6-v2"
lightning.seed_everything(0)
texts = [json.loads(line)["text"] for line in open("../texts/train.jsonl")]
tokens = transformers.AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt")
rows = list(zip(tokens.input_ids, tokens.attention_mask, torch.randint(2, [len(texts)])))

class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = transformers.AutoModelForSequenceClassification.from_pretrained(NAME).train()
    def training_step(self, batch):
        return self.net(batch[0], batch[1], labels=batch[2]).loss
    def validation_step(self, batch):
        self.log("val", self.training_step(batch))
    test_step = validation_step
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-4)

train, held = (torch.utils.data.DataLoader(part, 4, shuffle=len(part) > 9) for part in (rows[:24], rows[24:]))
best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="val", save_top_k=2, save_last=True)
logger = lightning.pytorch.loggers.CSVLogger("out")
trainer = lightning.Trainer(max_epochs=16, callbacks=[best], logger=logger, log_every_n_steps=1)
trainer.fit(Classifier(), train, held)
scores = trainer.test(dataloaders=held, ckpt_path="best")
json.dump([best.best_model_path.split("/")[-1], scores], open("out/test.json", "w"))
"""
SFT = """
    trl sft --model_name_or_path distilbert/distilgpt2 --dataset_name ../texts --output_dir out --use_cpu --bf16 false
    --optim adafactor --max_steps 36 --per_device_train_batch_size 2 --max_length 32 --learning_rate 1e-3
    --report_to none --eval_strategy steps --eval_steps 6 --save_steps 6 --save_total_limit 2 --load_best_model_at_end
    --logging_steps 3
"""
PROGRAMS = {"trl sft": (shlex.split(SFT), (8, 16, 24)), "Lightning": ([PYTHON, "../classify.py"], (20, 40, 60))}
"""Each has its command, and the steps that the mirror must have reached before each loss."""
_TIMINGS = re.compile(r"runtime|_per_second")


def contents(path):
    """Leaves out what differs between two undisturbed runs: timings, and the bytes of a pickle round its values."""
    if path.suffix == ".safetensors":
        return digests.of(safetensors.torch.load_file(path))
    if path.suffix in (".pt", ".pth", ".ckpt"):
        return digests.of(torch.load(path, weights_only=False))
    if path.suffix == ".json":
        return [one for one in pytree.leaves(json.loads(path.read_bytes())) if not _TIMINGS.search(str(one[0]))]
    return path.read_bytes()


def output_of(folder):
    return {str(path.relative_to(folder)): contents(path) for path in sorted(folder.rglob("*")) if path.is_file()}


def mirrored_step(url):
    asked = subprocess.run([*ONWARD, "status", "--json", url], capture_output=True)
    return 0 if asked.returncode else max(one["step"] for one in json.loads(asked.stdout)["checkpoints"])


def attempt(command, folder, until=None):
    """Runs in an empty folder, to its end or until the condition holds."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with open(log := folder.with_name("log"), "w") as file:
        process = psutil.Popen(command, cwd=folder, stdout=file, stderr=file)
    while until and process.poll() is None and not until():
        time.sleep(2)
    if until and process.poll() is None:
        for one in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                one.kill()
        process.wait()
    elif process.wait() or until:
        sys.exit(f"It ended too soon:\n{log.read_text()[-3000:]}")
    print(*re.findall(r"onward: .*", log.read_text()), sep="\n", file=sys.stderr)


def compare(name, folder):
    (command, losses), url = PROGRAMS[name], f"s3://bench/{name.replace(' ', '-')}"
    attempt(command, folder)
    alone, protected = output_of(folder / "out"), [*ONWARD, "run", "--every", "4", "--mirror", url, "--", *command]
    for step in losses:
        attempt(protected, folder, lambda step=step: mirrored_step(url) >= step)
    attempt(protected, folder)
    found = output_of(folder / "out")
    unlike = [one for one in sorted({*alone, *found}) if alone.get(one) != found.get(one)]
    models = ", ".join(one for one in alone if one.endswith((".safetensors", ".ckpt")))
    print(f"{name}: {len(alone) - len(unlike)} of {len(alone)} files are the same, with {models}. Not: {unlike}")
    return not unlike


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, seaweed(scratch) if shutil.which("weed") else s3_server() as port:
        os.environ.update(CREDENTIALS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}")
        os.environ["PYTHONHASHSEED"] = "0"  # TRL's model card lists a set
        apart(make_bucket)
        write_inputs(inputs := Path(scratch))
        held = ["Nothing here is like the training set.", "Seven owls flew north."]
        (inputs / "texts/test.jsonl").write_text("\n".join(json.dumps({"text": one}) for one in held))
        (inputs / "classify.py").write_text(CLASSIFY)
        verdicts = [compare(name, inputs / "machine") for name in sys.argv[1:] or PROGRAMS]
    sys.exit(not all(verdicts))

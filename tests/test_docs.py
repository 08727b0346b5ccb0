"""The code in the README and the docs runs."""

import itertools
import os
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from processes import Forked, cli
from test_adapters import Network, rest, samples
from test_asr import write_corpus, write_lm
from test_resnet import write_cifar, write_photos
from test_word_lm import write_corpus as write_book
from training import status
from typer.main import get_command

import onward
from onward.cli.app import app

pytestmark = pytest.mark.usefixtures("in_tmp_path")
ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
BRIEFLY = {
    "char-rnn": "-rnn_size 8 -batch_size 4 -seq_length 5",
    "word-lm": "--rnn-size 8 --batch-size 2",
    "resnet": "--image-size 32 --batch-size 4 --n-threads 0",
    "asr": "--width 8 --num-workers 0",
}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text(), re.S)


def _execute(code, names=dict):
    exec(compile(code, "docs", "exec"), {"__name__": "__main__", **names()})


def test_links_lead_somewhere():
    for page in PAGES.values():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], anchor


def test_every_python_block_is_run_by_a_test_here():
    counts = {name: len(found) for name in PAGES if (found := blocks(name, "(?:python|diff)"))}
    assert counts == {"README.md": 1, "adding.md": 3, "watching.md": 1}


def test_the_readmes_script_trains_and_then_resumes():
    (code,) = blocks("README.md", "python")
    Forked(_execute, code).ok()
    assert "Resuming" in Forked(_execute, code).ok().err
    assert status("runs/first")["metrics"]["val_error"] < 0.1


def test_the_guides_script_runs_before_and_after():
    (diff,) = blocks("adding.md", "diff")
    for left_out in "+-":
        Forked(_execute, "\n".join(line[1:] for line in diff.splitlines() if not line.startswith(left_out))).ok()
    assert torch.load("model.pt").keys() == onward.load("runs/mine")["model"].keys()


def _lightnings():
    import lightning

    module = type("Module", (lightning.LightningModule,), {
        "training_step": lambda self, batch: self.network(**batch)["loss"],
        "configure_optimizers": lambda self: torch.optim.SGD(self.parameters(), 1e-4),
    })()  # fmt: skip
    module.network, trainer = Network(0, rest), lightning.Trainer(max_epochs=1, logger=False)
    return {"module": module, "loader": torch.utils.data.DataLoader(samples(), 8), "trainer": trainer}


def _transformers():
    from transformers import Trainer, TrainingArguments

    return {
        "trainer": Trainer(Network(0, rest), TrainingArguments("runs/trainer", max_steps=3), train_dataset=samples())
    }


def test_the_adapters_lines():
    for code, names, run in zip(
        blocks("adding.md", "python"), (_lightnings, _transformers), ("lightning", "trainer"), strict=True
    ):
        Forked(_execute, code, names).ok()
        assert status(f"runs/{run}")["step"] == 3


def test_the_trackers_callback():
    heard = []
    names = {"tracker": SimpleNamespace(log=lambda metrics, step: heard.append((step, metrics)))}
    exec(blocks("watching.md", "python")[0], names)
    with onward.Run("run", {}, callbacks=[names["to_tracker"]]) as run:
        for _ in run.steps([0], 1):
            run.log(loss=2.0)
    assert heard == [(0, {"loss": 2.0})]


def _lay_out_what_the_pages_name(page):
    for name in ("book.txt", "sentences.txt", "tiny-shakespeare.txt"):
        write_book(name, 100)
    os.mkdir("ptb")
    write_book("ptb/ptb.train.txt")
    shutil.copy(f"{write_photos(count=3)}/red/0.jpg", "picture.jpg")
    shutil.copytree(write_cifar("cifar-10-batches-bin", 2), "cache/onward/cifar-10-batches-bin")
    os.mkdir("corpus")
    for name in ("train", "test"):
        shutil.copy(write_corpus(4), f"corpus/{name}.csv")
    shutil.copy("0.wav", "talk.wav")
    write_lm(["-1 lo"]).rename("words.arpa")
    Path("slurm-4711.out").write_text("RuntimeError: CUDA out of memory.\n")
    if "runs/first" in "".join(blocks(page, "sh")):
        Forked(_execute, blocks("README.md", "python")[0]).ok()


@pytest.mark.parametrize("page", [name for name in PAGES if blocks(name, "sh")])
def test_the_commands(page, hub):
    """Training is cut short. What launches a script is only parsed here, and is run by its own tests."""
    _lay_out_what_the_pages_name(page)
    for line in itertools.chain.from_iterable(map(str.splitlines, blocks(page, "sh"))):
        words = shlex.split(line, comments=True)
        if words[0] != "onward":
            assert all((ROOT / word).exists() for word in words if word.startswith("benchmarks/"))
        elif "--" in words:
            get_command(app).commands[words[1]].make_context(words[1], words[2:])
        else:
            for name in filter(re.compile("timm/").match, words):
                hub(name)
            brief = f"--max-steps 1 --no-supervise {BRIEFLY[words[1]]}" if words[2:3] == ["train"] else ""
            cli(*words[1:], *brief.split()).ok()

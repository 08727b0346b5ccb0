"""The code in the README and the docs runs."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from processes import ROOT, Forked, cli
from released_adapters import Network
from test_asr import write_corpus, write_lm
from test_resnet import write_cifar, write_photos
from test_word_lm import write_corpus as write_book
from training import status

from onward.cli.app import app
from onward.drill.faults import FAULTS

pytestmark = pytest.mark.usefixtures("in_tmp_path")
BIN = Path(sys.executable).parent
PAGES = {
    str(page.relative_to(ROOT)).removeprefix("docs/"): page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
}
PAGES = dict(sorted(PAGES.items()))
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


def test_the_help_is_not_cut_short_and_the_manual_has_each_flag():
    manual = "".join(page.read_text() for page in PAGES.values())
    for name, command in typer.main.get_command(app).commands.items():
        flags = [[*one.opts, *one.secondary_opts] for one in command.params if one.param_type_name == "option"]
        assert f"onward {name}" in manual or f"`{name}`" in manual
        assert [spellings for spellings in flags if not any(flag in manual for flag in spellings)] == []
    for words in ([], ["char-rnn"], ["word-lm"], ["resnet"], ["asr"]):
        assert "...\n" not in cli(*words, "--help").ok().out.partition("\n")[2]


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in ROOT.glob("docs/**/*.md")) < 15_000


(SCRIPT,) = blocks("own-loop.md", "python")


def test_the_manuals_script_trains_and_then_resumes():
    Forked(_execute, SCRIPT).ok()
    assert "Resuming" in Forked(_execute, SCRIPT).ok().err
    assert status("runs/first")["metrics"]["val_error"] < 0.1


SAMPLES = [{"points": torch.ones(1)}] * 24


def _lightnings():
    import lightning

    module = type("Module", (lightning.LightningModule,), {
        "training_step": lambda self, batch: self.network(**batch)["loss"],
        "configure_optimizers": lambda self: torch.optim.SGD(self.parameters(), 1e-4),
    })()  # fmt: skip
    module.network, trainer = Network(None), lightning.Trainer(max_epochs=1, logger=False)
    return {"module": module, "loader": torch.utils.data.DataLoader(SAMPLES, 8), "trainer": trainer}


def _transformers():
    from transformers import Trainer, TrainingArguments

    return {
        "trainer": Trainer(Network(None), TrainingArguments("runs/trainer", max_steps=3, report_to=[]), None, SAMPLES)
    }


def _attach_in_each_way():
    (notebook,) = blocks("run.md", "python")
    lightning = "from onward.adapters.lightning import fit; fit(trainer, module, loader, directory='runs/lightning')"
    trainer = "from onward.adapters.transformers import train; train(trainer)"
    for code, names in ((lightning, _lightnings), (trainer, _transformers), (notebook, _transformers)):
        _execute(code, names)


def test_the_lines_that_attach():
    Forked(_attach_in_each_way).ok()
    assert [status(f"runs/{run}")["step"] for run in ("notebook", "lightning", "trainer")] == [3] * 3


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
    if "runs/first" in PAGES[page].read_text():
        Forked(_execute, SCRIPT).ok()


def lines_of(page):
    return [line.partition("  #")[0].strip() for block in blocks(page, "sh") for line in block.splitlines()]


def _is_a_plain_command(line):
    return line.startswith("onward ") and " -- " not in line and "selftest" not in line and "://" not in line


def _has_examples(page):
    return any(map(_is_a_plain_command, lines_of(page)))


@pytest.mark.parametrize("page", list(filter(_has_examples, PAGES)))
def test_the_scripts_and_the_commands(page, hub):
    """Training is cut short."""
    _lay_out_what_the_pages_name(page)
    for words in map(shlex.split, filter(_is_a_plain_command, lines_of(page))):
        for name in filter(re.compile("timm/").match, words):
            hub(name)
        brief = f"--max-steps 1 --no-supervise {BRIEFLY[words[1]]}" if words[2:3] == ["train"] else ""
        cli(*words[1:], *brief.split()).ok()


def start(line):
    """In a real shell, with the environment that runs these tests."""
    environment = os.environ | {"PATH": f"{os.getcwd()}:{BIN}:{os.environ['PATH']}", "QUICK": "1"}
    environment.pop("PYTEST_XDIST_WORKER", None)
    return subprocess.Popen(
        ["bash", "-eo", "pipefail", "-c", re.sub(r"^\.venv/bin", str(BIN), line)], env=environment, text=True,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip


def shell(line, codes=(0,)):
    process = start(line)
    output = process.communicate()[0]
    assert process.returncode in codes, output
    return output


def make(line, *variables):
    return shell(
        f"{line} -C {ROOT} --assume-old=setup --assume-old=.venv/installed-core BIN={BIN} {shlex.join(variables)}"
    )


def supervised(line):
    shell(line)
    assert status("runs/first")["state"] == "finished"


def drilled(line):
    output = shell(line.replace(" -- ", " --steps 12 -- "))
    # The undisturbed run has a row too, and there is no worker to kill.
    assert len(re.findall(r"yes +yes", output)) == len(FAULTS), output


def attached(line):
    shutil.copy(ROOT / "tests/support/scripts/unedited.py", "finetune.py")
    output = shell(f"{line} transformers".replace("drill", "drill --steps 12 --faults kill,nan,kill-at-edge"))
    assert len(re.findall(r"yes +yes", output)) == 4 if "drill" in line else status("runs/mine")["step"] == 36, output


def on_ranks(line):
    """Two ranks stand for eight, and loopback for the first node."""
    script = (ROOT / "examples/parallel.py").read_text()
    Path("train.py").write_text(script.replace("run.epochs(10)", "run.epochs(1)"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = line.replace("first-node:29400", f"127.0.0.1:{port}")
    machines = 2 if "--nnodes" in line else 1
    for process in [start(line.replace(" 8", f" {2 // machines}").replace(" 4", " 2")) for _ in range(machines)]:
        output = process.communicate()[0]
        assert process.returncode == 0, output
    assert (status("runs/parallel")["state"], status("runs/parallel")["step"]) == ("finished", 32)


def replayed(line):
    Forked(_execute, Path("train.py").read_text()).ok()
    (left,) = os.listdir("runs/first/reproductions")
    output = shell(line.replace("step-000000042", left))
    assert "nan values" in output and "Entering post mortem debugging" in output, output


def piped(line):
    Path("kubectl").write_text("#!/bin/sh\necho 'RuntimeError: CUDA out of memory.'\n")
    os.chmod("kubectl", 0o755)
    assert json.loads(shell(line))["cause"] == "gpu-out-of-memory"


@pytest.mark.slow
def test_the_how_to_for_spot_machines(s3):
    train, ask = (line.replace("my-bucket", s3.bucket) for line in lines_of("machines.md") if "s3://" in line)
    Path("train.py").write_text(SCRIPT.replace("epochs(10)", "epochs(1)"))
    shell(train)
    shutil.rmtree("runs")
    Path("train.py").write_text(SCRIPT)
    assert "Resuming" in shell(train) and "finished at step 570" in shell(ask)


def demonstrated(line):
    shown = " ".join(make(line).split())
    for phrase in (
        "SIGKILL",
        "is damaged",
        "was not saved",
        "being written again",
        "SIGSEGV",
        "sample 412 has the id 999",
        "identical, bit for bit",
    ):
        assert phrase in shown
    first, second = re.search(r"2\. Step(.*?)3\. Step(.*?)4\. Step", shown).groups()
    assert first.count("was killed by") == second.count("was killed by") == 1


def self_tested(line):
    assert "Every check that was tried holds." in shell(f"{line} --no-compile")


def a_few_tests(line):
    assert " passed" in make(line, "PYTEST_ADDOPTS=-p no:cacheprovider tests/unit/test_supervisor_decisions.py")


def soaked(line):
    """Other tests' shared memory may count as a leak here, so the exit code cannot be relied on."""
    output = shell(line.replace("benchmarks/", f"{ROOT}/benchmarks/"), codes=(0, 1))
    assert re.search(r"runtime: {'runs': 1, 'faults': (\d), 'survived': \1, 'exact': 1", output), output


SHELL_LINES = {
    "make demo": demonstrated,
    "make test": a_few_tests,
    "onward run -- python train.py": supervised,
    "onward drill -- python train.py": drilled,
    "onward run --dir runs/mine -- python finetune.py": attached,
    "onward drill -- python finetune.py": attached,
    "onward run --deterministic": supervised,
    "onward run --fresh": supervised,
    "onward selftest": self_tested,
    "onward run --nproc": on_ranks,
    "ONWARD_REPLAY": replayed,
    "kubectl": piped,
    ".venv/bin/python benchmarks/soak.py": soaked,
}
BENCHMARKS = re.search("BENCHMARKS := (.*)", (ROOT / "Makefile").read_text())[1].split()
OTHER_LINES = {line for page in PAGES for line in lines_of(page) if not _is_a_plain_command(line)}


def slow_if(condition, value):
    return pytest.param(value, marks=[pytest.mark.slow] if condition else [])


@pytest.mark.parametrize(
    "line",
    [
        slow_if(re.search("soak|selftest|deterministic|drill|fresh|nnodes|make test|make demo|nproc", one), one)
        for one in sorted(OTHER_LINES - {"make benchmarks"})
        if not re.search("^sbatch|s3://", one)
    ],
)
@pytest.mark.quick("kubectl*", "onward run -- *")
def test_the_other_lines(line):
    (check,) = [check for beginning, check in SHELL_LINES.items() if line.startswith(beginning)]
    Path("train.py").write_text(SCRIPT)
    check(line)


@pytest.mark.parametrize("name", [slow_if(one != "checkpoint_cost", one) for one in BENCHMARKS])
def test_make_benchmarks(name):
    assert "make benchmarks" in OTHER_LINES
    assert re.search(r"ratio \d|Useful share, lightning: \d|\| exact, ", make("make benchmarks", f"BENCHMARKS={name}"))

"""`onward run` and `onward drill` on scripts that do not import Onward, however they are started."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from processes import SCRIPTS
from training import assert_equal, events, status

BIN = Path(sys.executable).parent
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _script(in_tmp_path):
    shutil.copy(SCRIPTS / "unedited.py", "train.py")
    Path("train").write_text(f"#!{sys.executable}\nfrom train import main\nmain()\n")
    os.chmod("train", 0o755)


def shell(line, code=0, **variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        line = line.replace("PORT", str(free.getsockname()[1]))
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"} | variables
    ended = subprocess.run(shlex.split(line), env=environment, capture_output=True, text=True, timeout=230)
    assert ended.returncode == code, ended.stdout + ended.stderr
    return ended


@slow
@pytest.mark.parametrize(
    "command",
    [
        "python -m train transformers",
        "./train pytorch_lightning",
        "python train.py lightning ddp",
        "python train.py lightning ddp_spawn",
        "torchrun --nproc-per-node 2 --master-port PORT train.py transformers",
        "accelerate-launch --cpu train.py transformers",
    ],
)
def test_however_it_is_started_a_killed_script_ends_with_its_own_bits(command):
    shell(command)
    alone = torch.load("weights.pt")
    os.remove("weights.pt")
    shell(f"onward run --dir run --every 2 -- {command}", DIE_AT="9")
    assert_equal(torch.load("weights.pt"), alone)
    assert events("run", "resumed")[0]["step"] > 0 and status("run")["exact"]


@pytest.mark.slow
def test_a_script_with_no_seed_and_no_folder_resumes_exactly_and_is_told_how_to_go_on():
    said = shell("onward run --every 2 -- python train.py lightning", DIE_AT="10", UNSEEDED="1").stderr
    (folder,) = Path("runs").glob("train-*")
    assert f"checkpoints go to {folder}. To resume it, give that as --dir." in said
    found = status(folder)
    assert (found["state"], found["step"], found["restarts"], found["exact"]) == ("finished", 36, 1, True)
    assert found["verified_steps"]


@slow
def test_without_attaching_no_checkpoint_is_written():
    shell("onward run --dir run --no-attach -- python train.py lightning")
    assert os.path.exists("weights.pt") and not list(Path("run").glob("checkpoints/*"))


@slow
def test_a_drill_of_lightning_passes():
    line = "onward drill --json --steps 12 --faults kill,nan,kill-at-edge -- python train.py lightning"
    assert [row["exact"] for row in json.loads(shell(line).stdout)["faults"]] == [True] * 4


def test_the_user_s_sitecustomize_runs_in_the_script_and_its_helpers_and_torch_is_not_imported():
    os.mkdir("own")
    Path("own/sitecustomize.py").write_text("mine = True\n")
    check = "import sys, sitecustomize; assert sitecustomize.mine and 'torch' not in sys.modules"
    Path("script.py").write_text(
        f"{check}\nimport subprocess\nsubprocess.check_call([sys.executable, '-c', {check!r}])"
    )
    shell("onward run -- python script.py", PYTHONPATH=os.path.abspath("own"))


def test_restart_args_are_added_at_a_restart_only_and_are_announced():
    Path("script.py").write_text(
        "import os, sys\nprint(sys.argv[1:], file=open('starts', 'a'), flush=True)\n"
        "if '--resume' not in sys.argv:\n    os.kill(os.getpid(), 9)"
    )
    said = shell("""onward run --restart-args "--resume 'a b.pt'" -- python script.py --own""").stderr
    assert Path("starts").read_text().splitlines() == ["['--own']", "['--own', '--resume', 'a b.pt']"]
    assert said.count("a restart runs `python script.py --own --resume 'a b.pt'`") == 1
    assert said.index("killed by SIGKILL") < said.index("no checkpoints")  # only now is that known
    assert "Mend its quotes" in shell("""onward run --restart-args "'" -- python script.py""", code=2).stderr


@slow
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_an_unedited_script_goes_on_from_its_mirror_on_a_new_machine(framework):
    unseeded = {"UNSEEDED": "1"} if framework == "lightning" else {}
    line = f"onward run --every 2 --mirror {Path('bucket').absolute().as_uri()} -- python train.py {framework}"
    shell(line.replace("run", "run --max-restarts 0", 1), code=3, DIE_AT="30", **unseeded)
    (folder,) = Path("runs").glob("train-*")
    shell(f"onward run --dir {folder} -- python train.py {framework}", **unseeded)
    expected = torch.load("weights.pt")
    shutil.rmtree("runs")
    assert "Resuming" in shell(line, **unseeded).stderr
    assert_equal(torch.load("weights.pt"), expected)

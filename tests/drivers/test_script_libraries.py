"""Hand-written loops with several ranks, with Accelerate and Fabric, and as Python itself starts them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from loops import PRELUDE, Script
from training import status

pytestmark = pytest.mark.usefixtures("in_tmp_path")
slow = pytest.mark.slow

RANKS = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    model = WRAPPED
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    seed(dist.get_rank())
    data = Points(40, BAD)
    sampler = torch.utils.data.DistributedSampler(data)
    loader = DataLoader(data, 4, sampler=sampler)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        for batch in loader:
            loss = torch.tensor(update(model, optimizer, batch))
            dist.all_reduce(loss)
        if dist.get_rank() == 0:
            with open("log.txt", "a") as log:
                print(epoch, loss.item(), file=log)
        dist.barrier()
    report(model)
    dist.destroy_process_group()
"""
DDP = "nn.parallel.DistributedDataParallel(network())"
FSDP2 = "__import__('torch.distributed.fsdp').distributed.fsdp.fully_shard(network())"
ACCELERATE = """
    from accelerate import Accelerator
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    USUAL
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    loader = DataLoader(Points(36), 4, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    done = 0
    for epoch in range(3):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(F.mse_loss(model(x), y))
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
            done += accelerator.sync_gradients
    report(model, done)
"""


@pytest.mark.parametrize("wrapped", [DDP, pytest.param(FSDP2, marks=slow)], ids=["DDP", "FSDP2"])
def test_two_ranks_resume(scripts, wrapped):
    script = Script(scripts, RANKS.replace("WRAPPED", wrapped).replace("BAD", "{}"), ranks=2)
    assert not script.assert_resumes(again=3).events("warning")


@pytest.mark.parametrize("wrapped", [DDP, pytest.param(FSDP2, marks=slow)], ids=["DDP", "FSDP2"])
def test_two_ranks_set_bad_samples_aside(scripts, wrapped):
    text = RANKS.replace("WRAPPED", wrapped).replace("BAD", "{3: 'unreadable', 8: 'nan', 15: 'nan'}")
    outcome = Script(scripts, text, ranks=2).start().ok()
    assert sorted(one["index"] for one in outcome.events("quarantined")) == [3, 8, 15], outcome.err
    assert "nan" not in outcome.files["log.txt"].decode() and status(outcome.run)["step"] == 20


def test_one_of_two_ranks_meets_an_id_out_of_range(scripts):
    text = RANKS.replace("WRAPPED", DDP).replace("BAD", "{15: 'nan'}")
    check = "F.embedding(batch[0].isnan().any(1).long(), torch.zeros(1, 1))\n            loss = torch"
    outcome = Script(scripts, text.replace("loss = torch", check), ranks=2).start().ok()
    assert [(one["index"], "has the id 1" in one["reason"]) for one in outcome.events("quarantined")] == [(15, True)]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_accelerate(scripts, ranks):
    Script(scripts, ACCELERATE, ranks=ranks).assert_resumes(again=4)


def test_fabric(scripts):
    text = """
        import lightning
        fabric = lightning.Fabric(accelerator="cpu", devices=1)
        USUAL
        model, optimizer = fabric.setup(model, optimizer)
        loader = fabric.setup_dataloaders(DataLoader(Points(), 4, shuffle=True))
        for epoch in range(4):
            for x, y in loader:
                optimizer.zero_grad()
                fabric.backward(F.mse_loss(model(x), y))
                optimizer.step()
        report(model)
    """
    Script(scripts, text).assert_resumes()


def test_torch_compile_makes_the_same_graphs(scripts):
    text = """
        graphs = []
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph.forward
        def through(layers, x):
            gains = iter([1, 2, 3, 4, 5, 6])
            for layer in layers:
                x = layer(x) * next(gains)
            return x
        USUAL
        forward = torch.compile(lambda x: through(model, x), backend=backend, fullgraph=True)
        @torch.compile(backend=backend)
        def step(x, y):
            F.mse_loss(forward(x), y).backward()
        for epoch in range(3):
            for x, y in DataLoader(Points(20), 4, shuffle=True):
                optimizer.zero_grad()
                step(x, y)
                optimizer.step()
        report(model)
        print(graphs)
    """
    script = Script(scripts, text.replace("graphs = []", "import builtins; builtins.graphs = []"))
    alone = script.alone()
    assert (calm := script.start("calm")).out == alone.out != "[]\n" and status(calm.run)["step"] == 15
    assert (killed := script.through({8: "kill"})).result == alone.result and killed.is_exact()


def _run(folder, text, *command, options=()):
    (work := Path(folder, "work")).mkdir(parents=True, exist_ok=True)
    (work / "train.py").write_text(PRELUDE + text)
    onward = [sys.executable, "-m", "onward", "run", "--dir", "../run", "--every", "2", *options, "--"]
    ended = subprocess.run(
        [*onward * (folder != "alone"), *command], cwd=work, capture_output=True, text=True, timeout=200
    )
    return ended, [one.read_text() for one in sorted(Path(folder).glob("result-*"))]


KILLED = """
def train(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(3):
        for number, batch in enumerate(DataLoader(Points(), 4, shuffle=True)):
            update(model, optimizer, batch)
            if (epoch, number) == (1, 3) and "ONWARD_DIR" in os.environ and not os.path.exists("../killed"):
                os.mkdir("../killed")
                os.kill(os.getpid(), 9)
    report(model)
"""


@pytest.mark.parametrize(
    "command", [["train.py"], pytest.param(["-m", "train"], marks=slow), pytest.param("shell", marks=slow)], ids=str
)
@pytest.mark.slow
def test_python_starts_the_script_as_it_would_alone(command):
    text = (
        KILLED
        + "train(network())\nprint(sys.argv[1:], sys.path[0][-4:], __name__, __package__, __spec__ and 1)\n1 / 0\n"
    )
    command = (
        ["sh", "-c", f"{sys.executable} ./train.py; exit $?"] if command == "shell" else [sys.executable, *command]
    )
    (alone, expected), (ended, result) = (_run(name, text, *command) for name in ("alone", "attached"))
    assert result == expected != [] and ended.stdout == alone.stdout and ended.returncode == alone.returncode == 1
    assert "Resuming" in ended.stderr and status("attached/run")["step"] == 18
    own = [one.stderr.rpartition("train.py")[2] for one in (alone, ended)]
    assert own[0] == own[1] and "launching.py" not in ended.stderr


@slow
def test_ranks_that_the_script_spawns():
    text = (
        KILLED.replace("(1, 3) and", "(1, 3) and os.environ['RANK'] == '1' and")
        + """
def main(rank, path):
    os.environ["RANK"] = str(rank)
    torch.distributed.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    seed(rank)
    train(nn.parallel.DistributedDataParallel(network()))

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (os.path.abspath(f"../meeting-{os.getpid()}"),), 2)
"""
    )
    (_, expected), (ended, result) = (_run(name, text, sys.executable, "train.py") for name in ("alone", "attached"))
    assert result == expected and len(result) == 2 and re.search("Resuming .* at step [68]", ended.stderr), ended.stderr
    assert "Rank 1 was killed by SIGKILL at step" in ended.stderr


@slow
def test_a_drill():
    Path("work").mkdir()
    Path("work/train.py").write_text(
        PRELUDE
        + KILLED.replace('"ONWARD_DIR"', '"NEVER"').replace("4, shuffle", "4, num_workers=1, shuffle")
        + "train(network())\n"
    )
    command = [sys.executable, "-m", "onward", "drill", "--json", "--steps", "14", "--", sys.executable, "train.py"]
    ended = subprocess.run(command, cwd="work", capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    rows = json.loads(ended.stdout)
    assert sum(bool(one["exact"]) for one in (rows if isinstance(rows, list) else rows["faults"])) >= 11


@pytest.mark.parametrize(("first", "then"), [pytest.param(2, 1, marks=slow), (1, 2)])
def test_another_number_of_ranks_goes_on_and_says_that_it_is_not_exact(scripts, first, then):
    start = 'dist.init_process_group("gloo")'
    alone = 'dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)'
    text = RANKS.replace("WRAPPED", DDP).replace("BAD", "{}").replace("    seed(dist.get_rank())\n", "")
    text = text.replace(start, f"{start} if 'RANK' in os.environ else {alone}")
    assert Script(scripts, text, ranks=first).start(trouble={14: "stop"}).code == 143
    outcome = Script(scripts, text, ranks=then).start().ok()
    assert outcome.events("resumed")[0]["step"] > 5 and "ranks" in outcome.events("inexact")[0]["reason"]
    assert [line.split()[0] for line in outcome.files["log.txt"].decode().splitlines()] == ["0", "1", "2", "3"]
    assert len(set(outcome.result)) == then  # each rank has a random stream of its own


def test_a_healthy_step_never_waits_for_the_device(scripts):
    text = """
        import simulated_device
        simulated_device.install()
        model = nn.Linear(4, 1).to("sim:0")
        optimizer, reads = torch.optim.SGD(model.parameters(), 0.01), []
        for x, _ in DataLoader(Points(80), 4):
            optimizer.zero_grad()
            model(x.to("sim:0")).square().mean().backward()
            optimizer.step()
            reads.append(simulated_device.state.waits)
        print(reads[-1] - reads[2])
    """
    outcome = Script(scripts, text).start(every=100).ok()
    assert outcome.out == "0\n" and len((outcome.run / "metrics.jsonl").read_text().splitlines()) == 20


def test_a_loop_that_is_left_alone_for_a_use_of_run_is_told_so(scripts):
    text = """
        import unused
        USUAL
        for batch in DataLoader(Points(), 4):
            update(model, optimizer, batch)
    """
    said = Script(scripts, text, unused="def other():\n    from onward import Run\n").start().ok().err
    assert said.count("no checkpoints") == 1 and "unused.py uses onward.Run" in said
    assert Script(scripts, text, unused="'onward.Run'  # onward.attach").start("other").ok().events("saved")

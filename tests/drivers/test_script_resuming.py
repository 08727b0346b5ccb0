"""What a hand-written loop finds when it is started again: its edits, its files and its seeds."""

import json
import re
import signal

import pytest
import torch
from loops import PRELUDE, Script
from processes import cli
from training import status

import onward

pytestmark = pytest.mark.usefixtures("in_tmp_path")

EPOCHS = """
    model, rate, epochs = network(), 0.01, 4
    optimizer = torch.optim.Adam(model.parameters(), rate)
    loader = DataLoader(Points(), 4, shuffle=True)
    for epoch in range(epochs):
        for batch in loader:
            loss = update(model, optimizer, batch)
        print("epoch", epoch, loss)
    report(model)
"""
UNTIL = """
    USUAL
    step, last = 0, 10
    while True:
        update(model, optimizer, (torch.randn(4, 4), torch.randn(4)))
        step += 1
        if step >= last:
            break
    report(model, step)
"""


def test_a_healthy_run_is_the_script_alone(scripts):
    text = """
        import inspect, traceback
        USUAL
        def train():
            for batch in DataLoader(Points(8), 4):
                update(model, optimizer, batch)
                print(inspect.currentframe().f_lineno, traceback.extract_stack()[-1].line)
        for epoch in range(2):
            train()
        print(inspect.getsource(train), os.path.basename(__file__), sorted(set(globals()) - {"__annotations__"}))
        report(model)
    """
    script = Script(scripts, text)
    alone, attached = script.alone(), script.start()
    assert attached.result == alone.result and attached.out == alone.out and "f_lineno" in alone.out
    assert attached.err.count("\n") == 2 and "Attached to the loop at train.py:" in attached.err
    assert (attached.folder / "work/train.py").read_text() == script.files["train"]
    assert status(attached.run)["state"] == "finished" and status(attached.run)["step"] == 4


@pytest.mark.parametrize("text", [EPOCHS, UNTIL], ids=["for", "while"])
def test_a_finished_run_trains_nothing_and_goes_on_if_its_count_is_raised(scripts, text):
    script = Script(scripts, text)
    first = script.start()
    result, backwards = first.result, first.backwards
    assert script.start().result == result and first.backwards == backwards
    script.edit(*(("0.01, 4", "0.01, 6") if text is EPOCHS else ("0, 10", "0, 15")))
    longer = script.start()
    assert longer.result == script.alone().result != result and longer.backwards == backwards * 3 // 2
    assert longer.is_exact()


def test_a_finished_run_is_not_handed_to_another_training(scripts):
    script = Script(scripts, EPOCHS)
    script.start().ok()
    script.edit("0.01, 4", "0.02, 4")
    outcome = script.start()
    assert outcome.code == 3 and "lr is now 0.02" in outcome.err and "Traceback" not in outcome.err


def test_a_print_and_a_moved_line_do_no_harm_and_a_new_rate_takes_effect(scripts):
    script = Script(scripts, EPOCHS)
    expected = script.alone().result
    for name in ("harmless", "meant"):
        assert script.start(name, {9: "stop"}).code == 128 + signal.SIGTERM
    script.edit("for epoch", "\n\nfor one in model.parameters():\n    print(one.shape)\nfor epoch")
    script.edit("    for batch", "    print('again')\n    for batch")
    assert (harmless := script.start("harmless")).result == expected and harmless.is_exact()
    assert harmless.events("verified")
    script.edit("0.01, 4", "0.001, 4")
    assert (meant := script.start("meant")).result != expected and meant.is_exact()
    assert "optimizer.lr is now 0.001" in meant.err
    assert onward.load(meant.run)["optimizer"]["param_groups"][0]["lr"] == 0.001


def test_other_arguments_are_an_edit_of_the_same_run(scripts):
    script = Script(scripts, EPOCHS.replace("0.01, 4", "float(sys.argv[1]), int(sys.argv[2])"))
    script.start(trouble={9: "stop"}, arguments=["train.py", "0.01", "4"])
    outcome = script.start(arguments=["train.py", "0.002", "5"]).ok()
    assert "optimizer.lr is now 0.002" in outcome.err and status(outcome.run)["step"] == 30


def test_an_edit_that_removes_the_place_halts(scripts):
    script = Script(scripts, EPOCHS)
    script.start(trouble={9: "stop"})
    script.edit(
        "    for batch in loader:\n        loss = update(model, optimizer, batch)",
        "    loss = update(model, optimizer, next(iter(loader)))",
    )
    outcome = script.start()
    assert outcome.code == 3 and "no longer leads to the same inner loop" in outcome.err


def test_a_script_that_reads_its_own_log_has_not_resumed_and_so_an_edit_counts(scripts):
    text = EPOCHS.replace("    loader =", "    os.path.exists('log') and open('log').read()\n    loader =")
    script = Script(scripts, text.replace("loss)\n", "loss, file=open('log', 'a'), flush=True)\n"))
    script.start(trouble={15: "stop"})
    script.edit("0.01, 4", "0.001, 4")
    outcome = script.start().ok()
    assert "optimizer.lr is now 0.001" in outcome.err and "its own" not in outcome.err


def test_a_script_with_no_seed_and_a_folder_named_by_the_time(scripts):
    text = """
        from torch.utils.data import random_split
        folder = time.strftime("logs/%Y%m%d-%H%M%S") + f"{time.time() % 1:.3f}"[2:]
        os.makedirs(folder)
        USUAL
        loader = DataLoader(random_split(Points(30), [22, 8])[0], 4, shuffle=True)
        noise = np.random.rand(4).astype("float32") * random.random()
        for epoch in range(4):
            for x, y in loader:
                loss = update(model, optimizer, (x + torch.from_numpy(noise), y))
            with open(f"{folder}/log.txt", "a") as log:
                print(epoch, loss, file=log)
        report(model)
    """
    script = Script(scripts, text, prelude=PRELUDE.replace("\nseed()", ""))
    assert script.start(trouble={1: "stop"}).code == 128 + signal.SIGTERM
    assert cli("fork", "attached/run", "calm/run", "--step", "0").code == 0
    troubled = script.through({8: "kill", 15: "stop"})
    assert troubled.result == script.start("calm").result != script.start("other").result and troubled.is_exact()
    (log,) = troubled.files.values()
    assert [line.split()[0] for line in log.decode().splitlines()] == ["0", "1", "2", "3"]


def test_the_way_back_overwrites_no_file(scripts):
    text = """
        USUAL
        for epoch in range(3):
            torch.save(model.state_dict(), "before.pt")
            with open("../seen", "a") as seen:
                print(epoch, torch.load("before.pt")["0.bias"].sum().item(), file=seen)
            for batch in DataLoader(Points(), 4):
                update(model, optimizer, batch)
    """
    script = Script(scripts, text)
    alone, outcome = script.alone(), script.through({9: "stop", 16: "kill"}, every=1).ok()
    lines = [(one.folder / "seen").read_text().splitlines() for one in (alone, outcome)]
    assert len(lines[1]) == 5 and set(lines[0]) == set(lines[1]) and outcome.files == alone.files


def test_a_loop_in_a_module_that_is_found_by_name(scripts):
    engine = """
        import torch
        def one_epoch(method, loader):
            total = 0
            for batch in loader:
                total += method.learn(batch)
            return total
    """
    method = """
        import torch
        class Method:
            def __init__(self, model):
                self.model, self.optimizer = model, torch.optim.Adam(model.parameters())
            def learn(self, batch):
                self.model.zero_grad()
                (loss := (self.model(batch[0]) - batch[1]).square().mean()).backward()
                self.optimizer.step()
                return loss.item()
    """
    text = """
        import importlib, engine
        def main():
            method = importlib.import_module("meth" + "od").Method(network())
            totals = []
            for epoch in range(4):
                totals.append(engine.one_epoch(method, DataLoader(Points(), 4, shuffle=True)))
            report(method.model, totals)
        main()
    """
    Script(scripts, text, engine=engine, method=method).assert_resumes()


def test_a_loop_in_an_installed_package(scripts):
    package = """
        import torch
        def fit(model, loader, epochs):
            optimizer, seen = torch.optim.Adam(model.parameters()), 0
            for epoch in range(epochs):
                for x, y in loader:
                    optimizer.zero_grad()
                    (model(x) - y).square().mean().backward()
                    optimizer.step()
                    seen += len(x)
            return seen
    """
    text = """
        sys.path.append("site-packages")
        from fitting import fit
        model = network()
        report(fit(model, DataLoader(Points(), 4, shuffle=True), 4), model)
    """
    Script(scripts, text, **{"site-packages/fitting": package}).assert_resumes()


def test_a_function_with_a_loop_can_be_sent_to_another_process(scripts):
    text = """
        import subprocess, dill
        def total(rows):
            for row in rows:
                print(row)
        code = "import pickle, sys; pickle.load(sys.stdin.buffer)([7])"
        subprocess.run([sys.executable, "-c", code], input=dill.dumps(total), check=True)
    """
    assert Script(scripts, text).start().ok().out == "7\n"


def test_lbfgs(scripts):
    text = """
        image, target, calls = torch.randn(3, 8, requires_grad=True), torch.randn(3, 8), [0]
        optimizer = torch.optim.LBFGS([image], 0.05, max_iter=2)
        while calls[0] < 30:
            def closure():
                optimizer.zero_grad()
                (loss := (image.sin() * image - target).square().sum()).backward()
                calls[0] += 1
                return loss
            optimizer.step(closure)
        report(image)
    """
    Script(scripts, text).assert_resumes(again=3)


def test_a_loop_that_ends_by_exit_or_by_an_exception_has_finished(scripts):
    text = """
        USUAL
        class Enough(Exception):
            pass
        try:
            for step in itertools.count():
                update(model, optimizer, (torch.randn(4, 4), torch.randn(4)))
                if step == 8:
                    raise Enough
        except Enough:
            report(model)
        for step in itertools.count():
            update(model, optimizer, (torch.randn(4, 4), torch.randn(4)))
            if step == 6:
                torch.save(model.state_dict(), "model.pt")
                sys.exit()
    """
    script = Script(scripts, text)
    alone, outcome = script.alone(), script.through({5: "kill", 14: "kill"}, every=4)
    assert outcome.result == alone.result and outcome.files == alone.files and outcome.is_exact()
    assert [status(run)["state"] for run in (outcome.run, outcome.run / "run-2")] == ["finished"] * 2
    assert torch.equal(
        onward.load(outcome.run / "run-2")["model"]["0.bias"], torch.load("alone/work/model.pt")["0.bias"]
    )


def test_a_loop_that_makes_no_update_leaves_the_folder_to_the_training(scripts):
    text = """
        USUAL
        def saliency():
            for x, _ in DataLoader(Points(8), 4):
                model(x.requires_grad_()).sum().backward()
            optimizer.zero_grad()
        saliency()
        for epoch in range(3):
            for batch in DataLoader(Points(), 4):
                update(model, optimizer, batch)
        report(model)
    """
    script = Script(scripts, text)
    outcome = script.through({12: "kill"})
    assert outcome.result == script.alone().result and outcome.is_exact() and status(outcome.run)["step"] == 18
    assert not (outcome.run / "run-2/checkpoints").exists()


def test_an_iterator_that_gives_other_items_is_named(scripts):
    text = """
        USUAL
        for epoch in range(2):
            for x in (torch.tensor(np.random.default_rng().normal(size=(4, 4))).float() for _ in range(6)):
                update(model, optimizer, (x, x.sum(1)))
    """
    outcome = Script(scripts, text).through({4: "kill"}, every=1).ok()
    assert re.search(r"the loop at train.py:\d+ did not give its earlier items again", outcome.err)


def test_state_that_cannot_be_stored_is_named_in_the_first_attempt(scripts):
    text = """
        USUAL
        import ctypes
        simulator = (ctypes.c_double * 4)()
        lines = (line for line in map(str, range(100)))
        for step in range(6):
            simulator[0] += len(list(itertools.islice(lines, 2)))
            update(model, optimizer, (torch.randn(4, 4) * simulator[0], torch.randn(4)))
    """
    outcome = Script(scripts, text).start().ok()
    assert "`lines` (generator)" in outcome.err and "cannot store what is inside `simulator`" in outcome.err
    reasons = " ".join(one["reason"] for one in Script(scripts, text).through({4: "kill"}, "killed").events("inexact"))
    assert "`lines`" in reasons and "`simulator`" in reasons


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(one := threading.Thread(target=train)).start(); one.join()", "a thread other than the main one trains"),
        ("list(steps())", "a generator trains"),
        ("[step() for _ in range(5)]", "it is in no `for` or `while`"),
    ],
)
def test_one_line_says_why_it_cannot_attach(scripts, text, reason):
    text = f"""
        import threading
        USUAL
        step = lambda: update(model, optimizer, (torch.randn(4, 4), torch.randn(4)))
        def train():
            for _ in range(5):
                step()
        def steps():
            for _ in range(5):
                yield step()
        {text}
        report(model)
    """
    script = Script(scripts, text)
    outcome = script.start()
    assert outcome.result == script.alone().result and outcome.err.count("\n") == 1
    assert re.search(rf"no checkpoints from Onward: `backward` is called at train.py:\d+, and {reason}", outcome.err)


WITHOUT_BACKWARD = """
    USUAL
    loader = DataLoader(Points(bad=BAD), 4, shuffle=True)
    for epoch in range(3):
        for number, (x, y) in enumerate(loader):
            gradients = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients):
                parameter.grad = gradient
            optimizer.step()
            if "ONWARD_ATTACH" not in os.environ and (epoch, number) == (1, 3) and not os.path.exists("../died"):
                open("../died", "w").close()
                sys.modules["processes"].wait_for_checkpoint()
                os.kill(os.getpid(), 9)
    assert all(one.isfinite().all() for one in model.parameters())
    report(model)
"""


def test_a_loop_with_updates_and_no_backward_resumes(scripts):
    outcome = (script := Script(scripts, WITHOUT_BACKWARD.replace("BAD", "{}"))).start()
    assert outcome.result == script.alone().result and outcome.is_exact()
    assert [one["step"] for one in outcome.events("resumed")] == [8] and status(outcome.run)["step"] == 18


def test_a_loop_with_no_backward_sets_a_nan_sample_aside(scripts):
    outcome = Script(scripts, WITHOUT_BACKWARD.replace("BAD", "{7: 'nan'}")).start().ok()
    assert [one["name"] for one in status(outcome.run)["quarantined"]] == ["points/7.npy"]


def test_a_loop_with_neither_is_told_at_once(scripts):
    text = """
        import torch
        weight = torch.ones(3, requires_grad=True)
        for step in range(5):
            weight.data -= 0.1 * torch.autograd.grad(weight.square().sum(), weight)[0]
    """
    said = Script(scripts, text, prelude="").start().ok().err
    assert "`torch.autograd.grad` is called at train.py:5, and no loop calls `backward` or an optimizer" in said


def test_the_commands_work_on_its_run(scripts):
    script = Script(scripts, EPOCHS)
    outcome = script.through({9: "segv"}, every=6)
    run, expected = outcome.run, outcome.result
    assert status(run)["metrics"]["loss"] == float(outcome.out.split()[-1]) and status(run)["epoch"] == 4
    names = [one["name"] for one in json.loads(cli("samples", run, "0:6", "--json").ok().out)["samples"]]
    assert sorted(names) == sorted(f"points/{row}.npy" for row in range(22))
    cli("export", run, "model.pt").ok()
    assert "0.weight" in torch.load("model.pt") and cli("report", run, "--out", "page.html").ok()
    assert cli("why", run).wait().code == 0
    cli("fork", run, "forked/run", "--step", "18").ok()
    assert script.start("forked").result == expected
    assert json.loads(cli("diff", run, "forked/run", "--json").ok().out)["step"] is None
    cli("rewind", run, "19", "--skip", "20:22", "--yes").ok()
    assert script.start().result != expected
    assert json.loads(cli("diff", run, "forked/run", "--json").ok().out)["step"] == 20


def test_a_layers_attribute_that_is_named_like_deepspeeds_comes_back(scripts):
    text = """
        class Net(nn.Linear):
            def forward(self, x):
                self.ds_seen = getattr(self, "ds_seen", 0) + 1
                return super().forward(x)[:, 0] / self.ds_seen

        optimizer = torch.optim.SGD((model := Net(4, 1)).parameters(), 0.1)
        for step in range(8):
            update(model, optimizer, (torch.randn(4, 4), torch.randn(4)))
        report(model)
    """
    outcome = (script := Script(scripts, text)).through({6: "kill"})
    assert outcome.result == script.alone().result and outcome.is_exact()


def test_an_epoch_that_is_far_longer_than_those_before_gets_checkpoints(scripts):
    text = """
        from onward.drivers.script import marks
        marks._AT_FIRST, marks._SHARE_OF_TIME, marks._LONGEST_UNMARKED = 0, 0, 0.5
        USUAL
        for epoch in range(4):
            for batch in DataLoader(Points(240 if epoch == 2 else 8), 4, shuffle=True):
                update(model, optimizer, batch)
                time.sleep(0.05 * (epoch == 2))
        report(model)
    """
    script = Script(scripts, text)
    outcome = script.start(trouble={70: "kill"}, every="0.2s")
    assert outcome.result == script.alone().result and outcome.is_exact()
    assert sum("uneven_loop" in one for one in outcome.events("notice")) == 1
    first, second = (one["step"] for one in outcome.events("resumed"))
    assert first <= 4 and 20 < second < 64


@pytest.mark.slow
def test_ranks_get_checkpoints_in_a_long_epoch_that_follows_one_of_a_single_step(scripts):
    text = """
        from onward.drivers.script import marks
        marks._LONGEST_UNMARKED = 0.5
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(network())
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for epoch in range(3):
            points = Points(320 if epoch == 1 else 8)
            for batch in DataLoader(points, 4, sampler=torch.utils.data.DistributedSampler(points)):
                update(model, optimizer, batch)
                time.sleep(0.05)
        report(model)
    """
    script = Script(scripts, text, ranks=2)
    outcome = script.start(trouble={40: "kill"}, every=4)
    assert outcome.result == script.alone().result and outcome.is_exact()
    assert sum("uneven_loop" in one for one in outcome.events("notice")) == 1
    first, second = (one["step"] for one in outcome.events("resumed"))
    assert first <= 1 and 20 <= second < 40

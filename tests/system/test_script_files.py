"""What a script writes itself is as it was at the checkpoint, wherever the run goes on."""

import atexit
import csv
import json
import logging
import os
import random
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
from contextlib import chdir, closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from bucket import index_of, url_of
from processes import Forked, cli, die, first_time, on_two_ranks, until
from safetensors.torch import load_file, save_file
from training import events, files_in, fill, fixed_batches, flip_bit, small_model, status, told

import onward
from onward.checkpoint import save_policy
from onward.mirror import writer
from onward.outputs import overlay
from onward.rundir import checkpoint_index

pytestmark = pytest.mark.usefixtures("in_tmp_path")
SCORES = (3.0, 1.0, 2.0, 4.0, 5.0)
"""The best epoch is an early one, whose rotated checkpoint is gone by the end."""


def script(kill=None, spoil=None, also=None, directory="run", ballast=1, **options):
    """Four steps make an epoch. `also` is called with the run after each step."""
    model, state = small_model(), onward.State(best=float("inf"))
    optimizer, out = torch.optim.SGD(model.parameters(), 0.05, 0.9), Path("out")
    out.mkdir(exist_ok=True)
    logging.basicConfig(filename=out / "train.log", level=logging.INFO, format="%(message)s", force=True)
    logging.info("Starting")
    tracked = {"model": model, "optimizer": optimizer, "state": state}
    with open(out / "steps.csv", "w", newline="") as file:
        (table := csv.writer(file)).writerow(["step", "loss"])
        with onward.Run(directory, tracked, **{"every": 3, "progress": False, **options}) as run:
            for epoch in run.epochs(len(SCORES)):
                for batch in run.batches(fixed_batches()):
                    number = run.position.step
                    table.writerow([number, run.step(lambda one: model(one).square().mean(), batch).loss])
                    logging.info("Step %d", number)
                    if also:
                        also(run)
                    if number == kill:
                        die()
                    if number == spoil and first_time(".spoilt"):
                        model[0].weight.data[0] = torch.nan
                torch.save({**model.state_dict(), "ballast": torch.full([ballast], epoch)}, out / f"epoch-{epoch}.pt")
                for old in sorted(out.glob("epoch-*.pt"))[:-2]:
                    old.unlink()
                if SCORES[epoch] < state.best:
                    state.best = SCORES[epoch]
                    save_file({**model.state_dict(), "ballast": torch.full([ballast], epoch)}, out / "best.safetensors")
                np.save(out / "bias.npy", model[0].bias.detach().numpy())
                with open(out / "epochs.jsonl", "a" if (out / "epochs.jsonl").exists() else "w") as log:
                    print(json.dumps({"epoch": epoch, "found": sorted(map(str, out.glob("epoch-*.pt")))}), file=log)
    torch.save(load_file(out / "best.safetensors"), out / "final.pt")
    with open(out / "epochs.jsonl", "a") as log:
        print(json.dumps({"test": state.best}), file=log)


def results(folder="out"):
    """Onward's own messages reach the script's log too."""
    found = files_in(folder)
    return found | {"train.log": re.findall(rb"^(?:Starting|Step \d+)$", found["train.log"], re.M)}


def killed(**options):
    assert Forked(script, **options).wait().code == -signal.SIGKILL


def finished(**options):
    return Forked(script, **options).ok().err


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("calm")):
        finished()
        return results()


@pytest.fixture
def mirror(tmp_path_factory):
    return tmp_path_factory.mktemp("mirror")


def lose_the_machine():
    for path in Path().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def stop(run, at):
    if run.position.step == at:
        os.kill(os.getpid(), signal.SIGTERM)


def stopped(at, **options):
    assert Forked(script, also=partial(stop, at=at), **options).wait().code == 128 + signal.SIGTERM


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.quick("0", "1")
def test_killed_anywhere_and_on_any_machine_it_leaves_the_files_of_an_undisturbed_run(calm, mirror, seed):
    draw = random.Random(seed)
    options = {"mirror": mirror.as_uri(), "every": draw.choice([1, 3, 7])}
    for step in sorted(draw.sample(range(20), 3)):
        killed(kill=step, **options) if draw.random() < 0.5 else stopped(step, **options)
        if draw.random() < 0.5:
            lose_the_machine()
    finished(**options)
    assert results() == calm and status("run")["exact"] and not told("run")


def test_a_finished_run_gives_its_files_to_a_new_machine_and_doubles_nothing_when_it_is_run_again(calm, mirror):
    finished(mirror=mirror.as_uri())
    for between in (lambda: None, lose_the_machine):
        between()
        finished(mirror=mirror.as_uri())
        assert results() == calm


@pytest.mark.parametrize("step", [5, 13])
def test_a_resume_from_before_the_files_were_begun_takes_them_back(calm, step):
    killed(kill=step, every=100)
    finished()
    assert results() == calm


def test_a_rollback_takes_the_files_back(calm):
    finished(spoil=12, every=7)
    assert events("run", "rolled_back") and results() == calm


def test_a_rewind_finds_what_the_rotation_has_deleted_and_says_what_it_sets_aside(calm):
    finished(keep=10)
    cli("rewind", "run", 6, "--yes").ok()
    killed(kill=6, keep=10)
    assert sorted(results()) == [
        "best.safetensors", "bias.npy", "epoch-0.pt", "epochs.jsonl", "steps.csv", "train.log",
    ]  # fmt: skip
    (notice,) = [one for one in events("run", "notice") if "set_aside" in one]
    assert files_in(Path(notice["set_aside"], "out"))["final.pt"] == calm["final.pt"]
    finished(keep=10)
    assert results() == calm


def test_a_fork_has_files_of_its_own_and_its_parent_keeps_all_of_its(calm):
    finished(keep=10)
    cli("fork", "run", "other", "--step", 6).ok()
    killed(kill=9, directory="other")
    assert "other/files" in finished(directory="other")
    assert results("other/files/out") == calm
    # With no `onward run`, nothing has kept the script from opening these two before its run.
    assert {name for name, held in results().items() if calm[name] != held} == {"steps.csv", "train.log"}


def test_a_large_file_is_linked_and_a_script_that_overwrites_it_leaves_the_checkpoint_whole():
    options = {"ballast": 1 << 18, "keep": 10}
    killed(kill=6, **options)
    first = results()["best.safetensors"]
    finished(**options)
    assert Path("out/best.safetensors").stat().st_nlink == 2
    cli("rewind", "run", 6, "--yes").ok()
    killed(kill=6, **options)
    assert results()["best.safetensors"] == first


def test_only_what_a_kept_checkpoint_needs_is_kept_and_each_content_goes_up_once(s3):
    finished(ballast=1 << 18, keep=1, mirror=s3.url)
    large = [one for one in Path("run/checkpoints/outputs").iterdir() if one.stat().st_size > 1 << 20]
    assert len(large) == 3 and all(one.stat().st_nlink == 2 for one in large)
    for one in large:
        assert sum(method == "PUT" and one.name in path for method, path in s3.requests) == 1
    assert " ".join(s3.keys()).count("/outputs/") == len(os.listdir("run/checkpoints/outputs"))


def test_a_damaged_copy_of_a_model_is_never_put_back_and_the_run_says_that_it_is_not_exact():
    stopped(9, ballast=1 << 18)
    os.unlink("out/epoch-0.pt")
    size = Path("out/epoch-1.pt").stat().st_size
    (piece,) = [
        one
        for one in Path("run/checkpoints/outputs").iterdir()
        if one.stat().st_nlink == 1 and one.stat().st_size == size
    ]
    flip_bit(piece)
    killed(kill=10, ballast=1 << 18)
    assert (
        not Path("out/epoch-0.pt").exists() and "epoch-0.pt cannot be put back" in status("run")["inexact"][0]["reason"]
    )


def _share(run):
    step = run.position.step
    with closing(sqlite3.connect("study")) as database, database:
        database.execute("create table if not exists trials (step)")
        database.execute("insert into trials values (?)", [step])
    with open("all-jobs.csv", "a") as table:
        table.write(f"ours,{step}\n")
    if step == 10:
        Path("reached-ten").touch()
        Path("ten.done").write_text("yes")


def test_what_others_also_write_is_never_turned_back():
    killed(kill=11, every=7, also=_share)
    with open("all-jobs.csv", "a") as table:
        table.write("theirs,0\n")
    Path("out/bias.npy").write_text("A person has changed this.")
    before = files_in(".")
    said = Forked(script, every=7, also=_die).wait().err
    for name in ("study", "all-jobs.csv", "reached-ten", "ten.done", "out/bias.npy"):
        assert files_in(".")[name] == before[name]
    assert "all-jobs.csv; out/bias.npy, so that is left as it is" in said
    assert "out/epoch-1.pt" in before and not Path("out/epoch-1.pt").exists()


def _beside_another_job(**options):
    subprocess.run("echo theirs,$(cat all-jobs.csv | wc -l) >> all-jobs.csv", shell=True, check=True)
    script(**options)


def test_a_row_that_another_job_adds_while_the_script_starts_is_not_taken_for_its_own():
    Forked(_beside_another_job, kill=11, every=7, also=_share).wait()
    Forked(_beside_another_job, every=7, also=_die).wait()
    assert re.findall("theirs,(.*)", Path("all-jobs.csv").read_text()) == ["0", "13"]


def _die(run):
    die()


PRIVATE = (".env", ".git/config", "cache/features.pt", "data/cached_train", "key.pem", "credentials.json", "hf_token")


def _write_private(run):
    for name in (*PRIVATE, "samples/0.png", "plot.svg"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("never to be sent")
    Path("notes.txt").write_text(f"{len(Path('corpus.txt').read_text())} characters were read")


def test_inputs_caches_credentials_and_what_is_excluded_never_reach_the_mirror(mirror):
    Path("corpus.txt").write_text("never to be sent")
    finished(also=_write_private, mirror=mirror.as_uri(), exclude=["samples", "*.svg"])
    sent = b"".join(files_in(mirror).values())
    assert b"16 characters were read" in sent and b"never to be sent" not in sent


def _write_unseen(run):
    subprocess.run(f"mkdir -p plots; echo {run.position.step} > plots/last.txt", shell=True, check=True)


@pytest.mark.parametrize("outputs", [(), "plots"])
def test_a_file_that_another_program_writes_is_kept_if_its_folder_is_named(mirror, outputs):
    Forked(script, also=_write_unseen, mirror=mirror.as_uri(), outputs=outputs).ok()
    lose_the_machine()
    finished(mirror=mirror.as_uri(), outputs=outputs)
    assert files_in("plots") == ({"last.txt": b"19\n"} if outputs else {})


def _save_outside(run):
    torch.save({}, "../elsewhere.pt")


def _saving(save):
    """Calls `save` after each step."""
    save_policy._SHORTEST, save_policy._SHARE_OF_TIME = 0.0, 1e-9  # only the script's saves call for one
    model = torch.nn.Linear(256, 256)
    tracked = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.01)}
    with onward.Run("run", tracked, progress=False) as run:
        for batch in run.steps([torch.ones(256)] * 40, 40):
            run.step(lambda one: model(one).mean(), batch)
            save(run.position.step, model)


def _small_files(step, model):
    torch.save(model.bias, "bias.pt")
    np.save(f"samples-{step}.npy", np.zeros(4000, np.uint8))


def _by_renaming(step, model):
    if step == 20:
        torch.save(model.state_dict(), "last.tmp")
        os.replace("last.tmp", "last.pt")


def _in_shards(step, model):
    for number, rows in enumerate(model.weight.detach().half().split(16) if step == 20 else ()):
        save_file({"rows": rows.clone()}, f"{number}.safetensors")


@pytest.mark.parametrize(("save", "steps"), [(_small_files, []), (_by_renaming, [21]), (_in_shards, [21])])
def test_a_checkpoint_follows_a_save_that_can_hold_the_weights_and_no_other(scripts, save, steps):
    scripts.call(_saving, save).ok()
    assert [one["step"] for one in events(Path("run"), "saved")] == [0, *steps, 40]


def test_a_model_that_is_saved_where_onward_does_not_look_is_named():
    os.mkdir("project")
    with chdir("project"):
        assert "To keep it, add --outputs" in finished(also=_save_outside)


@pytest.mark.parametrize(
    "name",
    [
        "../evil.pt",
        "{outside}/evil.pt",
        "link/evil.pt",
        "run:/../../evil.pt",
        "run:/journal.jsonl",
        "torch.py",
        ".bashrc",
    ],
)
def test_a_manifest_cannot_have_a_file_written_where_the_script_would_not(tmp_path, name):
    os.mkdir("project")
    with chdir("project"):
        os.symlink("..", "link")
        stopped(5)
        newest = Path(status("run")["checkpoints"][-1]["path"])
        listing, manifest = (json.loads((newest / one).read_bytes()) for one in ("outputs-0.json", "manifest.json"))
        listing["files"][name.format(outside=tmp_path)] = listing["files"]["out/bias.npy"]
        text, planted = json.dumps(listing).encode(), Path("out/bias.npy").read_bytes()
        (newest / "outputs-0.json").write_bytes(text)
        manifest["files"]["outputs-0.json"] = {"bytes": len(text), "xxh3_128": xxhash.xxh3_128_hexdigest(text)}
        del manifest["checksum"]
        (newest / "manifest.json").write_bytes(checkpoint_index.seal(manifest))
        os.unlink("out/bias.npy")
        killed(kill=6)
    holders = [path for path, data in files_in(".").items() if data == planted and "checkpoints/outputs" not in path]
    assert holders == ["project/out/bias.npy"]


def _fill_for_a_while(run):
    if run.position.step == 5:
        fill("disk")
    if run.position.step == 14:
        os.unlink("disk/ballast")


def test_a_full_disk_under_the_run_costs_the_script_no_file(calm, small_disk):
    directory = small_disk("1m") / "run"
    killed(kill=17, also=_fill_for_a_while, directory=directory, exclude="ballast")
    shutil.rmtree("out")
    finished(directory=directory)
    assert results() == calm


def test_older_checkpoints_give_back_the_room_that_the_script_s_rotation_was_meant_to_free(small_disk):
    with chdir(small_disk("11m")):  # the script alone needs five files of 2 MiB
        finished(ballast=1 << 18, keep=10, every=1)
        assert status("run")["state"] == "finished"


def _on_a_rank(kill, mirror):
    torch.distributed.init_process_group("gloo")
    rank, model = torch.distributed.get_rank(), small_model()
    wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    with onward.Run("run", {"model": wrapped, "optimizer": optimizer}, every=3, mirror=mirror) as run:
        for batch in run.steps(lambda step: torch.full((2, 6), float(rank + step)) / 9, 10):
            run.step(lambda one: wrapped(one).square().mean(), batch)
            for name in ("both.log", f"rank-{rank}.log"):
                with open(name, "a") as log:
                    log.write(f"{run.position.step} {rank}\n")
            if run.position.step == kill:
                torch.distributed.barrier()
                die()


def test_each_rank_s_rows_are_there_once(mirror):
    on_two_ranks(_on_a_rank, 4, mirror.as_uri())
    on_two_ranks(_on_a_rank, 8, mirror.as_uri())
    lose_the_machine()
    assert [one.code for one in on_two_ranks(_on_a_rank, None, mirror.as_uri())] == [0, 0]
    own = [Path(f"rank-{rank}.log").read_text().splitlines() for rank in (0, 1)]
    assert own == [[f"{step} {rank}" for step in range(10)] for rank in (0, 1)]
    assert sorted(Path("both.log").read_text().splitlines()) == sorted(own[0] + own[1])


def _dated(day, seen, kill=None):
    from torch.utils.tensorboard import SummaryWriter

    if seen:
        overlay.begin(None)  # as `onward run` does
    model, state, out = small_model(), onward.State(last=""), f"results/2026-01-0{day}_12-00-00"
    os.makedirs(out)
    tracked = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "state": state}
    board = SummaryWriter(f"boards/Jan0{day}_12-00-00_{socket.gethostname()}")
    with open(f"{out}/log.txt", "a") as log, onward.Run("run", tracked, every=3, mirror=url_of(".mirror")) as run:
        for batch in run.steps(fixed_batches(), 12):
            step = run.position.step
            board.add_scalar("loss", run.step(lambda one: model(one).square().mean(), batch).loss, step)
            print(step, file=log, flush=True)
            if step in (1, 5):
                state.last = f"{out}/model-{step}.pt"
                torch.save(step, state.last)
            if step == kill:
                os.kill(os.getpid(), signal.SIGTERM)
    assert (torch.load(f"{out}/model-1.pt"), torch.load(state.last)) == (1, 5)
    board.close()
    atexit._run_exitfuncs()


@pytest.mark.parametrize("seen", [False, True])
def test_a_script_that_names_its_folders_by_the_time_finds_its_files_in_the_new_ones(seen):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for day, step in ((1, 3), (2, 7)):
        assert Forked(_dated, day, seen, step).wait().code == 128 + signal.SIGTERM
    for name in ("run", "results", "boards"):
        shutil.rmtree(name)
    Forked(_dated, 3, seen).ok()
    assert Path("results/2026-01-03_12-00-00/log.txt").read_text().split() == list(map(str, range(12)))
    (board,) = Path("boards").iterdir()
    assert [one.step for one in EventAccumulator(str(board)).Reload().Scalars("loss")] == list(range(12))


def _deleting_the_folder(run):
    if run.position.step == 9:
        until(lambda: index_of(".mirror")["checkpoints"] if list(Path(".mirror").glob("index/*.json")) else None)
        run._driver.session.checkpoints.wait()
        shutil.rmtree("run", ignore_errors=True)


def _deleting_it_under_an_upload(run):
    if run.position.step != 9:
        return
    until(lambda: list(Path(".mirror").glob("index/*.json")))
    (session := run._driver.session).checkpoints.wait()
    send, deleted = writer._send_file, []

    def delete_and_send(*given):
        writer._send_file = send
        deleted.append(shutil.rmtree("run", ignore_errors=True))
        return send(*given)

    writer._send_file = delete_and_send
    session.mirroring._uploader.request(hurry=True)
    until(lambda: deleted)


@pytest.mark.parametrize("deleting", [_deleting_the_folder, _deleting_it_under_an_upload])
def test_a_folder_that_is_deleted_in_mid_run_costs_the_mirror_none_of_its_past(calm, deleting):
    finished(also=deleting, mirror=url_of(".mirror"))
    for name in ("run", "out"):
        shutil.rmtree(name)
    finished(mirror=url_of(".mirror"))
    assert events("run")[0]["step"] == 0 and events("run", "started") and results() == calm

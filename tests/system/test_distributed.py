"""Several ranks on gloo. Three, because two hide an inexact resume."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
from processes import Forked, on_two_ranks, until
from scripts import distributed
from training import assert_equal, events, flip_bit, quarantined, status, steps_saved

import onward
from onward.rundir import checkpoint_index, journal
from onward.rundir.layout import Folder

KINDS = pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
needs_probes = pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 can be examined from torch 2.13")
PROBED = pytest.mark.parametrize("fsdp", [False, pytest.param(True, marks=needs_probes)], ids=["ddp", "fsdp"])


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _rank(rank, world, directory, plan):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo")
    distributed.main(directory, plan)


def launch(directory, world=3, **plan):
    with tempfile.TemporaryDirectory() as meeting:
        ranks = [
            Forked(_rank, rank, world, directory, plan | {"init": f"file://{meeting}/here"}) for rank in range(world)
        ]
        try:
            return [rank.wait(60) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill() if rank.is_alive() else None


def succeed(directory, world=3, **plan):
    ranks = launch(directory, world, **plan)
    assert [rank.code for rank in ranks] == [0] * world, "\n".join(rank.err for rank in ranks)


def assert_same_weights(left, right):
    assert_equal(onward.load(left), onward.load(right))


@KINDS
@pytest.mark.parametrize(
    "style",
    [{}, pytest.param({"by_hand": True}, marks=pytest.mark.slow), pytest.param({"group": 2}, marks=pytest.mark.slow)],
    ids=["step", "by hand", "group"],
)
@pytest.mark.slow
def test_killing_any_rank_resumes_bit_for_bit(fsdp, style):
    succeed("calm", fsdp=fsdp, every=1000, **style)
    plan = {"fsdp": fsdp, "kill": [[0, 1], [1, 3], [2, 5]], **style}
    for _ in plan["kill"]:
        ranks = launch("run", **plan)
        assert -9 in [rank.code for rank in ranks], "".join(rank.err for rank in ranks)
    succeed("run", **plan)
    assert_same_weights("calm", "run")
    assert not events("run", "inexact")


@KINDS
def test_replicas_are_written_once_shards_by_their_owners_and_every_part_counts(fsdp):
    succeed("run", fsdp=fsdp)
    expected = onward.load("run")
    newest = Path(status("run")["checkpoints"][-1]["path"])
    sizes = {name: entry["bytes"] for name, entry in checkpoint_index.read_manifest(newest).files.items()}
    share = sizes["rank-1.safetensors"] / sizes["state.safetensors"]
    assert 0.9 < share < 1.1 if fsdp else share < 0.02
    assert expected["model"]["rest.0.weight"].shape == (1000, 301)
    flip_bit(newest / "rank-2.safetensors")
    succeed("run", fsdp=fsdp)
    assert len(events("run", "damaged")) == 1
    assert_equal(onward.load("run"), expected)


@KINDS
def test_a_signal_to_one_rank_stops_all_with_the_state_saved(fsdp):
    assert [rank.code for rank in launch("run", fsdp=fsdp, term=[[2, 4]], every=100)] == [143] * 3
    assert steps_saved("run") in ([0, 5], [0, 6])  # the others may hear of it a step late


def _signalled_while_one_validates(validator, loop):
    torch.distributed.init_process_group("gloo")
    rank, pids = torch.distributed.get_rank(), [0, 0]
    torch.distributed.all_gather_object(pids, os.getpid())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    with onward.Run("run", {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}) as run:
        for number in range(2):
            if (rank, number) == (validator, loop):
                time.sleep(1)  # the other rank enters the loop, and waits there
                for pid in (pids[1 - rank], pids[rank]):
                    os.kill(pid, signal.SIGTERM)
                    time.sleep(0.3)
            for batch in run.batches([torch.randn(4, 2) + rank] * 3):
                run.step(lambda inputs: model(inputs).square().mean(), batch)


@pytest.mark.parametrize(("validator", "loop"), [(0, 0), (0, 1), (1, 1)])
def test_a_signal_that_finds_one_rank_outside_the_loops_is_no_crash(validator, loop):
    ranks = on_two_ranks(_signalled_while_one_validates, validator, loop)
    assert [rank.code for rank in ranks] == [143, 143], "".join(rank.err for rank in ranks)
    assert [event["step"] for event in events("run", "stopped")] == [3 * loop] and not events("run", "crashed")
    assert steps_saved("run")[-1:] == [3] * loop


@PROBED
def test_bad_samples_on_some_ranks_deadlock_nobody_and_replay_exactly(fsdp):
    plan = {"fsdp": fsdp, "nan": [5, 40], "bad_id": [17], "unreadable": [60]}
    succeed("calm", **plan)
    assert quarantined("calm") == [5, 17, 40, 60]
    assert "Embedding) has 5 rows" in str(status("calm")["quarantined"])
    launch("run", kill=[[1, 5]], every=100, **plan)
    succeed("run", **plan)
    assert_same_weights("calm", "run")


@PROBED
@pytest.mark.parametrize("fault", ["nan", "unreadable"])
@pytest.mark.quick("nan-ddp", "unreadable-fsdp")
def test_a_wholly_bad_batch_on_one_rank(fsdp, fault):
    succeed("run", fsdp=fsdp, shuffle=False, batch=9, **{fault: [19, 22, 25]})
    assert quarantined("run") == [19, 22, 25]


@PROBED
@pytest.mark.quick("ddp")
def test_transient_faults_and_spoilt_weights_on_one_rank_change_nothing(fsdp):
    succeed("calm", fsdp=fsdp)
    succeed("run", fsdp=fsdp, nan_once=[[1, 2]], raise_before=[[2, 0], [0, 4]], spoil=[[2, 8]])
    assert_same_weights("calm", "run")
    assert (len(events("run", "transient")), len(events("run", "rolled_back"))) == (3, 1)


@PROBED
@pytest.mark.quick("ddp")
def test_one_rank_out_of_memory_splits_all(fsdp):
    succeed("calm", fsdp=fsdp, noise=0)
    succeed("run", fsdp=fsdp, noise=0, fits=2)
    assert [event["samples"] for event in events("run", "split")] == [2]
    torch.testing.assert_close(onward.load("run")["model"], onward.load("calm")["model"], atol=2e-4, rtol=0)


@pytest.mark.slow
def test_ddp_that_looks_for_unused_parameters_survives_a_bad_id_and_a_kill():
    plan = {"unused": True, "bad_id": [17]}
    succeed("calm", **plan)
    launch("run", kill=[[1, 5]], **plan)
    succeed("run", **plan)
    assert_same_weights("calm", "run")


def test_out_of_memory_in_the_backward_pass_leaves_word_for_the_restart():
    assert all(rank.code for rank in launch("run", oom_backward=[[1, 3]]))
    assert "ranks" in [event["kind"] for event in events("run", "crashed")]
    assert json.loads(Path("run/course.jsonl").read_text())["samples"] == 2
    succeed("run")


@PROBED
def test_a_bug_on_one_rank_ends_all_with_its_traceback(fsdp):
    ranks = launch("run", fsdp=fsdp, bug=[1, 3])
    assert [rank.code for rank in ranks] == [1] * 3
    assert "KeyError: 'oops'" in ranks[1].err and not quarantined("run")


@KINDS
@pytest.mark.quick("fsdp")
def test_another_world_size_loses_and_repeats_no_sample(fsdp):
    plan = {"fsdp": fsdp, "epochs": 1, "trace": True, "noise": 0}
    launch("run", 3, term=[[0, 1]], **plan)
    launch("run", 2, term=[[0, 3]], **plan)
    succeed("run", 1 if fsdp else 4, **plan)
    assert sorted(map(int, Path("run-seen").read_text().split())) == list(range(72))
    succeed("calm", 3, **plan)
    torch.testing.assert_close(onward.load("run")["model"], onward.load("calm")["model"], atol=2e-4, rtol=0)
    assert "number of ranks was 3 and is now 2" in events("run", "inexact")[0]["message"]


def script(directory, **plan):
    return [sys.executable, distributed.__file__, directory, json.dumps(plan)]


ONWARD_RUN = [sys.executable, "-m", "onward", "run"]


@pytest.mark.slow
def test_onward_run_restarts_three_ranks_and_plain_torchrun_agrees():
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=3",
    ]
    subprocess.run([*torchrun, *script("calm")[1:]], check=True, capture_output=True)
    done = subprocess.run(
        [*ONWARD_RUN, "--nproc", "3", "--", *script("run", kill=[[1, 7], [2, 9]])], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Rank 1 was killed by SIGKILL at step 7" in done.stderr
    assert "A rank failed" in done.stderr and "Rank 2 was killed by SIGKILL at step 9" in done.stderr  # a forked one
    assert_same_weights("calm", "run")


@pytest.mark.slow
def test_a_sample_that_kills_one_rank_is_found():
    done = subprocess.run(
        [*ONWARD_RUN, "--nproc", "2", "--", *script("run", deadly=30, epochs=1)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert quarantined("run") == [30]


@pytest.mark.slow
def test_two_supervisors_meet_by_name_and_both_end_at_a_bug_on_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoint = f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}"
    command = [*ONWARD_RUN, "--nnodes=2", endpoint, "--", *script("run", kill=[[1, 3]], bug=[1, 7])]
    nodes = [subprocess.Popen(command) for _ in range(2)]
    try:
        assert [node.wait(200) for node in nodes] == [1, 1]
    finally:
        for node in nodes:
            node.kill()
    assert steps_saved("run")[-1] == 6


@pytest.mark.slow
def test_a_signal_to_onward_run_reaches_the_ranks():
    process = subprocess.Popen([*ONWARD_RUN, "--nproc", "2", "--", *script("run", epochs=1000, every=10_000)])
    until(Path("run/metrics.jsonl").exists, 120)
    process.send_signal(signal.SIGUSR1)
    assert process.wait(60) == 128 + signal.SIGUSR1
    assert steps_saved("run")[-1] == status("run")["step"] > 0


@pytest.fixture
def two_hosts():
    """Two network namespaces and a cable between them."""
    hosts = [f"onward-{os.getpid()}-{number}" for number in range(2)]

    def ip(*arguments):
        subprocess.run(["ip", *arguments], check=True, capture_output=True)

    try:
        try:
            for host in hosts:
                ip("netns", "add", host)
            ip("link", "add", "cable", "netns", hosts[0], "type", "veth", "peer", "name", "cable", "netns", hosts[1])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for number, host in enumerate(hosts, 1):
            ip("-n", host, "addr", "add", f"10.77.0.{number}/24", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", host, "link", "set", device, "up")
        yield hosts, lambda state: ip("-n", hosts[1], "link", "set", "cable", state)
    finally:
        for host in hosts:
            subprocess.run(f"ip netns delete {host}", shell=True, capture_output=True)


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_two_nodes_survive_a_cut_link_and_a_dead_node(two_hosts):
    hosts, set_link = two_hosts
    plan = {"epochs": 8, "pause": 0.2}
    succeed("calm", epochs=8)

    def node(number):
        flags = ["--nnodes=2", f"--nproc={2 - number}", f"--node-rank={number}", "--rdzv-endpoint=10.77.0.1:29400"]
        command = [
            "ip",
            "netns",
            "exec",
            hosts[number],
            *ONWARD_RUN,
            *flags,
            "--hang-timeout=8",
            "--",
            *script("run", **plan),
        ]
        return subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "cable"})

    nodes = [node(0), node(1)]
    try:
        until(lambda: max(steps_saved("run"), default=0) >= 8, 120)
        set_link("down")
        until(lambda: any(event.get("cause") == "hang" for event in journal.events(Folder(Path("run")))), 120)
        set_link("up")
        until(lambda: steps_saved("run")[-1] >= 24, 200)
        for process in [psutil.Process(nodes[1].pid), *psutil.Process(nodes[1].pid).children(recursive=True)]:
            process.kill() if "onward.supervisor.process_tree" not in process.cmdline() else None
        nodes[1].wait()
        nodes[1] = node(1)
        assert [process.wait(200) for process in nodes] == [0, 0]
    finally:
        for process in nodes:
            process.kill()
            process.wait()
    assert_same_weights("calm", "run")


@pytest.mark.slow
def test_a_leak_on_one_machine_restarts_all():
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"--rdzv-endpoint=127.0.0.1:{free.getsockname()[1]}"
    command = ["--", *script("run", epochs=8, pause=0.2, leak=30_000_000)]
    limits = ([], ["--memory-limit=1600MB"])
    nodes = [
        subprocess.Popen([*ONWARD_RUN, "--nnodes=2", f"--node-rank={n}", endpoint, *limits[n], *command])
        for n in (0, 1)
    ]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    assert "for a restart" in events("run", "stopped")[0]["message"] and status("run")["step"] == 48

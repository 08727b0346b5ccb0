"""`onward why`."""

import ctypes
import gzip
import io
import json
import math
import os
import random
import re
import resource
import signal
import subprocess
import sys
import tracemalloc

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from processes import Forked, cli, die, wait_for_checkpoint
from torch import nn
from torch.utils.data import DataLoader
from training import Noisy, crash_at, crashed, flip_bit, train

import onward
from onward.explain import history
from onward.explain.diagnosis import diagnose
from onward.explain.known_causes import causes
from onward.explain.scanning import scan
from onward.explain.why import why


def diagnosis_of(log):
    return diagnose(scan(io.BytesIO(log if isinstance(log, bytes) else log.encode())))


def steps(count, loss="2.31"):
    return "".join(f"epoch 1 | step {100 * n} | loss {loss} | lr 3e-4\n" for n in range(count))


def raised(error, frame="step()"):
    return f'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    {frame}\n{error}\n'


OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has 79.1 GiB of which 312.00 MiB "
    "is free."
)
TIMEOUT = (
    "[E ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE)\n"
)
ABORTED = "failed (exitcode: -6) local_rank: 0 (pid: 4)\n" + raised(
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "
)
TIME_LIMIT = "slurmstepd: error: *** JOB 12 ON n1 CANCELLED AT 2025-01-01T00:00:00 DUE TO TIME LIMIT ***\n"
PEER = raised("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:1")
ASSERT = raised("RuntimeError: CUDA error: device-side assert triggered")
LOGS = [
    ("gpu-out-of-memory", raised(OOM) + TIMEOUT + ABORTED),
    ("gpu-out-of-memory", raised(OOM) + steps(8) + TIMEOUT + ABORTED),
    ("gpu-out-of-memory", raised(OOM) + TIME_LIMIT),
    ("collective-timeout", TIMEOUT + ABORTED),
    ("collective-timeout", raised(OOM) + steps(300) + TIMEOUT + ABORTED),
    ("unknown", raised("KeyError: 'labels'") + PEER + TIMEOUT + ABORTED),
    ("unknown", raised("IndexError: list index out of range")),
    (
        "unknown",
        "UserWarning: Failed to load extension: undefined symbol: _ZN3c10\n" + raised("TypeError: bad operand"),
    ),
    ("unknown", raised("ValueError: bad flag", 'raise ValueError("no space left on device" if full else "bad flag")')),
    (
        "unknown",
        raised("FileNotFoundError: [Errno 2] No such file or directory: 'a'") + steps(3) + raised("KeyError: 1"),
    ),
    ("unknown", "[__main__][ERROR] - Error executing job with overrides: []\n"),
    ("host-out-of-memory", PEER + "failed (exitcode: -9) local_rank: 1 (pid: 5)\n"),
    (
        "host-out-of-memory",
        TIME_LIMIT.replace(" DUE TO TIME LIMIT", "") + "slurmstepd: error: Detected 1 oom_kill event in StepId=12.0\n",
    ),
    ("host-out-of-memory", "run.sh: line 4:  8812 Killed                  python train.py\n"),
    (
        "index-out-of-range",
        "Loss.cu:250: block: [0,0,0] Assertion `t >= 0 && t < n_classes` failed.\n"
        + raised("RuntimeError: CUBLAS_STATUS_EXECUTION_FAILED"),
    ),
    (
        "index-out-of-range",
        "epoch = 0.1, train perp. = 0.000, wps = 9\nluajit: cuda runtime error (77) : an illegal memory access was "
        "encountered\n",
    ),
    ("non-finite", steps(3, "nan") + ASSERT),
    ("non-finite", "WARNING To perform mix, energy must be non-zero and non-negative (got 0.0).\n" + steps(9) + ASSERT),
    ("non-finite", steps(20, "nan") + "Training finished\n"),
    ("gpu-fault", raised("RuntimeError: CUDA error: uncorrectable ECC error encountered") + ABORTED),
    ("preempted", TIME_LIMIT + raised("FileNotFoundError: [Errno 2] No such file or directory: '/tmp/pymp-1'")),
    (
        "interrupted",
        "^C" + raised("KeyboardInterrupt") + raised("RuntimeError: DataLoader worker (pid 3) exited unexpectedly"),
    ),
    ("shared-memory", raised("RuntimeError: unable to write to file </torch_1_2>: No space left on device (28)")),
    ("bad-sample", raised("EOFError: Ran out of input", "return self.__getitem__(index)")),
    ("checkpoint-corrupt", raised("EOFError: Ran out of input", "torch.load(path)")),
    ("storage-error", raised("OSError: [Errno 116] Stale file handle: '/nfs/a'")),
    (
        "network",
        raised(
            "requests.exceptions.ConnectionError: HTTPSConnectionPool(host='example.org'): Max retries exceeded with "
            "url: /"
        ),
    ),
    (
        "device-mismatch",
        raised(
            "RuntimeError: Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same"
        ),
    ),
    (
        "unknown",
        raised(
            "RuntimeError: Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor) should be the "
            "same"
        ),
    ),
    ("none", raised(OOM) + steps(50)),
    ("none", "W dso_loader.cc:64] Could not load 'a.so'; dlerror: a.so: cannot open shared object file\n" + steps(1)),
    ("gpu-out-of-memory", "OutOfMemoryError: CUDA out \nof memory. Tried to allocate 20.00 MiB\n"),
    (
        "host-out-of-memory",
        raised("FileNotFoundError: [Errno 2] No such file or directory", "resource_sharer.detach()")
        + raised("RuntimeError: DataLoader worker (pid 4) is killed by signal: Killed."),
    ),
    ("none", "CUDA out of memory at batch size 64, trying 32\n" + steps(1)),
    ("none", "INFO checking that there is no disk full condition\n"),
    ("gpu-out-of-memory", "[job] INFO - " + OOM + "\n"),
    ("non-finite", "mmdet - INFO - Loss is nan, stopping training\n"),
    ("none", steps(1, "nan") + steps(2)),
    ("none", "ConnectionError: Read timed out. Retrying in 1s\n" + steps(1)),
    ("none", "wandb: Network error (ConnectionError), entering retry loop.\n"),
    ("none", "Exception ignored in: <function f>\n" + raised("AttributeError: 'NoneType' object has no attribute 'x'")),
    ("unknown", "ValueError: Caught ValueError in DataLoader worker process 2.\n"),
    ("unknown", "Root Cause (first observed failure):\n  rank      : 0\n  exitcode  : 1 (pid: 7)\n"),
    ("native-crash", "job.sh: line 3: 77 Aborted                 (core dumped) python train.py\n"),
    ("gpu-fault", "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDNN_STATUS_BAD_PARAM\n"),
    ("network", raised("DistBackendError: NCCL error in: a.cpp:1\nLast error:\nConnection closed by remote peer n2")),
    ("environment", "slurmstepd: error: execve(): accelerate: No such file or directory\n"),
    ("missing-file", "slurmstepd: error: execve(): /jobs/a.sh: No such file or directory\n"),
    ("shape-mismatch", raised("RuntimeError: the mask was expected to have the shape [4, 9]")),
    ("unknown", steps(3) + "ERROR the process of rank 2 is gone\nINFO ending the others\n"),
    ("unknown", "Cast.h:7: block: [3,0,0], thread: [1,0,0] Assertion `false` failed.\n"),
    ("host-out-of-memory", "reading part 3 of 9\rKilledg part 3 of 9\n"),
    (
        "bad-sample",
        '  File "/lib/python3.11/wave.py", line 9, in initfp\n    raise Error(x)\nwave.Error: not a WAVE file\n',
    ),
    ("none", "step 7 | loss 2.1 | failed: 0 | 3 aborted\n"),
    ("none", "loss scale: 1.0 | number of nan iterations: 0 | INFO loss: info\n"),
]
CASES = pytest.mark.parametrize(("cause", "log"), LOGS, ids=[f"{n}-{cause}" for n, (cause, _) in enumerate(LOGS)])


@CASES
def test_the_root_cause_is_told_from_its_consequences(cause, log):
    assert diagnosis_of(steps(5) + log).cause == cause


@pytest.mark.parametrize(
    "log",
    [
        raised("AssertionError", "assert (widths > 0).all()"),
        raised("OSError: the reader gave up"),
        raised("RuntimeError: cuSPARSE error: something new"),
        raised("RuntimeError: NCCL error in: a.cpp:1, invalid usage"),
        "Loading the tokenizer\n",
        steps(3) + "The launcher failed to renew its lease\n",
    ],
    ids=range(6),
)
def test_thin_evidence_is_called_neither_an_ordinary_bug_nor_healthy(log):
    assert diagnosis_of(log).confidence == "low"


FORMS = {
    "crlf": lambda log: log.replace("\n", "\r\n").encode(),
    "carriage returns": lambda log: log.replace("\n", "\r").encode(),
    "utf-16": lambda log: log.encode("utf-16"),
    "utf-16 unmarked": lambda log: log.encode("utf-16-be"),
    "gzip": lambda log: gzip.compress(log[:40].encode()) + gzip.compress(log[40:].encode()),
    "gzip cut short": lambda log: gzip.compress(log.encode())[:-8],
    "colours": lambda log: re.sub(r"\S+", "\x1b[31m\\g<0>\x1b[0m", log).encode(),
    "copied from a page": lambda log: log.replace(" ", "\xa0").encode(),
    "ranks": lambda log: re.sub(r"(?m)^(?=.)", "3: [rank3]: ", log).encode(),
    "junk": lambda log: random.Random(0).randbytes(5000) + b"\n" + log.encode() + bytes(999),
    "long": lambda log: (steps(20_000) + log).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_log_does_not_matter(form):
    assert [diagnosis_of(FORMS[form](steps(5) + log)).cause for _, log in LOGS] == [cause for cause, _ in LOGS]


@pytest.mark.parametrize("number", [0, 3, 5, 6, 14, 15, 19, 22, 25])
def test_lines_joined_by_a_paste(number):
    cause, log = LOGS[number]
    assert diagnosis_of((steps(30) + log).replace("\n", " ")).cause == cause


def test_evidence_has_line_numbers_and_advice_the_logs_figures_however_much_follows():
    log = (
        "batch_size: 48\n"
        + steps(30_000)
        + raised(OOM)
        + "  frame #1: c10::Error (0x7f in libc10.so)\n" * 30_000
        + TIMEOUT
    )
    found = diagnosis_of(log)
    assert found.evidence[0] == (30_005, OOM) and found.evidence[-1][0] == 60_006
    assert "It asked for 2.00 GiB with 312.00 MiB free." in found.advice
    assert any("batch size is 48" in line for line in found.advice)


def test_memory_does_not_grow_with_the_log():
    log = gzip.compress((steps(1000, "nan") * 300).encode() + b"x" * 30_000_000, 1)
    tracemalloc.start()
    try:
        diagnosis_of(log)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


@given(
    st.lists(
        st.binary(max_size=20)
        | st.sampled_from([b"\n", b"\r", b"\x1f\x8b", b"\xff\xfe", b"Error: ", b"loss nan", OOM.encode()])
    )
)
def test_any_bytes_get_an_answer(pieces):
    assert diagnosis_of(b"".join(pieces)).cause in causes()


def test_the_knowledge_is_well_formed():
    for cause in causes().values():
        captured = {name for pattern in cause.figures for name in re.compile(pattern).groupindex}
        assert set(re.findall(r"{(\w+)}", " ".join(one.text for one in cause.advice))) == captured
        assert cause.advise("")
        for clue in cause.clues:
            assert clue.text == clue.text.lower() and clue.text.isascii() and set(clue.explains) <= causes().keys()
            for pattern in (clue.pattern, clue.unless, clue.near, clue.not_near):
                re.compile(pattern)


def _cut(save, load):
    save({"w": torch.ones(9999)}, "model.bin")
    os.truncate("model.bin", 20_000)
    load("model.bin")


def _short_write():
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    torch.save(torch.ones(99_999), "model.pt")


def _hoard_batches():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    list(DataLoader(range(999), num_workers=1, timeout=5))


def _other_optimizer():
    torch.optim.SGD(nn.Linear(1, 1).parameters()).load_state_dict(torch.optim.SGD([torch.ones(1)]).state_dict())


PROVOKED = [
    ("disk-full", lambda: torch.save(torch.ones(99_999), "/dev/full")),
    ("disk-full", _short_write),
    ("checkpoint-corrupt", lambda: _cut(torch.save, torch.load)),
    ("checkpoint-corrupt", lambda: _cut(safetensors.torch.save_file, safetensors.torch.load_file)),
    ("checkpoint-mismatch", lambda: nn.Linear(2, 3).load_state_dict(nn.Linear(2, 4).state_dict())),
    ("checkpoint-mismatch", _other_optimizer),
    ("index-out-of-range", lambda: nn.Embedding(3, 2)(torch.tensor([3]))),
    ("index-out-of-range", lambda: nn.EmbeddingBag(3, 2)(torch.tensor([[3]]))),
    ("index-out-of-range", lambda: F.cross_entropy(torch.ones(1, 3), torch.tensor([3]))),
    ("index-out-of-range", lambda: F.one_hot(torch.tensor([3]), 2)),
    ("index-out-of-range", lambda: torch.ones(2).gather(0, torch.tensor([3]))),
    ("non-finite", lambda: torch.multinomial(torch.tensor([math.nan, 1]), 1)),
    ("non-finite", lambda: torch.distributions.Normal(torch.tensor(math.nan), 1)),
    ("non-finite", lambda: F.binary_cross_entropy(torch.tensor([math.nan]), torch.ones(1))),
    ("host-out-of-memory", lambda: torch.empty(2**50)),
    ("host-out-of-memory", lambda: bytearray(2**50)),
    ("too-many-open-files", _hoard_batches),
    ("native-crash", lambda: list(DataLoader([0], num_workers=1, collate_fn=lambda _: ctypes.string_at(0)))),
    ("missing-file", lambda: torch.load("none.pt")),
    ("shape-mismatch", lambda: nn.Linear(2, 3)(torch.ones(1, 4))),
    ("shape-mismatch", lambda: nn.Conv2d(3, 3, 1)(torch.ones(1, 1, 4, 4))),
    ("shape-mismatch", lambda: nn.LSTM(3, 3)(torch.ones(1, 1, 4))),
    ("shape-mismatch", lambda: nn.BatchNorm1d(3)(torch.ones(1, 3))),
    ("shape-mismatch", lambda: F.cross_entropy(torch.ones(2, 3), torch.tensor([1]))),
    ("shape-mismatch", lambda: list(DataLoader([torch.ones(1), torch.ones(2)], 2))),
    ("device-mismatch", lambda: torch.ones(2) + torch.ones(2, device="meta")),
    ("environment", lambda: __import__("flash_attn_missing")),
    ("environment", lambda: torch.ones(1).to("xpu")),
    ("unknown", lambda: torch.ones(1).backward()),
    ("unknown", lambda: {}["labels"]),
]


def _provoke(number):
    PROVOKED[number][1]()


@pytest.mark.parametrize("number", range(len(PROVOKED)))
def test_faults_provoked_in_a_real_process(tmp_path, monkeypatch, number):
    monkeypatch.chdir(tmp_path)
    log = Forked(_provoke, number).wait().err
    assert diagnosis_of(log).cause == PROVOKED[number][0], log


def test_reconstructed_reports(real_data):
    logs = sorted((real_data.parent / "crash-logs").glob("*.log"))
    if not logs:
        pytest.skip("there is no crash-logs folder beside the corpora")
    assert {log.name: why(log)["cause"] for log in logs} == {log.name: log.stem.rpartition("-")[0] for log in logs}


def test_the_command_reads_stdin_and_keeps_control_characters_off_the_terminal():
    log = raised(OOM + "\x1b]0;title\x07\x9b")
    done = subprocess.run(
        [sys.executable, "-m", "onward", "why", "-"], input=log, capture_output=True, text=True, check=True
    )
    assert "gpu-out-of-memory" in done.stdout and "line 4: torch.OutOfMemoryError" in done.stdout
    assert not set(done.stdout) & set("\x1b\x07\x9b")


@pytest.mark.parametrize(
    ("content", "said"),
    [(None, "cannot be read"), (b"\n", "is empty"), (random.Random(1).randbytes(9999), "is binary")],
    ids=["missing", "empty", "binary"],
)
def test_an_unusable_log_is_named(tmp_path, content, said):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    process = cli("why", tmp_path / "log")
    assert process.code == 2 and said in process.err


def _signalled(directory, number):
    def send(run):
        if run.position.step == 8:
            wait_for_checkpoint()
            die() if number == 9 else os.kill(os.getpid(), number)

    train(directory, every=5, in_body=send)


def test_the_story_of_a_run(tmp_path):
    train(tmp_path / "calm")
    assert "No fault is on record" in cli("why", tmp_path / "calm").ok().out
    Forked(_signalled, tmp_path / "run", signal.SIGKILL).wait()
    assert "without a word" in why(tmp_path / "run")["evidence"][0]
    flip_bit(tmp_path / "run/checkpoints/step-000000005/state.json")
    train(tmp_path / "run", dataset=Noisy(nan=[3, 4]))
    result = json.loads(cli("why", tmp_path / "run", "--json").out)
    assert [incident["kind"] for incident in result["story"]] == [
        "damaged",
        "crashed",
        "resumed",
        "inexact",  # the second attempt has other data
        "quarantined",
        "quarantined",
    ]
    assert (result["cause"], result["state"], result["cost"]["steps"], result["cost"]["restarts"]) == (
        "non-finite",
        "finished",
        8,
        1,
    )
    assert "2 samples are set aside" in result["advice"] and "disk checked" in result["advice"]
    assert "The cost: 1 restart, 8 steps done again" in cli("why", tmp_path / "run").out


def test_how_a_run_ended_is_its_cause(tmp_path):
    Forked(_signalled, tmp_path / "term", signal.SIGTERM).wait()
    Forked(_signalled, tmp_path / "int", signal.SIGINT).wait()
    crashed(train, tmp_path / "bug", in_body=crash_at(2))
    train(tmp_path / "wider", epochs=1)
    for name, options in (
        ("wider", {"width": 9}),
        ("rate", {"lr": 1e30}),
        ("data", {"dataset": Noisy(nan=range(0, 40, 3))}),
    ):
        with pytest.raises(onward.Halt):
            train(tmp_path / name, **options)
    with pytest.raises(RuntimeError):
        train(tmp_path / "shape", loss=lambda run, model, scores, batch: scores @ scores)
    assert {path.name: why(path)["cause"] for path in tmp_path.iterdir()} == {
        "term": "preempted",
        "int": "interrupted",
        "bug": "unknown",
        "wider": "checkpoint-mismatch",
        "rate": "non-finite",
        "data": "bad-sample",
        "shape": "shape-mismatch",
    }


def test_where_the_time_went():
    journal = [
        {"event": "started", "time": 100, "step": 0},
        {"event": "saved", "time": 110, "step": 10, "loading": 2, "saving": 1},
        {"event": "crashed", "time": 115, "step": 14, "cause": "signal"},
        {"event": "resumed", "time": 118, "step": 10},
        {"event": "saved", "time": 128, "step": 20, "loading": 1, "saving": 1},
        {"event": "rolled_back", "time": 132, "step": 23, "to": 20, "loading": 2, "saving": 1},
        {"event": "stopped", "time": 140, "step": 28, "loading": 3, "saving": 2},
        {"event": "resumed", "time": 1140, "step": 28},
    ]
    assert history.time_spent(journal, 1150) == history.Spent(31, 4, 3, 12, 1000, 9)


def test_a_terminal_that_knows_only_ascii_gets_the_whole_diagnosis(tmp_path):
    log = tmp_path / "train.log"
    log.write_text(raised("OSError: [Errno 28] No space left on device: 'données'"), encoding="utf-8")
    plain = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = subprocess.run([sys.executable, "-m", "onward", "why", log], env=plain, capture_output=True, check=False)
    assert done.stderr == b""
    assert rb"donn\xe9es" in done.stdout

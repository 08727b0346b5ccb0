"""A 1 GB log, a million steps of metrics and 1 GB of text, each against the least that reading it can cost."""

import json
import math
import random
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from measuring import run_measured, show, sized

ONWARD = (sys.executable, "-m", "onward")


def repeat_to_a_gigabyte(path, text, ending=""):
    block = text.encode()
    with open(path, "wb") as file:
        for _ in range(sized(10**9 // len(block), 1)):
            file.write(block)
        file.write(ending.encode())


def compare(title, command, peer, peer_name, rounds=2):
    results = [(run_measured(*command), run_measured(*peer)) for _ in range(sized(rounds, 1))]
    peak = max(ours[1] for ours, _ in results)
    show(
        f"{title} (peak {peak:.0f} MB)", [ours[0] for ours, _ in results], [other[0] for _, other in results], peer_name
    )


def python(code, *arguments):
    return sys.executable, "-c", f"import json, sys\n{code}", *arguments


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sized(".", None)) as scratch:
        big, small, run = (Path(scratch, name) for name in ("big", "small", "run"))
        error = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
        lines = (
            f"[INFO] step {n} | loss {2 + math.sin(n):.4f} | lr 3e-4 | nan iterations: 0 | 9.1it/s\n"
            for n in range(9999)
        )
        small.write_text(error)
        compare("why, on one line", (*ONWARD, "why", small), python(""), "starting Python", 7)
        repeat_to_a_gigabyte(big, "".join(lines), error)
        compare(
            "why, on 1 GB",
            (*ONWARD, "why", big),
            python("sum('error' in x for x in open(sys.argv[1]))", big),
            "a loop over its lines",
        )
        repeat_to_a_gigabyte(big, "".join(f"read {random.randbytes(24).hex()}.jpg\n" for _ in range(200_000)), error)
        compare(
            "why, on 1 GB that never repeats",
            (*ONWARD, "why", big),
            python("sum('error' in x for x in open(sys.argv[1]))", big),
            "a loop over its lines",
        )

        run.mkdir()
        (run / "journal.jsonl").write_text('{"event": "started", "time": 0, "step": 0}\n')
        with open(run / "metrics.jsonl", "w") as file:
            for step in range(sized(10**6, 10)):
                print(
                    json.dumps({"step": step, "epoch": 0, "time": step, "metrics": {"loss": 2 + math.sin(step)}}),
                    file=file,
                )
        parse = python("for line in open(sys.argv[1]): json.loads(line)", run / "metrics.jsonl")
        compare(
            "report, on a million steps", (*ONWARD, "report", run, "-o", run / "page.html"), parse, "parsing them", 1
        )
        print(f"The page has {(run / 'page.html').stat().st_size / 1000:.0f} kB")

        repeat_to_a_gigabyte(big, "".join(topics.values()) + "".join(map(chr, range(0x4E00, 0x4E90))))
        train = (
            *ONWARD,
            "char-rnn",
            "train",
            big,
            "--dir",
            Path(scratch, "text"),
            "--max-steps",
            5,
            "--val-batches",
            5,
        )
        read = python("import torch; open(sys.argv[1], encoding='utf-8').read()", big)
        compare(
            "char-rnn's first steps, on 1 GB", (*train, "--no-supervise"), read, "importing torch and reading it", 1
        )

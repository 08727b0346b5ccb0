"""What a mirror costs a step, and how fast it uploads, against an S3 server on loopback.

    python benchmarks/mirror.py

The server is SeaweedFS if `weed` is on the PATH, and else moto, which is much slower. Training uses one thread, so
that a core is free.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from measuring import apart, in_turns, loops_in_turns, seconds, show, sized

import onward
from onward.mirror.storage import Storage

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from bucket import CREDENTIALS, free_port, listens, s3_server
from processes import until


@contextmanager
def seaweed(folder):
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    flags = [
        f"-{name}.port{kind}={port if not kind else free_port()}"
        for name, port in ports.items()
        for kind in ("", ".grpc")
    ]
    command = [
        "weed",
        "server",
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={folder}",
        "-master.telemetry=false",
        "-volume.max=100",
        *flags,
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=os.environ | CREDENTIALS, **quiet) as server:
        try:
            until(lambda: listens(ports["s3"]))
            yield ports["s3"]
        finally:
            server.kill()


def bucket():
    import fsspec

    return fsspec.filesystem("s3", skip_instance_cache=True)


def make_bucket():
    bucket().mkdir("bench")


def loop(mirror):
    def train(stepped):
        torch.set_num_threads(1)
        model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1024))
        tracked = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 1e-4, 0.9)}
        with onward.Run("run", tracked, every=100, mirror=mirror) as run:
            for batch in run.steps([torch.randn(256, 1024)], 10**9):
                run.step(lambda one: model(one).square().mean(), batch)
                stepped()

    return train


def upload(path):
    storage, own, peak, done = Storage("s3://bench/upload"), bucket(), [0], threading.Event()

    def watch():
        while not done.wait(0.05):
            with suppress(psutil.Error):
                peak.extend(child.memory_info().rss for child in psutil.Process().children())

    threading.Thread(target=watch).start()
    times = in_turns(
        3,
        ours=lambda: seconds(lambda: storage("upload", path, "ours")),
        own=lambda: seconds(lambda: own.put_file(path, "bench/own")),
    )
    done.set()
    storage.close()
    show(f"Uploading {os.path.getsize(path) / 1e6:.0f} MB", times["ours"], times["own"], "s3fs's put_file")
    print(f"  the uploading process's peak memory: {max(peak) / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, seaweed(scratch) if shutil.which("weed") else s3_server() as port:
        os.environ.update(CREDENTIALS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}")
        apart(make_bucket)
        times = loops_in_turns(40, 50, turn=50, mirrored=loop("s3://bench/run"), local=loop(None))
        show("A mirrored step, with 17 MB saved every 100", times["mirrored"], times["local"], "unmirrored", "ms", 1e3)
        print(f"  in total: {sum(times['mirrored']) / sum(times['local']):.3f}")
        with open(path := f"{scratch}/weights", "wb") as file:
            file.writelines(os.urandom(1_000_000) for _ in range(sized(300, 1)))
        apart(upload, path)

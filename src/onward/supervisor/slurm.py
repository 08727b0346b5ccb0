"""The little that Slurm needs: the job's end, and putting it back in the queue."""

from __future__ import annotations

import os
import subprocess
import time


def job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def seconds_left() -> float | None:
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    return int(end) - time.time() if job() and end.isdecimal() and int(end) > time.time() else None


def is_first_task() -> bool:
    return os.environ.get("SLURM_PROCID", "0") == "0"


def requeue() -> str:
    """Returns why it failed, or nothing."""
    try:
        done = subprocess.run(["scontrol", "requeue", job() or ""], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    # Requeueing ends the job, and Slurm's SIGTERM can reach scontrol before it has exited.
    return done.stderr.strip() or f"scontrol exited with code {done.returncode}" if done.returncode > 0 else ""


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"

"""`onward run`."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from onward.utils import units

Nproc = Annotated[int, typer.Option(min=1, help="Ranks on this machine, started by torchrun.")]
HangTimeout = Annotated[
    str | None,
    typer.Option(metavar="SECONDS", help="Restart after so long without progress. By default it is learned."),
]
TimeLimit = Annotated[
    str | None, typer.Option(metavar="TIME", help="Save and stop before this: 3600, 90min or 23:50:00.")
]
Notify = Annotated[str | None, typer.Option(metavar="COMMAND", help="Gets each important event as JSON on stdin.")]


def _seconds(text: str | None, flag: str) -> float | None:
    if text is None:
        return None
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):  # as Slurm writes it
        text = f"{clock[1] or 0}d{clock[2]}h{clock[3]}m{clock[4]}s"
    return units.parse_duration(text + "s" if re.fullmatch(r"[\d.]+", text) else text, flag) or float("inf")


def run(
    command: Annotated[list[str], typer.Argument(help="After --, as in: onward run -- python train.py")],
    directory: Annotated[
        Path | None, typer.Option("--dir", help="The run's folder, in place of the one that the script names.")
    ] = None,
    max_restarts: Annotated[int, typer.Option(min=0, help="How many may follow one another without progress.")] = 5,
    hang_timeout: HangTimeout = None,
    time_limit: TimeLimit = None,
    memory_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Treat this, such as 16GB, as the most that a leak may reach.")
    ] = None,
    notify: Notify = None,
    requeue: Annotated[bool, typer.Option(help="Under Slurm, requeue after SIGUSR1 or the time limit.")] = True,
    standby: Annotated[bool, typer.Option(help="Keep torch imported in a spare process, to restart at once.")] = True,
    nproc: Nproc = 1,
    nnodes: Annotated[int, typer.Option(min=1, help="Machines, each with this same command.")] = 1,
    rdzv_endpoint: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where they meet.")] = None,
    node_rank: Annotated[
        int | None,
        typer.Option(min=0, help="This machine's number, if their names do not resolve. 0 is at the endpoint."),
    ] = None,
) -> None:
    """Supervise a script: restarts, hang detection, pre-emption, several ranks and machines."""
    from onward.supervisor.options import Options
    from onward.supervisor.supervise import supervise

    directory = directory or (Path(named) if (named := os.environ.get("ONWARD_DIR")) else None)
    limit = _seconds(time_limit, "--time-limit")
    options = Options(
        directory=directory and directory.expanduser().absolute(),
        max_restarts=max_restarts,
        hang_timeout=_seconds(hang_timeout, "--hang-timeout"),
        time_limit=None if limit == float("inf") else limit,
        memory_limit=None if memory_limit is None else units.parse_size(memory_limit, "--memory-limit"),
        notify=notify,
        requeue=requeue,
        standby=standby,
        nproc=nproc,
        nnodes=nnodes,
        rdzv_endpoint=rdzv_endpoint,
        node_rank=node_rank,
    )
    raise typer.Exit(supervise(command, options))

"""`onward run --fresh`: moving the old run in a mirror aside, so that it stays whole under a URL of its own."""

from __future__ import annotations

import re
import time
from contextlib import closing

from onward.errors import UsageError
from onward.mirror import index as indexes
from onward.mirror.index import Index, Version
from onward.mirror.storage import Storage
from onward.rundir import fresh
from onward.utils import urls
from onward.utils.log import say


def is_replaced(index: Index) -> bool:
    """Tells whether this process is to start afresh, and the index is from before that."""
    return fresh.token() not in ("", index.fresh)


def move_aside(url: str) -> None:
    """Copies the run and the script's further runs, and only then deletes them. After a kill it can be done again."""
    target = f"replaced-{time.strftime('%Y%m%d-%H%M%S')}"
    with closing(Storage(url)) as storage:
        moving: list[tuple[str, list[Version], Version, Index]] = []
        for place in [*(f"{name}/" for name in storage("names_in", "") if re.fullmatch(r"run-\d+", name)), ""]:
            with closing(Storage(inner := urls.join(url, place.rstrip("/")) if place else url)) as own:
                version, index = indexes.latest(own, urls.shown(inner))
                if index is None or not is_replaced(index):
                    continue
                if index.is_live:
                    raise UsageError(
                        f"{urls.shown(inner)} is in use by a trainer on {index.host}, so --fresh leaves it alone. Stop "
                        "that first. If its machine is gone, try again in three minutes."
                    )
                owners = indexes.owners(own, versions := indexes.versions(own), {version.owner, *index.known_owners})
                moving.append((place, [one for one in versions if one.owner in owners], version, index))
        for place, _, version, index in moving:
            storage("copy", [(place + name, f"{target}/{place}{name}") for name in sorted(index.objects())])
            storage.write(f"{target}/{place}{version._replace(number=0).name}", indexes.CLAIM)
            storage.write(f"{target}/{place}{version.name}", index.sealed())
        for place, versions, _, index in moving:
            storage("remove", [place + one.name for one in versions])
            storage("remove", [place + name for name in index.objects()])
    if moving:
        say(f"Starting afresh. The old run's mirror is now at {urls.shown(url)}/{target}.")

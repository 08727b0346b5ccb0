"""Refusing a filesystem on which a run could not save, such as a mounted bucket or one that is not mounted."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from onward.errors import UsageError

# Mountpoint answers EPERM or ENOSYS, and gcsfuse EMFILE for a folder above its --rename-dir-limit, which is 0.
_UNSUPPORTED = (errno.ENOSYS, errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EXDEV, errno.EMFILE,
                errno.EBADF, errno.ESPIPE)  # fmt: skip


_MOUNT_POINTS = (("mnt",), ("media",), ("Volumes",))


def check(folder: Path) -> None:
    """Tries what saving needs. A full or read-only disk is no reason to refuse, and is reported when it matters."""
    probe = folder / f".probe-{secrets.token_hex(8)}"
    renamed, doing = probe.with_name(f"{probe.name}-renamed"), ""
    try:
        probe.mkdir()
        (file := probe / str(os.getpid())).write_bytes(b"1")
        doing = "append to a file"
        with open(file, "a+b", buffering=0) as opened:
            opened.write(b"2")
        doing = "shorten a file"
        os.truncate(file, 1)
        doing = "rename a folder"
        os.rename(probe, renamed)
    except OSError as error:
        if doing and error.errno in _UNSUPPORTED:
            raise UsageError(
                f"{folder} is on a filesystem that cannot {doing} ({error.strerror}), as a mounted bucket often "
                "cannot, so nothing could be saved there. Keep the run on a local disk, and give the bucket as "
                f"mirror= or --mirror: by its own URL, or as file://{folder}."
            ) from None
    finally:
        for left in (probe, renamed):
            shutil.rmtree(left, ignore_errors=True)


def absent_mount(new: Path) -> str:
    """Returns why a folder that is yet to be made would not be on the disk that its path suggests, if so."""
    if not new.parent.is_dir():
        return f"{new.parent} does not exist"
    with suppress(OSError):
        entries = (line.split() for line in Path("/etc/fstab").read_text(errors="replace").splitlines())
        for point in (Path(entry[1]) for entry in entries if len(entry) > 2 and not entry[0].startswith("#")):
            if point in new.parents and not os.path.ismount(point):
                return f"{point} is not mounted"
    parent = new.parent.resolve()
    if parent.parts[1:2] in _MOUNT_POINTS and parent.stat().st_dev == os.stat("/").st_dev and not os.listdir(parent):
        return f"{parent} is empty, and nothing is mounted there"
    return ""

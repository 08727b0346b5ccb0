"""Comparing the models that a drilled script has saved."""

from __future__ import annotations

import hashlib
import re
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from onward.drill.comparison import Difference
from onward.outputs.scope import is_model
from onward.utils import units

_TENSOR = re.compile(r".*/data/\d+|.*\.npy")


def _digest(path: Path) -> str:
    """A pickle's bytes depend on which equal strings were one object, so only the tensors beside it count."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return str(
                sorted({(one.CRC, one.file_size) for one in archive.infolist() if _TENSOR.fullmatch(one.filename)})
            )
    with open(path, "rb") as file:
        is_pickle = path.suffix != ".safetensors" and file.read(1) == b"\x80"
        return "" if is_pickle else hashlib.file_digest(file, "sha256").hexdigest()


def digests_in(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.rglob("*")) if is_model(path.name) and path.is_file())
    return {re.sub("^_/", "/", str(path.relative_to(folder))): _digest(path) for path in files}


def difference(calm: Mapping[str, str], other: Mapping[str, str], step: int) -> Difference | None:
    """Goes by the contents, since a script may name its folders by the time."""
    lacking = Counter(calm.values()) - Counter(other.values())
    if not (names := [name for name, digest in calm.items() if digest in lacking and other.get(name) != digest]):
        return None
    cause = (
        "The script saves it by something that a resume does not restore, such as a best score that is not tracked, or "
        "writes it in a way that Onward does not see. For that, give its folder as --outputs."
    )
    return Difference(
        step, 0, "files", f"the script's own {units.some(names, 3)} is missing or holds other weights", cause
    )

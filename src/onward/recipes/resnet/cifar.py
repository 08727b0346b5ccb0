"""CIFAR-10 and CIFAR-100, in the binary or the Python layout."""

from __future__ import annotations

import os
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pooch
from filelock import FileLock
from numpy.typing import NDArray

import onward
from onward.recipes.common import note
from onward.recipes.formats import pickles, text

_IMAGE = 3 * 32 * 32
_LARGEST = 1 << 31
_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]


@dataclass(frozen=True)
class Kind:
    classes: int
    archive: str
    checksum: str
    folders: tuple[str, str]
    train: list[str]
    test: str
    names: tuple[str, str]
    """The binary layout's comes first, here as in `folders`."""


KINDS = {
    "cifar10": Kind(
        10, "cifar-10-binary.tar.gz", "md5:c32a1d4ab5d03f1284b67883e8d87530",
        ("cifar-10-batches-bin", "cifar-10-batches-py"), _BATCHES, "test_batch", ("batches.meta.txt", "batches.meta"),
    ),
    "cifar100": Kind(
        100, "cifar-100-binary.tar.gz", "md5:03b5dce01913d631647c71ecec9e9cb8",
        ("cifar-100-binary", "cifar-100-python"), ["train"], "test", ("fine_label_names.txt", "meta"),
    ),
}  # fmt: skip
Pixels = tuple[NDArray[np.uint8], NDArray[np.int64]]


def find(path: Path, wanted: str | None) -> tuple[str, Path] | None:
    """The kind and the folder of its files, in `path` or one level down."""
    for name, kind in KINDS.items():
        for folder in (path, *(path / one for one in kind.folders)) if wanted in (None, name) else ():
            if any((folder / (kind.train[0] + suffix)).is_file() for suffix in (".bin", "")):
                return name, folder
    return None


def download(name: str, cache: Path) -> Path:
    kind = KINDS[name]
    url = f"{os.environ.get('ONWARD_CIFAR_URL', 'https://www.cs.toronto.edu/~kriz').rstrip('/')}/{kind.archive}"
    folder, draft = cache / kind.folders[0], cache / f".{kind.folders[0]}.partial"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f".{name}.lock"):  # ranks start together
            if not folder.is_dir():
                note(f"Downloading {url} into {cache}.")
                pooch.get_logger().setLevel("WARNING")
                was_there = (cache / kind.archive).exists()
                archive = pooch.retrieve(url, kind.checksum, kind.archive, cache)
                draft.mkdir(exist_ok=True)
                with tarfile.open(archive) as tar:
                    for member in tar:
                        if member.isfile() and (source := tar.extractfile(member)):
                            with open(draft / Path(member.name).name, "wb") as file:
                                shutil.copyfileobj(source, file)
                draft.rename(folder)
                if not was_there:
                    os.unlink(archive)
    except (OSError, ValueError, tarfile.TarError) as error:
        raise onward.UsageError(
            f"{url} could not be fetched into {cache}: {error}\nFetch and unpack it by hand, and give its folder with "
            "--data."
        ) from None
    return folder


def _contents(path: Path) -> bytes:
    try:
        if path.stat().st_size > _LARGEST:
            raise ValueError("it is larger than 2 GB")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(error.strerror) from None


def _field(document: Any, *keys: str) -> Any:
    if not isinstance(document, dict) or not (found := [document[key] for key in keys if key in document]):
        raise ValueError(f"it has no {keys[-1]}")
    return found[0]


def _batch(path: Path, kind: Kind) -> Pixels:
    data = _contents(path)
    if path.suffix == ".bin":
        record = _IMAGE + (1 if kind.classes == 10 else 2)
        if not data or len(data) % record:
            raise ValueError(f"it ends in the middle of record {len(data) // record + 1:,}")
        records = np.frombuffer(data, np.uint8).reshape(-1, record)
        pixels, labels = records[:, -_IMAGE:], records[:, -_IMAGE - 1].astype(np.int64)
    else:
        document = pickles.plain_data(data)
        listed = _field(document, "fine_labels", "labels")
        if not isinstance(listed, list) or not all(type(label) is int and abs(label) < 2**31 for label in listed):
            raise ValueError("its labels are not a list of numbers")
        labels, raw = np.array(listed, np.int64), pickles.longest_bytes(_field(document, "data"))
        if len(raw) != len(labels) * _IMAGE:
            raise ValueError(f"its {len(labels):,} labels do not match its {len(raw):,} bytes of pixels")
        pixels = np.frombuffer(raw, np.uint8)
    if (bad := np.flatnonzero((labels < 0) | (labels >= kind.classes))).size:
        raise ValueError(f"record {bad[0] + 1:,} has the label {labels[bad[0]]}")
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


def read(name: str, folder: Path) -> tuple[list[str], Pixels, Pixels]:
    """Class names, training images and test images."""
    kind = KINDS[name]
    binary = (folder / f"{kind.train[0]}.bin").is_file()
    parts, names = [], [str(number) for number in range(kind.classes)]
    try:
        for stem in [*kind.train, kind.test]:
            parts.append(_batch(path := folder / (stem + ".bin" * binary), kind))
        if (path := folder / kind.names[not binary]).exists():
            if binary:
                names = [line.strip() for line in text.read_text(path, 1 << 20).split("\n") if line.strip()]
            else:
                listed = _field(pickles.plain_data(_contents(path)), "fine_label_names", "label_names")
                names = list(map(pickles.as_text, listed if isinstance(listed, list) else []))
        if len(names) != kind.classes:
            raise ValueError(f"it has {len(names)} names, not {kind.classes}")
    except ValueError as error:
        raise onward.UsageError(f"{path} is not a whole file of {name}: {error}. Fetch it again.") from None
    pixels, labels = zip(*parts[:-1], strict=True)
    return names, (np.concatenate(pixels), np.concatenate(labels)), parts[-1]

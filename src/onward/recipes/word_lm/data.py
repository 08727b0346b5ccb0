"""Words as ids: finding a corpus's splits, choosing its vocabulary, and the original's batching."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import xxhash

import onward
from onward.recipes.common import note
from onward.recipes.formats import text
from onward.recipes.text.tokens import Span, Tokens, Vocabulary, Windows
from onward.utils import units

END, UNKNOWN = "<eos>", "<unk>"
LONGEST_WORD = 100_000
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    "test": "test",
}


@dataclass(frozen=True)
class Split:
    name: str
    """Of its file, for messages."""
    span: Span
    unknown: int
    """Tokens that were replaced by <unk> here, not in the file."""
    checksum: str

    def describe(self) -> str:
        return f"{units.count(self.span.length, 'token')} (checksum {self.checksum})"

    def unknown_rate(self) -> str:
        return f"{self.unknown / max(1, self.span.length):.2%} unknown"

    def windows(self, batch_size: int, seq_length: int, *, rank: int = 0, ranks: int = 1) -> Windows:
        """The batch shrinks if the split cannot fill it. Ranks share its streams."""
        length = self.span.length
        if not (streams := min(batch_size, length // (seq_length + 1))):
            raise onward.UsageError(
                f"{self.name} is too short: it has {units.count(length, 'word')} to train on, and needs "
                f"{seq_length + 1:,}. Give more text, or lower --seq-length."
            )
        if streams < ranks:
            raise onward.UsageError(f"A batch has {streams} streams, too few for {ranks} ranks. Lower --nproc.")
        starts = [(2 * stream * length + streams) // (2 * streams) for stream in range(streams)]
        count = (length // streams - 1) // seq_length
        name = f"{self.describe()} in batches of {streams}×{seq_length}"
        return Windows(self.span, starts[rank::ranks], seq_length, count, name)


@dataclass(frozen=True)
class Corpus:
    vocabulary: Vocabulary
    splits: dict[str, Split]


def layout(path: Path) -> dict[str, Path]:
    """The files of a folder that are named for a split, if one is `train`."""
    found = defaultdict(list)
    for file in sorted(path.iterdir()) if path.is_dir() else ():
        words = re.split(r"[\W_]+", file.name.lower())
        splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
        # Mikolov's archive has the same text in characters beside it.
        if len(splits) == 1 and file.is_file() and not text.is_litter(file.name) and words[:2] != ["ptb", "char"]:
            found[splits.pop()].append(file)
    if "train" not in found:
        return {}
    for split, files in found.items():
        plain = [file for file in files if file.suffix.lower() in (".txt", ".tokens", ".raw", "")]
        found[split] = files = plain or files
        if len(files) > 1:
            names = units.some([file.name for file in files])
            raise onward.UsageError(f"{path} has several files for the {split} split: {names}. Keep one.")
    return {split: found[split][0] for split in ("train", "valid", "test") if split in found}


def words_in(file: Path, encoding: str | None) -> Iterator[list[str]]:
    """With <eos> after each line. Blank lines count only in WikiText, whose published figures include them."""
    keeps_blank, rest, mid_line = file.name.lower().startswith("wiki."), "", False
    for piece in itertools.chain(text.read_pieces(file, encoding), [None]):
        lines = (rest + ("\n" * bool(rest or mid_line) if piece is None else piece)).split("\n")
        words: list[str] = []
        for line in lines[:-1]:
            words += (own := line.split())
            if own or mid_line or keeps_blank:
                words.append(END)
            mid_line = False
        own = lines[-1].split()
        rest = own.pop() if lines[-1][-1:].strip() else ""
        words, mid_line = words + own, mid_line or bool(own)
        if len(longest := max([rest, *words], key=len)) > LONGEST_WORD:
            raise onward.UsageError(
                f"{file} has a word of over {LONGEST_WORD:,} characters, which begins {longest[:20]!r}. Put spaces "
                "between the words, or use `onward char-rnn`."
            )
        yield words


class _Reader:
    """Numbers words as they come. The vocabulary can be chosen only once all are counted."""

    def __init__(self, encoding: str | None) -> None:
        text.check_encoding(encoding)
        self._encoding = encoding
        self.ids: dict[str, int] = defaultdict(itertools.count(2).__next__, {END: 0, UNKNOWN: 1})
        self.tokens = Tokens()

    def read(self, path: Path) -> tuple[Span, str]:
        files = text.readable_files([path], self._encoding, note)
        if (size := sum(file.stat().st_size for file in files)) > (memory := psutil.virtual_memory().total):
            raise onward.UsageError(
                f"{path} is {units.size(size)}, and must fit into the {units.size(memory)} of memory. Give less."
            )
        start, digest = len(self.tokens), xxhash.xxh3_64()
        for file in files:
            for words in words_in(file, self._encoding):
                self.tokens.extend(np.fromiter(map(self.ids.__getitem__, words), np.int32, len(words)))
                digest.update(" ".join([*words, ""]).encode(errors="surrogatepass"))
        return Span(self.tokens, start, len(self.tokens) - start), digest.hexdigest()

    def commonest(self, span: Span, size: int | None, min_count: int) -> list[str]:
        """Commonest first, which the sampled softmax relies on."""
        counts = np.zeros(len(self.ids), np.int64)
        for block in span.blocks():
            counts += np.bincount(block, minlength=len(counts))
        order = np.argsort(-counts[2:], kind="stable") + 2
        words = list(self.ids)
        return [END, UNKNOWN, *(words[number] for number in order[counts[order] >= min_count].tolist())][:size]


def read(
    path: Path,
    encoding: str | None = None,
    *,
    val_frac: float = 0.0,
    test_frac: float = 0.0,
    known: Sequence[str] = (),
    vocab_size: int | None = None,
    min_count: int = 1,
) -> Corpus:
    """Splits that have no file are cut from the end of the training text. `known` fixes the vocabulary."""
    if val_frac + test_frac >= 1:
        raise onward.UsageError(
            f"--val-frac {val_frac} and --test-frac {test_frac} leave nothing to train on. Lower them."
        )
    reader = _Reader(encoding)
    files = layout(path) or {"train": path}
    found = {split: (str(file), *reader.read(file)) for split, file in files.items()}
    name, whole, checksum = found["train"]
    left = whole.length
    for split, share in (("test", test_frac), ("valid", val_frac)):
        if "valid" not in files and split not in files and (length := int(share * whole.length)):
            left -= length
            found[split] = name, Span(whole.tokens, left, length), checksum
    found["train"] = name, Span(whole.tokens, 0, left), checksum

    vocabulary = Vocabulary(known or reader.commonest(found["train"][1], vocab_size, min_count))
    ids, tokens, splits = vocabulary.ids(), Tokens(), {}
    renumber = np.fromiter((ids.get(word, -1) for word in reader.ids), np.int32, len(reader.ids))
    for split in filter(found.__contains__, ("train", "valid", "test")):
        (name, span, checksum), start, unknown = found[split], len(tokens), 0
        for block in span.blocks():
            missing = (renumbered := renumber[block]) < 0
            unknown += int(missing.sum())
            tokens.extend(np.where(missing, ids[UNKNOWN], renumbered))
        splits[split] = Split(name, Span(tokens, start, span.length), unknown, checksum)
    return Corpus(vocabulary, splits)

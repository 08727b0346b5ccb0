"""Characters as ids, from text or from torch-rnn's files, and torch-rnn's batching."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

import onward
from onward.recipes.char_rnn.options import Preprocess
from onward.recipes.common import note
from onward.recipes.formats import text, torch_rnn
from onward.recipes.text.tokens import Span, Tokens, Vocabulary, Windows
from onward.utils import units

_CODE_POINTS = 0x110000


@dataclass(frozen=True)
class Corpus:
    name: str
    vocabulary: Vocabulary
    as_bytes: bool
    splits: dict[str, Span]
    shares: dict[str, float] | None = None
    """Of the whole text, if it was split here."""

    def digest(self) -> str:
        return self.splits["train"].tokens.digest()

    def require(self, split: str, seq_length: int) -> None:
        """One window and its last target."""
        if self.splits[split].length > seq_length:
            return
        total, needed = sum(span.length for span in self.splits.values()), seq_length + 1
        problem = f"its {split} split has {units.count(self.splits[split].length, 'character')}, and needs {needed:,}"
        if self.shares and self.shares[split] > 0:
            least = math.ceil(
                needed
                / min(share for name, share in self.shares.items() if share > 0 and name in ("train", "val", split))
            )
            problem = (
                f"it has {units.count(total, 'character')}, and at least {least:,} are needed ({needed:,} for the "
                f"{split} split)"
            )
        state = "is too short" if total else "is empty"
        raise onward.UsageError(f"{self.name} {state}: {problem}. Give more text, or lower --seq-length.")

    def windows(self, split: str, batch_size: int, seq_length: int, *, rank: int = 0, ranks: int = 1) -> Windows:
        """The batch shrinks if the split cannot fill it. Ranks share its streams."""
        self.require(split, seq_length)
        span = self.splits[split]
        streams = min(batch_size, (span.length - 1) // seq_length)
        if streams < ranks:
            raise onward.UsageError(f"A batch has {streams} streams, too few for {ranks} ranks. Lower --nproc.")
        count = (span.length - 1) // (streams * seq_length)
        starts = [stream * count * seq_length for stream in range(streams)]
        name = f"{span.length:,} characters (checksum {self.digest()}) in batches of {streams}×{seq_length}"
        return Windows(span, starts[rank::ranks], seq_length, count, name)


def from_text(
    paths: Sequence[Path],
    encoding: str | None,
    val_frac: float,
    test_frac: float,
    known: Sequence[str] = (),
    *,
    unify_newlines: bool = True,
) -> Corpus:
    """Ids go by first appearance, after those of `known`."""
    if val_frac + test_frac >= 1:
        raise onward.UsageError(
            f"--val-frac {val_frac} and --test-frac {test_frac} leave nothing to train on. Lower them."
        )
    text.check_encoding(encoding)
    try:
        files = text.readable_files(paths, encoding, note)
    except text.NotText as error:
        raise onward.UsageError(
            f"{error} With the default settings, at least 510 characters of text are needed."
        ) from None
    name = ", ".join(map(str, paths[:3])) + (", …" if len(paths) > 3 else "")
    if (size := sum(file.stat().st_size for file in files)) > (memory := psutil.virtual_memory().total):
        raise onward.UsageError(
            f"{name} is {units.size(size)}, and must fit into the {units.size(memory)} of memory. Give less."
        )
    vocabulary, tokens = Vocabulary(known), Tokens()
    ids_of = np.full(_CODE_POINTS, -1, np.int32)
    for number, token in enumerate(known):
        if len(token) == 1:
            ids_of[ord(token)] = number
    for file in files:
        try:
            for piece in text.read_pieces(file, encoding, unify_newlines=unify_newlines):
                codes = np.frombuffer(piece.encode("utf-32-le", "surrogatepass"), np.uint32)
                if (ids := ids_of[codes]).min(initial=0) < 0:
                    new, first = np.unique(codes[ids < 0], return_index=True)
                    new = new[np.argsort(first)]
                    ids_of[new] = np.arange(len(vocabulary), len(vocabulary) + len(new))
                    vocabulary.tokens += map(chr, new.tolist())
                    ids = ids_of[codes]
                tokens.extend(ids)
        except text.NotText as error:
            raise onward.UsageError(
                f"{error} With the default settings, at least 510 characters of text are needed."
            ) from None
    val, test = int(val_frac * len(tokens)), int(test_frac * len(tokens))
    train = len(tokens) - val - test
    splits = {"train": Span(tokens, 0, train), "val": Span(tokens, train, val), "test": Span(tokens, train + val, test)}
    shares = {"train": 1 - val_frac - test_frac, "val": val_frac, "test": test_frac}
    return Corpus(name, vocabulary, encoding == text.BYTES, splits, shares)


def from_h5(h5: Path, json: Path | None, known: Sequence[str] = ()) -> Corpus:
    """Ids are matched to those of `known` by character."""
    json = json or h5.with_suffix(".json")
    for path in (h5, json):
        if not path.is_file():
            raise onward.UsageError(
                f"{path} does not exist. Give a text file, as in `onward char-rnn train book.txt`, or run preprocess "
                "first."
            )
    own, as_bytes = torch_rnn.read_vocabulary(json)
    vocabulary = Vocabulary(list(dict.fromkeys([*known, *own])))
    ids = vocabulary.ids()
    renumber = np.array([ids[token] for token in own])
    tokens, splits = Tokens(), {}
    for split in torch_rnn.SPLITS:
        start = len(tokens)
        for block in torch_rnn.read_ids(h5, split, len(own)):
            tokens.extend(renumber[block])
        splits[split] = Span(tokens, start, len(tokens) - start)
    return Corpus(str(h5), vocabulary, as_bytes, splits)


def preprocess(options: Preprocess) -> None:
    known = torch_rnn.read_vocabulary(options.vocabulary)[0] if options.vocabulary else []
    paths = options.text or [options.input_txt]
    outputs = [options.output_h5.resolve(), options.output_json.resolve()]
    if outputs[0] == outputs[1] or any(path.resolve() in outputs for path in paths):
        raise onward.UsageError("--output-h5 and --output-json must be two files, and not the text itself.")
    corpus = from_text(
        paths, options.encoding, options.val_frac, options.test_frac, known, unify_newlines=options.unify_newlines
    )
    if not corpus.splits["train"].length:
        raise onward.UsageError(
            f"{corpus.name} is empty. With the default settings, at least 510 characters of text are needed."
        )
    splits = {name: (span.length, span.blocks()) for name, span in corpus.splits.items()}
    torch_rnn.write(options.output_h5, options.output_json, splits, corpus.vocabulary.tokens, corpus.as_bytes)
    if "\r" in corpus.vocabulary.tokens[len(known) :] and not corpus.as_bytes:
        note(
            "The text has CR line ends, which count as characters, as in torch-rnn. --unify-newlines reads them as LF."
        )
    if not options.quiet:
        print(f"Vocabulary: {units.count(len(corpus.vocabulary), 'character')}")
        print("Characters: " + ", ".join(f"{name} {span.length:,}" for name, span in corpus.splits.items()))

"""Beam search through the original's graph: the CTC rules ∘ determinised (lexicon ∘ language model)."""

from __future__ import annotations

import itertools
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import kaldi_decoder
import kaldifst
import kaldilm
import numpy as np
from numpy.typing import NDArray

import onward
from onward.recipes.asr.language import SILENCE, SPACE, Language
from onward.recipes.common import note
from onward.recipes.formats.speech import arpa
from onward.utils import units

_MOST_UNITS_FOR_EXACT_RULES = 500
Spellings = dict[str, list[list[int]]]


class _Builder:
    def __init__(self, states: int) -> None:
        self.fst = kaldifst.StdVectorFst()
        for _ in range(states):
            self.fst.add_state()
        self.fst.start = 0

    def arc(self, source: int, target: int, read: int, written: int, cost: float = 0.0) -> None:
        self.fst.add_arc(source, kaldifst.StdArc(read, written, cost, target))

    def finished(self, finals: Sequence[int], sort_by: str) -> Any:
        for state in finals:
            self.fst.set_final(state, 0.0)
        kaldifst.arcsort(self.fst, sort_by)
        return self.fst


def _ctc_rules(count: int, markers: int) -> Any:
    """Reads a unit's number plus one, since 0 reads nothing. It also makes the lexicon's markers from nothing."""
    rules, exact = _Builder(count), count <= _MOST_UNITS_FOR_EXACT_RULES
    for last in range(count):
        for unit in range(count) if exact or not last else [last]:
            rules.arc(last, unit, unit + 1, 0 if unit == last else unit)
        if last and not exact:  # far fewer arcs, at the price that a repeat needs no blank
            rules.arc(last, 0, 0, 0)
        for marker in range(count, count + markers):
            rules.arc(last, last, 0, marker)
    return rules.finished(range(count), "olabel")


def _lexicon(language: Language, spellings: Spellings) -> tuple[Any, int]:
    """With how many markers it uses. One passes back-offs on, and the others tell homophones and prefixes apart."""
    start, between, before_word = range(3)
    lexicon, alike, first_marker = _Builder(3), Counter[tuple[int, ...]](), len(language.units)
    for state in (start, between):
        lexicon.arc(state, state, first_marker, len(spellings) + 1)
        for unit in (0, language.ids[SILENCE]) if language.phones else [0 if state == start else language.ids[SPACE]]:
            lexicon.arc(state, before_word, unit, 0, math.log(2) * language.phones)
    for word, ways in enumerate(spellings.values(), 1):
        for way in ways:
            alike[tuple(way)] += 1
            states = [before_word, *(lexicon.fst.add_state() for _ in way), between]
            for place, unit in enumerate([*way, first_marker + alike[tuple(way)]]):
                lexicon.arc(states[place], states[place + 1], unit, 0 if place else word)
    return lexicon.finished([before_word] if language.phones else [start, between], "olabel"), max(alike.values()) + 1


@contextmanager
def _quietly() -> Iterator[None]:
    kept, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(nowhere)


def _grammar(path: Path, names: dict[str, int], encoding: str | None) -> Any:
    """Kaldi's compiler aborts on what it dislikes, so it gets a clean copy, with numbers for words."""
    symbols = {word: str(number) for word, number in names.items()} | {"<s>": "<s>", "</s>": "</s>"}
    with tempfile.TemporaryDirectory() as folder:
        clean, table, compiled = (os.path.join(folder, name) for name in ("arpa", "words", "fst"))
        counts, known = Counter[int](), set[str]()
        with open(clean, "w") as file:
            file.write(" " * 1000)  # room for the counts
            for words, probability, backoff in arpa.ngrams(path, encoding):
                spelt = [symbols.get(word) or symbols.get(word.lower()) or "" for word in words]
                if (
                    all(spelt)
                    and "<s>" not in spelt[1:]
                    and "</s>" not in spelt[:-1]
                    and (len(words) == 1 or counts[len(words) - 1])
                ):
                    if not counts[len(words)]:
                        file.write(f"\n\\{len(words)}-grams:\n")
                    counts[len(words)] += 1
                    known.update(spelt if len(words) == 1 else ())
                    file.write(f"{probability}\t{' '.join(spelt)}" + f"\t{backoff}" * bool(backoff) + "\n")
            file.write("\n\\end\\\n")
            file.seek(0)
            file.write("\\data\\\n" + "".join(f"ngram {order}={count}\n" for order, count in counts.items() if count))
        if not known >= {"<s>", "</s>"}:
            raise onward.UsageError(f"{path} lacks <s> or </s> among its 1-grams. Add them.")
        listed = ["<eps>", *range(1, len(names) + 1), "#0", "<s>", "</s>"]
        Path(table).write_text("".join(f"{symbol} {number}\n" for number, symbol in enumerate(listed)))
        with _quietly():
            kaldilm.arpa2fst(clean, compiled, disambig_symbol="#0", read_symbol_table=table)
        return kaldifst.StdVectorFst.read(compiled)


def _any_words(count: int) -> Any:
    grammar = _Builder(1)
    for word in range(1, count + 1):
        grammar.arc(0, 0, word, word, math.log(count))
    return grammar.finished([0], "ilabel")


class Search:
    def __init__(self, language: Language, lexicon: Path | None, lm: Path | None, encoding: str | None) -> None:
        entries = language.read_lexicon(lexicon, encoding) if lexicon else language.lexicon
        in_lm: dict[str, str] = {}
        for (word,), _, _ in itertools.takewhile(lambda one: len(one[0]) == 1, arpa.ngrams(lm, encoding) if lm else ()):
            if len(own := language.words(word)) == 1 and (own[0] not in in_lm or own[0] == word):
                in_lm[own[0]] = word
        candidates = (
            in_lm if lm and not lexicon and not language.phones else [w for w in entries if not lm or w in in_lm]
        )
        spellings: Spellings = {}
        for word in sorted(word for word in candidates if word[0] not in "<!["):
            for way in entries[word] if language.phones else [list(word)]:
                with suppress(KeyError):  # a unit that the model cannot write
                    spelt = [language.ids[unit] for unit in way]
                    spellings.setdefault(word, []).append(spelt)
        if not spellings:
            named = " and ".join(str(path) for path in (lexicon, lm) if path)
            raise onward.UsageError(f"No word of {named} can be written with the model's units. Give others.")
        note(f"Building a search graph of {units.count(len(spellings), 'word')}.")
        self._words = ["", *spellings]
        spelling, markers = _lexicon(language, spellings)
        try:
            names = {in_lm.get(word, word): number for number, word in enumerate(spellings, 1)}
            grammar = _grammar(lm, names, encoding) if lm else _any_words(len(spellings))
        except OSError as error:
            raise onward.UsageError(f"{lm} cannot be compiled in {tempfile.gettempdir()}: {error.strerror}.") from None
        words = kaldifst.compose(spelling, grammar)
        kaldifst.determinize_star(words)
        kaldifst.minimize_encoded(words)
        kaldifst.arcsort(words, "ilabel")
        self._graph = kaldifst.compose(_ctc_rules(len(language.units), markers), words, match_side="right")

    def best(self, log_probabilities: NDArray[np.float32], lm_weight: float, beam: float, most: int) -> list[str]:
        decoder = kaldi_decoder.FasterDecoder(
            self._graph, kaldi_decoder.FasterDecoderOptions(beam / lm_weight, most, 30)
        )
        scores = np.ascontiguousarray(log_probabilities / lm_weight, np.float32)
        decoder.decode(kaldi_decoder.DecodableCtc(scores))
        found, path = decoder.get_best_path()
        return [self._words[word] for word in kaldifst.get_linear_symbol_sequence(path)[2]] if found else []

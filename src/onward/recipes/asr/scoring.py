"""Error rates, and the listings that show where the errors are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import kaldialign

_GAP = " "  # no word has one


@dataclass
class Score:
    aligned: dict[str, list[tuple[str, str]]] = field(default_factory=dict)

    def add(self, name: str, said: list[str], heard: list[str]) -> None:
        self.aligned[name] = kaldialign.align(said, heard, _GAP)

    def _mistakes(self) -> dict[str, Counter[str]]:
        kinds = {kind: Counter[str]() for kind in ("insertions", "deletions", "substitutions")}
        for said, heard in (pair for pairs in self.aligned.values() for pair in pairs if pair[0] != pair[1]):
            kind = "insertions" if said == _GAP else "deletions" if heard == _GAP else "substitutions"
            kinds[kind][f"{said} -> {heard}" if kind == "substitutions" else (said + heard).strip()] += 1
        return kinds

    def figures(self) -> dict[str, float]:
        counts = {kind: mistakes.total() for kind, mistakes in self._mistakes().items()}
        words, errors = sum(said != _GAP for pairs in self.aligned.values() for said, _ in pairs), sum(counts.values())
        return {"wer": 100 * errors / max(1, words), "errors": errors, "words": words, **counts}

    def summary(self, noun: str = "word") -> str:
        form = "{wer:.2f}% ({errors:,} / {words:,}: "
        form += "{insertions:,} inserted, {deletions:,} deleted, {substitutions:,} substituted)"
        return f"{noun[0].upper()}ER = {form.format(**self.figures())}"

    def recognised(self) -> Iterator[str]:
        for name, pairs in sorted(self.aligned.items()):
            for label, side in (("ref", 0), ("hyp", 1)):
                yield f"{name}:\t{label}={' '.join(pair[side] for pair in pairs if pair[side] != _GAP)}"

    def listing(self) -> Iterator[str]:
        yield "Utterances with errors, as (said -> recognised), with * for nothing:"
        for name, pairs in sorted(self.aligned.items()):
            if any(said != heard for said, heard in pairs):
                shown = (a if a == b else f"({a.strip() or '*'} -> {b.strip() or '*'})" for a, b in pairs)
                yield f"{name}:\t{' '.join(shown)}"
        for kind, mistakes in self._mistakes().items():
            yield f"\n{kind.capitalize()}:"
            yield from (f"{count:7,}  {mistake}" for mistake, count in mistakes.most_common())

"""ARPA language models."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from onward import UsageError
from onward.recipes.formats import text

HIGHEST_ORDER = 10


def ngrams(path: Path, encoding: str | None = None) -> Iterator[tuple[list[str], float, float]]:
    """(words, log10 probability, log10 back-off), shortest first."""
    lines = text.numbered_lines(path, encoding)
    if not any(line.strip().lower() == "\\data\\" for _, line in lines):
        raise UsageError(f"{path} has no \\data\\ line, so it is no ARPA file. Give the text form of the model.")
    order = 0
    for place, line in lines:
        fields = line.split()
        if fields[0].lower() == "\\end\\":
            return
        if heading := re.fullmatch(r"\\(\d{1,9})-grams:", fields[0].lower()):
            order += 1
            if int(heading[1]) != order or order > HIGHEST_ORDER:
                raise UsageError(
                    f"{place} is out of order. The sections run from 1-grams up to at most {HIGHEST_ORDER}."
                )
        elif order:
            try:
                probability, backoff = (max(float(one), -99.0) for one in [fields[0], *fields[order + 1 :], "0"][:2])
                if not order < len(fields) <= order + 2 or not probability + backoff < 99:
                    raise ValueError
            except ValueError:
                raise UsageError(
                    f"{place} is not a {order}-gram. Write a log-probability, the words, and perhaps a back-off."
                ) from None
            yield fields[1 : order + 1], probability, backoff
    raise UsageError(f"{path} ends before its \\end\\ line. Fetch it again.")

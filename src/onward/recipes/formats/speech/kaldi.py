"""Kaldi's data folders and lexicons, and LibriSpeech's transcripts, which have the form of Kaldi's `text`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from onward import UsageError
from onward.recipes.formats import text
from onward.recipes.formats.speech.utterance import Utterance, located, seconds

LONGEST_PRONUNCIATION = 200


def _keyed(path: Path, encoding: str | None) -> dict[str, tuple[str, str]]:
    """The place and the rest of each line, by its first field."""
    entries: dict[str, tuple[str, str]] = {}
    for place, line in text.numbered_lines(path, encoding):
        key, *rest = line.strip().split(None, 1)
        if key in entries:
            raise UsageError(f"{place} repeats the id {key} of {entries[key][0]}. Keep one.")
        entries[key] = place, "".join(rest)
    return entries


def read_folder(folder: Path, encoding: str | None = None) -> list[Utterance]:
    recordings, words = _keyed(folder / "wav.scp", encoding), _keyed(folder / "text", encoding)
    spans: dict[str, tuple[str, float, float | None]] = {}
    segmented = (folder / "segments").exists()
    for key, (place, rest) in _keyed(folder / "segments", encoding).items() if segmented else ():
        if len(fields := rest.split()) < 3:
            raise UsageError(f"{place} needs an utterance, a recording, a start and an end.")
        end = seconds(fields[2], place)
        spans[key] = fields[0], seconds(fields[1], place), None if end == -1 else end
    utterances = []
    for key in {**words, **(spans if segmented else recordings)}:
        recording, start, stop = spans.get(key, ("" if segmented else key, 0.0, None))
        audio, said = recordings.get(recording, ("", ""))[1], words.get(key, ("", ""))[1]
        utterances.append(Utterance(key, said, audio.removesuffix("|"), start, stop, is_command=audio.endswith("|")))
    return located(utterances, folder)


def read_librispeech(transcripts: Sequence[Path], encoding: str | None = None) -> list[Utterance]:
    utterances = []
    for transcript in transcripts:
        # FLAC comes last, and so wins.
        beside = sorted(transcript.absolute().parent.iterdir(), key=lambda file: file.suffix.lower() == ".flac")
        audio = {file.stem: str(file) for file in beside if file.suffix.lower() not in (".txt", ".json", ".lab")}
        utterances += [
            Utterance(key, said, audio.get(key, "")) for key, (_, said) in _keyed(transcript, encoding).items()
        ]
    return utterances


def read_lexicon(path: Path, encoding: str | None = None) -> Iterator[tuple[str, list[str]]]:
    """Words with their phones. CMUdict's comments and `word(2)`, and the weights of `lexiconp.txt`, are dropped."""
    for place, line in text.numbered_lines(path, encoding):
        if line.startswith((";;;", "# ")):
            continue
        word, *phones = re.split(r"\s#(?:\s|$)", line.strip())[0].split()
        while phones and re.fullmatch(r"\d*\.\d+|1", phones[0]):
            del phones[0]
        if not 0 < len(phones) <= LONGEST_PRONUNCIATION:
            raise UsageError(
                f"{place} has {len(phones)} phones for {word[:40]!r}. Write a word and 1 to {LONGEST_PRONUNCIATION} "
                "phones, with spaces between."
            )
        yield re.sub(r"(?<=.)\(\d+\)$", "", word), phones

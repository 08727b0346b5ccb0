"""Using a trained model: `onward char-rnn sample` and `eval`."""

from __future__ import annotations

import itertools
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import onward
from onward.recipes.char_rnn import data, legacy
from onward.recipes.char_rnn.model import CharRNN, Shape
from onward.recipes.char_rnn.options import DEFAULT_RUN, Evaluate, Sample
from onward.recipes.common import load_model_state, note, pick_device, reporting
from onward.recipes.flags import picked
from onward.recipes.formats import text
from onward.recipes.text import sampling
from onward.recipes.text.tokens import Span, Tokens, Vocabulary, Windows
from onward.utils import units

RECIPE = "char-rnn"


def load(path: Path, which: str | None) -> Any:
    """torch-rnn's `cv/checkpoint_4000.t7` means step 4000 of the run `cv/checkpoint`."""
    if not os.path.exists(path) and (match := re.fullmatch(r"(.+)_(\d+)\.t7", str(path))) and os.path.isdir(match[1]):
        path, which = Path(match[1]), match[2]
    if path.is_file():
        return legacy.load(path)
    return load_model_state(path, which, RECIPE)


def _restore(options: Sample | Evaluate) -> tuple[Any, CharRNN, Vocabulary]:
    state = load(options.run or options.checkpoint or DEFAULT_RUN, options.which)
    vocabulary = Vocabulary.stored_in(state)
    model = CharRNN(len(vocabulary), picked(Shape, state.config))
    model.load_state_dict(state["model"])
    return state, model.to(pick_device(options.gpu)).eval(), vocabulary


@torch.no_grad()
def mean_loss(model: CharRNN, windows: Windows, most: int = 0) -> float:
    """From a zero state, which is carried through the batches."""
    device, was_training = model.output.weight.device, model.training
    count, total, hidden = min(len(windows), most or len(windows)), 0.0, None
    model.eval()
    for number in reporting(range(count), "Evaluating"):
        inputs, targets = (ids.to(device) for ids in windows[number])
        scores, hidden = model(inputs, hidden)
        total += F.cross_entropy(scores.flatten(0, 1), targets.flatten()).item()
    model.train(was_training)
    return total / count


def sample(options: Sample) -> None:
    state, model, vocabulary = _restore(options)
    as_bytes, ids = state.config["as_bytes"], vocabulary.ids()
    start = os.fsencode(options.start_text).decode("latin-1") if as_bytes else options.start_text
    if unknown := [character for character in dict.fromkeys(start) if character not in ids]:
        note(
            f"The model has never seen {units.some(list(map(repr, unknown)))}. They are printed, but it does not read "
            "them."
        )
    if options.verbose:
        note(f"Sampling from step {state.step:,} on {model.output.weight.device}, primed with {start!r}.")
    generator = sampling.generator_for(options.seed)
    temperature = options.temperature if options.sample else 0.0
    prompt = [ids[character] for character in start if character in ids]
    opening = [] if prompt else [sampling.choose(torch.zeros(len(vocabulary)).numpy(), temperature, generator)]
    drawn = itertools.chain(opening, sampling.continuation(model, prompt or opening, temperature, generator))
    count = None if options.length < 0 else max(0, options.length - len(start))
    for piece in itertools.chain([start], (vocabulary.tokens[one] for one in itertools.islice(drawn, count)), ["\n"]):
        sys.stdout.buffer.write(piece.encode("latin-1" if as_bytes else "utf-8", "replace"))
        if "\n" in piece or sys.stdout.isatty():
            sys.stdout.buffer.flush()


def evaluate(options: Evaluate) -> None:
    state, model, vocabulary = _restore(options)
    config, split = state.config, "train" if options.text else options.split
    encoding = text.BYTES if config["as_bytes"] else options.encoding
    if options.text:
        corpus = data.from_text(options.text, encoding, 0, 0, vocabulary.tokens)
    elif options.input_h5 or "input_h5" in config:
        json = options.input_json or (None if options.input_h5 else config["input_json"])
        if not options.input_h5 and not os.path.isfile(config["input_h5"]):
            raise onward.UsageError(
                f"The model's data, {config['input_h5']}, is not there. Name it with --input-h5, or give text files."
            )
        corpus = data.from_h5(options.input_h5 or Path(config["input_h5"]), json and Path(json), vocabulary.tokens)
    else:
        paths, fractions = list(map(Path, config["text"])), (config["val_frac"], config["test_frac"])
        corpus = data.from_text(paths, encoding or config["encoding"], *fractions, vocabulary.tokens)
    if not options.text and config["checksum"] not in (None, corpus.digest()):
        note(f"{corpus.name} is not the same as when the model was trained.")
    if len(corpus.vocabulary) > len(vocabulary):
        _drop_unknown(corpus, split, len(vocabulary))
    loss = mean_loss(model, corpus.windows(split, config["batch_size"], config["seq_length"]))
    note(f"The model is that of step {state.step:,}.")
    print(f"{'text' if options.text else split} loss = {loss:.6f}")


def _drop_unknown(corpus: data.Corpus, split: str, known: int) -> None:
    kept = Tokens()
    for block in corpus.splits[split].blocks():
        kept.extend(block[block < known])
    new = units.some(list(map(repr, corpus.vocabulary.tokens[known:])))
    note(
        f"Left out {units.count(corpus.splits[split].length - len(kept), 'character')} that the model has never seen: "
        f"{new}."
    )
    corpus.splits[split] = Span.all_of(kept)

"""Using a trained model: `onward word-lm eval`, `sample` and `score`."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

import onward
from onward.recipes.common import load_model_state, note, pick_device, reporting
from onward.recipes.flags import picked
from onward.recipes.formats import text
from onward.recipes.text import sampling
from onward.recipes.text.tokens import Span, Vocabulary
from onward.recipes.word_lm import data
from onward.recipes.word_lm.data import END, UNKNOWN
from onward.recipes.word_lm.model import WordLM
from onward.recipes.word_lm.options import Evaluate, Sample, Score, Settings
from onward.utils import units

RECIPE = "word-lm"
_TOKENS_AT_ONCE = 2048
_LINES_AT_ONCE = 1024


def perplexity_of(mean_loss: float) -> float:
    return math.exp(min(mean_loss, 700.0))


@torch.no_grad()
def perplexity(model: WordLM, span: Span, most: int = 0) -> float:
    """As one stream from a zero state. The first token is not predicted."""
    count, total, hidden, was_training = min(span.length - 1, most or span.length), 0.0, None, model.training
    model.eval()
    for start in reporting(range(0, count, _TOKENS_AT_ONCE), "Evaluating"):
        ids = torch.from_numpy(span.tokens.read(span.start + start, min(_TOKENS_AT_ONCE, count - start) + 1))
        ids = ids.to(model.output.bias.device)
        states, hidden = model.states(ids[:-1, None], hidden)
        total += model.losses(states[:, 0], ids[1:]).cpu().double().sum().item()
    model.train(was_training)
    return perplexity_of(total / count)


def _restore(options: Evaluate | Sample | Score) -> tuple[Any, WordLM, Vocabulary]:
    state = load_model_state(options.run, options.which, RECIPE)
    vocabulary = Vocabulary.stored_in(state)
    model = WordLM(len(vocabulary), picked(Settings, state.config))
    model.load_state_dict(state["average" if state["state"]["averaged"] else "model"])
    return state, model.to(pick_device(options.gpu)).eval(), vocabulary


def evaluate(options: Evaluate) -> None:
    state, model, vocabulary = _restore(options)
    config, split = state.config, "valid" if options.split == "val" else options.split
    path = options.data or Path(config["data"])
    if not options.data and not path.exists():
        raise onward.UsageError(f"The model's data, {path}, is not there. Name it after the run's folder.")
    whole = options.data is not None and not split and not data.layout(path)
    shares = {} if whole else {name: config[name] for name in ("val_frac", "test_frac")}
    encoding = options.encoding or (None if options.data else config["encoding"])
    splits = data.read(path, encoding, known=vocabulary.tokens, **shares).splits
    held_out: list[str] = [name for name in ("valid", "test") if name in splits]
    results = {}
    for name in [split] if split else held_out or ["train"]:
        if name not in splits or splits[name].span.length < 2:
            raise onward.UsageError(f"{path} has no {'' if whole else f'{name} '}text to evaluate on. Give some words.")
        if not options.data and config["splits"].get(name) != splits[name].describe():
            note(f"{splits[name].name} is not the same as when the model was trained.")
        span, label = splits[name].span, "text" if whole else name
        results[label] = {"perplexity": perplexity(model, span), "tokens": span.length, "unknown": splits[name].unknown}
        if not options.json:
            print(f"{label} perplexity = {results[label]['perplexity']:.3f}", flush=True)
        note(f"  over {units.count(span.length, 'token')}, {splits[name].unknown_rate()}, at step {state.step:,}")
    if options.json:
        print(json.dumps(results))


def sample(options: Sample) -> None:
    _, model, vocabulary = _restore(options)
    ids, start = vocabulary.ids(), options.start_text.replace("\n", f" {END} ").split()
    if unknown := [word for word in dict.fromkeys(start) if word not in ids]:
        note(f"The model does not know {units.some(list(map(repr, unknown)))}, and reads {UNKNOWN} there.")
    prompt = [ids.get(word, ids[UNKNOWN]) for word in [END, *start]]
    drawn = sampling.continuation(model, prompt, options.temperature, sampling.generator_for(options.seed))
    space = ""
    for word in itertools.chain(start, (vocabulary.tokens[one] for one in itertools.islice(drawn, options.length))):
        print("\n" if word == END else space + units.printable(word), end="", flush=word == END)
        space = "" if word == END else " "
    print(end="\n" * len(space))


def _groups(lines: list[torch.Tensor]) -> Iterator[list[int]]:
    """Lines of like length, so that little is padding."""
    group: list[int] = []
    for number in sorted(range(len(lines)), key=lambda number: len(lines[number])):
        if group and (len(group) + 1) * len(lines[number]) > _TOKENS_AT_ONCE:
            yield group
            group = []
        group.append(number)
    yield group


@torch.no_grad()
def log_probabilities(model: WordLM, lines: list[torch.Tensor]) -> list[float]:
    """Each line by itself, from a zero state. Its first id is given, not predicted."""
    totals = torch.zeros(len(lines), dtype=torch.float64)
    for group in _groups(lines):
        ids = pad_sequence([lines[number] for number in group], padding_value=-1).to(model.output.bias.device)
        hidden = None
        for start in range(0, len(ids) - 1, _TOKENS_AT_ONCE):
            window = ids[start : start + _TOKENS_AT_ONCE + 1]
            states, hidden = model.states(window[:-1].clamp(min=0), hidden)
            real = window[1:] >= 0
            losses = torch.zeros_like(states[..., 0]).masked_scatter(real, model.losses(states[real], window[1:][real]))
            totals[group] -= losses.cpu().double().sum(0)
    return totals.tolist()


def score(options: Score) -> None:
    _, model, vocabulary = _restore(options)
    ids = vocabulary.ids()
    with text.file_or_input(options.text) as path:
        source = text.read_lines(path, options.encoding)
        while lines := [line.split() for line in itertools.islice(source, _LINES_AT_ONCE)]:
            encoded = [torch.tensor([ids.get(word, ids[UNKNOWN]) for word in [END, *line, END]]) for line in lines]
            for line, total in zip(lines, log_probabilities(model, encoded), strict=True):
                tokens, unknown = len(line) + 1, sum(word not in ids for word in line)
                row = {"log_probability": total, "perplexity": perplexity_of(-total / tokens)}
                if options.json:
                    print(json.dumps({**row, "tokens": tokens, "unknown": unknown, "text": " ".join(line)}))
                else:
                    print(f"{total:.4f}\t{row['perplexity']:.3f}\t{tokens}\t{unknown}")

"""The flags of `onward word-lm`, under the original's names, and its presets. Importing this needs no torch."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from onward.recipes.flags import Amount, Count, Encoding, Fraction, Gpu, Json, Precision, RunFolder, Training, Which


def _rate(description: str) -> Any:
    return Option(min=0, max=0.999, help=description)


@dataclass(frozen=True)
class Settings:
    """What a preset decides. The defaults are `small`."""

    batch_size: int = 20
    seq_length: int = 20
    layers: int = 2
    rnn_size: int = 200
    dropout: float = 0.0
    init_weight: float = 0.1
    lr: float = 1.0
    decay: float = 2.0
    max_epoch: int = 4
    max_max_epoch: int = 13
    max_grad_norm: float = 5.0
    optimizer: str = "sgd"
    weight_decay: float = 0.0
    tied: bool = False
    variational: bool = False
    weight_dropout: float = 0.0
    word_dropout: float = 0.0
    average_from: int = 0
    sampled_softmax: int = 0

    def rate(self, epoch: int) -> float:
        """`epoch` counts from 1. The original divides after epoch `max_epoch + 1`, not after `max_epoch`."""
        return self.lr * (1 / self.decay) ** max(0, epoch - self.max_epoch - 1)


PRESETS = {
    "small": Settings(),
    "medium": Settings(
        seq_length=35, rnn_size=650, dropout=0.5, init_weight=0.05, decay=1.2, max_epoch=6, max_max_epoch=39
    ),
    "large": Settings(
        seq_length=35, rnn_size=1500, dropout=0.65, init_weight=0.04, decay=1.15, max_epoch=14, max_max_epoch=55,
        max_grad_norm=10.0,
    ),
    "tuned": Settings(
        batch_size=32, seq_length=30, layers=1, rnn_size=400, dropout=0.3, init_weight=0.05, lr=0.004, decay=1.0,
        max_max_epoch=8, max_grad_norm=10.0, optimizer="adamw", weight_decay=0.1, tied=True, variational=True,
        weight_dropout=0.2, word_dropout=0.05, average_from=6, sampled_softmax=2000,
    ),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Train(Training):
    """Train on text. The same command resumes. A flag with no default takes the preset's value."""

    data: Annotated[Path, Argument(help="A folder in the PTB or WikiText layout, or text to split.")]
    preset: Literal["small", "medium", "large", "tuned"] = "small"
    encoding: Encoding = None
    val_frac: Fraction = 0.05
    test_frac: Fraction = 0.05
    vocab_size: Annotated[int | None, Option(min=3, help="Keep the commonest words, <unk> and <eos> counted.")] = None
    min_count: Annotated[int, Option(min=1, help="Rarer words become <unk>.")] = 1
    batch_size: Count = None
    seq_length: Count = None
    layers: Count = None
    rnn_size: Count = None
    dropout: Annotated[float | None, _rate("Before, between and after the layers.")] = None
    init_weight: Amount = None
    lr: Amount = None
    decay: Annotated[float | None, Option(min=1, help="What the learning rate is divided by.")] = None
    max_epoch: Annotated[int | None, Option(min=0, help="One more epoch than this runs at the full rate.")] = None
    max_max_epoch: Annotated[int | None, Option(min=1, help="Epochs in all.")] = None
    max_grad_norm: Annotated[float | None, Option(min=0, help="0 for no clipping.")] = None
    optimizer: Literal["sgd", "adamw"] | None = None
    weight_decay: Amount = None
    tied: Annotated[bool | None, Option(help="The output layer's matrix is the embedding.")] = None
    variational: Annotated[bool | None, Option(help="One dropout mask for a stream's whole window.")] = None
    weight_dropout: Annotated[float | None, _rate("On the recurrent weights.")] = None
    word_dropout: Annotated[float | None, _rate("On whole rows of the embedding.")] = None
    average_from: Annotated[int | None, Option(min=0, help="Average the weights from this epoch on. 0: never.")] = None
    sampled_softmax: Annotated[
        int | None, Option(min=0, help="Train against about this many words, or 0 for all. Evaluation uses all.")
    ] = None
    val_words: Annotated[int, Option(min=0, help="The most words in a validation, or 0 for all.")] = 250_000
    precision: Precision = "auto"
    seed: Annotated[int, Option(min=0, max=2**62)] = 1

    @property
    def directory(self) -> Path:
        return self.dir or Path("runs/word-lm")

    @property
    def settings(self) -> Settings:
        return Settings(**self.overriding(asdict(PRESETS[self.preset])))


@dataclass(frozen=True)
class Evaluate:
    """Print the perplexity over every token in order, on the run's own data or on other text."""

    run: RunFolder
    data: Annotated[Path | None, Argument(help="Other text, or a folder with splits.", show_default=False)] = None
    split: Annotated[
        Literal["train", "valid", "val", "test"] | None, Option(help="By default valid and test, where there are any.")
    ] = None
    which: Which = None
    encoding: Encoding = None
    json: Json = False
    gpu: Gpu = None


@dataclass(frozen=True)
class Sample:
    """Write text from a trained model."""

    run: RunFolder
    which: Which = None
    length: Annotated[int, Option(min=0, help="Words to draw. A line's end counts as one.")] = 200
    start_text: str = ""
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest word.")] = 1.0
    seed: Annotated[int | None, Option(min=0, max=2**62)] = None
    gpu: Gpu = None


@dataclass(frozen=True)
class Score:
    """Print, for each line: its natural log-probability, its perplexity, its tokens, and how many are unknown."""

    run: RunFolder
    text: Annotated[Path, Argument(help="A file with a sentence on each line, or - for standard input.")] = Path("-")
    which: Which = None
    encoding: Encoding = None
    json: Json = False
    gpu: Gpu = None

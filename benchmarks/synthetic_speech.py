"""Makes a corpus of SYNTHETIC continuous speech with espeak-ng, and a bigram model from other sentences.

    python benchmarks/synthetic_speech.py TEXT FOLDER

TEXT has a sentence on each line, as the Penn Treebank's training file does. The test set has voices of its own.
"""

import itertools
import math
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

VOICES = {"train": ["m1", "m2", "m3", "m4", "f1", "f2", "f3"], "dev": ["m5", "f5"], "test": ["m6", "f4"]}
COUNTS = {"train": 900, "dev": 60, "test": 200}
DISCOUNT = 0.75


def write_bigrams(sentences, path):
    """With absolute discounting, interpolated with the unigrams."""
    pairs = Counter(pair for words in sentences for pair in itertools.pairwise(["<s>", *words, "</s>"]))
    unigrams, contexts, kinds = Counter(), Counter(), Counter(first for first, _ in pairs)
    for (first, second), count in pairs.items():
        contexts[first] += count
        unigrams[second] += count
    total = unigrams.total()
    shares = {word: count / total for word, count in unigrams.items()} | {"<s>": 1e-99}
    left = {word: DISCOUNT * kinds[word] / contexts[word] for word in contexts}
    lines = ["\\data\\", f"ngram 1={len(shares)}", f"ngram 2={len(pairs)}", "", "\\1-grams:"]
    lines += [f"{math.log10(share):.4f} {word} {math.log10(left.get(word, 1)):.4f}" for word, share in shares.items()]
    lines += ["", "\\2-grams:"]
    for (first, second), count in pairs.items():
        share = (count - DISCOUNT) / contexts[first] + left[first] * shares[second]
        lines.append(f"{math.log10(share):.4f} {first} {second}")
    path.write_text("\n".join([*lines, "", "\\end\\", ""]))


def main(text, folder):
    draws = random.Random(0)
    sentences = [line.split() for line in dict.fromkeys(text.read_text().splitlines())]
    plain = [words for words in sentences if 5 <= len(words) <= 14 and all(w.isalpha() and w.islower() for w in words)]
    draws.shuffle(plain)
    (folder / "clips").mkdir(parents=True)
    spoken, remaining = set(), iter(plain)
    for split, count in COUNTS.items():
        rows = ["path,text"]
        for number, words in enumerate(itertools.islice(remaining, count)):
            said, name = " ".join(words), f"{split}-{number}.wav"
            voice = ["-v", f"en-us+{draws.choice(VOICES[split])}", "-s", str(draws.randint(150, 200))]
            subprocess.run(["espeak-ng", *voice, "-w", folder / "clips" / name, said], check=True)
            rows.append(f"{name},{said}")
            spoken.add(said)
        (folder / f"{split}.csv").write_text("\n".join(rows) + "\n")
    write_bigrams([words for words in sentences if " ".join(words) not in spoken], folder / "bigrams.arpa")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

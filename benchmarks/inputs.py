"""Made-up data of any size, for the recipes."""

import numpy as np
import soundfile
from PIL import Image


def write_text(folder, tokens, vocabulary):
    """Half the words follow Zipf's law, and half are spread evenly, so that all of them occur."""
    draws, path = np.random.default_rng(0), folder / f"text-{tokens}.txt"
    words = np.array([f"w{number:x}" for number in range(vocabulary)], object)
    with open(path, "w") as file:
        for start in range(0, tokens, 1_000_000):
            count = min(1_000_000, tokens - start) // 20 * 20
            ids = np.where(draws.random(count) < 0.5, draws.zipf(1.3, count), draws.integers(vocabulary, size=count))
            file.writelines(" ".join(line) + "\n" for line in words[ids % vocabulary].reshape(-1, 20).tolist())
    return path


def write_pictures(folder, each=20):
    """In CIFAR-10's binary layout."""
    (folder := folder / "cifar").mkdir()
    for number, name in enumerate(["test_batch", *(f"data_batch_{one}" for one in range(1, 6))]):
        records = np.random.default_rng(number).integers(0, 256, (each, 3073), np.uint8)
        records[:, 0] %= 10
        (folder / f"{name}.bin").write_bytes(records.tobytes())
    return folder


def write_folders(folder, count):
    """A thousand names for each picture, as hard links."""
    for label in range(count // 1000):
        (own := folder / "pictures" / str(label)).mkdir(parents=True)
        Image.new("RGB", (40, 40), label).save(own / "0.png")
        for number in range(1, 1000):
            (own / f"{number}.png").hardlink_to(own / "0.png")
    return folder / "pictures"


def write_speech(folder, count, seconds=2, spread=0.3):
    """Stretches of one recording of noise."""
    draws, path = np.random.default_rng(0), folder / f"speech-{count}.csv"
    soundfile.write(folder / "noise.wav", draws.normal(0, 0.1, 16_000 * 60), 16_000)
    rows = ["id,path,start,duration,text"]
    for number in range(count):
        length = seconds * draws.uniform(1 - spread, 1 + spread)
        text = " ".join(draws.choice(["ab", "cde", "fa", "gg"], seconds * 2))
        rows.append(f"{number},noise.wav,{draws.uniform(0, 30):.2f},{length:.2f},{text}")
    path.write_text("\n".join(rows) + "\n")
    return path

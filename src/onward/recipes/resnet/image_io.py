"""Image files as people have them."""

from __future__ import annotations

import os
import stat
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

import onward

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".ppm", ".pgm", ".bmp", ".tif", ".tiff", ".webp")
MOST_PIXELS = 150_000_000
# By content, whatever the name. Pillow's other readers include one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP", "GIF")


class Unreadable(onward.UsageError):
    pass


def read(path: str, enough: int | None = None) -> Image.Image:
    """Upright and RGB. A large JPEG may come smaller, with sides of at least `enough`."""
    try:
        if not stat.S_ISREG((facts := os.stat(path)).st_mode) or not facts.st_size:
            raise ValueError("it is empty")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd metadata
            with Image.open(path, formats=_FORMATS) as picture:
                if picture.width * picture.height > MOST_PIXELS:
                    raise Image.DecompressionBombError
                if enough:
                    picture.draft(None, (enough, enough))
                picture.load()
                return _rgb(_upright(picture))
    except Image.DecompressionBombError:
        problem = f"it has over {MOST_PIXELS:,} pixels, and is refused as a decompression bomb"
    except UnidentifiedImageError:
        problem = f"it is none of {', '.join(_FORMATS)}"
    except OSError as error:
        if error.errno:  # the storage's fault, perhaps, which a run waits out
            raise
        problem = str(error)
    except (ValueError, SyntaxError, EOFError, IndexError, TypeError) as error:
        problem = str(error)
    raise Unreadable(f"{path} cannot be read as an image: {problem}.")


def _upright(picture: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(picture)
    except Exception:  # broken metadata fails in many ways, and the pixels are fine
        return picture


def _rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(picture, np.float32))
        white = 65535 if picture.mode != "F" else 1 if values.max() <= 1 else 255
        picture = Image.fromarray((values * (255 / max(white, values.max()))).round().clip(0).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")

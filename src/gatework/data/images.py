"""An image of one line of writing, as columns of ink."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

HEIGHT = 32
MAX_WIDTH = 8192  # at that height
MAX_PIXELS = 50_000_000

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")


def read_line(path: Path) -> NDArray[np.float32]:
    """[columns, HEIGHT], from 0 for the background to 1 for the strongest ink, be it dark on light or light on dark."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels, which is the limit")
            grey = _grey(ImageOps.exif_transpose(image))
        width = max(1, round(grey.width * HEIGHT / grey.height))
        if width > MAX_WIDTH:
            raise ValueError(f"it is more than {MAX_WIDTH // HEIGHT} times as wide as it is high, which is the limit")
        pixels = np.asarray(grey.resize((width, HEIGHT), Image.Resampling.BILINEAR)).T
        if not np.isfinite(pixels).all():
            raise ValueError("it has NaN or infinite pixels")
    except UnidentifiedImageError:
        raise ValueError(f"Cannot read {path} as an image. Save it as PNG, JPEG or TIFF.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read {path}: {error}.") from None
    ink = pixels - np.median(pixels)  # most of a line is background
    ink = np.maximum(ink if ink.mean() > 0 else -ink, 0)
    scaled: NDArray[np.float32] = (ink / max(ink.max(), 1e-6)).astype(np.float32)
    return scaled


def _grey(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # more than 8 bits, which converting to RGB would clip
        return Image.fromarray(np.asarray(image, np.float32))
    if not image.has_transparency_data:
        return image.convert("L").convert("F")
    grey, alpha = np.asarray(image.convert("RGBA").convert("LA"), np.float32).transpose(2, 0, 1)
    # What shows through must differ from the ink, whichever colour that has.
    behind = 0 if (grey * alpha).sum() > 128 * alpha.sum() and np.median(alpha) < 128 else 255
    return Image.fromarray(grey * alpha / 255 + behind * (1 - alpha / 255))

"""From an image file to its pixels as a viewer shows them: upright, in RGB, and on white where it is transparent."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from surefoot.errors import one_line
from surefoot.multimodal.image.config import UnfitImageError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
MAX_SIDE = 1 << 16
# Pillow reads dozens more, some by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_TOO_LARGE = f"is over the limit of {MAX_PIXELS:,} pixels, or of {MAX_SIDE:,} on a side. Shrink it"


def missing_extra() -> str | None:
    """What to tell the user, if it is missing."""
    if find_spec("PIL"):
        return None
    return "Images need the extra `image`, which is not installed. Run: pip install 'surefoot[image]'"


def open_image(source: Any) -> "Image":
    """Of a file, it reads only the header. `source` may also be one of Pillow's images, or an array."""
    from PIL import Image

    with _explaining():
        if isinstance(source, bytes):
            source = Image.open(io.BytesIO(source), formats=_FORMATS)
        image = source if isinstance(source, Image.Image) else Image.fromarray(source)
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise UnfitImageError(_TOO_LARGE)
    if not min(image.size):
        raise UnfitImageError("has no pixels. Send another")
    return image


def upright_rgb(image: "Image") -> "Image":
    """An animation gives its first frame. `image` keeps its pixels."""
    from PIL import Image, ImageOps

    with _explaining():
        image = image.copy()
        with suppress(Exception):  # Damaged EXIF data spoils no pixel.
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):
            image = _from_16_bits(image)
        if not image.has_transparency_data:
            return image if image.mode == "RGB" else image.convert("RGB")
        image, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white


def _from_16_bits(gray: "Image") -> "Image":
    """Pillow's own conversion cuts off at 255, which makes nearly all of it white."""
    from PIL import Image

    values = np.asarray(gray)
    return Image.fromarray(np.where(values == gray.info.get("transparency", -1), 255, values >> 8).astype(np.uint8))


@contextmanager
def _explaining() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError:
        raise UnfitImageError("is not a JPEG, PNG, WebP, GIF or BMP file. Convert it to one of those") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnfitImageError(_TOO_LARGE) from None
    except Exception as error:  # Pillow's readers raise many kinds.
        raise UnfitImageError(f"is damaged or incomplete: {one_line(error)}. Save it again") from None

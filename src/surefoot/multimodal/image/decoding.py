"""From an image file to its pixels as a viewer shows them: upright, in RGB, and on white where it is transparent."""

import io
import threading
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
_NOT_BYTES = (
    "must have bytes in the shape [height, width], or [height, width, 3 or 4]. Convert it to uint8 in one of those"
)
# `Image.open` leaves the pixels in the file until their first use, and two threads that read them at once spoil them.
_CALLERS_IMAGES = threading.Lock()


def missing_extra() -> str | None:
    """What to tell the user, if it is missing."""
    if find_spec("PIL"):
        return None
    return "Images need the extra `image`, which is not installed. Run: pip install 'surefoot[image]'"


def open_image(source: Any) -> "Image":
    """Of a file, it reads only the header. `source` may also be one of Pillow's images, or an array."""
    from PIL import Image

    if isinstance(source, bytes):
        with _explaining():
            source = Image.open(io.BytesIO(source), formats=_FORMATS)
    try:
        image = source if isinstance(source, Image.Image) else Image.fromarray(source)
    except (TypeError, ValueError, IndexError):
        raise UnfitImageError(_NOT_BYTES) from None
    if image.mode in ("I", "F"):  # Their range is unknown. Pillow would take it for 0 to 255, and cut off the rest.
        raise UnfitImageError(_NOT_BYTES)
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise UnfitImageError(_TOO_LARGE)
    if not min(image.size):
        raise UnfitImageError("has no pixels. Send another")
    return image


def upright_rgb(source: Any) -> "Image":
    """An animation gives its first frame. `source` keeps its pixels, and other threads may be given it too."""
    from PIL import Image, ImageOps

    image = open_image(source)
    with _explaining():
        if image is source:
            with _CALLERS_IMAGES:
                image = image.copy()
        image.load()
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

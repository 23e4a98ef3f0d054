"""Files as phones, scanners and screenshots save them, and files that are broken or too large."""

import io
import random
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from support.images import as_file, drawn_picture, noise
from surefoot import RequestError
from surefoot.multimodal.image import processor
from surefoot.multimodal.image.config import DynamicSize, ImageConfig
from surefoot.multimodal.image.decoding import upright_rgb
from surefoot.multimodal.inputs import ImagePart

PICTURE = drawn_picture().resize((64, 32), Image.Resampling.NEAREST)
ORIENTATION = 0x0112
CONFIG = ImageConfig(0, 32, 3, DynamicSize(1024, 1 << 20, 1, 2))


def seen(source):
    return np.asarray(upright_rgb(source)).astype(int)


def process(*sources, budget=10**6):
    parts = [ImagePart(source, f"place {index}") for index, source in enumerate(sources)]
    return processor.ImageProcessor(CONFIG, 10**6).process(parts, budget, "messages")


def header_of(width, height):
    """A PNG that claims this size, and has no pixels."""
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )


@pytest.mark.parametrize(
    ("kind", "mode", "options", "error"),
    [
        ("PNG", "RGB", {}, 0),
        ("PNG", "RGBA", {}, 0),
        ("PNG", "P", {}, 0),
        ("GIF", "P", {"save_all": True, "append_images": [noise(64, 32)]}, 0),
        ("BMP", "RGB", {}, 0),
        ("WEBP", "RGB", {"lossless": True, "save_all": True, "append_images": [noise(64, 32)]}, 0),
        ("WEBP", "RGB", {"quality": 90}, 8),
        ("JPEG", "RGB", {"progressive": True, "quality": 90}, 8),
        ("JPEG", "CMYK", {"quality": 90}, 8),
        ("MPO", "RGB", {"save_all": True, "append_images": [noise(8, 8)], "quality": 90}, 8),
    ],
)
def test_formats(kind, mode, options, error):
    assert np.abs(seen(as_file(PICTURE.convert(mode), kind, **options)) - np.asarray(PICTURE)).mean() <= error


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(kind, orientation):
    upright = np.asarray(PICTURE)
    stored = {1: upright, 2: upright[:, ::-1], 3: upright[::-1, ::-1], 4: upright[::-1]}
    stored |= {5: upright.swapaxes(0, 1), 6: np.rot90(upright), 7: upright[::-1, ::-1].swapaxes(0, 1)}
    stored[8] = np.rot90(upright, -1)
    (exif := Image.Exif())[ORIENTATION] = orientation
    data = as_file(Image.fromarray(stored[orientation]), kind, exif=exif, quality=95)
    assert np.abs(seen(data) - upright).mean() < 8
    (image,) = process(data)
    assert image.features[0].data.shape == (32, 64, 3) and image.features[0].width == 2
    # An image that a caller has opened is turned too, once, and stays as it was.
    opened = Image.open(io.BytesIO(data))
    assert np.array_equal(seen(opened), seen(data)) and np.array_equal(
        seen(ImageOps.exif_transpose(opened)), seen(data)
    )


@pytest.mark.filterwarnings("ignore")
def test_damaged_exif_data_is_passed_over():
    for exif in (b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0nonsense"):
        assert seen(as_file(PICTURE, "JPEG", exif=exif)).shape == (32, 64, 3)


def test_what_is_transparent_is_white():
    clear, half, solid = (0, 0, 0, 0), (0, 0, 0, 128), (0, 0, 0, 255)
    rgba = Image.fromarray(np.array([[clear, half, solid]], np.uint8))
    for data in (as_file(rgba), as_file(rgba.convert("LA")), as_file(rgba, "WEBP", lossless=True)):
        assert seen(data)[0, :, 0].tolist() == [255, 127, 0]
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 9, 9, 50, 50, 50])
    keyed = [as_file(palette, kind, transparency=0) for kind in ("PNG", "GIF")]
    keyed += [as_file(palette.convert("RGB"), transparency=(9, 9, 9)), as_file(palette.convert("L"), transparency=9)]
    assert [seen(data)[0, :, 0].tolist() for data in keyed] == [[255, 50]] * 4


def test_16_bits_and_one():
    deep = Image.fromarray(np.array([[0, 0x1234, 0x8000, 0xFFFF]], np.uint16))
    assert seen(as_file(deep))[0, :, 1].tolist() == [0, 0x12, 0x80, 255]
    assert seen(as_file(deep, transparency=0x1234))[0, :, 1].tolist() == [0, 255, 0x80, 255]
    assert seen(as_file(Image.fromarray(np.array([[True, False]]))))[0, :, 2].tolist() == [255, 0]


def test_an_array_is_an_image():
    assert np.array_equal(seen(np.asarray(PICTURE)), np.asarray(PICTURE))
    for array in (np.zeros((3, 8, 8), np.uint8), np.zeros((8, 8, 3)), np.zeros((8, 8)), np.zeros((8, 8), np.int32)):
        with pytest.raises(RequestError, match="place 0 must have bytes in the shape"):
            process(array)


def test_threads_may_share_an_image_that_is_opened_and_not_yet_read():
    class SlowFile(io.BytesIO):
        def read(self, size=-1):
            time.sleep(0.002)
            return super().read(size)

    data = as_file(noise(300, 300), "BMP")
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(each, seen(data)) for each in pool.map(seen, [Image.open(SlowFile(data))] * 4))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not a JPEG, PNG, WebP, GIF or BMP"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a JPEG"),
        (b"\0\0\0\x18ftypheic" + bytes(64), "Convert it"),
        (header_of(10_000, 8_001), "over the limit of 80,000,000 pixels"),
        (header_of(10_000, 10_000), "over the limit"),
        (header_of(60_000, 60_000), "over the limit"),
        (header_of(70_000, 1_000), "65,536 on a side"),
        (header_of(4_020, 20), "200 times as long"),
    ],
    ids=range(9),
)
def test_a_bad_header_is_refused_before_any_image_is_decoded(data, words, monkeypatch):
    good = as_file(PICTURE)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("An image was decoded."))
    with pytest.raises(RequestError, match=f"The image in place 1 .*{words}"):
        process(good, data)


def test_so_are_too_many_pixels_or_tokens():
    with pytest.raises(RequestError, match="a prompt may have 1,000,000,000"):
        process(*[header_of(8000, 8000)] * 16)
    with pytest.raises(
        RequestError, match=r"maximum context length .* room for 2047, and the images take 2048.*max_pixels"
    ):
        process(*[header_of(8000, 8000)] * 2, budget=2047)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_damaged_file_is_refused_or_read(kind):
    data, generator = as_file(noise(40, 40), kind), random.Random(0)
    for length in (20, len(data) // 2, len(data) - 60):
        with pytest.raises(RequestError, match="The image in place 0"):
            process(data[:length])
    outcomes = set()
    for _ in range(100):
        changed = bytearray(data)
        changed[generator.randrange(100)] = generator.randrange(256)
        try:
            outcomes.add(len(process(bytes(changed))))
        except RequestError:
            outcomes.add(0)
    assert 0 in outcomes and outcomes <= {0, 1}

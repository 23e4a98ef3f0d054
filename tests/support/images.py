"""Made-up pictures, as files and as parts of messages, and tiny models that take them."""

import base64
import functools
import hashlib
import io
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw

_folder = tempfile.TemporaryDirectory()


@functools.cache
def tiny_vision(architecture):
    """In bfloat16, shared by the tests that only read it."""
    from support.families.vision import write_vision

    return write_vision(architecture, Path(_folder.name) / architecture, torch.bfloat16)


def noise(width, height, seed=0):
    return Image.frombytes("RGB", (width, height), hashlib.shake_128(b"%d" % seed).digest(3 * width * height))


def drawn_picture():
    """A red circle beside a blue square."""
    picture = Image.new("RGB", (640, 320), "white")
    draw = ImageDraw.Draw(picture)
    draw.ellipse((50, 60, 250, 260), fill="red")
    draw.rectangle((380, 70, 560, 250), fill="blue")
    return picture


def as_file(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else as_file(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def showing(*parts, role="user"):
    """A conversation of one message. Its parts are text, files, images, or parts as they are sent."""

    def written(part):
        if isinstance(part, dict):
            return part
        return {"type": "text", "text": part} if isinstance(part, str) else image_url(data_url(part))

    return [{"role": role, "content": list(map(written, parts))}]

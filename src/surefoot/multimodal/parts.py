"""The audio and the images in a message, in the forms of OpenAI, vLLM and transformers. Nothing is fetched here."""

from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from surefoot.errors import RequestError
from surefoot.multimodal.inputs import Clip, ImagePart

_AUDIO_KINDS = ("input_audio", "audio_url")
_IMAGE_KINDS = ("image_url", "input_image", "image_pil", "image")
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


def is_audio(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _AUDIO_KINDS


def is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_KINDS


def has_audio(messages: object) -> bool:
    """They need not have been checked."""
    return any(map(is_audio, _parts_of(messages)))


def has_media(messages: object) -> bool:
    """In the messages of any API, also inside a tool's result."""
    parts = list(_parts_of(messages))
    return any(is_audio(part) or is_image(part) for part in (*parts, *_parts_of(parts)))


def names_media(json_text: bytearray) -> bool:
    """Whether it seems to hold such a part, without parsing it. Quotes inside a text are escaped."""
    return any(f'"{kind}"'.encode() in json_text for kind in (*_AUDIO_KINDS, *_IMAGE_KINDS))


def no_audio_encoder(param: str) -> RequestError:
    return RequestError(
        "This model has no audio encoder, or was started without it. Send text, or serve a model such as Voxtral "
        "without language_model_only or an audio limit of 0.",
        param,
    )


def read_clip(part: object, where: str) -> Clip:
    """A stated format plays no part, as the file's own header is surer."""
    match part:
        case {"type": "input_audio", "input_audio": {"data": str(text)} | str(text)}:
            return Clip(_from_base64(text, f"The audio in {where}", "messages"), where)
        case {"type": "audio_url", "audio_url": {"url": str(url)} | str(url)}:
            return Clip(_from_url(url, f"The audio in {where}", "messages"), where)
    raise RequestError(
        f'{where} must have the form {{"type": "input_audio", "input_audio": {{"data": "..."}}}} or '
        '{"type": "audio_url", "audio_url": {"url": "data:..."}}.',
        "messages",
    )


def read_image(part: object, where: str) -> ImagePart:
    """`detail` plays no part, as in vLLM."""
    match part:
        case {"image_url": {"url": str(url)} | str(url)} | {"type": "image", "url": str(url)}:
            return image_from(url, where, "messages")
        case {"type": "image", "path": str(path)}:
            return image_from(Path(path), where, "messages")
        case {"image_pil": image} | {"type": "image", "image": image}:
            return image_from(image, where, "messages")
    raise RequestError(
        f'{where} must have the form {{"type": "image_url", "image_url": {{"url": "data:image/png;base64,..."}}}}.',
        "messages",
    )


def image_from(given: object, where: str, param: str) -> ImagePart:
    """A URL, a path, a file's bytes, one of Pillow's images, or an array that Pillow can make one of."""
    what = f"The image in {where}"
    if isinstance(given, str):
        return ImagePart(_from_url(given, what, param), where)
    if isinstance(given, Path):
        try:
            return ImagePart(given.absolute().as_uri(), where)
        except UnicodeEncodeError:
            raise RequestError(f"{what} has a path that no file can have. Send valid Unicode.", param) from None
    # Asked of the class, as one of Pillow's images would decode itself to answer.
    if isinstance(given, bytes) or hasattr(type(given), "__array_interface__"):
        return ImagePart(given, where)
    raise RequestError(f"{what} must be a URL, a file's bytes, one of Pillow's images or a NumPy array.", param)


def _parts_of(messages: object) -> Iterator[object]:
    for message in messages if isinstance(messages, list | tuple) else ():
        for name in ("content", "output") if isinstance(message, dict) else ():
            yield from parts if isinstance(parts := message.get(name), list) else ()


def _from_url(url: str, what: str, param: str) -> bytes | str:
    return _from_base64(url, what, param) if _is_data_url(url) else url


def _from_base64(text: str, what: str, param: str) -> bytes:
    try:
        # As tools write it: in lines, in the alphabet for URLs, or without its padding.
        encoded = unquote(text.partition(",")[2]) if _is_data_url(text) else text
        bare = encoded.encode("ascii").translate(_STANDARD_ALPHABET, b" \t\r\n").rstrip(b"=")
        return b64decode(bare + b"=" * (-len(bare) % 4), validate=True)
    except ValueError:
        raise RequestError(f"{what} is not base64. Send the file's bytes in that.", param) from None


def _is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"

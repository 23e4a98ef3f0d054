"""The audio in a message: OpenAI's `input_audio`, and vLLM's `audio_url`. Nothing is ever fetched or opened."""

from base64 import b64decode
from urllib.parse import unquote

from surefoot.errors import RequestError
from surefoot.multimodal.inputs import Clip

_KINDS = ("input_audio", "audio_url")
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


def is_audio(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _KINDS


def has_audio(messages: object) -> bool:
    """They need not have been checked."""
    if not isinstance(messages, list | tuple):
        return False
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    return any(any(map(is_audio, content)) for content in contents if isinstance(content, list))


def names_audio(json_text: bytearray) -> bool:
    """Whether it seems to hold a part of audio, without parsing it. Quotes inside a text are escaped."""
    return any(f'"{kind}"'.encode() in json_text for kind in _KINDS)


def no_audio_encoder(param: str) -> RequestError:
    return RequestError("This model has no audio encoder. Send text, or serve a model such as Voxtral.", param)


def read_clip(part: object, where: str) -> Clip:
    """A stated format plays no part, as the file's own header is surer."""
    match part:
        case {"type": "input_audio", "input_audio": {"data": str(text)} | str(text)}:
            pass
        case {"type": "audio_url", "audio_url": {"url": str(text)} | str(text)}:
            if not _is_data_url(text):
                raise RequestError(
                    f"{where} is not a data: URL. No URL is fetched and no path is read, so send the audio itself, "
                    "as data:audio/wav;base64,...",
                    "messages",
                )
        case _:
            raise RequestError(
                f'{where} must have the form {{"type": "input_audio", "input_audio": {{"data": "..."}}}} or '
                '{"type": "audio_url", "audio_url": {"url": "data:..."}}.',
                "messages",
            )
    try:
        # As tools write it: in lines, in the alphabet for URLs, or without its padding.
        encoded = unquote(text.partition(",")[2]) if _is_data_url(text) else text
        bare = encoded.encode("ascii").translate(_STANDARD_ALPHABET, b" \t\r\n").rstrip(b"=")
        return Clip(b64decode(bare + b"=" * (-len(bare) % 4), validate=True), where)
    except ValueError:
        raise RequestError(f"The audio in {where} is not base64. Send the file's bytes in that.", "messages") from None


def _is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"

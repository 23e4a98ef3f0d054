"""Reads a body of multipart/form-data, within limits."""

from typing import TYPE_CHECKING, Any

from surefoot.checkpoint.reading import one_line
from surefoot.errors import RequestError

if TYPE_CHECKING:
    from python_multipart.multipart import Field, File

MAX_PARTS = 64
MAX_FIELD_BYTES = 64 << 10  # Of each but the file.

_FILE = "file"


def parse_form(content_type: str, body: bytearray) -> dict[str, Any]:
    """The part called `file` as bytes, and the others as text. An empty one counts as absent."""
    from python_multipart.multipart import File, parse_options_header

    kind, parameters = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
        raise RequestError("The body must be multipart/form-data, with the audio in the part `file`, as curl -F sends.")
    fields: dict[str, Any] = {}
    for part in _parts(parameters[b"boundary"], body):
        name = (part.field_name or b"").decode(errors="replace")[:100]
        if isinstance(part, File):
            part.file_object.seek(0)
        value = part.file_object.read() if isinstance(part, File) else part.value or b""
        if name in fields and not name.endswith("[]"):
            raise RequestError(f"The form has {name} twice. Send it once.", name)
        fields[name] = value if name == _FILE else _text(name, value)
    return fields


def _parts(boundary: bytes, body: bytearray) -> "list[Field | File]":
    from python_multipart import FormParser

    parts: list[Field | File] = []
    ended: list[bool] = []

    def take(part: "Field | File") -> None:
        parts.append(part)
        if len(parts) > MAX_PARTS:
            raise RequestError(f"The form has more than the limit of {MAX_PARTS} parts. Send fewer.")

    try:
        in_memory = {"MAX_MEMORY_FILE_SIZE": len(body)}
        parser = FormParser("multipart/form-data", take, take, lambda: ended.append(True), boundary, config=in_memory)
        try:
            parser.write(bytes(body))
        finally:
            parser.parser = None  # The two hold each other, and so the file, until cycles are collected.
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"The body is not a valid form: {one_line(error)}.") from None
    if not ended:
        raise RequestError("The form is cut off before its last boundary. Send it again.")
    return parts


def _text(name: str, value: bytes) -> str | None:
    if len(value) > MAX_FIELD_BYTES:
        raise RequestError(
            f"{name} is longer than the limit of {MAX_FIELD_BYTES >> 10} KiB. Audio goes in `file`.", name
        )
    try:
        return value.decode() or None
    except UnicodeDecodeError:
        raise RequestError(f"{name} is not UTF-8 text. Audio goes in `file`.", name) from None

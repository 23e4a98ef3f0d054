"""`--config`: a YAML map of flags, each with its line."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from surefoot.errors import ConfigError

if TYPE_CHECKING:
    import yaml

MAX_CONFIG_BYTES = 1 << 18  # Of the file, and of a value with its aliases written out.
_SHAPE = "Write a flag on each line, such as `max-model-len: 8192`."
_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Setting:
    name: str
    place: str  # Begins a message.
    # A scalar as it was typed, so that a key of 0123 or a revision of 1.10 stays whole. Null is empty, the rest JSON.
    text: str
    items: list[str] | None  # Of a list, each as `text` is.

    @property
    def switch(self) -> bool | None:
        word = self.text.lower()
        return True if word in ("true", "yes", "on") else False if word in ("false", "no", "off") else None


def read_config_file(path: str) -> list[Setting]:
    """No error quotes the file, which may hold a key or a token."""
    import yaml  # Slow to import, and most lines have no file.

    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"Cannot read {path}: {getattr(error, 'strerror', error)}. Check --config.") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} has more than {MAX_CONFIG_BYTES:,} bytes. Give --config a YAML file of flags.")
    settings, line = [], 0
    try:
        documents = [node for node in yaml.compose_all(data, yaml.SafeLoader) if node.tag != f"{_TAG}null"]
        for document in documents:
            line = document.start_mark.line
            if document is not documents[0] or not isinstance(document, yaml.MappingNode):
                raise ConfigError(f"{_place(path, line)}This is not one map of flags. {_SHAPE}")
            for key, value in document.value:
                line = key.start_mark.line
                items = [_text(item) for item in value.value] if isinstance(value, yaml.SequenceNode) else None
                text = "" if value.tag == f"{_TAG}null" else _text(value)
                settings.append(Setting(_text(key), _place(path, line), text, items))
    except yaml.MarkedYAMLError as error:
        # A quote or a bracket that is never closed is only noticed further down.
        is_open = error.context_mark and re.search("scanning|flow", str(error.context))
        mark = error.context_mark if is_open else error.problem_mark
        problem = re.sub(r" '[^<'][^']{2,}'", "", str(error.problem))
        raise ConfigError(
            f"{_place(path, mark.line if mark else line)}This is not valid YAML: {problem}. "
            "Indent with spaces, put one after each colon, and quote a value that has punctuation."
        ) from None
    except yaml.reader.ReaderError as error:
        place = _place(path, data.count(b"\n", 0, error.position))
        raise ConfigError(f"{place}This is not text in UTF-8. Save the file in that encoding.") from None
    except ConfigError:
        raise
    except (ValueError, TypeError, RecursionError):
        raise ConfigError(f"{_place(path, line)}The value is too large or too deep, or is no JSON. {_SHAPE}") from None
    return settings


def _place(path: str, line: int) -> str:
    return f"{path}, line {line + 1}: "


def _text(node: "yaml.Node") -> str:
    import yaml

    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    parts, size = [], 0
    for part in json.JSONEncoder(default=str).iterencode(yaml.SafeLoader("").construct_document(node)):
        parts.append(part)
        if (size := size + len(part)) > MAX_CONFIG_BYTES:
            raise ValueError
    return "".join(parts)

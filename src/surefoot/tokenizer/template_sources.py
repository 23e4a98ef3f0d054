"""Finds the text of a model's chat templates."""

import os
from pathlib import Path

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.files import ModelFiles
from surefoot.checkpoint.reading import read_text
from surefoot.errors import CheckpointError

_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_BUILT_IN = {name: Path(__file__).with_name("templates") / f"{name}.jinja" for name in ("deepseek_v4", "kimi_k3")}
Source = tuple[str, str]  # A template's text, and where it is from.


def find_chat_templates(files: ModelFiles, settings: Config, override: str | None) -> dict[str, Source]:
    """The templates named `default` and `tool_use`, as far as they exist. `settings` is tokenizer_config.json."""
    if override is not None:
        return {"default": _from_option(override)}
    paths = {name: path for name, file in _TEMPLATE_FILES.items() if (path := files.find(file))}
    if paths:
        return {name: (read_text(path), str(path)) for name, path in paths.items()}
    if "chat_template" in settings:
        return _from_field(settings, f"tokenizer_config.json of {files.name}")
    older = _from_field(Config.read(files.find("chat_template.json")), f"chat_template.json of {files.name}")
    return older or _built_in(files)


def _built_in(files: ModelFiles) -> dict[str, Source]:
    """For the models that are released without a template."""
    model_type = Config.read(files.find("config.json")).raw("model_type")
    path = _BUILT_IN.get(str(model_type))
    return {"default": (read_text(path), str(path))} if path else {}


def _from_option(option: str) -> Source:
    path = os.path.expanduser(option)  # noqa: PTH111
    if os.path.lexists(path):
        return read_text(Path(path), any_kind=True), option
    if "{{" not in option and "{%" not in option:
        raise CheckpointError(f"--chat-template {option!r} is neither a file nor a Jinja template. Check the path.")
    return option, "--chat-template"


def _from_field(config: Config, origin: str) -> dict[str, Source]:
    field = config.raw("chat_template") or []
    templates = {}
    for entry in field if isinstance(field, list) else [{"name": "default", "template": field}]:
        match entry:
            case {"name": str(name), "template": str(source)}:
                if name in _TEMPLATE_FILES:
                    templates[name] = (source, origin)
            case _:
                raise config.error(
                    "chat_template", "but it must be a string or a list of named templates. Fix the file."
                )
    return templates

"""Prompts in the forms that `LLM` and `AsyncLLM` take."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from surefoot.config.checks import Checks
from surefoot.errors import RequestError
from surefoot.frontend.input_processor import InputProcessor
from surefoot.multimodal import inputs as multimodal
from surefoot.multimodal.parts import image_from

Prompt = str | Sequence[int] | Mapping[str, Any]

_check = Checks(RequestError)


class _Common(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any]  # With the key "image", for one or a list.
    mm_processor_kwargs: Mapping[str, Any]
    cache_salt: str


class TextPrompt(_Common):
    prompt: str


class TokensPrompt(_Common):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # Only for the output to repeat.


class Encoded(NamedTuple):
    text: str | None
    prompt: Sequence[int] | multimodal.Prompt
    cache_salt: str | None = None


def encode_prompt(
    inputs: InputProcessor, prompt: object, add_special_tokens: bool, processor_kwargs: object = None
) -> Encoded:
    """A prompt's own mm_processor_kwargs replace `processor_kwargs`."""
    fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
    for name, value in fields.items():
        if name not in TokensPrompt.__annotations__ and not (value is None or (isinstance(value, dict) and not value)):
            raise RequestError(
                f"A prompt cannot have {name!r}. Give 'prompt' or 'prompt_token_ids', and any 'multi_modal_data'.",
                "prompt",
            )
    text, salt = fields.get("prompt"), fields.get("cache_salt")
    given = text if fields.get("prompt_token_ids") is None else fields["prompt_token_ids"]
    if not isinstance(given, str | list | tuple):
        raise RequestError(
            f"A prompt must be a string, a list of ids, a TextPrompt or a TokensPrompt, not a {type(given).__name__}.",
            "prompt",
        )
    text = given if isinstance(given, str) else text if isinstance(text, str) else None
    if images := _images(fields.get("multi_modal_data")):
        kwargs = fields.get("mm_processor_kwargs") or processor_kwargs
        return Encoded(text, inputs.encode_with_images(given, images, kwargs, add_special_tokens), salt)
    return Encoded(text, inputs.encode(given, add_special_tokens) if isinstance(given, str) else given, salt)


def _images(data: object) -> list[multimodal.ImagePart]:
    if not isinstance(data, Mapping | None):
        raise _check.refuse("multi_modal_data", data, 'a dict such as {"image": image}')
    given = {name: value for name, value in (data or {}).items() if value is not None}
    lists = {name: value if isinstance(value, list | tuple) else [value] for name, value in given.items()}
    for name, items in lists.items():
        if items and name != "image":
            raise RequestError(f"multi_modal_data cannot have {name!r}. Give 'image'; audio goes in a chat.", "prompt")
    return [
        image_from(each, f"multi_modal_data['image'][{index}]", "prompt")
        for index, each in enumerate(lists.get("image", ()))
    ]


def tokenization(given: object, add_special_tokens: bool) -> tuple[bool, dict[str, Any]]:
    """`add_special_tokens`, and the fields of `SamplingParams` that `tokenization_kwargs` replaces."""
    if not isinstance(given, Mapping | None):
        raise _check.refuse("tokenization_kwargs", given, "a dict")
    rest = {name: value for name, value in (given or {}).items() if value is not None}
    add_special_tokens = _check.flag("add_special_tokens", rest.pop("add_special_tokens", add_special_tokens))
    fields = {name: rest.pop(name) for name in ("truncate_prompt_tokens", "truncation_side") if name in rest}
    if rest.get("truncation") in (True, "longest_first"):  # transformers' spelling.
        del rest["truncation"]
        fields["truncate_prompt_tokens"] = rest.pop("max_length", -1)
    for name, value in rest.items():
        if value not in (False, "do_not_pad", "do_not_truncate"):
            raise RequestError(
                f"tokenization_kwargs cannot have {name}={value!r}. Give add_special_tokens, truncate_prompt_tokens, "
                "truncation_side, or truncation with max_length.",
                "tokenization_kwargs",
            )
    return add_special_tokens, fields

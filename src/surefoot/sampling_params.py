"""How a request is sampled, what its reply must match, and when it stops."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple, Self

from surefoot.config.checks import MAX_NESTING, Checks, json_levels
from surefoot.errors import RequestError

MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 256
MAX_BAD_WORDS = 256
MAX_BAD_WORD_LENGTH = 256
MAX_LOGIT_BIASES = 1024
MAX_ALLOWED_TOKEN_IDS = 1 << 20
MAX_LOGPROB_TOKEN_IDS = 128
MAX_GRAMMAR_CHARACTERS = 1 << 18
_LARGEST_ID = 2**31 - 1

PARAM = "structured_outputs"  # The `param` of every error in a constraint.
# Keys of a schema's root.
CLOSED = "x-closed"  # An object that lists its properties has no others, unless it says so.
RELAXED = "x-relax"  # A keyword that cannot be enforced is dropped, where the schema would be refused.
_CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_check = Checks(RequestError)
_check_grammar = Checks(lambda message, _: RequestError(message, PARAM))


class Default(int):
    """A value that the request did not give. It gives way to the checkpoint's, and to the request's other fields."""


_ONE, _ZERO = Default(1), Default(0)


class RequestOutputKind(Enum):
    """What `AsyncLLM.generate` yields: all so far, only what is new, or only the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Give exactly one constraint. The fields mean what they do in vLLM; see docs/structured-output.md."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | Mapping[str, Any] | None = None
    # For `json` and `json_object`.
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        grammar_source(self)


@dataclass(kw_only=True)
class SamplingParams:
    """The fields mean what they do in vLLM. docs/sampling.md gives their ranges and the order in which they apply."""

    n: int = 1
    temperature: float = _ONE
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    logprobs: int | None = None
    logprob_token_ids: Sequence[int] | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str = "left"
    max_tokens: int | None = 16
    min_tokens: int = _ZERO
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    # Either value of these gives the same reply.
    spaces_between_special_tokens: bool = True
    flat_logprobs: bool = False
    skip_clone: bool = False
    skip_reading_prefix_cache: bool | None = None

    def __post_init__(self) -> None:
        self.n = _check.integer("n", self.n, 1, MAX_CHOICES)
        if not isinstance(self.temperature, Default):
            self.temperature = _check.number("temperature", self.temperature, 0, 1e6)
        self.top_k = _check.integer("top_k", self.top_k, -1)
        self.top_p = _check.number("top_p", self.top_p, 0, 1)
        self.min_p = _check.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = _check.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _check.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _check.number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        if self.seed is not None:
            self.seed = _check.integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.seed == -1:  # How many clients ask for no seed.
            self.seed = None
        for name, least in (("logprobs", 0), ("prompt_logprobs", 0), ("max_tokens", 0), ("truncate_prompt_tokens", -1)):
            if not isinstance(getattr(self, name), Default | None):
                setattr(self, name, _check.integer(name, getattr(self, name), least))
        if self.truncate_prompt_tokens == 0:
            raise _check.refuse("truncate_prompt_tokens", 0, "at least 1, or -1 for as many as fit")
        self.truncation_side = _check.choice("truncation_side", self.truncation_side, ("left", "right"))
        if not isinstance(self.min_tokens, Default):
            most = None if isinstance(self.max_tokens, Default) else self.max_tokens
            self.min_tokens = _check.integer("min_tokens", self.min_tokens, 0, most)
        if isinstance(self.max_tokens, Default):
            self.max_tokens = Default(max(self.max_tokens, self.min_tokens))
        self.logit_bias = _logit_bias(self.logit_bias)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = _strings("stop", stop, MAX_STOP_STRINGS, MAX_STOP_STRING_LENGTH)
        self.bad_words = _strings("bad_words", self.bad_words, MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH)
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS)
        self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids, MAX_ALLOWED_TOKEN_IDS)
        self.logprob_token_ids = _token_ids("logprob_token_ids", self.logprob_token_ids, MAX_LOGPROB_TOKEN_IDS) or None
        if self.logprob_token_ids:
            self.logprobs = len(self.logprob_token_ids)
        if not isinstance(self.output_kind, RequestOutputKind):
            raise _check.refuse("output_kind", self.output_kind, "a RequestOutputKind")
        if self.allowed_token_ids == []:
            raise _check.refuse("allowed_token_ids", [], "left out, or a list of at least one id")
        for name in ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens", "detokenize"):
            _check.flag(name, getattr(self, name))
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise _check.refuse("structured_outputs", self.structured_outputs, "a StructuredOutputsParams")
        if self.structured_outputs and self.ignore_eos:
            raise RequestError(
                "ignore_eos cannot be combined with structured_outputs, as only the end of sequence can follow a "
                "complete reply. Remove one of them.",
                "ignore_eos",
            )

    @classmethod
    def from_optional(cls, **given: Any) -> Self:
        """None stands for the default, but for `max_tokens`, where it means no limit."""
        return cls(**{name: value for name, value in given.items() if value is not None or name == "max_tokens"})

    def clone(self) -> Self:
        return deepcopy(self)


def checked_copy(params: object, **changes: Any) -> SamplingParams:
    """A copy that later changes to `params` cannot reach, checked again in case earlier ones did."""
    if not isinstance(params, SamplingParams):
        raise _check.refuse("sampling_params", params, "a SamplingParams")
    return replace(params, **changes)


def _token_ids(name: str, ids: object, most: int) -> list[int] | None:
    if ids is None:
        return None
    checked = (
        token if type(token) is int and 0 <= token <= _LARGEST_ID else _check.integer(name, token, 0, _LARGEST_ID)
        for token in _check.items(name, ids, most)
    )
    return list(dict.fromkeys(checked))


def _strings(name: str, given: object, most: int, longest: int) -> list[str] | None:
    if given is None:
        return None
    texts = [_check.text(name, text) for text in _check.items(name, given, most)]
    for text in texts:
        if len(text) > longest:
            raise _check.refuse(name, text, f"at most {longest:,} characters long")
    return texts


def _logit_bias(biases: object) -> dict[int, float] | None:
    if biases is None:
        return None
    if not isinstance(biases, Mapping) or len(biases) > MAX_LOGIT_BIASES:
        raise _check.refuse("logit_bias", biases, f"a mapping of at most {MAX_LOGIT_BIASES:,} token ids to biases")
    checked = {}
    for key, bias in biases.items():
        # JSON has only strings for keys.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) <= 10 else key
        checked[_check.integer("logit_bias", token, 0, _LARGEST_ID)] = _check.number("logit_bias", bias, -100, 100)
    return checked


class GrammarSource(NamedTuple):
    kind: str  # The name of the field.
    text: str  # JSON, unless it is a regex or a grammar.


def grammar_source(params: StructuredOutputsParams) -> GrammarSource:
    """Checks all that can be checked without compiling it."""
    given = {name: value for name in _CONSTRAINTS if (value := getattr(params, name)) is not None}
    if not _check_grammar.flag(f"{PARAM}.json_object", given.get("json_object", False)):
        given.pop("json_object", None)
    if len(given) != 1:
        raise RequestError(
            f"{PARAM} has {' and '.join(given) or 'no constraint'}. Give exactly one of {', '.join(_CONSTRAINTS)}.",
            PARAM,
        )
    ((kind, value),) = given.items()
    name = f"{PARAM}.{kind}"
    match kind:
        case "json_object":
            kind, text = "json", _as_json(name, _with_layout({"type": "object"}, params))
        case "json":
            text = _as_json(name, _with_layout(_json_object(name, value), params))
        case "regex" | "grammar":
            text = _check_grammar.text(name, value)
        case "choice":
            if not (choices := _check_grammar.items(name, value, MAX_GRAMMAR_CHARACTERS)):
                raise _check_grammar.refuse(name, value, "a list of at least one string")
            text = _as_json(name, [_check_grammar.text(f"Each of {name}", choice) for choice in choices])
        case _:
            text = _as_json(name, _json_object(name, value))
    _check_length(name, len(text))
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{name} holds a lone surrogate. Send valid Unicode.", PARAM) from None
    return GrammarSource(kind, text)


def _with_layout(schema: dict[str, Any], params: StructuredOutputsParams) -> dict[str, Any]:
    options: dict[str, Any] = {}
    is_compact = _check_grammar.flag(f"{PARAM}.disable_any_whitespace", params.disable_any_whitespace)
    if is_compact or params.whitespace_pattern == "":
        options = {"whitespace_flexible": False, "whitespace_pattern": None}
    elif params.whitespace_pattern is not None:
        options = {"whitespace_pattern": _check_grammar.text(f"{PARAM}.whitespace_pattern", params.whitespace_pattern)}
    if options and isinstance(own := schema.get("x-guidance") or {}, Mapping):
        schema["x-guidance"] = {**own, **options}
    if _check_grammar.flag(f"{PARAM}.disable_additional_properties", params.disable_additional_properties):
        schema[CLOSED] = True
    return schema


def _json_object(name: str, value: object) -> dict[str, Any]:
    if isinstance(value, str):
        _check_length(name, len(value) - sum(map(value.count, " \t\r\n")))
        try:
            value = json.loads(value)
        except RecursionError:
            raise _too_deep(name) from None
        except ValueError as error:
            raise RequestError(f"{name} is not valid JSON ({error}). Give an object.", PARAM) from None
    if not isinstance(value, Mapping):
        raise _check_grammar.refuse(name, value, "a JSON object, or a string that holds one")
    return dict(value)


def _as_json(name: str, value: object) -> str:
    least_length = 0
    try:
        for level in json_levels(value):  # Measured first, as a Python object may hold the same part many times.
            least_length += sum(len(part) for part in level if isinstance(part, dict | list | tuple | str))
            _check_length(name, least_length)
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise _too_deep(name) from None
    except RequestError:
        raise
    except (TypeError, ValueError) as error:
        raise RequestError(f"{name} cannot be written as JSON ({error}). Use only JSON's values.", PARAM) from None


def _check_length(name: str, length: int) -> None:
    if length > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"{name} is longer than {MAX_GRAMMAR_CHARACTERS:,} characters. Shorten it.", PARAM)


def _too_deep(name: str) -> RequestError:
    return RequestError(f"{name} is nested more than {MAX_NESTING} deep. Move some parts into $defs.", PARAM)

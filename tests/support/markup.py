"""Replies as each family's template writes them, spelled out apart from the parsers, and a tokenizer for them."""

import json
import re

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from support import harmony
from surefoot.frontend.output_processor import Finished, OutputProcessor
from surefoot.frontend.parsers import formats
from surefoot.frontend.parsers.base import ReasoningDelta, ToolCallDelta
from surefoot.outputs import CompletionOutput


def as_json(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def wide(text):
    """DeepSeek's bars and spaces."""
    return text.replace("|", "\uff5c").replace("~", "\u2581")


def bare(value):
    return value if isinstance(value, str) else as_json(value)


def each(write, separator="", around="%s"):
    before, after = around.split("%s")
    return lambda calls: before + separator.join(write(*call) for call in calls) + after


def in_object(name, arguments, **more):
    return as_json({"name": name, "arguments": arguments, **more})


def qwen3_coder(name, arguments):
    texts = {key: as_json(value) if isinstance(value, dict | list) else value for key, value in arguments.items()}
    values = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def glm(gap):
    def write(name, arguments):
        values = (f"<arg_key>{key}</arg_key>{gap}<arg_value>{bare(v)}</arg_value>{gap}" for key, v in arguments.items())
        return f"<tool_call>{name}{gap}{''.join(values)}</tool_call>"

    return each(write, gap)


def dsml(block, tag):
    def write(name, arguments):
        values = (
            f'<{tag}parameter name="{key}" string="{as_json(isinstance(value, str))}">{bare(value)}</{tag}parameter>\n'
            for key, value in arguments.items()
        )
        return f'<{tag}invoke name="{name}">\n{"".join(values)}</{tag}invoke>'

    return each(write, "\n", f"\n\n<{tag}{block}>\n%s\n</{tag}{block}>")


def kimi_k3(name, arguments):
    kinds = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    values = (
        f'<|open|>argument key="{key}" type="{kinds.get(type(value), "number")}"<|sep|>{bare(value)}'
        "<|close|>argument<|sep|>"
        for key, value in arguments.items()
    )
    return f'<|open|>call tool="{name}" index="1"<|sep|>{"".join(values)}<|close|>call<|sep|>'


def deepseek(form, separator):
    before, between, after = wide(f"<|tool~call~begin|>{form}<|tool~call~end|>").split("%s")
    around = wide("<|tool~calls~begin|>%s<|tool~calls~end|>")
    return each(lambda name, arguments: before + name + between + as_json(arguments) + after, separator, around)


def inkling(name, arguments):
    call = as_json({"name": name, "args": arguments}, separators=(",", ":"))
    return f"{name}<|content_invoke_tool_json|>{call}<|end_message|>"


def gemma(opener, closer, quote):
    def value(given):
        if isinstance(given, dict):
            keys = {key: key if key.isidentifier() else value(key) for key in sorted(given)}
            return "{" + ",".join(f"{written}:{value(given[key])}" for key, written in keys.items()) + "}"
        if isinstance(given, list):
            return f"[{','.join(map(value, given))}]"
        return quote + given + quote if isinstance(given, str) else as_json(given)

    return each(lambda name, arguments: f"{opener}call:{name}{value(arguments)}{closer}")


# Each format's parser, and how a list of names and arguments is written in it.
FORMATS = {
    "hermes": (formats.HERMES, each(lambda *call: f"<tool_call>\n{in_object(*call)}\n</tool_call>", "\n")),
    "llama": (formats.LLAMA, each(lambda name, arguments: as_json({"name": name, "parameters": arguments}), "; ")),
    "granite": (formats.GRANITE, each(in_object, ", ", "<|tool_call|>[%s]")),
    "granite 20b": (formats.GRANITE_20B, each(lambda *call: f"<function_call> {in_object(*call)}", "\n")),
    "mistral 7": (formats.MISTRAL_LIST, each(in_object, ", ", "[TOOL_CALLS][%s]")),
    "mistral 13": (formats.MISTRAL, each(lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{as_json(arguments)}")),
    "phi 4 mini": (formats.PHI4_MINI, each(in_object, ", ", "<|tool_call|>[%s]<|/tool_call|>")),
    "phi 4 functools": (formats.PHI4_FUNCTOOLS, each(in_object, ", ", "functools[%s]")),
    "inkling": (formats.INKLING, each(inkling, "<|message_model|>")),
    "kimi k2": (
        formats.KIMI_K2,
        each(
            lambda name, arguments: (
                f"<|tool_call_begin|>functions.{name}:7<|tool_call_argument_begin|>{as_json(arguments)}<|tool_call_end|>"
            ),
            around="<|tool_calls_section_begin|>%s<|tool_calls_section_end|>",
        ),
    ),
    "deepseek v3": (formats.DEEPSEEK_V3, deepseek("function<|tool~sep|>%s\n```json\n%s\n```", "\n")),
    "deepseek v3.1": (formats.DEEPSEEK_V31, deepseek("%s<|tool~sep|>%s", "")),
    "deepseek v3.2": (formats.DEEPSEEK_V32, dsml("function_calls", wide("|DSML|"))),
    "deepseek v4": (formats.DEEPSEEK_V4, dsml("tool_calls", wide("|DSML|"))),
    "deepseek v4.1": (formats.DEEPSEEK_V41, dsml("calls", wide("|DSML| "))),
    "qwen3 coder": (formats.QWEN3_CODER, each(qwen3_coder, "\n")),
    "glm 4.5": (formats.GLM_45, glm("\n")),
    "glm 4.7": (formats.GLM_47, glm("")),
    "kimi k3": (
        formats.KIMI_K3,
        each(
            kimi_k3, around="<|close|>response<|sep|><|open|>tools<|sep|>%s<|close|>tools<|sep|><|close|>message<|sep|>"
        ),
    ),
    "gemma 4": (formats.GEMMA4, gemma("<|tool_call>", "<tool_call|>", '<|"|>')),
    "functiongemma": (formats.FUNCTION_GEMMA, gemma("<start_function_call>", "<end_function_call>", "<escape>")),
    "pythonic": (
        formats.PYTHONIC,
        each(lambda name, given: f"{name}({', '.join(f'{k}={v!r}' for k, v in given.items())})", ", ", "[%s]"),
    ),
}


def markers_in(text):
    found = re.findall(
        r"<\|/?\w+\|>|<\uff5c\S+?\uff5c>|\uff5cDSML\uff5c|\[/?[A-Z_]+\]|</?(?:tool_call|arg_\w+|think)>", text
    )
    return sorted({*found, *re.findall(r'<\|\w+>|<\w+\|>|<\|"\|>|<\w+_function_call>|<escape>', text)})


EOS = "<|eos|>"
MARKERS = markers_in(
    "".join(write([("f", {"a": 1})] * 2) for _, write in FORMATS.values())
    + "<think></think>[THINK][/THINK]<|content_thinking|><|content_text|><|python_tag|><|other|>"
    + '<|channel><channel|><|"|><escape>'
    + "".join(harmony.MARKERS)
)


def write_tokenizer(folder, special, template="{{ messages[-1].content }}"):
    """It has the bytes and every family's markers, which are all special or all not."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens([AddedToken(name, special=special or name == EOS, normalized=False) for name in [EOS, *MARKERS]])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": EOS, "chat_template": template}))
    return str(folder)


def parse_pieces(layout, pieces):
    """The reasoning, the content, each call's name and arguments, and whether a client may run the calls."""
    processor, reasoning, content, calls = OutputProcessor(layout, str), [], [], []
    for number, piece in enumerate(pieces, 1):
        delta = CompletionOutput(0, piece, finish_reason="stop" if number == len(pieces) else None)
        for event in processor.push(delta):
            if isinstance(event, ToolCallDelta):
                if event.id:
                    assert event.index == len(calls)
                    calls.append((event.name, []))
                calls[event.index][1].append(event.text)
            elif not isinstance(event, Finished):
                (reasoning if isinstance(event, ReasoningDelta) else content).append(event.text)
    return "".join(reasoning), "".join(content), [(name, "".join(texts)) for name, texts in calls], event.has_calls


def parse(layout, text):
    whole = parse_pieces(layout, [text])
    assert parse_pieces(layout, [*text, ""]) == whole
    return whole[:3]

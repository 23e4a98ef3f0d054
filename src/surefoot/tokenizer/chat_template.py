"""Renders a chat template, and finds by trial runs the form in which it reads a conversation."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes

from surefoot.errors import CheckpointError, RequestError, one_line
from surefoot.tokenizer.messages import IMAGE_MARKS, REASONING_FIELDS, Messages, as_json, without_marks
from surefoot.tokenizer.sandbox import Sandbox

MAX_RENDER_SECONDS = 10  # Of the processor. Some templates take quadratic time in the number of messages.

_END_MARK = "SUREFOOT_MESSAGE_ENDS_HERE"
_PLAIN_ROLES = ("user", "assistant", "system", "tool")
_OTHER_NAMES = {"developer": "system", "function": "tool"}  # OpenAI's newer and older ones.
_TRIALS = (("user",), ("user", "assistant", "user"), ("system", "user"), ("user", "assistant", "tool"))
_TRIAL_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
_TRIAL_TOOL = {"type": "function", "function": {"name": "f", "description": "a", "parameters": _TRIAL_PARAMETERS}}


class _CallForm(NamedTuple):
    """How a template must be given earlier calls."""

    takes_objects: bool = True  # As their arguments.
    takes_text: bool = False
    no_content: str | None = ""  # What stands for the content of a turn that has only calls.
    takes_reasoning_beside_content: bool = True  # gpt-oss's writes either as the reasoning, and refuses both.

    def fitted(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["content"] and message.get("reasoning") and not self.takes_reasoning_beside_content:
            both = f"{message['reasoning']}\n\n{message['content']}"
            message = {name: each for name, each in message.items() if name not in REASONING_FIELDS} | {"content": both}
        calls = [
            call | {"function": call["function"] | {"arguments": self._arguments(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        return message | {"tool_calls": calls, "content": message["content"] or self.no_content}

    def _arguments(self, given: object) -> object:
        if isinstance(given, Mapping) and self.takes_objects:
            return given
        if not self.takes_text:
            return {}  # The call stays in the conversation, so refusing it would refuse every later turn too.
        return given if isinstance(given, str) or self.takes_objects else as_json(given)


class ChatTemplate:
    def __init__(self, source: str, origin: str, named_tokens: Mapping[str, str], content_format: str = "auto") -> None:
        self._content_format = content_format
        self.source = source
        sandbox = Sandbox()
        try:
            tree = sandbox.parse(source)
            self.roles = frozenset(_named_roles(tree))
            self.date_formats = frozenset(_date_formats(tree))
            self._template = sandbox.from_tree(tree, {"tools": None, "documents": None, **named_tokens})
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"The chat template in {origin} has an error on line {error.lineno}: {one_line(error)}. "
                "Fix it, or give another with --chat-template."
            ) from error

    @cached_property
    def sample(self) -> str:
        """Some plain conversations, which show how it marks turns."""
        return "\n".join(self._trial(roles, self._roles_with_parts) for roles in _TRIALS)

    @cached_property
    def takes_system(self) -> bool:
        return _trial_text(0) in self._trial(("system", "user"), self._roles_with_parts)

    @cached_property
    def refused_system_places(self) -> Collection[str]:
        """Where a system message makes it raise an error: "first", "second" (after another) or "later"."""
        trials = {
            "first": ("system", "user"),
            "second": ("system", "system", "user"),
            "later": ("user", "assistant", "system", "user"),
        }
        if not self._trial(("user", "assistant", "user"), self._roles_with_parts):
            return ()
        return [place for place, roles in trials.items() if not self._trial(roles, self._roles_with_parts)]

    @cached_property
    def takes_one_call_a_turn(self) -> bool:
        one, two = (self._prints_calls(self._call_form, {"a": _trial_text(0)}, count) for count in (1, 2))
        return one and not two

    def with_known_roles(self, messages: Messages) -> Messages:
        known = []
        for index, message in enumerate(messages):
            if (role := message["role"]) not in self.roles:
                role = _OTHER_NAMES.get(role) or role
                if role not in _PLAIN_ROLES:
                    raise RequestError(
                        f"messages[{index}] has the role {role[:40]!r}, which the chat template does not know. "
                        "Use system, user, assistant or tool.",
                        "messages",
                    )
            known.append(message | {"role": role})
        return known

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        if (tools := variables.get("tools")) and self._takes_tools_in_a_message:
            messages = _with_tools_in_a_message(messages, tools)
        elif tools and self._takes_xml_tools:
            variables = {"xml_tools": tools, **variables}
        has_calls = any("tool_calls" in message for message in messages)  # The trials are run only once needed.
        forms = self._roles_with_parts, self._call_form if has_calls else None
        try:
            return self._render(messages, variables, *forms)
        except TemplateError:
            if (tools := [*map(_with_texts, given := variables.get("tools") or ())]) == [*given]:
                raise
            return self._render(messages, {**variables, "tools": tools}, *forms)

    def render_unfinished(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        """Render up to the end of the last message's content, leaving out whatever closes its turn."""
        *earlier, last = messages
        # The space after the mark shows whether the template trims content; if it does, ours is trimmed too.
        marked = self.render([*earlier, {**last, "content": f"{last['content']}{_END_MARK} "}], variables)
        text, mark, rest = marked.rpartition(_END_MARK)
        if not mark or any(part.strip() not in text for part in IMAGE_MARKS.split(last["content"])[::2]):
            raise RequestError(
                "The chat template changes or drops the last message, so it cannot be continued. "
                "Leave out continue_final_message.",
                "continue_final_message",
            )
        return text if rest.startswith(" ") else text.rstrip()

    @cached_property
    def _roles_with_parts(self) -> Collection[str]:
        """Those whose content it reads only as a list of parts: the fewest with which it prints the most."""
        if self._content_format != "auto":  # As in vLLM, a tool's result is text in either format.
            return {*_PLAIN_ROLES, *self.roles} - {"tool"} if self._content_format == "openai" else ()

        def printed(with_parts: Collection[str]) -> int:
            texts = [self._trial(roles, with_parts) for roles in _TRIALS]
            return sum(_trial_text(n) in text for text in texts if "'type'" not in text for n in range(3))

        choices = [*(_PLAIN_ROLES[:count] for count in range(4)), {*_PLAIN_ROLES, *self.roles}]
        return max(choices, key=printed)

    @cached_property
    def _takes_tools_in_a_message(self) -> bool:
        """As Phi-4-mini's does: only as text, in a field of the system message."""
        system = {"role": "system", "content": "a", "tools": _trial_text(0)}
        return self._prints([system, {"role": "user", "content": "a"}], {}) and not self._prints_tools("tools")

    @cached_property
    def _takes_xml_tools(self) -> bool:
        """SmolLM3's first template knows them only by that name."""
        return self._prints_tools("xml_tools") and not self._prints_tools("tools")

    def _prints_tools(self, variable: str) -> bool:
        function = {"name": _trial_text(0), "description": "a", "parameters": _TRIAL_PARAMETERS}
        return self._prints([{"role": "user", "content": "a"}], {variable: [_TRIAL_TOOL | {"function": function}]})

    @cached_property
    def _takes_reasoning_as_a_part(self) -> bool:
        """As Mistral's do: only among the parts of the content."""
        user = {"role": "user", "content": "a"}
        turn = {"role": "assistant", "content": "a", "reasoning": _trial_text(0)}
        fields = dict.fromkeys(REASONING_FIELDS, _trial_text(0))
        with suppress(TemplateError):
            text = self._run([user, _with_reasoning_as_a_part(turn) | dict.fromkeys(REASONING_FIELDS, "")], {})
            return _reads_parts(text) and not self._prints([user, turn | fields], {})
        return False

    def _prints(self, messages: Messages, variables: Mapping[str, Any]) -> bool:
        with suppress(TemplateError):
            return _trial_text(0) in self._run(messages, variables)
        return False

    @cached_property
    def _call_form(self) -> _CallForm:
        for no_content in ("", None):
            takes_objects = self._prints_calls(_CallForm(True, False, no_content), {"a": _trial_text(0)})
            takes_text = self._prints_calls(_CallForm(False, True, no_content), f'{{"a": "{_trial_text(0)}')
            if takes_objects or takes_text:
                form, both = _CallForm(takes_objects, takes_text, no_content), ("content", *REASONING_FIELDS)
                takes_both = self._prints_calls(form, {"a": _trial_text(0)}, beside=dict.fromkeys(both, "a"))
                return form._replace(takes_reasoning_beside_content=takes_both)
        return _CallForm()

    def _prints_calls(
        self, form: _CallForm, arguments: object, count: int = 1, beside: Mapping[str, str] | None = None
    ) -> bool:
        ids = [f"call{index:05}" for index in range(count)]  # Mistral's templates insist on nine characters.
        calls = [{"id": each, "type": "function", "function": {"name": "f", "arguments": arguments}} for each in ids]
        messages: Messages = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": calls, **(beside or {})},
            *({"role": "tool", "content": "a", "tool_call_id": each} for each in ids),
        ]
        with suppress(TemplateError):
            text = self._render(messages, {"tools": [_TRIAL_TOOL]}, self._roles_with_parts, form)
            return text.count(_trial_text(0)) >= count
        return False

    def _trial(self, roles: tuple[str, ...], with_parts: Collection[str]) -> str:
        messages = [{"role": role, "content": _trial_text(index)} for index, role in enumerate(roles)]
        with suppress(TemplateError):
            return self._render(messages, {"add_generation_prompt": True}, with_parts)
        return ""

    def _render(
        self,
        messages: Messages,
        variables: Mapping[str, Any],
        with_parts: Collection[str],
        call_form: _CallForm | None = None,
    ) -> str:
        messages = [self._with_parts(message, message["role"] in with_parts) for message in messages]
        if any(each.get("reasoning") for each in messages) and self._takes_reasoning_as_a_part:
            messages = [*map(_with_reasoning_as_a_part, messages)]
        return self._run(messages, variables, call_form)

    def _with_parts(self, message: dict[str, Any], even_for_text: bool) -> dict[str, Any]:
        """An image stays a mark in the text unless the template has a way to write it."""
        texts = IMAGE_MARKS.split(message["content"])[::2]
        if len(texts) > 1 and message["role"] in self._roles_with_images:
            parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
            return message | {"content": [part for part in parts[1:] if part.get("text") != ""]}
        return message | {"content": [{"type": "text", "text": message["content"]}]} if even_for_text else message

    @cached_property
    def _roles_with_images(self) -> Collection[str]:
        """Those in whose content it writes something for an image."""

        def rendered(roles: tuple[str, ...], role: str, images: int) -> str:
            parts = [{"type": "text", "text": _trial_text(0)}, *[{"type": "image"}] * images]
            messages = [
                self._with_parts({"role": each, "content": "a"}, each in self._roles_with_parts) for each in roles
            ]
            with suppress(TemplateError):
                return self._run([each | {"content": parts} if each["role"] == role else each for each in messages], {})
            return ""

        def writes_images(role: str) -> bool:
            roles = next(each for each in _TRIALS if role in each)
            without, with_one = (rendered(roles, role, images) for images in (0, 1))
            return _reads_parts(with_one) and len(with_one) > len(without)

        return [] if self._content_format == "string" else [*filter(writes_images, _PLAIN_ROLES)]

    def _run(self, messages: Messages, variables: Mapping[str, Any], call_form: _CallForm | None = None) -> str:
        chunks, deadline = [], time.thread_time() + MAX_RENDER_SECONDS
        try:
            if call_form:
                messages = [call_form.fitted(each) if "tool_calls" in each else each for each in messages]
            for chunk in self._template.generate({**variables, "messages": messages}):
                chunks.append(chunk)
                if time.thread_time() > deadline:
                    break
            else:
                return "".join(chunks)
        except Exception as error:  # a template is a program, and odd messages can make it fail in any way
            reason = without_marks(one_line(error))
            raise TemplateError(f"The chat template refused these messages: {reason}.", "messages") from error
        raise RequestError(
            f"The chat template takes more than {MAX_RENDER_SECONDS} s on these messages. Send fewer.", "messages"
        )


class TemplateError(RequestError):
    """The template raised an error."""


def _with_texts(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """For a template that joins to its own text a description, or the default of a choice, as gpt-oss's does."""

    def with_text_default(schema: object) -> object:
        if isinstance(schema, Mapping) and schema.keys() & {"enum", "oneOf"}:
            default = schema.get("default", "")
            with suppress(RequestError):  # The template then gives its own reason.
                return schema if isinstance(default, str) else {**schema, "default": as_json(default)}
        return schema

    if not isinstance(function := tool.get("function"), Mapping):
        return tool
    function = {**function, "description": function.get("description") or ""}
    match function:
        case {"parameters": {"properties": {**properties}} as parameters}:
            fitted = {name: with_text_default(schema) for name, schema in properties.items()}
            function["parameters"] = {**parameters, "properties": fitted}
    return {**tool, "function": function}


def _with_tools_in_a_message(messages: Messages, tools: Iterable[Mapping[str, Any]]) -> Messages:
    first, *rest = messages if messages[0]["role"] == "system" else [{"role": "system", "content": ""}, *messages]
    return [first | {"tools": as_json([tool.get("function", tool) for tool in tools], "tools")}, *rest]


def _with_reasoning_as_a_part(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] != "assistant" or not message.get("reasoning"):
        return message
    content = message["content"]
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return message | {"content": [{"type": "thinking", "thinking": message["reasoning"]}, *parts]}


def _trial_text(index: int) -> str:
    return f"31415926{index}"


def _reads_parts(text: str) -> bool:
    """Whether a trial printed the text of its part, and not the part as an object."""
    return _trial_text(0) in text and "'type'" not in text and '"type"' not in text


def _named_roles(tree: nodes.Template) -> Iterator[str]:
    """The strings that it holds a role against."""

    def is_role(node: nodes.Node) -> bool:
        match node:
            case nodes.Getattr(attr=name) | nodes.Name(name=name) | nodes.Const(value=str(name)):
                return name.endswith("role")
        return False

    for test in tree.find_all((nodes.Compare, nodes.Call, nodes.Filter, nodes.Test)):
        if any(map(is_role, test.find_all(nodes.Expr))):
            keys = [id(item.arg) for item in test.find_all(nodes.Getitem)]
            for constant in test.find_all(nodes.Const):
                if isinstance(constant.value, str) and constant.value.isidentifier() and id(constant) not in keys:
                    yield constant.value


def _date_formats(tree: nodes.Template) -> Iterator[str]:
    """Those in which it may print the time. One that it computes is taken to show the day."""
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name == "strftime_now":
            given = getattr(next(iter(call.args), None), "value", None)
            yield given if isinstance(given, str) and given.isprintable() else "%Y-%m-%d"

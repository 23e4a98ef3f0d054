import copy

import pytest
from transformers import AutoTokenizer

from support.chats import encode_chat
from support.tiny import CHAT_TEMPLATE
from surefoot.errors import RequestError
from surefoot.tokenizer.messages import normalize_messages
from surefoot.tokenizer.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
EMPTY = [{"role": "user", "content": ""}]
CONVERSATION = [
    {"role": "system", "content": "Be <brief> & 'kind', café."},
    {"role": "user", "content": " {{ 7 * 7 }} {% raw %} ", "name": "ann"},
    {"role": "assistant", "content": "It is "},
]
CONTINUING = {"continue_final_message": True, "add_generation_prompt": False}
TRIMMING = "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}"
TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "trimming": TRIMMING,
    "whitespace": "{% for m in messages %}\n    {% if m.name %}\n  {{ m.name }}\n    {% endif %}\n{% endfor %}\nend\n",
    "tojson": "{{ messages | tojson }} {{ messages[0] | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}",
    "loops": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}{% endfor %}",
    "generation": "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
    "variables": "{{ bos_token }}{{ pad_token }}{{ unk_token }}{{ tools is none }}{{ documents is none }}{{ mood }}",
    "namespace": "{% set n = namespace(a=0) %}{% for m in messages %}{% set n.a = n.a + 1 %}{% endfor %}{{ n.a }}",
    "date": "{{ strftime_now('%Y') }}",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_rendering_agrees_with_transformers(folder, edit, name):
    edit("tokenizer_config.json", chat_template=TRIMMING + TEMPLATES[name])
    ours, theirs = Tokenizer.open(str(folder)), AutoTokenizer.from_pretrained(folder)
    for prompt in (True, False):
        expected = theirs.apply_chat_template(CONVERSATION, add_generation_prompt=prompt, tokenize=False, mood="calm")
        assert ours.read_chat(CONVERSATION, prompt, template_kwargs={"mood": "calm"}).text == expected


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, TRIMMING], ids=["plain", "trimming"])
@pytest.mark.parametrize("content", ["It is ", "", "<|e", "user"])
def test_continuing_agrees_with_transformers(folder, template, content):
    messages = [*HELLO, {"role": "assistant", "content": content}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, chat_template=template, continue_final_message=True
    )
    assert (
        encode_chat(Tokenizer.open(str(folder), chat_template=template), messages, False, True) == expected["input_ids"]
    )


def test_where_templates_are_found(folder, edit):
    def render(option=None):
        return Tokenizer.open(str(folder), chat_template=option).read_chat(EMPTY).text

    edit("tokenizer_config.json", chat_template=...)
    edit("chat_template.json", chat_template="processor")
    assert render() == "processor"
    edit("tokenizer_config.json", chat_template="settings")
    assert render() == "settings"
    (folder / "chat_template.jinja").write_text("file")
    assert render() == "file"
    (folder / "mine.txt").write_text("path")
    assert render(str(folder / "mine.txt")) == "path"
    assert render("{{ 'inline' }}" + "é" * 5000) == "inline" + "é" * 5000


@pytest.mark.parametrize("saved_again", [False, True])
def test_named_templates(folder, edit, saved_again):
    named = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
    edit("tokenizer_config.json", chat_template=named)
    if saved_again:
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    tokenizer = Tokenizer.open(str(folder))
    assert tokenizer.read_chat(EMPTY).text == "default"
    assert tokenizer.read_chat(EMPTY, template_kwargs={"tools": [{"type": "function"}]}).text == "tool_use"


def test_model_without_a_template(folder, edit):
    edit("tokenizer_config.json", chat_template=None)
    tokenizer = Tokenizer.open(str(folder))
    assert not tokenizer.has_chat_template
    with pytest.raises(RequestError, match="--chat-template"):
        encode_chat(tokenizer, HELLO)


def test_bad_templates(folder, edit, refused):
    with refused("neither a file nor a Jinja template"):
        Tokenizer.open(str(folder), chat_template="templates/typo.jinja")
    edit("tokenizer_config.json", chat_template=[7])
    with refused("a string or a list of named templates"):
        Tokenizer.open(str(folder))
    edit("tokenizer_config.json", chat_template="\n{% if %}")
    with refused("tokenizer_config.json .* line 2.*--chat-template"):
        Tokenizer.open(str(folder))
    assert Tokenizer.open(str(folder), chat_template=CHAT_TEMPLATE).has_chat_template


def test_content_parts_are_joined_and_the_messages_left_alone(folder):
    tokenizer = Tokenizer.open(str(folder), chat_template=TRIMMING)
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "{{ 1 + 1 }}"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]
    before = copy.deepcopy(messages)
    assert tokenizer.read_chat(messages).text == "[one\n{{ 1 + 1 }}][]"
    assert messages == before


def test_no_text_that_a_client_sees_has_the_mark_of_an_image(folder):
    """A chat's `echo` repeats a message's content."""
    parts = [{"type": "text", "text": "one "}, {"type": "image", "image": b"\0"}, {"type": "text", "text": "two"}]
    messages = [{"role": "assistant", "content": parts}]
    assert normalize_messages(messages)[0]["content"] == "one two"
    tokenizer = Tokenizer.open(str(folder), chat_template="{{ raise_exception(messages[0].content) }}")
    with pytest.raises(RequestError, match=r"messages: one two\.$"):
        tokenizer.read_chat(messages)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one message"),
        ("Hello", "at least one message"),
        (["Hello"], r"messages\[0\] must be an object with a role"),
        ([*HELLO, {"content": "x"}], r"messages\[1\] must be an object with a role"),
        ([{"role": "user"}], "content must be a string"),
        ([{"role": "user", "content": 5}], "content must be a string"),
        ([{"role": "user", "content": [{"type": "video_url"}]}], "has the type 'video_url'"),
        ([{"role": "user", "content": [{"type": "text", "text": None}]}], r"content\[0\] must have the form"),
        ([{"role": "user", "content": "\udc00"}], "lone surrogate"),
    ],
)
def test_bad_messages(folder, messages, message):
    with pytest.raises(RequestError, match=message) as caught:
        encode_chat(Tokenizer.open(str(folder)), messages)
    assert caught.value.param == "messages"


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ("{{ raise_exception('Roles must\nalternate') }}", {}, "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", {}, "refused these messages"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{{ [messages][0].pop() }}", {}, "unsafe"),
        ("{{ [].append.__self__.__class__.__name__ }}", {}, "unsafe"),
        ("{{ messages.__class__.__name__ }}", {}, "unsafe"),
        (TRIMMING, {"continue_final_message": True}, "cannot be combined"),
        ("{{ messages[0].content | upper }}", CONTINUING, "cannot be continued"),
        (TRIMMING, {"template_kwargs": {"messages": []}}, "cannot set messages"),
        (TRIMMING, {"template_kwargs": ["a"]}, "must be an object"),
    ],
)
def test_failures_while_rendering_are_request_errors(folder, template, options, message):
    with pytest.raises(RequestError, match=message):
        Tokenizer.open(str(folder), chat_template=template).read_chat(HELLO, **options)


def test_a_template_may_keep_a_queue_and_each_render_starts_it_anew(folder):
    template = (
        "{% set queue = namespace(ids=[]) %}{% set plain = ['first'] %}{% for m in messages %}"
        "{% set _ = queue.ids.append(m.role) %}{% set _ = plain.append(loop.index) %}{{ m.content }}{% endfor %}"
        "{{ queue.ids.pop(0) }} {{ queue.ids | tojson }} {{ plain }}"
    )
    tokenizer = Tokenizer.open(str(folder), chat_template=template)
    for _ in range(2):
        assert tokenizer.read_chat(HELLO * 2).text == """HelloHellouser ["user"] ['first', 1, 2]"""

"""Harmony as gpt-oss writes it, and a short template that is as strict as its own."""

MARKERS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
NEXT = "<|end|><|start|>assistant"
ANALYSIS, PREAMBLE, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
# The first is the documented one, and the second is the template's.
CALL_HEADERS = (
    "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>",
    " to=functions.%s<|channel|>commentary json<|message|>",
    "<|channel|>commentary to=functions.%s<|constrain|>json<|message|>",
    "<|channel|>analysis to=functions.%s<|message|>",
)
TEMPLATE = (
    "<|start|>system<|message|>Effort {{ reasoning_effort | default('medium') }}"
    "{% for tool in tools or () %}{{ ' ' + tool.function.name + ': ' + tool.function.description }}"
    "{% for each in (tool.function.parameters | default({})).get('properties', {}).values() %}"
    "{{ ' = ' + each.default if each.enum and each.default is defined }}{% endfor %}{% endfor %}<|end|>"
    "{% for m in messages %}"
    "{% if m.tool_calls %}"
    "{{ raise_exception('Both') if m.content and m.thinking }}"
    "{% if m.content or m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)

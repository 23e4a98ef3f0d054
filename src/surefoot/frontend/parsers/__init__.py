"""Splits a chat reply's text into reasoning, content and tool calls. Whole and streamed replies share every line."""

from surefoot.frontend.parsers.hermes import HERMES
from surefoot.frontend.parsers.qwen3_coder import QWEN3_CODER
from surefoot.frontend.parsers.reasoning import ReasoningFormat

TOOL_FORMATS = {"hermes": HERMES, "qwen3_coder": QWEN3_CODER, "qwen3_xml": QWEN3_CODER}
REASONING_FORMATS = {
    "qwen3": ReasoningFormat("<think>", "</think>", ends_at_a_call=True),
    "deepseek_r1": ReasoningFormat("<think>", "</think>", ends_at_a_call=False),
}

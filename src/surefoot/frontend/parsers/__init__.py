"""The forms in which models write reasoning and tool calls, a file each, by their names in vLLM."""

from surefoot.frontend.parsers.hermes import HERMES
from surefoot.frontend.parsers.qwen3_coder import QWEN3_CODER
from surefoot.frontend.parsers.reasoning import ReasoningParser

TOOL_PARSERS = {"hermes": HERMES, "qwen3_coder": QWEN3_CODER, "qwen3_xml": QWEN3_CODER}
REASONING_PARSERS = {
    "qwen3": ReasoningParser("<think>", "</think>", ends_at_a_call=True),
    "deepseek_r1": ReasoningParser("<think>", "</think>", ends_at_a_call=False),
}

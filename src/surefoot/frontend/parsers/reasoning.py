"""How a family marks its reasoning."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# Whether a reply is reasoning from its first token on, or only if it begins with an opener.
Start = Literal["certain", "possible"]


@dataclass(frozen=True, kw_only=True)
class ReasoningParser:
    """`opener REASONING closer bridge`, and then the content or the calls."""

    name: str
    signature: str  # A pattern that the family's template writes.
    opener: str
    closer: str
    is_expected: bool = False  # A reply begins with reasoning even if neither it nor the prompt has the opener.
    ignores_switch: bool = False  # Its models may write the markers though thinking is off.
    bridge: str = ""
    other_openers: tuple[str, ...] = ()  # They are read, and never forced.
    other_closers: tuple[str, ...] = ()
    content_opener: str = ""  # Around content, in a family that marks that too.
    content_closer: str = ""
    other_markup: tuple[str, ...] = ()  # It is left out of the content.
    # The reply is a row of blocks, of which any may be reasoning. Each begins with the bridge, and perhaps a name.
    has_blocks: bool = False
    # For each value of `reasoning_effort` that the family was not trained on, the nearest that it was.
    efforts: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers)

    @property
    def closers(self) -> tuple[str, ...]:
        return (self.closer, *self.other_closers)

    @property
    def content_markup(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.bridge, self.content_opener, self.content_closer, *self.other_markup)))

    def start_after(self, prompt: str, thinking: bool) -> Start | None:
        """A template that writes a marker last knows better than a switch that it may not have."""
        end = prompt.rstrip()
        if end.endswith(self.opener.rstrip()):
            return "certain"
        if self.has_blocks:
            return "possible"
        if not (thinking or self.ignores_switch) or end.endswith((self.closer, self.bridge or self.closer)):
            return None
        return "certain" if self.is_expected else "possible"

    def start_within(self, message: str) -> Start | None:
        """For a reply that continues this message."""
        return "certain" if message.rfind(self.opener) > message.rfind(self.closer) else None

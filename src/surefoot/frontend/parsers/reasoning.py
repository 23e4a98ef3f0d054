"""Reasoning that stands between two markers, before the content."""

from dataclasses import dataclass

from surefoot.frontend.parsers.reader import Reader, Reading, Sink


@dataclass(frozen=True)
class ReasoningParser:
    opener: str
    closer: str
    ends_at_a_call: bool  # The model may go on to a tool call without closing.

    def follows(self, prompt: str, thinking: bool) -> bool:
        """A template that writes a marker last knows better than a switch that it may not have."""
        end = prompt.rstrip()
        return end.endswith(self.opener) or (thinking and not end.endswith(self.closer))

    def is_left_open_by(self, message: str) -> bool:
        return message.rfind(self.opener) > message.rfind(self.closer)

    def read(self, reader: Reader, sink: Sink, ends: tuple[str, ...]) -> Reading[None]:
        space = yield from reader.space()
        if not (yield from reader.skip(self.opener)):  # Some templates write it themselves.
            sink(space)
        yield from reader.pour_until(ends, sink)
        yield from reader.skip(self.closer)

"""From a prompt or a chat to the engine core's requests, and from its outputs to text and tool calls."""

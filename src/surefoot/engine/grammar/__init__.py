"""Structured output. `compiler` and what it imports need llguidance, and are imported at the first use."""

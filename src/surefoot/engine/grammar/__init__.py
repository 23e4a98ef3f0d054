"""Structured output. Only `translation` and `compiler` import llguidance, and they are imported at the first use."""

"""Holds replies to grammars, with llguidance."""

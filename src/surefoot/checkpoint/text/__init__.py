"""Tokenizers and conversations."""

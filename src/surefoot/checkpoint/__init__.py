"""Reads a model's files: its config and its weights. Nothing in them is run as code."""

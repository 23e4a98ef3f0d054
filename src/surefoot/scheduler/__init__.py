"""Decides which requests run in each step, and keeps their KV cache blocks."""

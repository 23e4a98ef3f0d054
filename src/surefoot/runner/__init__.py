"""Runs one step on the device."""

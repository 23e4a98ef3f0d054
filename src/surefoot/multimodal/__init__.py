"""Inputs other than text."""

"""Captures and replays steps. It knows no model."""

"""The release. It is part of every fingerprint."""

__version__ = "0.5.0"

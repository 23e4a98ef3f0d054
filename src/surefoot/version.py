"""The release. It is part of every fingerprint."""

__version__ = "0.4.0"

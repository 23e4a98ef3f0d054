"""Kimi-Linear and the text model of Kimi-K3."""

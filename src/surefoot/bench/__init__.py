"""Measures throughput and latency, of an engine in this process or of any OpenAI-compatible server."""

"""Gemma 3 and Gemma 4. Of a multimodal model, only the text."""

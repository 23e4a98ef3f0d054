"""Gemma 3 and Gemma 4. Of a multimodal Gemma 4, only the text."""

"""Speculative decoding: a file for each drafting method, and the choice of the number of drafts."""

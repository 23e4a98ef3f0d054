"""Drafters that make one draft a pass from the hidden states of the target: MTP and EAGLE-3."""

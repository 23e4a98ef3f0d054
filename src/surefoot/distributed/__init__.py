"""Tensor parallelism: how weights are sharded, and how the ranks meet and gather."""

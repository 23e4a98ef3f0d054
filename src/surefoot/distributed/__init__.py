"""Tensor parallelism: how weights are sharded, and how the ranks connect and all-gather."""

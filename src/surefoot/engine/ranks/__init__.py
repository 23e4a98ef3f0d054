"""Tensor parallelism: starting the ranks, and keeping them in step with rank 0."""

"""The ops, memory and stream that a device provides."""

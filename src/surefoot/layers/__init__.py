"""The layers that families shard."""

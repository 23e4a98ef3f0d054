"""The formats in which weights are held."""

"""The model families, a file or a package each, and the decoder loop and the loader that they share."""

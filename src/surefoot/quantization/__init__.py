"""The formats in which weights are held: floats, integers of 8 or 4 bits, FP8, MXFP4 and GGUF's blocks."""

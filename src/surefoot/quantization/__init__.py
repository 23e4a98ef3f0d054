"""The formats in which weights are held: floats, integers that are rounded at load, and FP8 and MXFP4 as stored."""

"""The CPU backend: our C++ kernels, run by a persistent pool behind an in-order queue."""

"""Checks the promise for one model, set of options and machine, against the reference run."""

"""Python's cycle collector, in the processes that are Surefoot's own. Importing this does not import torch."""

import atexit
import gc
import sys


def collect_rarely() -> None:
    """Importing torch makes over 150,000 objects that last. Walking them again and again slows the start and exit."""
    gc.set_threshold(50_000)
    atexit.register(_prepare_last_collection)


def _prepare_last_collection() -> None:
    if "triton" in sys.modules:
        gc.unfreeze()  # Its extension prints a warning for each object of its own that is left.
    else:
        gc.freeze()

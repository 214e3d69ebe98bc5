"""What the benchmarks share."""

import logging
import sys
import time
import warnings
from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared"


def use_shared(*folders):
    """Make the modules in these folders of ``../shared`` importable, and silence the peers."""
    sys.path[:0] = [str(SHARED / folder) for folder in folders]
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def timed(function, *args, **options):
    """A call's result and its CPU seconds."""
    start = time.process_time()
    return function(*args, **options), time.process_time() - start

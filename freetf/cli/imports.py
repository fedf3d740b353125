"""Loading torch and Lightning, which takes most of the time before a command's work begins."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Imports make millions of objects that live for good, which the garbage collector would scan again
    and again as they grow. This changes the whole process, so commands do it and the library does not.
    """
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

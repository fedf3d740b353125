"""Settings of the whole process that speed a command up, and that the library leaves alone."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """A block that imports torch with the garbage collector paused.

    Imports make millions of objects that live for good, which the collector would scan again and again.
    This changes the whole process, so commands do it and the library does not.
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

"""One look for every drawing, and the way from a figure to PNG."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from matplotlib import style
from matplotlib.figure import Figure

MARK = "drawn by freetf"  # near the start of every file, so that ours can be told from the user's
INK, MUTED, FAINT = "#1f2933", "#616e7c", "#e9edf2"
BLUE, ORANGE, RED = "#2563c9", "#f08a12", "#d42a45"
COLOURS = (BLUE, ORANGE, "#17946b", "#8e4ec6", RED, "#0ea5c4", "#8a5a2b", MUTED)

_STYLE = {
    "text.parse_math": False,  # a $ in a run's name is a $
    "font.size": 10,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": FAINT,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


@contextmanager
def drawing(width: float, height: float, constrained: bool = True) -> Iterator[Figure]:
    """A figure of this size in inches, whatever the user's matplotlibrc says. Call `png` inside."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page gives such names as text too
        yield Figure(figsize=(width, height), layout="constrained" if constrained else None)


def png(figure: Figure, dpi: int = 160) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": MARK})
    return buffer.getvalue()

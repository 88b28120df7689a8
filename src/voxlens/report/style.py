"""Matplotlib's settings for every figure. This module is slow to import, so it is imported on use."""

import io
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 9,
    "font.size": 9,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.6,
    "legend.columnspacing": 1.0,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "legend.handletextpad": 0.2,
    "lines.linewidth": 1.4,
    "lines.markersize": 3.2,
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "savefig.dpi": 200,
    "svg.hashsalt": "voxlens",
    "text.parse_math": False,  # A dollar sign in a user-supplied name is literal.
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
}
METADATA_WITHOUT_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


@contextmanager
def apply_style() -> Iterator[None]:
    """Apply `STYLE` within the context, and silence warnings about missing glyphs."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


class NotebookFigure(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=120)
        return buffer.getvalue()


def draw_figure(draw: Callable[[Figure], object], size: tuple[float, float]) -> Figure:
    """Create a figure of `size` inches, and call `draw` on it."""
    with apply_style():
        figure = NotebookFigure(size, layout="constrained")
        draw(figure)
        # Layout creates the ticks, which must get this style.
        if engine := figure.get_layout_engine():
            engine.execute(figure)
    return figure


def render_figure(
    draw: Callable[[Figure], object], size: tuple[float, float], formats: Iterable[str]
) -> dict[str, bytes]:
    """Draw a figure, and return it encoded in each of `formats`."""
    figure, images = draw_figure(draw, size), {}
    with apply_style():
        figure.set_layout_engine(None)  # With an engine, each save would draw the figure twice.
        for file_format in formats:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=file_format, metadata=METADATA_WITHOUT_DATE.get(file_format))
            images[file_format] = buffer.getvalue()
    return images

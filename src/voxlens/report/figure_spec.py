"""A lazily drawn figure with its data, and CSV formatting."""

import csv
import io
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMN_SIZE = (4.2, 3.0)
"""Inches. At this size a figure is legible on a phone, and in one column of a paper."""


@dataclass(frozen=True)
class FigureSpec:
    """A figure and its data. Nothing is drawn until `figure` or `render` is called."""

    name: str
    """The stem of its files, unique in a report."""
    title: str
    caption: str
    draw: "Callable[[Figure], object]"
    """Draws into an empty figure."""
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    """All the plotted data. A cached rendering is reused until it changes."""
    size: tuple[float, float] = COLUMN_SIZE
    detail: bool = False
    """Whether the page collapses it."""

    def create_figure(self) -> "Figure":
        """Draw and return a Matplotlib figure."""
        from voxlens.report.style import draw_figure

        return draw_figure(self.draw, self.size)

    def render(self, formats: Iterable[str]) -> dict[str, bytes]:
        """Return the encoded figure in each of `formats`: svg, pdf or png."""
        from voxlens.report.style import render_figure

        return render_figure(self.draw, self.size, formats)

    def to_csv(self) -> str:
        """Return the plotted data as CSV."""
        return format_csv([self.columns, *self.rows])


def make_file_stem(key: str) -> str:
    """Return a file name stem that is safe on any file system, and unique to `key`."""
    safe = re.sub(r"[^a-z0-9_/]", "", key)[:60]
    return safe.replace("/", "-") + ("" if safe == key else f"_{zlib.crc32(key.encode()):08x}")


def escape_cell(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format `rows` as CSV. NaN, the only value that is unequal to itself, is an empty cell."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [escape_cell(cell) if cell == cell else "" for cell in row] for row in rows
    )
    return text.getvalue()

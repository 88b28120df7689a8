"""Findings, figures, tables and self-contained pages for runs, analyzed models and comparisons."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from voxlens.core.comparison import LayerComparison
from voxlens.core.run_directory import ARCHIVE_PREFIX, RunDirectory
from voxlens.report.comparisons import build_comparison_page
from voxlens.report.page import Page
from voxlens.report.results import read_results
from voxlens.report.run_page import build_run_page
from voxlens.report.seeds import combine_seeds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["draw_figures", "get_comparison_identity", "write_comparison", "write_report"]


def write_report(
    directories: Sequence[Path], out: Path, formats: Sequence[str] = (), separate: bool = False
) -> None:
    """Write the page of the results in `directories`.

    It replaces an earlier page of the same directories, unless that page shows results that have since been
    archived. Any other page of voxlens is archived.

    Args:
        directories: Run or result directories, which are overlaid.
        out: The HTML file.
        formats: Image formats, such as "pdf", in which to save the figures beside the page.
        separate: Do not average runs that differ only in their seed.

    Raises:
        VoxlensError: If a destination holds a file that voxlens did not write.
    """
    archive_counts = {
        os.path.relpath(run.path.resolve(), out.parent.resolve()): len(
            list(run.analysis.glob(f"{ARCHIVE_PREFIX}*"))
        )
        for run in map(RunDirectory, directories)
    }
    _build_page(directories, separate).write(out, formats, identity=repr(sorted(archive_counts.items())))


def write_comparison(comparison: LayerComparison, out: Path, formats: Sequence[str] = ("pdf", "png")) -> None:
    """Write the page `out` and its figures, archiving any different result there."""
    build_comparison_page(comparison).write(out, formats, get_comparison_identity(comparison))


def get_comparison_identity(comparison: LayerComparison) -> str:
    """Return the identity of a comparison: its values and descriptions, since model names are not unique."""
    return repr(replace(comparison, notices=[]))


def draw_figures(source: Sequence[Path] | LayerComparison) -> "dict[str, Figure]":
    """Return the page's figures by name, for result directories or for a comparison."""
    page = build_comparison_page(source) if isinstance(source, LayerComparison) else _build_page(source)
    return {name: figure.create_figure() for name, figure in page.figures.items()}


def _build_page(directories: Sequence[Path], separate: bool = False) -> Page:
    runs = read_results(directories)
    return build_run_page(runs if separate else combine_seeds(runs))

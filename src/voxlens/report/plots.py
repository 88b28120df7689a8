"""The two kinds of plot: lines over layers or steps, and heat maps."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from voxlens.core.results import Estimate
from voxlens.report.figure_spec import FigureSpec
from voxlens.report.results import NO_LAYER

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colors, which stay distinct under the common kinds of color blindness.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GRAY = "#6E6E6E"
MARKERS = "osD^vPX<>"
REFERENCE_STYLES = {
    "Unrelated initialization": (COLORS[1], (4, 2)),
    "Unrelated initialisation": (COLORS[1], (4, 2)),  # As 0.3.0 stored it.
    "Initial weights": (COLORS[3], (5, 1.5, 1, 1.5)),
    "Random weights": (COLORS[3], (5, 1.5, 1, 1.5)),
    "Log-mel": (COLORS[2], (9, 2)),
    "Shuffled labels": (COLORS[4], (2, 2)),
    "Chance": (GRAY, (1, 1.6)),
}
"""The color and dashes that a control has in every figure. A result is always a solid line."""
BASELINE_DASHES = [(6, 1.5, 1, 1.5, 1, 1.5), (2.5, 1), (12, 2, 3, 2), (1, 4)]
"""For other references, which are gray."""
MAX_LEGEND_LAYERS = 7


@dataclass(frozen=True)
class Line:
    """One series of a line chart."""

    label: str
    points: Mapping[Any, Estimate]
    """By layer or by step. One under `NO_LAYER` spans the plot."""
    layers: Sequence[str] = ()
    """The x-axis categories, if the points are by layer."""
    run: str = ""
    color: int | None = 0
    """An index into `COLORS`. None selects the reference's fixed color."""
    reference: bool = False
    shade: float | None = None
    """From 0 to 1, for one of a sequence such as layers or stages. It overrides the color."""
    in_legend: bool = True
    joined: bool = True


def subsample[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced items, including the first and the last."""
    return [
        items[index]
        for index in np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)
    ]


def truncate(name: str, max_length: int) -> str:
    """Return the end of `name`, in at most `max_length` characters."""
    return name if len(name) <= max_length else f"…{name[1 - max_length :]}"


def shorten_layer_names(layers: Sequence[str], max_length: int = 18) -> list[str]:
    """Remove the common dotted prefix, and truncate each name to `max_length`."""
    parts = [name.split(".") for name in layers]
    while parts and all(len(part) > 2 and part[0] == parts[0][0] for part in parts):
        parts = [part[1:] for part in parts]
    return [truncate(".".join(part), max_length) for part in parts]


def get_layer_ticks(layers: Sequence[str], max_ticks: int = 20) -> tuple[range, list[str]]:
    """Return the positions and labels of at most `max_ticks` ticks."""
    stride = max(1, math.ceil(len(layers) / max_ticks))
    return range(0, len(layers), stride), shorten_layer_names(layers)[::stride]


def set_layer_axis(axes: "Axes", layers: Sequence[str], label: str = "Layer", max_ticks: int = 20) -> None:
    """Label the x positions 0, 1, ... with the layer names, rotated if they would overlap."""
    positions, names = get_layer_ticks(layers, max_ticks)
    crowded = len(names) * (1 + max(map(len, names), default=0)) > 2.4 * max_ticks
    axes.set_xticks(positions, names, rotation=90 if crowded else 0)
    axes.set(xlabel=label, xlim=(-0.5, len(layers) - 0.5))
    axes.grid(False, axis="x")


def plot_lines(
    name: str,
    title: str,
    caption: str,
    lines: Sequence[Line],
    label: str,
    *,
    limits: tuple[float, float] | None = None,
    across: str = "Layer",
    marks: Mapping[str, str] | None = None,
    zero: bool = False,
    linear: bool = False,
    relative: bool = False,
    detail: bool = False,
) -> FigureSpec:
    """Plot lines against the step, the layer, or relative depth if the lines' layers differ.

    Args:
        name: The stem of the figure's files.
        title: The heading.
        caption: The text below the figure.
        lines: The series. Empty ones are skipped.
        label: The y-axis label.
        limits: A fixed range for the y axis.
        across: The x-axis label, if the lines have `layers`.
        marks: Layers to highlight, by label.
        zero: Whether to draw a line at zero.
        linear: Whether to keep a linear y axis for values that span orders of magnitude.
        relative: Whether to use relative depth even if all lines have the same layers.
        detail: Whether the page collapses the figure.
    """
    lines = [line for line in lines if line.points]
    orders = list(dict.fromkeys(tuple(line.layers) for line in lines if line.layers))
    relative = relative or len(orders) > 1
    estimates = [estimate for line in lines for estimate in line.points.values()]

    def draw(figure: "Figure") -> None:
        from matplotlib.ticker import MaxNLocator, StrMethodFormatter

        axes = figure.subplots()
        legend = _draw_lines(axes, lines, relative)
        if zero:
            axes.axhline(0, color="black", linewidth=0.8)
        if relative:
            axes.set(xlabel="Relative depth (first layer 0, last layer 1)", xlim=(-0.04, 1.04))
        elif orders:
            set_layer_axis(axes, orders[0], across)
            for mark, layer in (marks or {}).items():
                legend[mark] = axes.axvline(orders[0].index(layer), color="#BBBBBB", linewidth=3, zorder=1)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axes.set_xlabel("Step")
        _set_value_axis(axes, label, limits, [estimate.value for estimate in estimates], linear or zero)
        if len(legend) > 1 or any(line.label == line.run for line in lines):
            # The space keeps Matplotlib from hiding a label that starts with an underscore.
            names = [f" {truncate(text, 45)}" for text in legend]
            widths = sorted((7 + len(text) for text in names), reverse=True)
            columns = max(n for n in range(1, 5) if n == 1 or sum(widths[:n]) <= 68)
            figure.legend(legend.values(), names, loc="outside upper center", ncols=columns)

    rows = [
        (line.run, line.label, x, point.value, point.low, point.high)
        for line in lines
        for x, point in line.points.items()
    ]
    columns = ("run", "line", across.lower() if orders else "step", "value", "low", "high")
    if any(estimate.has_interval for estimate in estimates):
        caption += " Shading and bars are 95% intervals."
    return FigureSpec(name, title, caption.strip(), draw, columns, rows, detail=detail)


def _draw_lines(axes: "Axes", lines: Sequence[Line], relative: bool) -> dict[str, Any]:
    """Draw `lines`, and return a legend handle for each label."""
    from matplotlib import colormaps
    from matplotlib.lines import Line2D

    others = list(dict.fromkeys(x.label for x in lines if x.reference and x.label not in REFERENCE_STYLES))
    styles = {label: (GRAY, BASELINE_DASHES[n % len(BASELINE_DASHES)]) for n, label in enumerate(others)}
    legend = {}
    for line in sorted(lines, key=lambda line: line.reference):
        style: dict[str, Any] = {"color": COLORS[(line.color or 0) % len(COLORS)]}
        if line.reference:
            default_color, dashes = (styles | REFERENCE_STYLES)[line.label]
            style = {
                "color": default_color if line.color is None else style["color"],
                "dashes": dashes,
                "linewidth": 1.2,
            }
        elif line.shade is not None:
            style = {"color": colormaps["viridis"](0.92 * line.shade), "linewidth": 1.1}
        elif len(line.points) <= 30:
            style["marker"] = MARKERS[(line.color or 0) % len(MARKERS)]
        if not line.joined:
            style["linestyle"] = ""
        if line.in_legend:
            shared = line.reference and line.color is not None  # It is drawn in each run's color.
            entry: dict[str, Any] = style | ({"color": GRAY} if shared else {})
            legend[line.label] = Line2D([], [], **entry)
        values, low, high = zip(*((p.value, p.low, p.high) for p in line.points.values()), strict=True)
        band: dict[str, Any] = {"color": style["color"], "alpha": 0.16, "linewidth": 0}
        if NO_LAYER in line.points or (line.reference and len(values) == 1 and len(line.layers) <= 1):
            axes.axhline(values[0], **style)
            if not math.isnan(high[0] - low[0]):
                axes.axhspan(low[0], high[0], **band)
            continue
        xs: list[float] = [line.layers.index(x) for x in line.points] if line.layers else list(line.points)
        if relative:
            xs = [x / max(len(line.layers) - 1, 1) for x in xs]
        style.setdefault("marker", "o" if len(xs) == 1 else "")
        axes.plot(xs, values, zorder=2 if line.reference else 3, **style)
        has_interval = [point.has_interval for point in line.points.values()]
        if all(has_interval) and len(xs) > 1 and line.joined:
            axes.fill_between(xs, low, high, **band)
        elif any(has_interval):
            axes.vlines(xs, low, high, color=style["color"], linewidth=1)
    return legend


def _set_value_axis(
    axes: "Axes", label: str, limits: tuple[float, float] | None, values: Sequence[float], linear: bool
) -> None:
    from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

    axes.set_ylabel(textwrap.fill(truncate(label, 70), 36))
    finite = [value for value in values if math.isfinite(value)] or [0]
    if limits and math.isfinite(span := limits[1] - limits[0]):
        axes.set_ylim(min(limits[0], *finite) - 0.02 * span, max(limits[1], *finite) + 0.02 * span)
    elif not linear and 0 < 50 * min(finite) < max(finite) and "dB" not in label:
        # The default labels of a log scale use mathtext, which the style disables.
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if max(finite) < 1000 * min(finite) else (1,)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_locator(NullLocator())


def draw_heatmap(
    axes: "Axes", values: Any, limits: tuple[float, float], extent: Any = None, **options: Any
) -> Any:
    """Draw a heat map with row 0 at the bottom. NaN is left blank."""
    axes.grid(False)
    options = {"origin": "lower", "aspect": "auto", "interpolation": "none"} | options
    return axes.imshow(values, extent=extent, vmin=limits[0], vmax=limits[1], **options)

"""Figures of the classes that a probe confuses: at its best layer, and by depth."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from voxlens.report import plots
from voxlens.report.figure_spec import FigureSpec, make_file_stem
from voxlens.report.probe_files import ProbeRecord

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_CLASSES = 64
MAX_PAIRS = 15
OMITTED_TARGETS = ("phone_token", "word", "speaker", "source_speaker", "target_speaker")
"""Their confusions are drawn only if nothing else was probed."""


def _plot_matrix(name: str, title: str, classes: list[str], counts: np.ndarray) -> FigureSpec:
    from scipy.cluster.hierarchy import leaves_list, linkage

    shown = np.argsort(-counts.sum(1), kind="stable")[:MAX_CLASSES]
    fractions = (counts / counts.sum(1, keepdims=True))[np.ix_(shown, shown)]
    distances = 1 - np.sqrt((fractions + fractions.T) / 2)[np.triu_indices(len(shown), 1)]
    order = leaves_list(linkage(distances, "average"))
    fractions, names = fractions[np.ix_(order, order)], [classes[index] for index in shown[order]]

    def draw(figure: "Figure") -> None:
        axes, ticks = figure.subplots(), [plots.truncate(label, 14) for label in names]
        image = plots.draw_heatmap(axes, fractions, (0, 0.5), origin="upper", cmap="Blues")
        font_size = min(8, 360 / len(names))
        axes.set_xticks(range(len(names)), ticks, rotation=90, fontsize=font_size)
        axes.set_yticks(range(len(names)), ticks, fontsize=font_size)
        axes.set(xlabel="Prediction", ylabel="Label")
        figure.colorbar(image, label="Fraction of the label's rows", pad=0.02, aspect=35, extend="max")

    caption = "Held-out predictions at the best layer. Classes that are confused are placed together."
    if len(classes) > len(names):
        caption += f" These are the {len(names)} most frequent of {len(classes):,} classes."
    rows = [(label, *row) for label, row in zip(names, fractions.round(4).tolist(), strict=True)]
    size = (6.5, 5.8) if len(names) > 20 else (4.2, 3.6)
    return FigureSpec(name, title, caption, draw, ("label", *names), rows, size)


def _plot_pairs(name: str, title: str, classes: list[str], counts: Mapping[str, np.ndarray]) -> FigureSpec:
    layers, stacked = list(counts), np.stack(list(counts.values()))
    first, second = np.triu_indices(len(classes), 1)
    errors, totals = stacked[:, first, second] + stacked[:, second, first], stacked.sum(2)
    # Each layer has an equal part in the choice, whatever its accuracy.
    shares = (errors / np.maximum(errors.sum(1, keepdims=True), 1)).sum(0)
    pairs = np.argsort(-shares, kind="stable")[:MAX_PAIRS]
    rates = (errors / np.maximum(totals[:, first] + totals[:, second], 1))[:, pairs].T
    names = [f"{classes[first[pair]]} / {classes[second[pair]]}" for pair in pairs]

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        image = plots.draw_heatmap(axes, rates, (0, max(rates.max(), 0.01)), origin="upper", cmap="Blues")
        axes.set_yticks(range(len(names)), [plots.truncate(label, 24) for label in names])
        plots.set_layer_axis(axes, layers, max_ticks=14)
        figure.colorbar(image, label="Fraction confused", pad=0.02)

    caption = (
        "The pairs of classes that cause the most errors, in that order. A cell is the fraction of the two "
        "classes' held-out rows that are predicted as the other one."
    )
    rows = [(label, *row) for label, row in zip(names, rates.round(4).tolist(), strict=True)]
    return FigureSpec(name, title, caption, draw, ("pair", *layers), rows)


def plot_confusions(probed: ProbeRecord) -> Iterator[FigureSpec]:
    """Yield the confusion figures of each target that has three classes or more."""
    for target, measure in probed.settings.targets.items():
        if target in OMITTED_TARGETS and len(probed.settings.targets) > 1:
            continue
        fits = {layer: fit for (name, layer), fit in probed.fits.items() if name == target}
        names = {layer: list(map(str, fit.classes)) for layer, fit in fits.items() if fit.classes is not None}
        classes = list(dict.fromkeys(label for labels in names.values() for label in labels))
        if len(classes) < 3:
            continue
        counts = {layer: np.zeros((len(classes), len(classes)), np.int64) for layer in fits}
        for layer, fit in fits.items():  # A rare class may be missing from a layer's sample.
            indices = list(map(classes.index, names[layer]))
            counts[layer][np.ix_(indices, indices)] = fit.count_confusions()
        best = max(counts, key=lambda layer: counts[layer].trace() / counts[layer].sum())
        stem, title = f"{make_file_stem(target)}_confusions", f"{measure.label} confusions"
        if len(counts) > 1:
            yield _plot_pairs(f"{stem}_by_layer", f"{title} by layer", classes, counts)
        yield _plot_matrix(stem, f"{title} at {best}", names[best], fits[best].count_confusions())

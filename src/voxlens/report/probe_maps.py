"""Figures of the series that `probe` writes: bands, spectrograms, singular values and recovery."""

from collections.abc import Iterator, Mapping
from itertools import pairwise, product
from typing import TYPE_CHECKING

import numpy as np

from voxlens.core.results import CONDITIONS, Estimate
from voxlens.report import plots
from voxlens.report.figure_spec import FigureSpec, make_file_stem
from voxlens.report.probe_files import ProbeRecord
from voxlens.report.probe_profiles import get_control_condition
from voxlens.report.profiles import INTACT, get_axis_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WEIGHTS = ("trained", "initial")
DYNAMIC_RANGE = 70
"""dB shown below a spectrogram's peak."""


def _get_weight_labels(probed: ProbeRecord) -> dict[str, str]:
    return {"trained": "Trained", "initial": CONDITIONS[get_control_condition(probed)].label}


def _stack_layers(series: Mapping[str, list[float]], layers: list[str], height: int) -> np.ndarray:
    """Return a (height, layers) array, with NaN where a layer has no value."""
    table = np.full((height, len(layers)), np.nan)
    for column, layer in enumerate(layers):
        values = series.get(layer, [])
        table[: len(values), column] = values
    return table


def _plot_band_energies(probed: ProbeRecord) -> FigureSpec:
    edges, layers = probed.settings.band_edges, list(probed.series["trained", "band_energy"])
    tables = {w: _stack_layers(probed.series[w, "band_energy"], layers, len(edges) - 1) for w in WEIGHTS}

    def draw(figure: "Figure") -> None:
        grid = figure.subplots(1, 2, sharey=True)
        limits = min(0, float(np.nanmin(list(tables.values())))), 1
        for axes, (weights, table) in zip(grid, tables.items(), strict=True):
            image = plots.draw_heatmap(axes, table, limits, (-0.5, len(layers) - 0.5, 0, edges[-1] / 1000))
            plots.set_layer_axis(axes, layers, max_ticks=13)
            axes.set_title(_get_weight_labels(probed)[weights])
        grid[0].set_ylabel("Frequency (kHz)")
        figure.colorbar(image, ax=grid, label="Spearman correlation", pad=0.02)

    rows = [
        (weights, layer, *band, value)
        for weights in WEIGHTS
        for layer, values in probed.series[weights, "band_energy"].items()
        for band, value in zip(pairwise(edges), values, strict=True)
    ]
    caption = "Held-out correlation between each band's log energy and its linear regression on a layer."
    columns = ("weights", "layer", "low_hz", "high_hz", "spearman")
    return FigureSpec("probe_bands", "Band energy, from each layer", caption, draw, columns, rows, (6.5, 2.8))


def _plot_spectrograms(probed: ProbeRecord) -> FigureSpec:
    arrays, layer, nyquist = (
        probed.spectrograms,
        str(probed.spectrograms["layer"]),
        probed.settings.sample_rate / 2,
    )
    kinds = [kind for kind in ("wideband", "narrowband") if f"{kind}_trained" in arrays]
    sources = {"target": "Recording", **_get_weight_labels(probed)}
    shown = [(kind, source) for kind, source in product(kinds, sources) if f"{kind}_{source}" in arrays]

    def draw(figure: "Figure") -> None:
        grid = figure.subplots(len(kinds), 3, sharey=True, sharex="row", squeeze=False)
        for kind, row in zip(kinds, grid, strict=True):
            seconds, peak = arrays[f"{kind}_seconds"], float(np.nanmax(arrays[f"{kind}_target"]))
            for axes, (source, heading) in zip(row, sources.items(), strict=True):
                if (kind, source) in shown:
                    values = arrays[f"{kind}_{source}"].T
                    half = nyquist / (len(values) - 1) / 2000
                    extent = (seconds[0], seconds[-1], -half, nyquist / 1000 + half)
                    image = plots.draw_heatmap(axes, values, (peak - DYNAMIC_RANGE, peak), extent)
                axes.set(title=heading, xlabel="Time (s)", ylim=(0, nyquist / 1000))
            row[0].set(title=f"Recording, {kind}", ylabel="Frequency (kHz)")
            figure.colorbar(image, ax=row, label="Magnitude (dB)", pad=0.02)

    rows = [
        (kind, source, round(seconds, 5), *frame)
        for kind, source in shown
        for seconds, frame in zip(
            arrays[f"{kind}_seconds"].tolist(),
            arrays[f"{kind}_{source}"].astype(float).round(1).tolist(),
            strict=True,
        )
    ]
    width = max(map(len, rows))
    columns = ["spectrum", "source", "seconds", *(f"bin_{index}_db" for index in range(width - 3))]
    caption = (
        f"A scored utterance and its Itakura-Saito regression on layer {layer}, under 4 ms (wideband) and "
        "32 ms (narrowband) Blackman windows."
    )
    padded = [(*row, *[""] * (width - len(row))) for row in rows]
    return FigureSpec(
        "probe_spectrograms",
        f"Spectrograms decoded from {layer}",
        caption,
        draw,
        columns,
        padded,
        (6.5, 2.2 * len(kinds)),
    )


def _plot_singular_values(probed: ProbeRecord) -> FigureSpec:
    bands = {"baseband": "below 80 Hz", "wideband": "above 80 Hz"}
    series = {(w, band): probed.series[w, f"{band}_singular_values"] for w, band in product(WEIGHTS, bands)}
    layers = list(series["trained", "baseband"])
    height = max(len(values) for by_layer in series.values() for values in by_layer.values())

    def draw(figure: "Figure") -> None:
        grid = figure.subplots(2, 2, sharex=True, sharey=True)
        logs = np.log10(
            np.maximum([_stack_layers(values, layers, height) for values in series.values()], 1e-30)
        )
        # Quantiles, so that a few dead directions don't dominate the scale.
        top = float(np.nanmax(logs))
        limits = max(float(np.nanquantile(logs, 0.02)), top - 5), top
        for axes, (weights, band), table in zip(grid.flat, series, logs, strict=True):
            image = plots.draw_heatmap(axes, table, limits, (-0.5, len(layers) - 0.5, 0.5, height + 0.5))
            plots.set_layer_axis(axes, layers, max_ticks=13)
            axes.set(title=f"{_get_weight_labels(probed)[weights]}, {bands[band]}", ylabel="Rank")
            axes.label_outer()
        figure.colorbar(image, ax=grid, label="log10 singular value", pad=0.02, aspect=35, extend="min")

    rows = [
        (*key, layer, rank, value)
        for key, by_layer in series.items()
        for layer, values in by_layer.items()
        for rank, value in enumerate(values, 1)
    ]
    caption = (
        "Sorted singular values of each layer's centered activations after a second-order Linkwitz-Riley "
        "crossover, divided by the root of the number of positions."
    )
    columns = ("weights", "band", "layer", "rank", "singular_value")
    return FigureSpec(
        "probe_singular_values",
        "Singular values below and above 80 Hz",
        caption,
        draw,
        columns,
        rows,
        (6.5, 4.4),
    )


def plot_probe_series(probed: ProbeRecord) -> Iterator[FigureSpec]:
    """Yield the heat maps for which the record has data."""
    # A user-defined target may have this name and a different band count.
    if set(map(len, probed.series["trained", "band_energy"].values())) == {
        len(probed.settings.band_edges) - 1
    }:
        yield _plot_band_energies(probed)
    if probed.spectrograms:
        yield _plot_spectrograms(probed)
    if probed.series["trained", "baseband_singular_values"]:
        yield _plot_singular_values(probed)


def plot_recovery(probed: ProbeRecord) -> Iterator[FigureSpec]:
    """Yield, for each erased target, the probe scores of the layers after the erasure."""
    layers = list(probed.settings.receptive_fields)

    def make_points(values: list[float], first: int) -> dict[str, Estimate]:
        return {name: Estimate(v) for name, v in zip(layers[first:], values, strict=False) if np.isfinite(v)}

    for target, measure in probed.settings.targets.items():
        if not (series := probed.series["trained", f"recovery/{target}"]):
            continue
        intact = make_points(probed.series["trained", f"intact/{target}"].get("", []), 0)
        lines = [plots.Line(INTACT, intact, layers, color=None, reference=True)]
        legend_layers = plots.subsample(list(series), plots.MAX_LEGEND_LAYERS - 1)
        for erased, values in series.items():
            depth = layers.index(erased)
            shade, label = depth / max(len(layers) - 1, 1), f"Erased at {erased}"
            lines.append(
                plots.Line(
                    label, make_points(values, depth), layers, shade=shade, in_legend=erased in legend_layers
                )
            )
        caption = (
            "The probe's score at the layer where the target was erased, and at up to three later ones. "
            "These probes read only the utterances on which the model was scored."
        )
        title = f"{measure.label} after it is erased"
        yield plots.plot_lines(
            f"{make_file_stem(target)}_recovery", title, caption, lines, get_axis_label(measure), linear=True
        )

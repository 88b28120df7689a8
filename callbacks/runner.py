"""The runner of analyses: one shared pass over the held-out speech, followed by the controls."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from statistics import median
from typing import Any

from voxlens.callbacks.activations import ActivationExtractor, Weights
from voxlens.callbacks.activations.state import isolate_rng
from voxlens.callbacks.analysis import Analysis
from voxlens.callbacks.statistics.controls import MAX_DRAWS, ControlSpread, DrawHistory, widen_interval
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.core.results import TRAINED, Estimate, ResultTable, RowKey

MAX_CHEAP_UNITS = 255
MAX_CHEAP_WORK = 3e10
"""A pass is cheap if the sum over layers of samples x units^2 is at most this, and no layer is wider."""
COSTLY_MAX_DRAWS = 4
COSTLY_SPEECH_FRACTION = 1 / 6
COSTLY_MAX_LAYERS = 4
"""Where a pass is costly, further draws of a control read only this much speech and this many layers."""
MIN_SUBSET_UTTERANCES = 16


def is_pass_cheap(extractor: ActivationExtractor) -> bool:
    """Return whether the model is small enough for many passes over all the held-out speech."""
    work = sum(extractor.estimate_sample_count(layer) * layer.units**2 for layer in extractor.layers)
    return work <= MAX_CHEAP_WORK and all(layer.units <= MAX_CHEAP_UNITS for layer in extractor.layers)


def get_max_draws(extractor: ActivationExtractor) -> int:
    """Return the most draws of random weights to evaluate for one row."""
    return MAX_DRAWS if is_pass_cheap(extractor) else COSTLY_MAX_DRAWS


def run_pass(
    analyses: Sequence[Analysis], weights: Weights | None = None, condition: str = TRAINED
) -> list[ResultTable]:
    """Run analyses that share an extractor on one pass at `weights`, and return their tables on every rank.

    The pass is skipped if none of them overrides `update` or `finish_batch`.
    """
    context = analyses[0].context
    extractor = context.extractor
    for analysis in analyses:
        analysis.context.condition = condition
        analysis.reset()
    with extractor.select_weights(weights):
        kinds = [type(analysis) for analysis in analyses]
        if any(
            (kind.update, kind.finish_batch) != (Analysis.update, Analysis.finish_batch) for kind in kinds
        ):
            title = (
                f"Reading {extractor.describe_speech()}" if condition == TRAINED else "Reading the control"
            )
            with context.show_progress(title, len(extractor.local_batches)) as advance:
                extractor.capture(analyses, advance=advance)
        with isolate_rng(extractor.device):
            return [extractor.ranks.broadcast(_compute_table(analysis)) for analysis in analyses]


def _compute_table(analysis: Analysis) -> ResultTable:
    if not isinstance(table := analysis.compute(), ResultTable):
        raise VoxlensError(f"{type(analysis).__name__}.compute must return a ResultTable, not {table!r}.")
    return table


def _compute_input_checksum(extractor: ActivationExtractor) -> float:
    """Return a sum that differs between held-out sets, and doesn't depend on the order of the batches."""
    inputs = (batch.main_input.double() for batch in extractor.batches if batch.main_input is not None)
    return extractor.utterance_count + sum(float(values.abs().nansum()) for values in inputs)


class Control:
    """An analysis's scores at the initial weights and at further random weights, kept between measurements.

    Attributes:
        analysis: The analysis that it controls.
        initial: The scores at the initial weights, by the key of the trained row.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.initial: dict[RowKey, Estimate] = {}
        self._spread = ControlSpread[RowKey]()
        self._draw_analysis: Analysis | None = None
        self._input_checksum: float | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the scores as plain values."""
        return {
            "initial": {
                tuple(key): [s.value, s.low, s.high, *s.replicates] for key, s in self.initial.items()
            },
            "draws": {tuple(key): asdict(history) for key, history in self._spread.histories.items()},
            "input_checksum": self._input_checksum,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.initial = {
            RowKey(*key): Estimate(value, low, high, replicates=tuple(replicates))
            for key, (value, low, high, *replicates) in state_dict["initial"].items()
        }
        self._spread.histories = {
            RowKey(*key): DrawHistory(**row) for key, row in state_dict["draws"].items()
        }
        self._input_checksum = state_dict.get("input_checksum")

    def replace_analysis(self, analysis: Analysis) -> None:
        """Keep the scores for a new copy of the analysis, and drop the references to the old one's data."""
        self.analysis, self._draw_analysis = analysis, None

    def describe(self, table: ResultTable) -> list[Measure]:
        """Return the table's descriptions, including the initial scores that an earlier table held."""
        return replace(table, rows=self._make_initial_rows() | table.rows).describe()

    def add_initial(self, table: ResultTable, initial: ResultTable) -> None:
        """Store the results at the initial weights, and add them to `table` under the condition `initial`."""
        self.initial = {key: score for key, score in initial.rows.items() if key.condition == TRAINED}
        self._input_checksum = _compute_input_checksum(self.analysis.extractor)
        table.rows |= self._make_initial_rows()
        table.series |= {key._replace(condition="initial"): row for key, row in list(initial.series.items())}

    def _make_initial_rows(self) -> dict[RowKey, Estimate]:
        return {key._replace(condition="initial"): score for key, score in self.initial.items()}

    def add_gains(self, table: ResultTable) -> None:
        """Add each row's gain over the initial weights. Its interval includes the spread between draws."""
        extractor, checksum = self.analysis.extractor, self._input_checksum
        if checksum and not math.isclose(checksum, _compute_input_checksum(extractor), rel_tol=1e-6):
            extractor.log_notice(
                "The held-out data differs from the data that step 0 was measured on, so no gain is logged. "
                "`voxlens probe` and `voxlens analyze` score both on the same data."
            )
            return
        gains = {
            key: self.analysis.subtract(score, self.initial[key])
            for key, score in table.rows.items()
            if key in self.initial
        }
        limits = {measure.key: measure.limits for measure in table.measures}
        for key, half_width in self._measure_spread(gains).items():
            key_limits = limits.get(RowKey(key.metric, key.target).format())
            table.rows[key._replace(condition="gain")] = widen_interval(gains[key], half_width, key_limits)

    def _measure_spread(self, gains: Mapping[RowKey, Estimate]) -> dict[RowKey, float]:
        extractor, spread = self.analysis.extractor, self._spread
        series: dict[RowKey, list[RowKey]] = {}
        for key in gains:
            series.setdefault(key._replace(layer=""), []).append(key)
        spread.max_draws, sampled = get_max_draws(extractor), list(gains)
        if not is_pass_cheap(extractor):
            spread.fraction = min(
                1, max(COSTLY_SPEECH_FRACTION, MIN_SUBSET_UTTERANCES / extractor.utterance_count)
            )
            sampled = [key for keys in series.values() for key in _select_evenly(keys, COSTLY_MAX_LAYERS)]
        spread.collect({key: gains[key] for key in sampled}, self._score_draw)
        measured = {key: width for key in sampled if math.isfinite(width := spread.compute_half_width(key))}
        widths = {key: gain.high - gain.low for key, gain in gains.items()}
        ratios = [half_width / widths[key] for key, half_width in measured.items() if widths[key] > 0]

        def get_half_width(key: RowKey) -> float:
            # On a subset, one unstable fit can dominate a layer's few draws, so the layers share their
            # median.
            if key in measured and spread.fraction == 1:
                return measured[key]
            if others := [measured[other] for other in series[key._replace(layer="")] if other in measured]:
                return median(others)
            return median(ratios) * widths[key] if ratios else math.nan

        return {key: get_half_width(key) for key in gains}

    def _score_draw(self, index: int, keys: list[RowKey]) -> Mapping[RowKey, Estimate]:
        analysis, context = self.analysis, self.analysis.context
        if self._draw_analysis is None:
            self._draw_analysis = analysis.copy_for_draws(
                context.extractor.select_fraction(self._spread.fraction)
            )
        self._draw_analysis.context.selection = keys
        weights = context.control_weights.draw(index + 1)
        with context.show_progress(f"Scoring random initialization {index + 1}", 1):
            return run_pass([self._draw_analysis], weights, "random")[0].rows


def _select_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` evenly spaced items, including the first and the last."""
    indices = dict.fromkeys(round(number * (len(items) - 1) / (count - 1)) for number in range(count))
    return [items[index] for index in indices]


def run_analyses(
    analyses: Sequence[Analysis], weights: Weights | None = None, controls: Sequence[Control] | None = None
) -> list[ResultTable]:
    """Measure a model with analyses that are set up on one extractor, and add the controls that they declare.

    Every rank must call it, and every rank gets the same tables.

    Args:
        analyses: They are computed in this order.
        weights: The weights to measure. The default is the model's current weights.
        controls: A `Control` for each analysis, which a callback keeps between measurements. Its measurement
            at step 0 is the control. By default, the control is a pass at the initial weights, if they
            are known.

    Returns:
        One table for each analysis.
    """
    tables = run_pass(analyses, weights)
    is_live = controls is not None
    controls = controls or [Control(analysis) for analysis in analyses]
    pairs = [pair for pair in zip(controls, tables, strict=True) if "initial" in pair[0].analysis.controls]
    initial_weights = analyses[0].context.control_weights.initial
    if not is_live and initial_weights and any(table.rows for _, table in pairs):
        initial_tables = run_pass([control.analysis for control, _ in pairs], initial_weights, "initial")
        for (control, table), initial in zip(pairs, initial_tables, strict=True):
            control.add_initial(table, initial)
    for control, table in pairs:
        context = control.analysis.context
        if is_live and context.step == 0 and not context.is_final:
            control.add_initial(table, table)
        elif "gain" in control.analysis.controls:
            control.add_gains(table)
    return tables

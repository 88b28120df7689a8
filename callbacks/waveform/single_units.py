"""The correlation of single units with F0."""

from dataclasses import replace
from functools import partial

from voxlens.callbacks.activations import Activation, LayerSample, SampleCollector
from voxlens.callbacks.probes import scores
from voxlens.callbacks.probes.rows import pick_frames
from voxlens.callbacks.statistics.positions import PositionSampler
from voxlens.callbacks.waveform.base import ProbeExtension
from voxlens.core.results import ResultTable, RowKey

POSITIONS = 6144


class SingleUnits(ProbeExtension):
    """Correlates each unit of the layers that are not probed (`analysis_unit_taps`) with F0.

    Each fold is scored on the unit that is best on the other folds.
    """

    def reset(self) -> None:
        prober, extractor = self.prober, self.extractor
        has_f0 = extractor.ranks.broadcast(prober.has_built_in("f0"))
        self._layers = [x for x in extractor.layers if has_f0 and x.is_timed and x not in prober.layers]
        is_bounded = bool(self._layers) and prober.is_bounded(prober.targets["f0"])
        durations = [b.durations * (not is_bounded or b.index in prober.tracked) for b in extractor.batches]
        sampler = PositionSampler(durations, POSITIONS)
        selectors = {x.name: partial(pick_frames, sampler, x.units * x.bands) for x in self._layers}
        self._keeper = SampleCollector(extractor, selectors)

    def update(self, activation: Activation) -> None:
        self._keeper.update(activation)

    def compute(self) -> ResultTable:
        table, samples = ResultTable(), [self._keeper.gather(layer) for layer in self._layers]
        if not samples or "f0" not in self.prober.target_values:
            return table
        self.prober.compute_labels({sample.layer.name: {"frames": sample} for sample in samples}, ["f0"])
        for sample in samples:
            try:
                self._score_layer(table, sample)
            except scores.ProbeSkippedError as reason:
                self.extractor.log_notice(
                    f"The single units of {sample.layer.name} are left out, since {reason}."
                )
        return table

    def _score_layer(self, table: ResultTable, sample: LayerSample) -> None:
        if self.prober.target_values["f0"].level != "frames" or not sample.values.isfinite().all():
            raise scores.ProbeSkippedError("they need an F0 track and finite activations")
        task = self.prober.get_task("f0", sample)
        problem, ranks = task.problem, scores.compute_centered_ranks(task.select_rows(sample.values))
        correlations = scores.compute_correlations(
            ranks, scores.compute_centered_ranks(problem.y), problem.folds
        ).nan_to_num()
        best_units = correlations[1:].abs().argmax(1, keepdim=True)
        signs = correlations[1:].gather(1, best_units).sign()
        prediction = ranks.gather(1, best_units[problem.folds]) * signs[problem.folds]
        score = replace(scores.spearman(prediction, problem), facts=task.metadata)
        table.add("best_unit", score, target="f0", layer=sample.layer.name)
        table.series[RowKey("unit_f0", layer=sample.layer.name)] = correlations[0].tolist()

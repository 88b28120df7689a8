"""Regression of the waveform on all layers up to each one, from their streamed joint covariance."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from voxlens.callbacks.activations import Activation, HeldOutBatch, Layer, LayerSample
from voxlens.callbacks.analysis import AnalysisContext
from voxlens.callbacks.probes.regression import fit_nested_weights
from voxlens.callbacks.probes.rows import pick_frames
from voxlens.callbacks.statistics.moments import CovarianceSums
from voxlens.callbacks.statistics.positions import PositionSampler
from voxlens.callbacks.waveform.base import ProbeExtension
from voxlens.core.contract import Track
from voxlens.core.results import ResultTable, RowKey

TARGETS = ("waveform", "next_sample")
MAX_UNITS = 4096
ROWS_PER_UNIT = 100
"""Least squares loses about units / rows of the error variance, so this costs about 0.05 dB."""
MIN_ROWS_PER_UNIT = 10
MIN_ROWS = 100_000


def select_stackable_layers(layers: Sequence[Layer], widths: Mapping[str, int]) -> list[Layer]:
    """Return the leading layers that share the first one's timing, are not projected, and fit `MAX_UNITS`."""
    stack: list[Layer] = []
    for layer in layers:
        timings = {(other.tap.hop, other.tap.offset, other.positions) for other in (layers[0], layer)}
        is_projected = widths[layer.name] < layer.units * layer.bands
        unit_count = sum(widths[other.name] for other in (*stack, layer))
        if len(timings) > 1 or is_projected or not layer.is_timed or unit_count > MAX_UNITS:
            break
        stack.append(layer)
    return stack


class CumulativeRegression(ProbeExtension):
    """Sums products of [x_1, ..., x_n, y] by fold, over many more rows than a probe keeps.

    The sums are in float64, since neighboring layers of a residual stream are nearly collinear.
    """

    def setup(self, context: AnalysisContext) -> None:
        super().setup(context)
        stack = select_stackable_layers(self.prober.layers, self.prober.plan.widths)
        applies = len(stack) > 1 and all(map(self.prober.has_built_in, TARGETS))
        self.layers, self.folds = stack if applies else [], self.assign_folds()
        self._widths = {layer.name: layer.units * layer.bands for layer in self.layers}
        row_count = max(ROWS_PER_UNIT * sum(self._widths.values()), MIN_ROWS)
        self._sampler = PositionSampler(
            [batch.durations for batch in self.extractor.batches], row_count, seed=1
        )

    def reset(self) -> None:
        self._sums = CovarianceSums()
        self._batch_frames: list[tuple[Tensor, Tensor, Tensor]] = []

    def update(self, activation: Activation) -> None:
        if activation.layer.name in self._widths:
            self._batch_frames.append(
                pick_frames(self._sampler, self._widths[activation.layer.name], activation)
            )

    def finish_batch(self, batch: HeldOutBatch) -> None:
        frames, self._batch_frames = self._batch_frames, []
        tracks = [self.prober.compute_values(name, batch) for name in TARGETS] if frames else [None]
        if not all(isinstance(track, Track) for track in tracks):
            return
        values, row, position = frames[0]
        sample = LayerSample(
            self.layers[0], values, row + self.prober.plan.first_example[batch.index], position
        )
        y = torch.cat(
            [
                self.prober.sample_track(t, batch, sample, False)[1].float()
                for t in tracks
                if isinstance(t, Track)
            ],
            1,
        )
        is_finite = y.isfinite().all(1)
        joint = torch.cat([*(x for x, _, _ in frames), y.to(values.device)], 1)
        self._sums.add(joint[is_finite], fold=self.folds[sample.example[is_finite]])

    def compute(self) -> ResultTable:
        table, frames = ResultTable(), self.probes.gather_frames()
        sums, self._sums = self.extractor.ranks.sum_covariances(self._sums), CovarianceSums()
        if self.extractor.ranks.rank > 0 or len(sums.folds) < 2:
            return table
        samples = [frames[layer.name] for layer in self.layers]
        predictions = self._predict(sums, samples)
        if len(predictions) < len(self.prober.layers):
            self.extractor.log_notice(
                f"The cumulative regressions stop before {self.prober.layers[len(predictions)].name}. They "
                f"need layers with the same timing, at most {MAX_UNITS} units, and {MIN_ROWS_PER_UNIT} "
                "positions per unit."
            )
        for column, target in enumerate(TARGETS):
            for sample, prediction in zip(samples, predictions, strict=False):
                self.add_snr(
                    table, RowKey("cumulative", target, sample.layer.name), sample, prediction[:, [column]]
                )
        return table

    def _predict(self, sums: CovarianceSums, samples: Sequence[LayerSample]) -> list[Tensor]:
        """Return cross-validated (rows, targets) predictions from the first layer, the first two, and so on.

        The list ends early where there are too few positions for the number of units.
        """
        products, widths = sums.get_products(), list(self._widths.values())
        fitted_rows = float(products.counts.sum() - products.counts.max())
        layer_count = int((torch.tensor(widths).cumsum(0) * MIN_ROWS_PER_UNIT <= fitted_rows).sum())
        if not layer_count or not products.values.isfinite().all():
            return []
        widths, samples = widths[:layer_count], samples[:layer_count]
        units, targets, folds = sum(widths), len(TARGETS), self.folds[samples[0].example]
        predictions = torch.full((len(folds), layer_count, targets), torch.nan, dtype=torch.float64)
        for fold in sums.folds:
            training = products.center(sums.folds != fold)
            scatter, mean = training.values[:-2, :-2], training.left.cpu()
            weights = fit_nested_weights(scatter[:units, :units], scatter[:units, -targets:], widths)
            x = torch.cat([sample.values[folds == fold] for sample in samples], 1)
            predictions[folds == fold] = torch.tensordot(x - mean[:units], weights.cpu(), 1) + mean[-targets:]
        return list(predictions.unbind(1))

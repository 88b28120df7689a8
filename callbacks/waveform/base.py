"""The base class of analyses that use a `ProbeAnalysis`'s rows, and their signal-to-noise score."""

from dataclasses import replace

from torch import Tensor

from voxlens.callbacks.activations import LayerSample
from voxlens.callbacks.analysis import Analysis
from voxlens.callbacks.probes import scores
from voxlens.callbacks.probes.analysis import ProbeAnalysis
from voxlens.callbacks.probes.prober import Prober
from voxlens.callbacks.probes.split import FOLDS
from voxlens.core.results import ResultTable, RowKey


class ProbeExtension(Analysis):
    """An analysis that runs in the same pass as `probes`, which must be set up first."""

    controls = ("initial",)

    def __init__(self, probes: ProbeAnalysis) -> None:
        self.probes = probes

    @property
    def prober(self) -> Prober:
        return self.probes.prober

    def assign_folds(self) -> Tensor:
        """Return each batch row's fold, counted through all the batches."""
        origins = self.prober.origins
        return origins.assign_blocks(origins.choose_default_factors(), origins.speakers) % FOLDS

    def add_snr(self, table: ResultTable, key: RowKey, sample: LayerSample, prediction: Tensor) -> None:
        """Score (rows, 1) predictions for a layer's frames, on the rows and blocks of the target's probe."""
        try:
            task = self.prober.get_task(key.target, sample)
        except scores.ProbeSkippedError:
            return
        prediction = prediction[task.rows]
        is_finite = prediction.isfinite().all(1)
        if is_finite.any():
            blocks = task.problem.blocks[is_finite].unique(return_inverse=True)[1]
            problem = replace(task.problem, y=task.problem.y[is_finite], blocks=blocks)
            table.rows[key] = replace(scores.snr(prediction[is_finite], problem), facts=task.metadata)

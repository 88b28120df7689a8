"""The SVCCA callback."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from voxlens.callbacks.live.callback import AnalysisCallback
from voxlens.callbacks.similarity.analysis import SimilarityAnalysis
from voxlens.callbacks.similarity.sampling import DEFAULT_MEMORY_GB, DEFAULT_SAMPLES
from voxlens.callbacks.weight_statistics import WeightStatistics
from voxlens.core.contract import Contents, Tap
from voxlens.core.files import write_atomically
from voxlens.core.results import ResultTable
from voxlens.core.run_directory import RunDirectory
from voxlens.core.torch_private import has_fused_unscaling


class SVCCA(AnalysisCallback):
    """Logs each layer's similarity to its initial state, with controls, as the model trains."""

    def __init__(
        self,
        every: int | None = None,
        out: str | Path | None = None,
        layers: str | Sequence[str | Tap] | None = None,
        data: Iterable[Any] | None = None,
        feed: Callable[[Any, Any], object] | None = None,
        contents: Callable[[Any], Contents] | None = None,
        unrelated: Callable[[], nn.Module] | None = None,
        unit_axis: int | None = None,
        hop: float | None = None,
        variance: float = 0.99,
        samples: int | None = DEFAULT_SAMPLES,
        memory: float = DEFAULT_MEMORY_GB,
        measures: Sequence[Any] | None = None,
        name: str | None = None,
    ) -> None:
        """Configure the measurements.

        Args:
            every: Updates between measurements. The default gives about 20 over the run, and 0 gives none.
            out: A directory for metrics.csv and analysis/, which `voxlens report` reads.
            layers: Names, patterns such as `encoder.layers.*`, or Taps. The default is the model's blocks.
            data: Held-out batches, all read once. The default is a sample of the validation loader.
            feed: Runs a batch, as `feed(model, batch)`. The default is `model(batch[0])`.
            contents: Returns a batch's lengths and utterance ids.
            unrelated: Builds a newly initialized copy of the model, for the `svcca_seed` control.
            unit_axis: The axis that holds the units, for layers that don't state one.
            hop: Seconds between positions, for layers that don't state it.
            variance: The fraction of a layer's variance that SVCCA keeps.
            samples: A layer with more samples is subsampled in time to about this many, or to 40 per unit.
            memory: Gigabytes for the samples and their sums, in each process.
            measures: Additional measures: names, FILE.py:function or functions. The default is all
                registered.
            name: Distinguishes its keys from another SVCCA's, as in `svcca_noisy/<layer>`.
        """
        analyses = [SimilarityAnalysis(variance, samples, memory, measures), WeightStatistics()]
        super().__init__(analyses, every, out, layers, data, feed, contents, unit_axis, hop, name)
        self.unrelated = unrelated

    @property
    def _similarity(self) -> SimilarityAnalysis:
        return cast(SimilarityAnalysis, self.analyses[0])

    @property
    def _weight_statistics(self) -> WeightStatistics:
        return cast(WeightStatistics, self.analyses[1])

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self.shared_pass is None or not trainer.is_global_zero or not self.may_measure_next(trainer):
            return
        # Under float16, Lightning leaves it to a fused optimizer to remove the loss scale.
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        loss_scale = scaler.get_scale() if scaler and has_fused_unscaling(optimizer) else 1
        self._weight_statistics.record_gradients(optimizer, loss_scale)

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_start(trainer, *args, **kwargs)
        self._weight_statistics.gradient_norms = {}

    def record(self, trainer: Trainer, tables: Sequence[ResultTable]) -> None:
        if self.out is not None and trainer.is_global_zero:
            with write_atomically(RunDirectory(self.out).get_layers_file(self.suffix or "")) as path:
                path.write_text(json.dumps(self._similarity.describe_layers(), indent=1), encoding="utf-8")
        super().record(trainer, tables)

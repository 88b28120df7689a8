"""`Analysis`, the base class of every measurement of a model's layers, and the registry of analyses."""

import copy
import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from voxlens.callbacks.activations import Activation, ActivationExtractor, HeldOutBatch, Layer
from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.core.contract import DataRequirement
from voxlens.core.errors import VoxlensError
from voxlens.core.jackknife import Jackknife
from voxlens.core.progress import show_progress
from voxlens.core.registry import Registry
from voxlens.core.results import TRAINED, Estimate, ResultTable, RowKey
from voxlens.core.scoring import Scorer


@dataclass
class AnalysisContext:
    """The model that an analysis reads, and the state of the measurement in progress.

    Attributes:
        extractor: Runs the model on the held-out speech.
        control_weights: The initial weights, and draws of random ones.
        get_scorer: Returns the model's own error measure. It is None during training.
        is_offline: Whether a command runs the analysis, rather than a callback during training.
        step: The training step, or None for a model without one.
        is_final: Whether this is the last measurement of the model.
        condition: `trained`, or the control that the pass in progress measures.
        selection: The rows that are needed from the pass in progress, or None for all. Computing others is
            allowed.
    """

    extractor: ActivationExtractor
    control_weights: ControlWeights
    get_scorer: Callable[[], Scorer] | None = None
    is_offline: bool = False
    step: int | None = None
    is_final: bool = True
    condition: str = TRAINED
    selection: Collection[RowKey] | None = None

    def show_progress(self, title: str, step_count: int) -> AbstractContextManager[Callable[[], None]]:
        """Show progress on rank 0 of an offline analysis, and yield the function that counts one step."""
        return show_progress(title, step_count, self.is_offline and self.extractor.ranks.rank == 0)


class Analysis:
    """Accumulates a model's activations over the held-out speech, and computes a `ResultTable` from them.

    `run_analyses` calls `reset`, then `update` for each layer of each batch, then `compute`. It does so on
    every rank, each with its own batches, and uses rank 0's table. `StreamingMeans` and `SampleCollector`
    combine the ranks' data.

    Attributes:
        controls: The conditions that the runner adds to each row. With `initial`, it repeats the analysis at
            the initial weights. With `gain`, it also adds the difference, for rows with jackknife replicates.
        needs_initial_weights: Whether `compute` reads `context.control_weights.initial`, which a callback
            must then store in each checkpoint.
    """

    controls: ClassVar[tuple[str, ...]] = ("initial", "gain")
    needs_initial_weights: ClassVar[bool] = False
    context: AnalysisContext

    def __copy__(self) -> Self:
        """Return a copy with its own lists, dicts and sets, so that no draw or other run alters these."""
        analysis = object.__new__(type(self))
        for name, value in vars(self).items():
            vars(analysis)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
        return analysis

    @property
    def extractor(self) -> ActivationExtractor:
        """The model, its layers and its held-out speech."""
        return self.context.extractor

    def get_data_requirement(self, layers: Sequence[Layer]) -> DataRequirement:
        """Return how much speech the analysis needs for `layers`."""
        return DataRequirement()

    def setup(self, context: AnalysisContext) -> None:
        """Prepare for a model. It is called before the first pass, and again after a resume."""
        self.context = context

    def reset(self) -> None:
        """Create empty accumulators for a pass."""

    def update(self, activation: Activation) -> None:
        """Accumulate one layer's output for one batch."""

    def finish_batch(self, batch: HeldOutBatch) -> None:
        """Handle the end of a batch, after `update` has been called for all its layers."""

    def compute(self) -> ResultTable:
        """Return the results of the pass."""
        raise NotImplementedError(f"{type(self).__name__} must define compute().")

    def subtract(self, score: Estimate, control: Estimate) -> Estimate:
        """Return `score` minus `control`, with a paired interval if their replicates match."""
        if len(score.replicates) < 2 or len(score.replicates) != len(control.replicates):
            return Estimate(score.value - control.value)
        return (Jackknife.from_estimate(score) - Jackknife.from_estimate(control)).to_estimate()

    def copy_for_draws(self, extractor: ActivationExtractor) -> Self:
        """Return a copy that scores further draws of the control on `extractor`, a subset of the speech."""
        analysis = copy.copy(self)
        analysis.setup(replace(self.context, extractor=extractor, is_offline=False))
        return analysis

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs from earlier measurements, as tensors and plain values."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""


def _check_analysis_class(name: str, value: Any) -> type[Analysis]:
    if not (isinstance(value, type) and issubclass(value, Analysis)):
        raise VoxlensError(
            f"The analysis {name!r} must be a subclass of voxlens.callbacks.Analysis: {value!r}."
        )
    return value


ANALYSES: Registry[type[Analysis]] = Registry(
    "analysis",
    "voxlens.analyses",
    {
        "svcca": "voxlens.callbacks.similarity.analysis:SimilarityAnalysis",
        "linear_probes": "voxlens.callbacks.probes.analysis:ProbeAnalysis",
        "weight_statistics": "voxlens.callbacks.weight_statistics:WeightStatistics",
    },
    _check_analysis_class,
)


def make_analysis(analysis: str | type[Analysis] | Analysis, **options: Any) -> Analysis:
    """Build an analysis from a registered name, FILE.py:Class or a class. An instance is returned as is."""
    if isinstance(analysis, Analysis) and not options:
        return analysis
    kind = ANALYSES.find(analysis) if isinstance(analysis, str) else _check_analysis_class("", analysis)
    try:
        inspect.signature(kind).bind(**options)
    except TypeError as error:
        raise VoxlensError(f"The analysis {kind.__name__} {error}.") from error
    return kind(**options)

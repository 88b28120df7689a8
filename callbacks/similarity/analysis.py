"""The similarity of each layer to the same layer at the initial weights."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from voxlens.callbacks.activations import Activation, Layer, SampleCollector, Weights
from voxlens.callbacks.analysis import Analysis, AnalysisContext
from voxlens.callbacks.runner import get_max_draws
from voxlens.callbacks.similarity.corrected import MIN_FOLDS, choose_fold_count
from voxlens.callbacks.similarity.measures import effective_rank
from voxlens.callbacks.similarity.pairs import (
    ActivationMatrix,
    measure_gap_spread,
    score_draw,
    score_pair,
    widen_gaps,
)
from voxlens.callbacks.similarity.registry import Similarity, choose_measures, describe_similarities
from voxlens.callbacks.similarity.sampling import (
    DEFAULT_MEMORY_GB,
    DEFAULT_SAMPLES,
    estimate_required_speech,
    estimate_sample_count,
    gather_matrices,
    make_subsampler,
    split_into_passes,
)
from voxlens.core.contract import DataRequirement
from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.core.results import ResultTable, RowKey

EFFECTIVE_RANK = Measure(
    "effective_rank",
    "Effective rank",
    kind="health",
    by_layer=True,
    method="The exponential of the entropy of the output's singular values.",
)
MAX_LISTED_LAYERS = 6


class SimilarityAnalysis(Analysis):
    """SVCCA and other similarity measures to the initial weights, with unrelated weights as the control.

    The arguments are those of the `SVCCA` callback.
    """

    controls = ()
    needs_initial_weights = True

    def __init__(
        self,
        variance: float = 0.99,
        samples: int | None = DEFAULT_SAMPLES,
        memory: float = DEFAULT_MEMORY_GB,
        measures: Sequence[Any] | None = None,
    ) -> None:
        if not (0 < variance <= 1 and memory > 0 and (samples is None or samples > 0)):
            raise VoxlensError(
                "SVCCA needs a `variance` above 0 and up to 1, and positive `samples` and `memory`: got "
                f"variance={variance}, samples={samples}, memory={memory}."
            )
        self.variance, self.max_samples, self.memory = variance, samples, memory
        self.measures = choose_measures(measures)
        self._gap_spread: dict[RowKey, float] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"gap_spread": {tuple(key): half_width for key, half_width in self._gap_spread.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._gap_spread = {RowKey(*key): value for key, value in state_dict["gap_spread"].items()}

    def get_data_requirement(self, layers: Sequence[Layer]) -> DataRequirement:
        return estimate_required_speech(layers)

    def setup(self, context: AnalysisContext) -> None:
        super().setup(context)
        extractor, control_weights = context.extractor, context.control_weights
        self._references = list(filter(None, [control_weights.initial, control_weights.unrelated]))
        counts = {
            layer.name: estimate_sample_count(extractor, layer, self.max_samples)
            for layer in extractor.layers
        }
        self._selectors = {
            layer.name: make_subsampler(extractor, layer, counts[layer.name]) for layer in extractor.layers
        }
        self._plan_passes(counts)
        if extractor.utterance_count < MIN_FOLDS:
            extractor.log_notice(
                f"SVCCA has no interval with {extractor.utterance_count} held-out utterance(s). It needs "
                f"{MIN_FOLDS}."
            )

    def _plan_passes(self, sample_counts: Mapping[str, float]) -> None:
        """Cache the references' samples if they fit in memory, and otherwise split the layers into groups."""
        capacity, network_count = self.memory * 1e9, 1 + len(self._references)

        def get_sample_bytes(layer: Layer) -> float:
            return 4 * sample_counts[layer.name] * (layer.units + 2)

        def get_sum_bytes(layer: Layer) -> float:
            return 8 * 4 * choose_fold_count(layer.units) * (layer.units + 2) ** 2

        layers = []
        for layer in self.extractor.layers:
            required = (network_count + 2) * (get_sample_bytes(layer) + get_sum_bytes(layer))
            if required <= capacity:
                layers.append(layer)
            else:
                self.extractor.log_notice(
                    f"SVCCA of {layer.name}, with {layer.units} units, needs "
                    f"`memory={math.ceil(required / 1e9)}`."
                )
        capacity -= max(
            [2 * get_sample_bytes(x) + (network_count + 2) * get_sum_bytes(x) for x in layers], default=0
        )
        total = network_count * sum(get_sample_bytes(layer) + get_sum_bytes(layer) for layer in layers)
        self._caches_references = total <= capacity
        self._groups = list(
            split_into_passes(layers, lambda layer: network_count * get_sample_bytes(layer), capacity)
        )
        self._cached_references: list[dict[str, ActivationMatrix]] = []

    def reset(self) -> None:
        self._keeper = self._make_keeper(self._groups[0] if self._groups else [])

    def update(self, activation: Activation) -> None:
        self._keeper.update(activation)

    def compute(self) -> ResultTable:
        extractor = self.extractor
        folds = min(
            extractor.utterance_count, choose_fold_count(*(layer.units for layer in extractor.layers))
        )
        facts, has_control = extractor.speech_counts | {"folds": folds}, len(self._references) > 1
        table = ResultTable(
            [
                *describe_similarities(self.measures, extractor.describe_speech(), facts, has_control),
                EFFECTIVE_RANK,
            ]
        )
        self._sample_counts: dict[str, int] = {}
        skipped: dict[str, list[str]] = defaultdict(list)
        spread = dict(self._gap_spread)
        for index, layers in enumerate(self._groups):
            current = self._read(layers, None) if index else self._gather(self._keeper, layers)
            results = self._score_group(layers, current)
            for layer in layers:
                self._sample_counts[layer.name], result = results[layer.name]
                if isinstance(result, str):
                    skipped[result].append(layer.name)
                else:
                    table.extend(result)
            # The spread changes slowly, so measurements between the first and the last reuse the first's.
            gaps = {
                key: row for key, row in table.rows.items() if key.condition == "gap" and key.layer in results
            }
            if self.context.is_final or not gaps.keys() <= spread.keys():
                score = partial(self._score_draw, layers, current)
                spread |= measure_gap_spread(table, gaps, score, get_max_draws(extractor), extractor.ranks)
        widen_gaps(table, spread)
        if not self.context.is_final:  # A run that is extended then logs what one longer run would have.
            self._gap_spread = spread
        self._report_missing(table, skipped)
        self._add_group_means(table)
        return table

    def describe_layers(self) -> list[dict[str, Any]]:
        """Return the contents of analysis/layers.json. Call it after `compute`."""
        return [
            {
                "name": layer.name,
                "group": layer.tap.group,
                "units": layer.units,
                "samples": self._sample_counts.get(layer.name),
                "utterances": self.extractor.utterance_count,
                "receptive_field": layer.tap.receptive_field,
            }
            | ({"about": layer.tap.about} if layer.tap.about else {})
            for layer in self.extractor.layers
        ]

    def _make_keeper(self, layers: Sequence[Layer]) -> SampleCollector:
        return SampleCollector(self.extractor, {layer.name: self._selectors[layer.name] for layer in layers})

    def _gather(self, keeper: SampleCollector, layers: Sequence[Layer]) -> dict[str, ActivationMatrix]:
        """Return the matrices of this rank's layers. The layers are divided among the ranks."""
        ranks, all_layers = self.extractor.ranks, self.extractor.layers
        local = [layer for layer in layers if all_layers.index(layer) % ranks.size == ranks.rank]
        return gather_matrices(
            keeper, layers, self.variance, lambda layer: choose_fold_count(layer.units), local=local
        )

    def _read(self, layers: Sequence[Layer], weights: Weights | None) -> dict[str, ActivationMatrix]:
        keeper = self._make_keeper(layers)
        self.extractor.capture([keeper], weights)
        return self._gather(keeper, layers)

    def _get_active_measures(self) -> list[Similarity]:
        return [measure for measure in self.measures if self.context.is_final or not measure.costly]

    def _score_group(
        self, layers: Sequence[Layer], current: Mapping[str, ActivationMatrix]
    ) -> dict[str, tuple[int, ResultTable | str]]:
        """Return each layer's sample count, with its rows or the reason that it has none, from all ranks."""
        references = self._cached_references or [self._read(layers, weights) for weights in self._references]
        self._cached_references = references if self._caches_references else []
        results = {}
        for name, matrix in current.items():
            others = [
                matrices[name] if self._caches_references else matrices.pop(name) for matrices in references
            ]
            results[name] = matrix.count, self._score_layer(name, matrix, *others)
            matrix.clear_cache()
        return self.extractor.ranks.merge(results)

    def _score_layer(
        self,
        name: str,
        current: ActivationMatrix,
        initial: ActivationMatrix,
        unrelated: ActivationMatrix | None = None,
    ) -> ResultTable | str:
        if initial.error_message == "is constant":
            return "at the start it was constant"
        if initial.error_message or current.error_message:
            return f"it {initial.error_message or current.error_message}"
        table = score_pair(current, initial, self._get_active_measures(), unrelated, layer=name)
        table.add(EFFECTIVE_RANK.key, effective_rank(current.components.covariance), layer=name)
        if not self.context.is_final:
            del table.rows[RowKey("svcca_heldout", layer=name)]
        return table

    def _score_draw(
        self,
        layers: Sequence[Layer],
        current: Mapping[str, ActivationMatrix],
        index: int,
        keys: Sequence[RowKey],
    ) -> ResultTable:
        names, table = {key.layer for key in keys}, ResultTable()
        draws = self._read([x for x in layers if x.name in names], self.context.control_weights.draw(index))
        for name, draw in draws.items():
            table.extend(score_draw(current[name], draw, self._get_active_measures(), layer=name))
            current[name].clear_cache()
        return table

    def _report_missing(self, table: ResultTable, skipped: Mapping[str, Sequence[str]]) -> None:
        for reason, names in skipped.items():
            self.extractor.log_notice(f"SVCCA leaves out {_format_layers(names)}: {reason}.")
        controls = table.select("svcca", condition="seed")
        uncontrolled = [name for name in table.select("svcca") if name not in controls]
        if uncontrolled and len(self._references) > 1:
            self.extractor.log_notice(
                f"{_format_layers(uncontrolled)} has no unrelated control, since a new copy of the model "
                "starts with the same output there, or a constant one."
            )

    def _add_group_means(self, table: ResultTable) -> None:
        scores, groups = table.select("svcca"), defaultdict(list)
        for layer in self.extractor.layers:
            if layer.tap.group is not None and layer.name in scores:
                groups[layer.tap.group].append(scores[layer.name].value)
        for group, values in groups.items():
            table.add("svcca_group", fmean(values), layer=group)


def _format_layers(names: Sequence[str]) -> str:
    listed, remaining = ", ".join(names[:MAX_LISTED_LAYERS]), len(names) - MAX_LISTED_LAYERS
    return f"{listed} and {remaining} more" if remaining > 0 else listed

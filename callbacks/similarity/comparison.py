"""The similarity of two networks on the same speech, layer by layer."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from voxlens.callbacks.activations import ActivationExtractor, Layer, SampleCollector, Weights
from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.callbacks.activations.samples import SampleSelector
from voxlens.callbacks.analysis import Analysis, AnalysisContext
from voxlens.callbacks.runner import get_max_draws
from voxlens.callbacks.similarity.alignment import Clock, make_time_selector
from voxlens.callbacks.similarity.corrected import choose_fold_count
from voxlens.callbacks.similarity.measures import MIN_SAMPLES_PER_UNIT
from voxlens.callbacks.similarity.pairs import (
    ActivationMatrix,
    measure_gap_spread,
    score_draw,
    score_pair,
    widen_gaps,
)
from voxlens.callbacks.similarity.registry import CKA, choose_measures, describe_similarities
from voxlens.callbacks.similarity.sampling import (
    DEFAULT_MEMORY_GB,
    DEFAULT_SAMPLES,
    SAMPLES_PER_UNIT,
    gather_matrices,
    make_subsampler,
    split_into_passes,
)
from voxlens.core.comparison import ComparedModel, LayerComparison
from voxlens.core.errors import VoxlensError
from voxlens.core.memory_limit import get_available_bytes, make_memory_error
from voxlens.core.results import Estimate, ResultTable, RowKey

LayerPair = tuple[str, str]


@dataclass(frozen=True, eq=False)
class Grid:
    """The positions at which a group of layers is sampled."""

    selector: SampleSelector
    position_count: float
    bands_as_units: bool


@dataclass(frozen=True)
class LayerView:
    """A layer as it is sampled on one grid."""

    name: str
    grid: Grid
    layer: Layer = field(compare=False)

    @property
    def units(self) -> int:
        return self.layer.units * (self.layer.bands if self.grid.bands_as_units else 1)

    @property
    def sample_deficit(self) -> float:
        """The number of samples that it needs, divided by the number that it has."""
        sample_count = self.grid.position_count * (1 if self.grid.bands_as_units else self.layer.bands)
        return MIN_SAMPLES_PER_UNIT * self.units / max(sample_count, 1)

    @property
    def byte_count(self) -> float:
        """The size of its samples and their sums."""
        sample_bytes = 4 * self.grid.position_count * self.layer.bands * self.layer.units
        return sample_bytes + 8 * 3 * choose_fold_count(self.units) * self.units**2


@dataclass
class Network:
    """A model at `weights`, or at its current ones. It caches the matrices that it read last."""

    extractor: ActivationExtractor
    label: str
    weights: Weights | None = None
    matrices: dict[LayerView, ActivationMatrix] = field(default_factory=dict)


def _get_layout(layer: Layer) -> Hashable:
    """Return a value that is equal for layers with the same positions."""
    return (
        (Clock.from_layer(layer), layer.bands)
        if layer.is_timed
        else (layer.positions, layer.bands, layer.tap.group)
    )


def pair_layers(
    first: ActivationExtractor, second: ActivationExtractor, crossed: bool, max_samples: int | None
) -> dict[LayerPair, tuple[LayerView, LayerView]]:
    """Pair layers of one layout at their own positions, and other timed layers at the slowest one's times."""
    candidates = [(a, b) for a in first.layers for b in second.layers if crossed or a.name == b.name]
    has_times = all(batch.contents.lengths is not None for batch in first.batches)
    same_layout = [(a, b) for a, b in candidates if _get_layout(a) == _get_layout(b)]
    alignable = [
        (a, b)
        for a, b in candidates
        if _get_layout(a) != _get_layout(b) and a.is_timed and b.is_timed and has_times
    ]

    def get_sample_limit(layers: Iterable[Layer]) -> float:
        widest = max(layer.units for layer in layers)
        return float("inf") if max_samples is None else max(max_samples, SAMPLES_PER_UNIT * widest)

    pairs, grids = {}, {}
    for a, b in same_layout:
        layout = _get_layout(a)
        if layout not in grids:
            members = (layer for pair in same_layout for layer in pair if _get_layout(layer) == layout)
            count = min(first.estimate_sample_count(a), get_sample_limit(members))
            # Two models may disagree on whether a last, partial frame exists.
            by_time = first is not second and a.is_timed and has_times
            selector = (
                make_time_selector(first, Clock.from_layer(a), count / a.bands)
                if by_time
                else make_subsampler(first, a, count)
            )
            grids[layout] = Grid(selector, count / a.bands, bands_as_units=False)
        pairs[a.name, b.name] = LayerView(a.name, grids[layout], a), LayerView(b.name, grids[layout], b)
    if alignable:
        layers = [layer for pair in alignable for layer in pair]
        clock, seconds = (
            max(map(Clock.from_layer, layers)),
            sum(float(batch.durations.sum()) for batch in first.batches),
        )
        count = min(seconds / clock.hop, get_sample_limit(layers))
        grid = Grid(make_time_selector(first, clock, count), count, bands_as_units=True)
        for a, b in alignable:
            views = LayerView(a.name, grid, a), LayerView(b.name, grid, b)
            if all(view.units * MIN_SAMPLES_PER_UNIT <= count or view.layer.bands == 1 for view in views):
                pairs[a.name, b.name] = views
    return pairs


class ComparisonAnalysis(Analysis):
    """Compares the context's model with a second network, which must hold the same batches of speech.

    In its table, `layer` is the first model's layer and `target` the second's. It reads the layers in as many
    passes as `memory` requires, so it takes nothing from the runner's shared pass.

    Args:
        label: The name of the context's model.
        second: The other network.
        control_weights: Those of the second model, whose unrelated initializations are the control.
        crossed: Pair every layer with every other, and not only with the layer of the same name.
        variance, samples, memory, measures: As for `SVCCA`.

    Attributes:
        record: The last result of `compute`, in the form that the report draws.
    """

    controls = ()
    record: LayerComparison

    def __init__(
        self,
        label: str,
        second: Network,
        control_weights: ControlWeights | None = None,
        crossed: bool = True,
        variance: float = 0.99,
        samples: int | None = DEFAULT_SAMPLES,
        memory: float = DEFAULT_MEMORY_GB,
        measures: Sequence[Any] | None = None,
    ) -> None:
        self.label, self.second, self.control_weights, self.crossed = label, second, control_weights, crossed
        self.variance, self.max_samples, self.memory = variance, samples, memory
        self.measures = choose_measures(measures)

    def setup(self, context: AnalysisContext) -> None:
        super().setup(context)
        self._pairs = pair_layers(self.extractor, self.second.extractor, self.crossed, self.max_samples)
        if not self._pairs:
            raise VoxlensError(
                f"No layer of {self.label} can be paired with one of {self.second.label}. Layers with "
                "different positions are aligned by time, which needs a `hop` in their taps."
            )
        # The counts are estimates, so only a clear deficit is refused before the passes.
        deficit = min(max(view.sample_deficit for view in pair) for pair in self._pairs.values())
        if deficit > 1.1:
            raise VoxlensError(
                f"No layer could be compared on {self.extractor.describe_speech()}, since each has under "
                f"{MIN_SAMPLES_PER_UNIT} samples a unit. Give at least {deficit:.1f} times as much speech."
            )
        # Three networks' samples and sums are held at once, and the algebra needs as much again for one.
        required = 4 * max(view.byte_count for pair in self._pairs.values() for view in pair)
        # The ranks must agree on the passes that `memory` implies.
        available = min(self.extractor.ranks.gather(get_available_bytes()))
        if required > available:
            raise make_memory_error(
                f"The comparison needs {required / 1e9:.1f} GB, and {available / 1e9:.1f} GB is free."
            )
        self.memory = min(self.memory, available / 3e9)
        self._fold_count = choose_fold_count(*(view.units for pair in self._pairs.values() for view in pair))

    def compute(self) -> ResultTable:
        extractor, unrelated = (
            self.extractor,
            self.control_weights.unrelated if self.control_weights else None,
        )
        facts = extractor.speech_counts | {"folds": self._fold_count}
        table = ResultTable(
            describe_similarities(self.measures, extractor.describe_speech(), facts, unrelated is not None)
        )
        self._first = Network(extractor, self.label, extractor.active_weights)
        self._sample_counts: dict[LayerPair, int] = {}
        self._faults: dict[str, str] = {}
        for pairs in self._iter_groups([pair for pair in self._pairs if pair[0] != pair[1]]):
            table.rows |= self._score_pairs(
                pairs, "Comparing", None, lambda x, y, _, **key: score_pair(x, y, [CKA], brief=True, **key)
            )
        matched = self._match_layers(table)
        for pairs in self._iter_groups(list(matched.items())):
            self._score_matched_pairs(table, pairs, unrelated)
        self.record = self._make_record(table, matched)
        return table

    def _read(self, network: Network, views: Sequence[LayerView]) -> dict[LayerView, ActivationMatrix]:
        if network.matrices.keys() >= set(views):
            return network.matrices
        network.matrices = {}
        by_grid = {view.grid: [other for other in views if other.grid is view.grid] for view in views}
        keepers = {
            grid: SampleCollector(network.extractor, {view.name: grid.selector for view in members})
            for grid, members in by_grid.items()
        }
        with self.context.show_progress(
            f"Reading {network.label}", len(network.extractor.local_batches)
        ) as advance:
            network.extractor.capture(list(keepers.values()), network.weights, advance)
        for grid, members in by_grid.items():
            layers = [view.layer for view in members]
            matrices = gather_matrices(
                keepers[grid], layers, self.variance, lambda _: self._fold_count, grid.bands_as_units
            )
            network.matrices |= {view: matrices[view.name] for view in members}
        return network.matrices

    def _get_views(self, pairs: Sequence[LayerPair], side: int) -> list[LayerView]:
        return list(dict.fromkeys(self._pairs[pair][side] for pair in pairs))

    def _iter_groups(self, pairs: Sequence[LayerPair]) -> Iterator[list[LayerPair]]:
        """Read both networks in groups of layers that fit in memory, and yield each group's valid pairs."""
        first_groups, second_groups = (
            list(
                split_into_passes(
                    self._get_views(pairs, side), lambda view: view.byte_count, self.memory * 1e9 / 2
                )
            )
            for side in (0, 1)
        )
        for first_views in first_groups:
            for second_views in second_groups:
                group = [
                    p for p in pairs if self._pairs[p][0] in first_views and self._pairs[p][1] in second_views
                ]
                if group:
                    self._read(self._first, first_views)
                    self._read(self.second, second_views)
                    yield [pair for pair in group if self._check_pair(pair)]

    def _check_pair(self, pair: LayerPair) -> bool:
        views, networks = self._pairs[pair], (self._first, self.second)
        faults = {
            f"{v.name} of {n.label}": n.matrices[v].error_message
            for v, n in zip(views, networks, strict=True)
        }
        self._faults |= {name: fault for name, fault in faults.items() if fault}
        if not any(faults.values()):
            self._sample_counts[pair] = self._first.matrices[views[0]].count
        return not any(faults.values())

    def _score_pairs(
        self,
        pairs: Sequence[LayerPair],
        title: str,
        control: Weights | None,
        score: Callable[..., ResultTable],
    ) -> dict[RowKey, Estimate]:
        """Return the rows of `score(x, y, y at the control's weights)`. The ranks share the pairs."""
        ranks, rows, controls = self.extractor.ranks, dict[RowKey, Estimate](), {}
        if control is not None and pairs:
            network = Network(self.second.extractor, f"{self.second.label} at unrelated weights", control)
            controls = self._read(network, self._get_views(pairs, 1))
        local_pairs = pairs[ranks.rank :: ranks.size]
        with self.context.show_progress(title, len(local_pairs)) as advance:
            for pair in local_pairs:
                a, b = self._pairs[pair]
                x, y = self._first.matrices[a], self.second.matrices[b]
                rows |= score(x, y, controls.get(b), layer=pair[0], target=pair[1]).rows
                advance()
        return ranks.merge(rows)

    def _match_layers(self, table: ResultTable) -> dict[str, str]:
        """Map each first-model layer to the second's layer of that name, or else the most similar one."""
        matched = {}
        for name in (layer.name for layer in self.extractor.layers):
            scores = {b: table.rows[RowKey("svcca", b, a)].value for a, b in self._sample_counts if a == name}
            if (name, name) in self._pairs or scores:
                matched[name] = name if (name, name) in self._pairs else max(scores, key=scores.__getitem__)
        return matched

    def _score_matched_pairs(
        self, table: ResultTable, pairs: Sequence[LayerPair], unrelated: Weights | None
    ) -> None:
        def score_further_draw(index: int, keys: list[RowKey]) -> ResultTable:
            assert self.control_weights is not None
            rows = self._score_pairs(
                list(dict.fromkeys((key.layer, key.target) for key in keys)),
                f"Scoring random initialization {index + 1}",
                self.control_weights.draw(index),
                lambda x, _, draw, **key: score_draw(x, draw, self.measures, **key),
            )
            return ResultTable(rows=rows)

        rows = self._score_pairs(
            pairs,
            "Measuring the controls",
            unrelated,
            lambda x, y, z, **key: score_pair(x, y, self.measures, z, **key),
        )
        group, gaps = (
            ResultTable(table.measures, rows),
            {k: row for k, row in rows.items() if k.condition == "gap"},
        )
        max_draws = get_max_draws(self.second.extractor)
        widen_gaps(
            group, measure_gap_spread(group, gaps, score_further_draw, max_draws, self.extractor.ranks)
        )
        table.extend(group)

    def _make_record(self, table: ResultTable, matched: dict[str, str]) -> LayerComparison:
        networks = self._first, self.second
        table.notices = [f"{layer} is left out: it {fault}." for layer, fault in self._faults.items()]
        for side, network in enumerate(networks if self.crossed else ()):
            paired = {pair[side] for pair in self._pairs}
            if unpaired := [layer.name for layer in network.extractor.layers if layer.name not in paired]:
                table.notices.append(
                    f"{', '.join(unpaired)} of {network.label} is left out: no other layer has its "
                    "positions, and it has no times to align by, or too many units for this much speech."
                )
        if not table.rows:
            raise VoxlensError(f"No layer could be compared. {table.notices[0]}")
        pair_tables = {pair: ResultTable() for pair in self._sample_counts}
        for key, row in table.rows.items():
            pair_tables[key.layer, key.target].add(key.metric, row, condition=key.condition)
        first, second = (
            ComparedModel(n.label, {x.name: x.units for x in n.extractor.layers}) for n in networks
        )
        return LayerComparison(
            first,
            second,
            table.measures,
            {pair: pair_table.to_metrics() for pair, pair_table in pair_tables.items()},
            {a: b for a, b in matched.items() if (a, b) in pair_tables},
            self._sample_counts,
            f"Both read {self.extractor.describe_speech()}.",
            notices=table.notices,
        )

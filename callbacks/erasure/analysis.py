"""Erasure of each target from each layer in turn, scored by the model's own error and by later probes."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from voxlens.callbacks.activations import Activation, Layer
from voxlens.callbacks.activations.state import isolate_rng
from voxlens.callbacks.analysis import Analysis, AnalysisContext
from voxlens.callbacks.erasure.concepts import Concept
from voxlens.callbacks.erasure.erasers import fit_eraser
from voxlens.callbacks.probes.analysis import ProbeAnalysis
from voxlens.callbacks.probes.prober import Prober
from voxlens.callbacks.statistics.controls import ControlSpread, widen_interval
from voxlens.callbacks.statistics.moments import Moments
from voxlens.core.errors import VoxlensError
from voxlens.core.jackknife import Jackknife
from voxlens.core.measures import Measure
from voxlens.core.results import Estimate, ResultTable, RowKey

METRIC = "erased"
MAX_SCORED_UTTERANCES = 16
MIN_SCORED_UTTERANCES = 3
UTTERANCES_PER_TURN = 3
"""How many scored utterances one speaker contributes before the next, so that a probe can learn the voice."""
MAX_UNITS = 4096
RECOVERY_LAYER_COUNT = 4
"""Layers probed after each erasure: the erased layer, the last, and others evenly spaced between them."""
RECOVERY_POSITIONS = 4096
NOISE_FRACTION = 0.01
"""The noise added before a probe of an erased model, as a fraction of the units' mean standard deviation."""


def select_scored_utterances(speakers: Tensor, trained_on: Tensor) -> list[int]:
    """Select up to a third of the utterances, held-out ones first, and up to half of each speaker's."""
    order = torch.randperm(len(speakers), generator=torch.Generator().manual_seed(0)).tolist()
    by_speaker = defaultdict(list)
    for index in sorted(order, key=lambda index: bool(trained_on[index])):
        by_speaker[int(speakers[index])].append(index)
    candidates = [
        (bool(trained_on[index]), position // UTTERANCES_PER_TURN, speaker, index)
        for speaker, indices in enumerate(by_speaker.values())
        for position, index in enumerate(indices[: max(1, len(indices) // 2)])
    ]
    count = min(MAX_SCORED_UTTERANCES, len(speakers) // 3)
    return sorted(index for *_, index in sorted(candidates)[:count])


class Erasure(Analysis):
    """Fits LEACE erasers on some utterances, and scores the model with them on the others.

    The metric `erased` has the conditions `trained`, `intact`, `shuffled` (the mean over shuffles of the
    labels), `change` (from `intact`) and `gap` (from `shuffled`). `after_erasure` is a new probe of the
    erased layer. The series `recovery` has that probe's score at each later layer, and `intact` its score at
    every layer with nothing erased.

    Args:
        probes: An analysis of whole utterances, one per batch. It must be set up and computed first.
        targets: The names of its targets to erase.
    """

    controls = ()

    def __init__(self, probes: ProbeAnalysis, targets: Sequence[str]) -> None:
        self.probes, self.targets = probes, targets

    def setup(self, context: AnalysisContext) -> None:
        super().setup(context)
        assert context.get_scorer is not None
        prober, batches, self._scorer = self.probes.prober, self.extractor.batches, context.get_scorer()
        if len(prober.origins.speakers) != len(batches):
            raise VoxlensError("Erasure needs a model whose `analysis_contents` has one row per utterance.")
        self.layers = [x for x in prober.layers if x.depth is None and x.units * x.bands <= MAX_UNITS]
        if skipped := [layer.name for layer in prober.layers if layer not in self.layers]:
            self.extractor.log_notice(
                f"Nothing is erased at {', '.join(skipped)}. A layer must be a module's own output, with at "
                f"most {MAX_UNITS:,} units."
            )
        self.scored_indices = select_scored_utterances(prober.origins.speakers, prober.origins.trained_on)
        self.concepts = [Concept(prober, name, self.scored_indices, self.layers) for name in self.targets]
        counts = torch.zeros(0)
        if self.scored_indices:
            self._scored = self.extractor.select_batches([batches[index] for index in self.scored_indices])
            self._intact_errors, counts = self._count_errors()
        self._intact_counts, self._is_scored = counts, counts > 0
        if self._is_scored.sum() < MIN_SCORED_UTTERANCES:
            raise VoxlensError(
                f"Erasure needs the model's score on {MIN_SCORED_UTTERANCES} or more utterances and twice as "
                f"many to fit on, and only {int(self._is_scored.sum())} could be scored. Raise `utterances`, "
                "or give more speech."
            )
        self._limits = self._scorer.measure.limits or (
            (0, math.inf) if self._intact_errors.min() >= 0 else None
        )

    def update(self, activation: Activation) -> None:
        for concept in self.concepts:
            concept.update(activation)

    def compute(self) -> ResultTable:
        probed = self.extractor.ranks.broadcast({reading.target for reading in self.probes.readings})
        # Where no probe could be fitted, there is too little speech for an eraser too.
        if skipped := [concept.name for concept in self.concepts if concept.name not in probed]:
            self.extractor.log_notice(
                f"Targets that can't be probed are not erased either: {', '.join(skipped)}."
            )
        concepts, table = [concept for concept in self.concepts if concept.name in probed], ResultTable()
        with self.context.show_progress("Erasing", len(concepts) * len(self.layers)) as advance:
            for concept in concepts:
                self._erase_concept(table, concept, advance)
        return table

    def describe_score(self) -> Measure:
        """Return the description of the model's own score, with the counts of the scored utterances."""
        indices = torch.tensor(self.scored_indices)[self._is_scored]
        facts = {"utterances": len(indices), "blocks": len(indices)}
        if trained_on := int(self.probes.prober.origins.trained_on[indices].sum()):
            facts["trained_on"] = trained_on
        return replace(self._scorer.measure, facts=self._scorer.measure.facts | facts)

    def _erase_concept(self, table: ResultTable, concept: Concept, advance: Callable[[], None]) -> None:
        layers, intact = (
            self.probes.prober.layers,
            self._make_jackknife(self._intact_errors, self._intact_counts),
        )
        table.add(METRIC, intact.to_estimate(self._limits), target=concept.name, condition="intact")
        table.series[RowKey("intact", concept.name)] = _order_scores(
            self._probe(concept.name, layers), layers
        )
        for layer in self.layers:
            sums = self.extractor.ranks.sum_covariances(concept.sums.pop(layer.name))
            if len(sums.folds):
                self._erase_layer(table, concept, layer, sums.compute_moments(), intact)
            advance()
        if narrow := [x.name for x in self.layers if concept.dimensions > x.units * x.bands / 2]:
            self.extractor.log_notice(
                f"{concept.name} has {concept.dimensions} dimensions, which is over half the units of "
                f"{', '.join(narrow)}. Erasing it removes most of such a layer, and so does the control."
            )

    def _erase_layer(
        self, table: ResultTable, concept: Concept, layer: Layer, moments: Moments, intact: Jackknife
    ) -> None:
        key, layers = RowKey(METRIC, concept.name, layer.name), self.probes.prober.layers
        later_layers = layers[layers.index(layer) :]
        indices = (
            torch.linspace(0, len(later_layers) - 1, RECOVERY_LAYER_COUNT).round().long().unique().tolist()
        )
        with self.extractor.intervene(layer, fit_eraser(moments, concept.get_columns())):
            erased = self._make_jackknife(*self._count_errors())
            probe_scores = self._probe(concept.name, [later_layers[index] for index in indices])
        shuffles: list[Jackknife] = []

        def score_shuffle(index: int, keys: object = None) -> dict[RowKey, Estimate]:
            with self.extractor.intervene(layer, fit_eraser(moments, concept.get_columns(index))):
                shuffles.append(self._make_jackknife(*self._count_errors()))
            return {key: shuffles[-1].to_estimate()}

        spread, change = ControlSpread[RowKey](concept.shuffle_count), (erased - intact).to_estimate()
        spread.add(key, score_shuffle(0)[key])
        spread.collect({key: (erased - shuffles[0]).to_estimate()}, score_shuffle)
        control = Jackknife.from_mean(shuffles)
        gap = widen_interval(
            (erased - control).to_estimate(), spread.compute_half_width(key, len(shuffles)), self._limits
        )
        table.rows |= {
            key: erased.to_estimate(self._limits),
            key._replace(condition="shuffled"): control.to_estimate(self._limits),
            key._replace(condition="change"): widen_interval(change, 0, self._limits),
            key._replace(condition="gap"): gap,
        }
        if layer.name in probe_scores:
            table.rows[key._replace(metric="after_erasure")] = probe_scores[layer.name]
        table.series[key._replace(metric="recovery")] = _order_scores(probe_scores, later_layers)

    def _count_errors(self) -> tuple[Tensor, Tensor]:
        """Return each scored utterance's total error and count, from all ranks."""
        extractor, totals = self._scored, torch.zeros(2, len(self.scored_indices), dtype=torch.float64)
        with extractor.use_weights():
            for batch in extractor.local_batches:
                with isolate_rng(extractor.device):  # The same random numbers with and without an eraser.
                    error, count = self._scorer.error(extractor.prepare_batch(batch.data))
                totals[0, batch.index], totals[1, batch.index] = error, count
        errors, counts = extractor.ranks.sum(totals)
        return errors, counts

    def _make_jackknife(self, errors: Tensor, counts: Tensor) -> Jackknife:
        """Use the utterances that the intact model was scored on, so that differences are paired."""
        errors, counts = errors[self._is_scored], counts[self._is_scored]
        replicates = (errors.sum() - errors) / (counts.sum() - counts)
        return Jackknife(float(errors.sum() / counts.sum()), replicates, self._intact_counts[self._is_scored])

    def _probe(self, target: str, layers: Sequence[Layer]) -> dict[str, Estimate]:
        """Return the score by layer of a new probe, cross-validated within the scored utterances."""
        prober = Prober(self._scored, [self.probes.prober.targets[target]], RECOVERY_POSITIONS, layers=layers)
        keeper = prober.create_consumer()
        self._scored.capture([keeper])
        samples = keeper.gather()
        if self._scored.ranks.rank > 0:
            return {}
        for levels in samples.values():
            for sample in levels.values():
                _add_noise(sample.values)
        return {reading.layer: reading.score for reading in prober.read(samples)}


def _add_noise(values: Tensor) -> None:
    """Add Gaussian noise to (rows, units) values in place.

    An eraser writes a tiny multiple of the target into inactive units, if only by rounding. A probe
    standardizes each unit, and without the noise it would read that as well as it reads the intact layer.
    """
    if len(values) > 1:
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
        values += NOISE_FRACTION * values.std(0).mean() * noise


def _order_scores(scores: Mapping[str, Estimate], layers: Sequence[Layer]) -> list[float]:
    return [scores[layer.name].value if layer.name in scores else math.nan for layer in layers]

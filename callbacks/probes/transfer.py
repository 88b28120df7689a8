"""Scoring the probes that were fitted on one corpus on another, which may hold copies of its recordings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from voxlens.callbacks.activations import Activation, HeldOutBatch, LayerSample
from voxlens.callbacks.analysis import Analysis, AnalysisContext
from voxlens.callbacks.probes.analysis import ProbeAnalysis
from voxlens.callbacks.probes.differences import BlockedScore, score_rows, subtract_scores
from voxlens.callbacks.probes.prober import Prober, Reading
from voxlens.callbacks.probes.problems import find_labelled_rows
from voxlens.callbacks.statistics.origins import MAX_BLOCKS
from voxlens.core.results import Estimate, ResultTable
from voxlens.datamodules.mel import log_mel
from voxlens.datamodules.utterance import Utterance

MATCHED_FRAMES, MAX_DELAY_FRAMES = 200, 15
"""Of 20 ms each: the start of a recording that is compared, and the most by which a copy may be shifted."""
MIN_COPY_SIMILARITY = 0.6
MIN_BLOCKS = 4


def compute_envelope(waveform: Tensor, sample_rate: int) -> Tensor:
    """Return (bands, `MATCHED_FRAMES`) mel magnitudes, centered in each band and of unit norm in all."""
    magnitudes = torch.from_numpy(log_mel(waveform.flatten().numpy(), sample_rate)).T.div(2).exp()
    frames = nn.functional.avg_pool1d(magnitudes, 2, ceil_mode=True)[:, :MATCHED_FRAMES]
    frames = frames - frames.mean(1, keepdim=True)
    return nn.functional.pad(frames / frames.norm().clamp_min(1e-30), (0, MATCHED_FRAMES - frames.shape[1]))


def find_nearest_recordings(test: Tensor, fitted: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each envelope in `test`, its highest correlation with one in `fitted`, and that index."""
    correlations = nn.functional.conv1d(test, fitted, padding=MAX_DELAY_FRAMES).amax(2)
    return correlations.amax(1), correlations.argmax(1)


def assign_test_blocks(
    keys: Sequence[Sequence[object]],
    fitted_keys: Sequence[Sequence[object]],
    fitted_rows: dict[int, tuple[int, int]],
    nearest: Sequence[int],
    is_copy: Sequence[bool],
) -> Tensor:
    """Choose for each test utterance a probe that saw nothing related to it.

    An utterance is related to the fitted one that it is a copy of, to those with which it shares a key, and
    to the originals of the test utterances with which it shares a key.

    Args:
        keys: For each test utterance, what the folds keep apart, such as its speaker. The first is the
            resampling unit.
        fitted_keys: The same for each utterance of the fitted corpus.
        fitted_rows: The fold and the block of each of those that the probe read.
        nearest: For each test utterance, the fitted one with the most similar audio.
        is_copy: Whether it is a copy of that one.

    Returns:
        (utterances, 2) folds and blocks. The fold is -1 if the utterance is related to several folds. An
        unrelated utterance has a block that the fitted corpus doesn't.
    """
    related: dict[object, set[tuple[int, int]]] = defaultdict(set)
    originals = [(keys[n], index) for n, index in enumerate(nearest) if is_copy[n]]
    for utterance_keys, index in [*((keys, n) for n, keys in enumerate(fitted_keys)), *originals]:
        for key in utterance_keys if index in fitted_rows else ():
            related[key].add(fitted_rows[index])
    rows, new_blocks = [], dict[object, int]()
    for utterance_keys, index in zip(keys, nearest, strict=True):
        candidates = sorted(set().union(*(related[key] for key in utterance_keys)))
        if not candidates:  # Any fold will do, and this one also excludes a copy that went undetected.
            block = new_blocks.setdefault(utterance_keys[0], MAX_BLOCKS + len(new_blocks))
            candidates = [(fitted_rows.get(index, (0, 0))[0], block)]
        rows.append(candidates[0] if candidates[0][0] == candidates[-1][0] else (-1, -1))
    return torch.tensor(rows)


def list_split_keys(utterance: Utterance, split: str) -> list[object]:
    """Return the names of what the split, such as `unseen speakers`, keeps apart."""
    speaker = utterance.speaker if utterance.speaker_known else None
    session = utterance.attributes.get("session") or (speaker and (speaker, utterance.audio.parent.name))
    names = {"speaker": speaker, "session": session, "sentence": utterance.sentence}
    keys: list[object] = [(noun, name) for noun, name in names.items() if name and noun in split]
    recording = "recording", utterance.audio.parent.name, utterance.audio.stem
    return [*keys, *([recording] if "recording" in split else []), ("utterance", utterance.id)]


def _compute_envelopes(batches: Sequence[HeldOutBatch]) -> Tensor:
    waveforms = [batch.contents.waveform for batch in batches]
    return torch.stack([compute_envelope(w.values, round(1 / w.hop)) for w in waveforms if w is not None])


@dataclass(frozen=True)
class TransferScore:
    """A probe's score on the test corpus, and the result of `subtract_scores` with its held-out score."""

    score: Estimate
    difference: tuple[float, float, float, int]


class TransferAnalysis(Analysis):
    """Applies the probes of a finished `ProbeAnalysis` to other speech. Each batch is one utterance.

    Args:
        probes: The analysis, which kept its fits.
        fitted: The utterances that it read.
        utterances: Those of this analysis.

    Attributes:
        scores: On rank 0, the results by target and layer.
    """

    controls = ()

    def __init__(
        self, probes: ProbeAnalysis, fitted: Sequence[Utterance], utterances: Sequence[Utterance]
    ) -> None:
        self._readings, self._fitted, self._utterances = probes.fitted_readings, fitted, utterances
        names = {reading.target for reading in self._readings}
        self._targets = [target for target in probes.prober.targets.values() if target.name in names]
        self._limits = probes.positions, probes.max_units
        self._envelopes = _compute_envelopes(probes.extractor.batches)
        self.scores: dict[tuple[str, str], TransferScore] = {}

    def setup(self, context: AnalysisContext) -> None:
        super().setup(context)
        batches = self.extractor.batches
        tiers = {tier for batch in batches for tier, rows in batch.contents.segments.items() if any(rows)}
        targets = [target for target in self._targets if target.tier in (None, *tiers)]
        self._prober = Prober(self.extractor, targets, *self._limits)
        self._prober.has_requested_targets = False  # A target that this corpus lacks gets a notice.

    def reset(self) -> None:
        self._keeper = self._prober.create_consumer()

    def update(self, activation: Activation) -> None:
        self._keeper.update(activation)

    def compute(self) -> ResultTable:
        samples = self._keeper.gather()
        if self.extractor.ranks.rank == 0:
            self._prober.compute_labels(samples)
            similarities, nearest = find_nearest_recordings(
                _compute_envelopes(self.extractor.batches), self._envelopes
            )
            self._matches = nearest.tolist(), (similarities >= MIN_COPY_SIMILARITY).tolist()
            for reading in self._readings:
                labels = self._prober.target_values.get(reading.target)
                if labels is None or not self._score(reading, samples[reading.layer][labels.level]):
                    self.extractor.log_notice(f"The test data has too few labels to score {reading.target}.")
        return ResultTable()

    def _score(self, reading: Reading, sample: LayerSample) -> bool:
        """Add the reading's score on the test corpus, and return whether it has one."""
        fit, name = reading.fit, reading.target
        assert fit is not None
        problem, measure, split = fit.task.problem, fit.task.metadata["measure"], fit.task.metadata["split"]
        rows = torch.stack([problem.utterances, problem.folds, problem.blocks], 1).unique_consecutive(dim=0)
        assignments = assign_test_blocks(
            [list_split_keys(utterance, split) for utterance in self._utterances],
            [list_split_keys(utterance, split) for utterance in self._fitted],
            {utterance: (fold, block) for utterance, fold, block in rows.tolist()},
            *self._matches,
        )
        if skipped_count := int((assignments[:, 0] < 0).sum()):
            self.extractor.log_notice(
                f"{skipped_count} test utterance(s) are not scored for {name}, since each shares its "
                "speaker, text or audio with several folds."
            )
        folds, blocks = assignments[sample.example].T
        y = self._prober.get_labels(name, sample)
        is_scored = find_labelled_rows(y, measure, fit.classes is not None) & (folds >= 0)
        if fit.classes is not None:  # The two corpora number their classes independently.
            codes, indices = y[:, 0].where(is_scored, 0).long().unique(return_inverse=True)
            index_by_class = {label: index for index, label in enumerate(fit.classes.tolist())}
            labels = self._prober.get_class_names(name, codes).tolist()
            y = torch.tensor([index_by_class.get(label, -1) for label in labels])[indices]
            if (is_scored & (y < 0)).any():
                self.extractor.log_notice(f"Test rows of a {name} that the probe never saw are not scored.")
            is_scored &= y >= 0
        if int(is_scored.sum()) < MIN_BLOCKS:
            return False
        prediction = fit.predict(sample.values[is_scored], folds[is_scored])
        test = score_rows(measure, prediction, y[is_scored], blocks[is_scored], MIN_BLOCKS)
        held_out = BlockedScore(reading.score, list(range(len(reading.score.replicates))))
        self.scores[name, reading.layer] = TransferScore(test.score, subtract_scores(test, held_out))
        return True

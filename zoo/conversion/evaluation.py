"""Scores of conversions of held-out speech, by direction, beside two baselines."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress

import numpy as np
import torch
from torchmetrics.functional.text import edit_distance

from voxlens.core.threads import map_in_threads
from voxlens.datamodules.audio.files import to_pcm
from voxlens.datamodules.batch import Batch
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.streams import load_frame_table
from voxlens.datamodules.summary import Voice
from voxlens.datamodules.utterance import Split
from voxlens.datamodules.world import Frames
from voxlens.zoo.conversion.evaluators import PretrainedEvaluators
from voxlens.zoo.conversion.frames import Recording, convert_frames, estimate_voice, to_frames
from voxlens.zoo.conversion.measures import (
    ModulationStatistics,
    Speech,
    compute_aligned_errors,
    compute_nearest_mcd,
    find_audible_frames,
)
from voxlens.zoo.conversion.pairs import compute_agreement, verify_pairs
from voxlens.zoo.gaps import Difference, compute_gap_scores

log = logging.getLogger("voxlens")
Convert = Callable[[Frames, Voice, str], Frames]
"""Called with the frames, the source's statistics and the target's name."""
SYSTEMS = ("", "_statistics", "_source")  # The key suffixes of the model and the two baselines.
MAX_REFERENCES = 32  # The number of training utterances that represent a speaker.
MIN_PAIRED_FRACTION = 0.25  # With fewer parallel conversions, models are ranked by `mcd_nearest`.
MIN_VARIANCE_RATIO = 0.5  # Below this, the output has collapsed.
MAX_POOL_FRAMES = 2000  # The number of target frames that `mcd_nearest` searches.


@dataclass
class DirectionTotals:
    """One system's accumulated results for one source and target."""

    modulation: ModulationStatistics = field(default_factory=ModulationStatistics)
    values: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    """By measure, and then by the source's row."""
    edit_count: int = 0
    character_count: int = 0

    def merge(self, other: "DirectionTotals") -> None:
        self.modulation.merge(other.modulation)
        for name, values in other.values.items():
            self.values[name] |= values
        self.edit_count += other.edit_count
        self.character_count += other.character_count


class EvaluationSet:
    """A split's speech, and the references that its conversions are compared with.

    Attributes:
        rows: The batcher's rows, by speaker.
        targets: The target speakers of each source speaker.
        parallel_rows: By source row and target, the row in which the target reads the same sentence.
        paired_fraction: The fraction of conversions that have a parallel row.
        distortion: The key of the measure that ranks models.
    """

    def __init__(self, data: SpeechData, split: Split, max_targets: int) -> None:
        self.data, self.split, self.features = data, split, data.summary.features
        self.batcher = data.get_batcher(split, ("mcep", "f0"))
        self.rows: dict[str, list[int]] = defaultdict(list)
        for row, utterance in enumerate(self.batcher.utterances):
            self.rows[utterance.speaker].append(row)
        trained = data.summary.voices
        # A speaker who is entirely held out, as in TIMIT, has no training statistics.
        self.voices = {
            name: trained.get(name) or estimate_voice(self._iter_frames(name)) for name in self.rows
        }
        self.targets = {
            source: sorted(set(trained) - {source}, key=lambda name: (name < source, name))[:max_targets]
            for source in self.rows
        }
        self.parallel_rows = self._find_parallel_rows()
        conversion_count = sum(len(rows) * len(self.targets[name]) for name, rows in self.rows.items())
        self.paired_fraction = len(self.parallel_rows) / conversion_count if conversion_count else math.nan
        self.distortion = "mcd" if self.paired_fraction >= MIN_PAIRED_FRACTION else "mcd_nearest"
        self.modulation = {name: ModulationStatistics() for names in self.targets.values() for name in names}
        for target, statistics in self.modulation.items():
            for frames in self._iter_frames(target):
                statistics.add(Speech.from_frames(frames, self.features))
        self._pools: dict[str, np.ndarray] = {}

    def get_frames(self, row: int) -> Frames:
        return _get_frames(self.batcher[row])

    def get_frame_pool(self, target: str) -> np.ndarray:
        """Return up to `MAX_POOL_FRAMES` evenly spaced mel-cepstra of the target's speech."""
        if target not in self._pools:
            mcep = np.vstack([Speech.from_frames(x, self.features).mcep for x in self._iter_frames(target)])
            indices = np.linspace(0, len(mcep) - 1, min(len(mcep), MAX_POOL_FRAMES)).astype(int)
            self._pools[target] = mcep[indices]
        return self._pools[target]

    def convert_row(self, row: int, target: str, convert: Convert) -> dict[str, Frames]:
        """Return each system's output, by key suffix."""
        frames, voice = self.get_frames(row), self.voices[self.batcher.utterances[row].speaker]
        baseline = convert_frames(frames, voice, self.data.summary.voices[target])
        return dict(zip(SYSTEMS, (convert(frames, voice, target), baseline, frames), strict=True))

    def _iter_frames(self, speaker: str) -> Iterator[Frames]:
        if speaker in self.rows:
            return map(self.get_frames, self.rows[speaker])
        return map(
            _get_frames, self.data.get_speaker_batcher(speaker, "train", ("mcep", "f0"), MAX_REFERENCES)
        )

    def _find_parallel_rows(self) -> dict[tuple[int, str], int]:
        """Pair recordings by sentence id, and keep the pairs whose audio agrees."""
        utterances, candidates = self.batcher.utterances, defaultdict(list)
        for row, utterance in enumerate(utterances):
            if not (utterance.start or utterance.stop):  # Long recordings are cut at different words.
                candidates[utterance.speaker, utterance.sentence].append(row)
        parallel_rows: dict[tuple[int, str], int] = {}
        rejected_count = 0

        @lru_cache(256)
        def get_mcep(row: int) -> np.ndarray:
            mcep = self.get_frames(row).mcep
            return mcep[find_audible_frames(mcep, self.features)]

        for source, rows in self.rows.items():
            for target in self.targets[source]:
                best = {
                    row: max((compute_agreement(get_mcep(row), get_mcep(other)), other) for other in others)
                    for row in rows
                    if row in candidates[source, utterances[row].sentence]
                    and (others := candidates[target, utterances[row].sentence])
                }
                verified = verify_pairs([value for value, _ in best.values()])
                parallel_rows |= {(row, target): best[row][1] for row in compress(best, verified)}
                rejected_count += verified.count(False)
        if rejected_count:
            log.warning(
                f"In the {self.split} split, {rejected_count} of {rejected_count + len(parallel_rows)} pairs "
                "with one sentence id don't match in their audio. MCD and the F0 error leave them out."
            )
        return parallel_rows


class ConversionScores:
    """Accumulates outputs, and computes each measure by direction and as the mean over directions."""

    def __init__(self, dataset: EvaluationSet) -> None:
        self.dataset = dataset
        self.totals: dict[tuple[str, str, str], DirectionTotals] = defaultdict(DirectionTotals)

    def add(self, system: str, row: int, target: str, frames: Frames) -> DirectionTotals:
        """Score one output, and return the totals of its system and direction."""
        dataset, speech = self.dataset, Speech.from_frames(frames, self.dataset.features)
        totals = self.totals[system, dataset.batcher.utterances[row].speaker, target]
        totals.modulation.add(speech)
        if (row, target) in dataset.parallel_rows:
            reference = dataset.get_frames(dataset.parallel_rows[row, target])
            errors = compute_aligned_errors(speech, Speech.from_frames(reference, dataset.features))
            totals.values["mcd"][row], totals.values["f0_error"][row] = errors
        totals.values["mcd_nearest"][row] = compute_nearest_mcd(speech.mcep, dataset.get_frame_pool(target))
        return totals

    def compute(self, by_direction: bool) -> dict[str, float]:
        """Return the scores by `<measure><system>`, and optionally with `/<source>><target>` appended."""
        scores: dict[str, dict[str, float]] = defaultdict(dict)
        for (system, source, target), totals in self.totals.items():
            reference = self.dataset.modulation[target]
            measures = {name: _compute_nanmean(values.values()) for name, values in totals.values.items()}
            measures["variance_ratio"] = totals.modulation.compute_variance_ratio(reference)
            measures["modulation_distance"] = totals.modulation.compute_distance(reference)
            measures["character_error"] = totals.edit_count / (totals.character_count or math.nan)
            for name, value in measures.items():
                if not math.isnan(value):
                    scores[name + system][f"{source}>{target}"] = value
        results = {name: _compute_nanmean(scores[name].values()) for name in sorted(scores)}
        if results.get("variance_ratio", 0) >= MIN_VARIANCE_RATIO:  # Oversmoothing also lowers MCD.
            results |= compute_gap_scores(self.dataset.distortion, self._iter_differences())
        for name in sorted(scores) if by_direction else ():
            results |= {f"{name}/{direction}": value for direction, value in scores[name].items()}
        return results

    def _iter_differences(self) -> Iterator[Difference]:
        """Yield each conversion's distortion minus the baseline's, weighting directions equally."""
        name, utterances = self.dataset.distortion, self.dataset.batcher.utterances
        for (system, source, target), totals in self.totals.items():
            if not system and (baseline_totals := self.totals.get(("_statistics", source, target))):
                values, baseline = totals.values[name], baseline_totals.values[name]
                for row in values.keys() & baseline.keys():
                    yield utterances[row].sentence, values[row] - baseline[row], 1 / len(values)


def _get_frames(batch: Batch) -> Frames:
    return Frames(batch["f0"][0].numpy(), batch["mcep"][0].numpy())


def _compute_nanmean(values: Iterable[float]) -> float:
    numbers = [value for value in values if not math.isnan(value)]
    return sum(numbers) / len(numbers) if numbers else math.nan


def quantize_waveform(waveform: np.ndarray) -> np.ndarray:
    """Return the samples that a 16-bit WAV file of `waveform` would hold."""
    return to_pcm(waveform) / np.float32(32768)


def score_audio(data: SpeechData, split: Split, convert: Convert, device: torch.device) -> dict[str, float]:
    """Synthesize each conversion, quantize it to 16 bits, analyze it again and score it."""
    dataset, speakers = EvaluationSet(data, split, max_targets=7), list(data.summary.voices)
    scores, features, audio = ConversionScores(dataset), dataset.features, data.get_batcher(split, ("audio",))
    evaluators, centroids = PretrainedEvaluators.create_if_installed(features.sample_rate, device), []
    if evaluators:
        for speaker in speakers:
            batches = data.get_speaker_batcher(speaker, "train", ("audio",), MAX_REFERENCES)
            total = np.sum([evaluators.embed_speaker(batch["audio"][0].numpy()) for batch in batches], axis=0)
            centroids.append(total / np.linalg.norm(total))

    def synthesize(row: int) -> list[tuple[str, str, np.ndarray, Frames]]:
        """Return (system, target, waveform, frames) for each output, with the source's last."""
        recording = Recording(audio[row]["audio"][0].numpy(), dataset.get_frames(row), features)
        targets = dataset.targets[dataset.batcher.utterances[row].speaker]
        versions = {target: dataset.convert_row(row, target, convert) for target in targets}
        keys = [(system, target) for target in targets for system in SYSTEMS[:2]]
        waveforms = map(quantize_waveform, recording.render(versions[name][system] for system, name in keys))
        outputs = [
            (*key, x, to_frames(load_frame_table(x, features)))
            for key, x in zip(keys, waveforms, strict=True)
        ]
        return outputs + [("_source", target, recording.waveform, recording.frames) for target in targets]

    for row, outputs in enumerate(map_in_threads(synthesize, range(len(audio)), "Scoring")):
        for system, target, waveform, frames in outputs:
            totals = scores.add(system, row, target, frames)
            if evaluators:
                similarity = np.stack(centroids) @ evaluators.embed_speaker(waveform)
                totals.values["cosine"][row] = float(similarity[speakers.index(target)])
                totals.values["identified"][row] = float(speakers[similarity.argmax()] == target)
                reference = evaluators.transcribe(outputs[-1][2])
                totals.edit_count += int(edit_distance(evaluators.transcribe(waveform), reference))
                totals.character_count += len(reference)
    return {"paired": dataset.paired_fraction, **scores.compute(by_direction=True)}

"""Scores of conversions between speakers outside the training set."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from torchmetrics.functional.text import char_error_rate

from voxlens.core.errors import VoxlensError
from voxlens.core.threads import limit_torch_threads, map_in_threads
from voxlens.datamodules.audio.files import read_utterance
from voxlens.datamodules.corpora import list_utterances
from voxlens.datamodules.splits.fingerprints import FingerprintIndex, compute_fingerprints, report_unusable
from voxlens.datamodules.utterance import Utterance
from voxlens.zoo.contract import Converts
from voxlens.zoo.conversion.converter import Converter
from voxlens.zoo.conversion.evaluation import MAX_REFERENCES, SYSTEMS, quantize_waveform
from voxlens.zoo.conversion.evaluators import PretrainedEvaluators
from voxlens.zoo.conversion.frames import analyze_speech, convert_frames

log = logging.getLogger("voxlens")
ENROLLMENT_COUNT = 3
"""A speaker's first recordings are enrolled. The others serve as sources and as similarity references."""
CONVERSIONS_PER_TARGET = 7
SOURCE_SENTENCE_COUNT = 7
"""The number of recordings that a source's statistics are pooled from."""
Speakers = Mapping[str, Sequence[Utterance]]


def find_unseen_speakers(model: Converts, directory: Path) -> Speakers:
    """Return the utterances of each speaker who has enough recordings, none of them in the training set."""
    utterances = list_utterances("folder", directory, held_out=True)
    (fingerprint_by_id, errors), speakers = compute_fingerprints(utterances), defaultdict(list)
    trained = FingerprintIndex(
        (fingerprint, True) for fingerprint in model.summary.get_trained_fingerprints()
    )
    report_unusable(errors)
    for utterance in utterances:
        if utterance.id in fingerprint_by_id:
            speakers[utterance.speaker].append(utterance)
    for name, recordings in list(speakers.items()):
        if name in model.summary.voices or any(
            trained.find_exact(fingerprint_by_id[u.id]) for u in recordings
        ):
            log.warning(f"{name} is left out, since the model trained on that speaker.")
            del speakers[name]
        elif len(recordings) < ENROLLMENT_COUNT + 2:
            log.warning(
                f"{name} is left out, since a speaker needs at least {ENROLLMENT_COUNT + 2} recordings."
            )
            del speakers[name]
    if len(speakers) < 2:
        raise VoxlensError(f"unseen needs at least 2 new speakers, and {directory} has {len(speakers)}.")
    return dict(speakers)


def score_speakers(model: Converts, speakers: Speakers, device: str) -> dict[str, float]:
    """Convert the other speakers to each speaker in turn, as `convert` does, and return the mean scores."""
    names, features = list(speakers), model.summary.features
    evaluators = PretrainedEvaluators.create_if_installed(features.sample_rate, device)
    if evaluators is None:
        raise VoxlensError("Scoring unseen speakers needs the `eval` extra: pip install '.[eval]'.")

    def read_waveforms(speaker: int, start: int, stop: int) -> list[np.ndarray]:
        return [read_utterance(u, features.sample_rate) for u in speakers[names[speaker]][start:stop]]

    def convert_to(target: int) -> dict[tuple[int, int], list[np.ndarray]]:
        """Return each system's waveform, in the order of `SYSTEMS`, by source and sentence index."""
        enrollment = [(audio, features.sample_rate) for audio in read_waveforms(target, 0, ENROLLMENT_COUNT)]
        converter, conversions = Converter(model, enrollment), {}
        transforms = (
            converter.transform,
            lambda frames, voice: convert_frames(frames, voice, converter.target),
        )
        for index in range(CONVERSIONS_PER_TARGET):
            cycle, offset = divmod(index, len(names) - 1)
            source = (target + 1 + offset) % len(names)
            inputs = read_waveforms(source, ENROLLMENT_COUNT, ENROLLMENT_COUNT + SOURCE_SENTENCE_COUNT)
            tables, sentence = [analyze_speech(x, features) for x in inputs], (target + cycle) % len(inputs)
            voice = converter.estimate_source(map(converter.sum_moments, tables))
            outputs = [converter.render(inputs[sentence], tables[sentence], voice, f) for f in transforms]
            conversions[source, sentence] = [*map(quantize_waveform, outputs), inputs[sentence]]
        return conversions

    references = (read_waveforms(index, ENROLLMENT_COUNT, MAX_REFERENCES) for index in range(len(names)))
    embedding_sums = np.stack([sum(map(evaluators.embed_speaker, waveforms)) for waveforms in references])
    rows: dict[str, list[tuple[float, bool, str, str]]] = defaultdict(list)
    with limit_torch_threads(1):
        for target, conversions in enumerate(map_in_threads(convert_to, range(len(names)), "Scoring")):
            for (source, _), waveforms in conversions.items():
                centroids = embedding_sums.copy()  # The input is excluded from its own speaker's centroid.
                centroids[source] -= evaluators.embed_speaker(waveforms[-1])
                centroids /= np.linalg.norm(centroids, axis=1, keepdims=True)
                for system, waveform in zip(SYSTEMS, waveforms, strict=True):
                    similarity = centroids @ evaluators.embed_speaker(waveform)
                    transcripts = evaluators.transcribe(waveform), evaluators.transcribe(waveforms[-1])
                    rows[system].append((similarity[target], similarity.argmax() == target, *transcripts))
    scores = {"unseen/speakers": float(len(names))}
    for system in SYSTEMS:
        cosines, identified, hypotheses, texts = map(list, zip(*rows[system], strict=True))
        scores[f"unseen/identified{system}"] = float(np.mean(identified))
        scores[f"unseen/cosine{system}"] = float(np.mean(cosines))
        scores[f"unseen/character_error{system}"] = float(char_error_rate(hypotheses, texts))
    return scores

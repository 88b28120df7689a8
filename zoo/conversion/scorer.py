"""A voice converter's error for erasure: the MCD of the conversions that the analysis runs."""

from collections.abc import Callable
from functools import cache

import numpy as np

from voxlens.core.errors import VoxlensError
from voxlens.core.scoring import Scorer
from voxlens.datamodules.batch import Batch
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.world import Frames
from voxlens.zoo.conversion.descriptions import MCD, MCD_NEAREST
from voxlens.zoo.conversion.evaluation import EvaluationSet
from voxlens.zoo.conversion.measures import (
    Speech,
    compute_aligned_errors,
    compute_nearest_mcd,
    find_audible_frames,
)
from voxlens.zoo.conversion.pairs import MIN_AGREEMENT, compute_agreement


def make_mcd_scorer(data: SpeechData, convert: Callable[[Batch], tuple[str, np.ndarray]]) -> Scorer:
    """Return a scorer of `mcd`, or of `mcd_nearest` if few sentences are parallel.

    It skips an utterance whose target is its own speaker, or has no verified parallel recording.

    Args:
        data: The corpus, which must hold speech of every training speaker.
        convert: Returns an utterance's target speaker, and its mel-cepstra in that voice.
    """
    utterances = {utterance.id: utterance for utterance in data.get_all_utterances()}
    if missing := data.summary.voices.keys() - {utterance.speaker for utterance in utterances.values()}:
        raise VoxlensError(
            f"MCD needs the target's speech, and this corpus has none of {min(missing)}'s. "
            "Use the run's own corpus, or leave out --erase."
        )
    dataset = EvaluationSet(data, "test" if data.utterances["test"] else "val", max_targets=1)
    features, is_paired = data.summary.features, dataset.distortion == "mcd"
    by_sentence = {(u.speaker, u.sentence): u for u in utterances.values() if not (u.start or u.stop)}

    def to_speech(mcep: np.ndarray) -> Speech:
        return Speech.from_frames(Frames(np.zeros(len(mcep)), mcep), features)

    @cache
    def find_reference(name: str, target: str) -> Speech | None:
        if (target, utterances[name].sentence) not in by_sentence:
            return None
        pair = [utterances[name], by_sentence[target, utterances[name].sentence]]
        source, reference = (batch["mcep"][0].numpy() for batch in data.build_batcher(pair))
        score = compute_agreement(
            source[find_audible_frames(source, features)], reference[find_audible_frames(reference, features)]
        )
        return to_speech(reference) if score > MIN_AGREEMENT else None

    def compute_error(batch: Batch) -> tuple[float, float]:
        (name,), (target, mcep) = batch.ids, convert(batch)
        if utterances[name].speaker == target:
            return 0.0, 0.0
        if not is_paired:
            return compute_nearest_mcd(to_speech(mcep).mcep, dataset.get_frame_pool(target)), 1.0
        reference = find_reference(name, target)
        return (compute_aligned_errors(to_speech(mcep), reference)[0], 1.0) if reference else (0.0, 0.0)

    return Scorer(MCD if is_paired else MCD_NEAREST, compute_error)

from transformers import logging as hf_logging

from voxlens.datamodules.audio.files import read_audio
from voxlens.datamodules.corpora import CORPORA
from voxlens.zoo.conversion.evaluators import PretrainedEvaluators


def test_evaluators_recognize_speaker_and_words_and_restore_logging():
    logging_state = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    root, evaluators = CORPORA["demo"].root, PretrainedEvaluators(22050)
    waveform, same_voice, same_words = (
        read_audio(root / f"{name}.ogg", 22050) for name in ("ljspeech/s01", "ljspeech/s02", "john/s01")
    )
    embedding = evaluators.embed_speaker(waveform)
    assert (
        embedding @ evaluators.embed_speaker(same_voice)
        > embedding @ evaluators.embed_speaker(same_words) + 0.15
    )
    text = (root / "sentences.txt").read_text().splitlines()[0].upper()
    hypothesis = evaluators.transcribe(waveform).split()
    assert len(hypothesis) >= 5
    assert sum(word in text for word in hypothesis) >= 0.8 * len(hypothesis)
    assert (hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()) == logging_state

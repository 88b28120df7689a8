"""Sentence identifiers, which group the readings of one text, and segmentation of long recordings."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.audio.files import read_audio_info
from voxlens.datamodules.corpora.sidecar_files import join_word_labels
from voxlens.datamodules.utterance import SPLITS, Utterance

MAX_UNSEGMENTED_SECONDS = 30
MAX_SEGMENT_SECONDS = 10
MAX_SENTENCE_SECONDS = 300


def assign_sentences(utterances: list[Utterance]) -> list[Utterance]:
    """Set each empty `sentence` to the utterance's normalized transcript.

    Without a transcript, use the most frequent one among recordings with that file name, or else the name.
    """
    named = [u if u.sentence else replace(u, sentence=_get_sentence_from_name(u)) for u in utterances]
    # Where every subdirectory holds an audio.wav, the subdirectory identifies the sentence.
    counts_by_speaker = Counter(u.speaker for u in utterances)
    ambiguous_speakers = {
        speaker
        for speaker in _find_speakers_with_few_sentences(named)
        if counts_by_speaker[speaker] >= len(SPLITS)
    }
    names = [
        u.id.split("/", 1)[1] if u.speaker in ambiguous_speakers and u.id.count("/") > 1 else u.sentence
        for u in named
    ]
    texts = [_normalize_text(u.text) for u in utterances]
    texts_by_name: dict[str, Counter[str]] = defaultdict(Counter)
    for name, text in zip(names, texts, strict=True):
        if text:
            texts_by_name[name][text] += 1
    majority_texts = {name: text_counts.most_common(1)[0][0] for name, text_counts in texts_by_name.items()}
    return [
        u if u.sentence else replace(u, sentence=text or majority_texts.get(name, name))
        for u, name, text in zip(utterances, names, texts, strict=True)
    ]


def cut_long_recordings(utterances: list[Utterance]) -> list[Utterance]:
    """Replace each recording over `MAX_UNSEGMENTED_SECONDS` with equal segments."""
    sparse_speakers = _find_speakers_with_few_sentences(utterances)
    return [
        segment
        for u in utterances
        for segment in _cut_recording(u, separate_sentences=u.speaker in sparse_speakers)
    ]


def _normalize_text(text: str) -> str:
    """Return the casefolded words of `text`, with combining marks and tone letters but no punctuation."""

    def replace_separator(match: re.Match[str]) -> str:
        is_mark = unicodedata.category(match[0]).startswith("M") or "\u02e5" <= match[0] <= "\u02e9"
        return match[0] if is_mark else " "

    return " ".join(re.sub(r"\W", replace_separator, text.casefold()).split())


def _get_sentence_from_name(utterance: Utterance) -> str:
    """Strip the speaker and microphone from the file name: anna_012 and ben_012_mic2 both give 012."""
    speaker_pattern = re.escape(utterance.speaker.casefold())
    name = utterance.id.rpartition("/")[2].casefold()
    return re.sub(rf"^{speaker_pattern}[-_ .]+|[-_ .]+{speaker_pattern}$|_mic\d$", "", name)


def _find_speakers_with_few_sentences(utterances: list[Utterance]) -> set[str]:
    """Return the speakers with fewer sentences than there are splits."""
    counts_by_speaker = Counter(speaker for speaker, _ in {(u.speaker, u.sentence) for u in utterances})
    return {speaker for speaker, count in counts_by_speaker.items() if count < len(SPLITS)}


def _cut_recording(utterance: Utterance, separate_sentences: bool) -> list[Utterance]:
    """Return segments that share a sentence, unless `separate_sentences` or the recording is very long."""
    try:
        info = read_audio_info(utterance.audio)
    except VoxlensError:
        return [utterance]  # Fingerprinting reports and excludes the file.
    if info.duration <= MAX_UNSEGMENTED_SECONDS or utterance.start or utterance.stop is not None:
        return [utterance]
    segment_count = math.ceil(info.duration / MAX_SEGMENT_SECONDS)
    edges = [info.frames * i // segment_count / info.samplerate for i in range(segment_count + 1)]
    separate_sentences = separate_sentences or info.duration > MAX_SENTENCE_SECONDS
    segments = []
    for i, (start, stop) in enumerate(pairwise(edges)):
        name = f"{utterance.id}#{i:04}"
        sentence = name if separate_sentences else utterance.sentence
        segment = replace(utterance, id=name, sentence=sentence, start=start, stop=stop)
        segments.append(replace(segment, text=join_word_labels(segment)))
    return segments

"""Discovery of the label files and the transcript that belong to each recording."""

import logging
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.annotations.formats import (
    SUFFIXES,
    Tier,
    has_tier,
    list_textgrid_tiers,
    parse_timed_text,
)
from voxlens.datamodules.annotations.segments import read_utterance_segments
from voxlens.datamodules.annotations.text_files import read_text
from voxlens.datamodules.audio.files import find_files
from voxlens.datamodules.corpora.ctm_files import (
    MAX_MEDIAN_PHONE_SECONDS,
    CtmEntry,
    find_ctm_entries,
    split_channels,
)
from voxlens.datamodules.corpora.names import (
    PathKey,
    RecordingIndex,
    get_relative_parts,
    list_audio_paths,
    make_path_key,
    strip_audio_suffixes,
)
from voxlens.datamodules.formatting import format_truncated_list
from voxlens.datamodules.utterance import Utterance

log = logging.getLogger("voxlens")

SIDECAR_SUFFIXES = (*SUFFIXES["phone"], *SUFFIXES["word"], ".ctm")
_MAX_MEDIAN_WORD_SECONDS = 1.5
_TIMED_LAB_LINE = re.compile(r"^[ \t]*(#|[\d.,]+[ \t]+[\d.,]+\s)", re.MULTILINE)
_NON_SPEECH = re.compile(
    r"\A0\s+\d{4,}\s"  # TIMIT's sample indices
    r"|<[^<>]*>|\{[^{}]*\}"  # Buckeye's noises
    r"|\AWEBVTT.*|(^\d+\r?\n)?^\[?[\d:.,]+ --> [\d:.,]+\]?",  # subtitle cues, which Whisper also prints
    re.MULTILINE,
)


def attach_sidecar_files(
    utterances: list[Utterance], root: Path, unsplit_ids: Collection[str] = ()
) -> list[Utterance]:
    """Fill in each utterance's missing phones, words and transcript from the files under `root`.

    Args:
        utterances: The corpus's utterances.
        root: The corpus's root directory.
        unsplit_ids: Utterances to keep as one even if a CTM file labels their channels separately.
    """
    names = RecordingIndex(utterances, root)
    paths = find_files(root, SIDECAR_SUFFIXES)
    ctm_paths = [path for path in paths if path.suffix.lower() == ".ctm"]
    sidecars = _match_files(
        utterances, [path for path in paths if path.suffix.lower() != ".ctm"], root, names
    )
    ctm_entries = find_ctm_entries(utterances, ctm_paths, root, names)
    problems: list[str] = []
    completed = [
        _attach_files(part, sidecars[utterance.id] if part is utterance else [], entries, problems)
        for utterance in utterances
        for part, entries in split_channels(utterance, ctm_entries.get(utterance.id, []), unsplit_ids)
    ]
    _report_problems(problems)
    return completed


def attach_adjacent_files(utterance: Utterance) -> Utterance:
    """Fill in the labels and transcript of a recording outside any corpus, from files with its stem."""
    audio = utterance.audio
    problems: list[str] = []
    paths = sorted(path for path in audio.parent.iterdir() if path.stem == audio.stem)
    utterance = _attach_files(utterance, paths, [], problems)
    _report_problems(problems)
    return utterance


def join_word_labels(utterance: Utterance) -> str:
    """Return the text of the word tier. A word belongs to the segment that contains its midpoint."""
    if utterance.words is None:
        return ""
    offset, stop = max(0.0, utterance.start - 5), math.inf if utterance.stop is None else utterance.stop
    words = read_utterance_segments(replace(utterance, start=offset, stop=stop + 5), "word", errors=[])
    return " ".join(w.label for w in words if utterance.start <= offset + (w.start + w.stop) / 2 < stop)


def _match_files(
    utterances: list[Utterance], paths: list[Path], root: Path, names: RecordingIndex
) -> dict[str, list[Path]]:
    """Return each utterance's files: those beside the audio, in a parallel directory, then anywhere."""

    def make_key(path: Path) -> PathKey:
        return make_path_key([*get_relative_parts(root, path)[:-1], strip_audio_suffixes(path.stem)])

    paths_by_key: dict[PathKey, list[Path]] = defaultdict(list)
    for path in paths:
        paths_by_key[make_key(path)].append(path)
    keys = {u.id: make_key(u.audio) for u in utterances}
    audio_locations = {(u.audio.parent, keys[u.id]) for u in utterances}
    sidecars = {}
    for u in utterances:
        candidates = paths_by_key.get(keys[u.id], ())
        # A file beside another recording of the same name belongs to that recording.
        parallel = [path for path in candidates if (path.parent, keys[u.id]) not in audio_locations]
        sidecars[u.id] = [path for path in candidates if path.parent == u.audio.parent] + parallel
    unmatched = []
    for key in sorted(paths_by_key.keys() - keys.values()):
        label_paths = [path for path in paths_by_key[key] if path.suffix.lower() != ".txt"]
        matches = names.find("/".join(key)) if label_paths else []
        if len(list_audio_paths(matches)) == 1:
            for utterance in matches:
                sidecars[utterance.id] += label_paths
        else:
            unmatched += label_paths
    if unmatched and any(
        all(_is_transcript(p, _try_read(p, [])) for p in files) for files in sidecars.values()
    ):
        log.warning(
            f"{len(unmatched)} label file(s) match no single recording, such as {unmatched[0]}. Give each "
            "its recording's name, and put it beside the audio or in a directory named for the speaker."
        )
    return sidecars


def _attach_files(
    utterance: Utterance, paths: list[Path], ctm_entries: list[CtmEntry], problems: list[str]
) -> Utterance:
    """Choose the utterance's label files and transcript, and append unusable files to `problems`."""
    read_errors: list[str] = []
    texts = {p: _try_read(p, read_errors) for p in paths if p.suffix.lower() in (".textgrid", ".lab", ".txt")}
    ctm_ids = dict(utterance.ctm_ids)

    def choose_file(tier: Tier, preferred: Path | None = None) -> Path | None:
        usable = [path for path in paths if _contains_tier(path, texts.get(path), tier)]
        aligned = [path for path in usable if path.suffix.lower() != ".txt"]
        entry = next((entry for entry in ctm_entries if entry.tier == tier), None)
        if preferred in usable:
            return preferred
        if aligned:
            nearest = [path for path in aligned if path.parent == aligned[0].parent]
            return min(nearest, key=lambda path: SUFFIXES[tier].index(path.suffix.lower()))
        if entry:
            ctm_ids[tier] = entry.ctm_id
            return entry.path
        return next(iter(usable), None)

    phones = utterance.labels or choose_file("phone")
    for path, text in texts.items():
        if not phones and text is not None and path.suffix.lower() == ".textgrid":
            tiers = list_textgrid_tiers(text)
            if tiers:
                problems.append(f"{path}, with the tiers {tiers}, has none named 'phone' or 'phones'.")
            else:  # It is malformed, which reading it as labels reports.
                phones = path
    problems += read_errors
    # An aligner's input may have a tier named "words" too, so the file with the phones is preferred.
    words = utterance.words or choose_file("word", preferred=phones)
    utterance = replace(utterance, labels=phones, words=words, ctm_ids=ctm_ids)
    if utterance.text:
        return utterance
    transcripts = [
        (path, text) for path, text in texts.items() if text and path != phones and _is_transcript(path, text)
    ]
    is_entire_file = not utterance.start and utterance.stop is None
    text = _clean_transcript(*transcripts[0]) if transcripts and is_entire_file else ""
    return replace(utterance, text=text or join_word_labels(utterance))


def _try_read(path: Path, errors: list[str]) -> str | None:
    """Return the file's text, or append the reason to `errors` and return None."""
    try:
        text = read_text(path).rstrip()
        if path.suffix.lower() == ".txt":
            parse_timed_text(path, text)  # Otherwise a malformed export's times would become a transcript.
    except VoxlensError as error:
        errors.append(str(error))
        return None
    return text.lstrip()


def _is_transcript(path: Path, text: str | None) -> bool:
    """Return whether the file is a `.txt`, or an untimed `.lab` as the Montreal Forced Aligner takes."""
    if path.suffix.lower() == ".lab":
        return text is None or (text != "" and not _TIMED_LAB_LINE.search(text))
    return path.suffix.lower() == ".txt"


def _contains_tier(path: Path, text: str | None, tier: Tier) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".textgrid":
        return has_tier(list_textgrid_tiers(text or ""), tier)
    if suffix == ".txt":
        return _infer_timed_text_tier(path, text or "") == tier
    return suffix in SUFFIXES[tier] and not _is_transcript(path, text)


def _infer_timed_text_tier(path: Path, text: str) -> Tier | None:
    """Return the tier that a `.txt` file times, or None if it has no times or it times phrases."""
    segments = [
        segment for segment in parse_timed_text(path, text) if segment.label and segment.stop > segment.start
    ]
    if 2 * sum(" " in segment.label for segment in segments) >= len(segments):
        return None
    median_seconds = statistics.median(segment.stop - segment.start for segment in segments)
    if median_seconds < MAX_MEDIAN_PHONE_SECONDS:
        return "phone"
    return "word" if median_seconds < _MAX_MEDIAN_WORD_SECONDS else None


def _clean_transcript(path: Path, text: str) -> str:
    """Remove timestamps and noise markers, and collapse whitespace."""
    segments = [] if re.match(r"0\s+\d{4,}\s", text) else parse_timed_text(path, text)
    if segments:
        text = " ".join(segment.label for segment in segments)
    return " ".join(_NON_SPEECH.sub("", text).split())


def _report_problems(problems: Sequence[str]) -> None:
    unique = list(dict.fromkeys(problems))
    if unique:
        log.warning(
            f"{len(unique)} transcript or label file(s) can't be used as they "
            f"are:{format_truncated_list(unique)}"
        )

"""Filters that exclude recordings from a corpus, each with a warning that counts them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from voxlens.core.run_directory import RunDirectory
from voxlens.datamodules.audio.files import SIGNATURE_PREFIX, SUFFIXES, find_files
from voxlens.datamodules.corpora.names import get_relative_parts
from voxlens.datamodules.utterance import Utterance

log = logging.getLogger("voxlens")


def report_unlisted(utterances: list[Utterance], root: Path, layout: str) -> None:
    """Warn about audio files under `root` that aren't in `utterances`."""
    listed = {utterance.audio for utterance in utterances}
    _report_excluded(set(find_files(root, SUFFIXES)) - listed, root, f"outside the layout of {layout}")


def remove_duplicate_ids(utterances: list[Utterance], root: Path) -> list[Utterance]:
    """Keep one utterance for each id, preferring a lossless format and then the shortest file name."""
    ranks = defaultdict(lambda: len(SUFFIXES), {suffix: rank for rank, suffix in enumerate(SUFFIXES)})
    utterances_by_id: dict[str, Utterance] = {}
    for u in sorted(utterances, key=lambda u: (ranks[u.audio.suffix.lower()], len(u.audio.name))):
        utterances_by_id.setdefault(u.id, u)
    duplicates = {u.audio for u in utterances} - {u.audio for u in utterances_by_id.values()}
    _report_excluded(duplicates, root, "that repeat a recording in another format, directory or microphone")
    return list(utterances_by_id.values())


def remove_speakerless(utterances: list[Utterance], root: Path) -> list[Utterance]:
    """Exclude the utterances whose `speaker` is empty."""
    remedy = "Move each into its speaker's directory, or name its speaker with --data.labels."
    _report_excluded({u.audio for u in utterances if not u.speaker}, root, "whose speaker is unknown", remedy)
    return [utterance for utterance in utterances if utterance.speaker]


def remove_generated(
    utterances: list[Utterance], root: Path, selected_speakers: Collection[str]
) -> list[Utterance]:
    """Exclude audio that `convert`, `generate` or `fit` wrote.

    It is kept if there is no other audio, or if it is all that one of `selected_speakers` has.
    """
    generated_paths = {path for path in {u.audio for u in utterances} if _is_generated(path)}
    real_speakers = {u.speaker for u in utterances if u.audio not in generated_paths}
    if not real_speakers:
        return utterances
    excluded_paths = generated_paths - {
        u.audio for u in utterances if u.speaker in selected_speakers and u.speaker not in real_speakers
    }
    remedy = "To train on them, give them a directory of their own and name it in --data.speakers."
    _report_excluded(excluded_paths, root, "that voxlens itself made", remedy)
    return [utterance for utterance in utterances if utterance.audio not in excluded_paths]


def _is_generated(path: Path) -> bool:
    import soundfile

    if path.match("samples/step-*/*.wav") and RunDirectory(path.parents[2]).config.exists():
        return True
    with suppress(soundfile.LibsndfileError, UnicodeError):
        if path.suffix.lower() == ".wav":
            with soundfile.SoundFile(path) as file:
                return bool(file.comment.startswith(SIGNATURE_PREFIX))
    return False


def _report_excluded(files: Collection[Path], root: Path, reason: str, remedy: str = "") -> None:
    """Log the count of `files` by top-level directory, so that the loss of a speaker is visible."""
    if not files:
        return
    directory_counts = Counter(
        parts[0] for path in sorted(files) if len(parts := get_relative_parts(root, path)) > 1
    )
    breakdown = ", ".join(f"{count} in {name}" for name, count in directory_counts.most_common(5))
    breakdown += ", and more" if len(directory_counts) > 5 else ""
    reason += f" ({breakdown})" if len(directory_counts) > 1 else ""
    log.warning(f"Left out {len(files)} file(s) {reason}, such as {min(files)}. {remedy}".strip())

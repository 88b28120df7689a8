"""Assignment of the recordings and channels in CTM files to utterances."""

import logging
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.annotations.formats import CtmLines, Tier, list_ctm_channels, read_ctm
from voxlens.datamodules.audio.files import read_audio_info
from voxlens.datamodules.corpora.names import RecordingIndex, get_relative_parts, list_audio_paths
from voxlens.datamodules.utterance import Utterance

log = logging.getLogger("voxlens")

MAX_MEDIAN_PHONE_SECONDS = 0.12
"""The median phone lasts about 0.07 s, and the median word 0.22 s."""
_PHONE = re.compile(r".+_[BIES]|([A-Za-z]{1,2}\d?|sil|SIL|spn|pau)")
_SUBWORD_TOKEN = re.compile(r"<b>|<blank>|<space>|\u2581.*")
_UNIT = r"(phone|phn|word|wrd|token|char|segment|sentence)(?:s|mes?|acters?)?"
_TIERS_BY_UNIT: dict[str, Tier] = {"phone": "phone", "phn": "phone", "word": "word", "wrd": "word"}


class CtmEntry(NamedTuple):
    """The rows of one channel of one recording in a CTM file."""

    path: Path
    tier: Tier
    name: str
    channel: str
    """Empty if the rows serve the utterance whatever their channel is called."""

    @property
    def ctm_id(self) -> str:
        """The value for `Utterance.ctm_ids`."""
        return f"{self.name} {self.channel}".strip()


def find_ctm_entries(
    utterances: Sequence[Utterance], paths: Sequence[Path], root: Path, names: RecordingIndex
) -> dict[str, list[CtmEntry]]:
    """Return the entries of the CTM files `paths` by utterance id, and warn about unmatched ones."""
    entries = defaultdict(list)
    audio_directories = {
        parent for path in {u.audio.parent for u in utterances} for parent in (path, *path.parents)
    }
    for path in paths:
        try:
            lines = read_ctm(path)
        except VoxlensError as error:
            log.warning("%s Its recordings count as unlabelled.", error)
            continue
        directories = [parent.name for parent in path.parents if parent not in audio_directories]
        tier = _infer_tier(path, directories, lines)
        if tier is None:
            continue
        unmatched, parts = [], get_relative_parts(root, path)
        for name in lines:
            channels = list_ctm_channels(lines[name]) or [""]
            matches = _find_first(names, _iter_aliases(name, parts, is_only_recording=len(lines) == 1))
            for channel in channels:
                aliases = [f"{name}-{channel}", f"{name}_{channel}", name + channel, f"{channel}/{name}"]
                if len(channels) == 1 and matches:
                    channel = ""
                elif channel_matches := _find_first(names, aliases if channel.isalpha() else aliases[:2]):
                    for utterance in channel_matches:
                        entries[utterance.id].append(CtmEntry(path, tier, name, channel))
                    continue
                elif not matches:
                    unmatched.append(name)
                for utterance in matches:
                    entries[utterance.id].append(CtmEntry(path, tier, name, channel))
        if unmatched:
            log.warning(
                f"{path}: {len(set(unmatched))} of its {len(lines)} names match no single recording, such as "
                f"{unmatched[0]!r} on line {lines[unmatched[0]][0][0]}. Use the audio file's name, or "
                "<speaker>-<name> where speakers share names."
            )
    return entries


def split_channels(
    utterance: Utterance, entries: list[CtmEntry], unsplit_ids: Collection[str]
) -> list[tuple[Utterance, list[CtmEntry]]]:
    """Return an utterance for each audio channel that `entries` label separately, with its entries.

    If the audio lacks those channels, or its id is in `unsplit_ids`, reading the labels reports the mismatch.
    """
    channels = sorted({entry.channel for entry in entries} - {""})
    if len(channels) < 2:
        return [(utterance, entries)]
    try:
        can_split = read_audio_info(utterance.audio).channel_count == len(channels)
    except VoxlensError:  # Fingerprinting reports the unreadable file.
        can_split = False
    if not can_split or utterance.id in unsplit_ids:
        return [(utterance, [entry._replace(channel="") for entry in entries])]
    return [
        (
            replace(utterance, id=f"{utterance.id}-{channel}", channel=index, text="", speaker_known=False),
            [entry for entry in entries if entry.channel == channel],
        )
        for index, channel in enumerate(channels)
    ]


def _find_first(names: RecordingIndex, aliases: Iterator[str] | list[str]) -> list[Utterance]:
    """Return the utterances of the first alias that identifies exactly one recording."""
    return next((matches for matches in map(names.find, aliases) if len(list_audio_paths(matches)) == 1), [])


def _iter_aliases(name: str, ctm_parts: tuple[str, ...], is_only_recording: bool) -> Iterator[str]:
    """Yield the paths that a CTM recording name may denote, starting in the CTM file's directory."""
    yield "/".join([*ctm_parts[:-1], name])
    yield name
    if is_only_recording:
        yield "/".join(ctm_parts).rpartition(".")[0]


def _infer_tier(path: Path, directories: Sequence[str], lines: dict[str, CtmLines]) -> Tier | None:
    """Infer a CTM file's tier from its name, else from its `directories`, else from its labels.

    Returns:
        None for subword tokens, characters and sentences, which NeMo's aligner writes beside words.
    """
    rows = [line.split() for _, line in islice(chain.from_iterable(lines.values()), 2000)]
    rows = [row for row in rows if len(row) > 4 and re.fullmatch(r"\d*\.?\d+", row[3])]
    stem = "" if path.stem in lines else path.stem.lower()  # A recording's name says nothing of the tier.
    units = set(re.findall(rf"(?<![a-z]){_UNIT}(?![a-z])", stem))
    units = (units & _TIERS_BY_UNIT.keys()) or units
    if len(units) == 1:
        return _TIERS_BY_UNIT.get(units.pop())
    for directory in directories:
        if match := re.fullmatch(_UNIT, directory.lower()):
            return _TIERS_BY_UNIT.get(match[1])
    if any(_SUBWORD_TOKEN.fullmatch(row[4]) or "<space>" in row[4] for row in rows):
        return None
    if sum(bool(_PHONE.fullmatch(row[4])) for row in rows) >= 0.8 * len(rows):
        return "phone"
    return "phone" if statistics.median(float(row[3]) for row in rows) < MAX_MEDIAN_PHONE_SECONDS else "word"

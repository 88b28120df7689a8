"""Assignment of a spreadsheet's speakers, transcripts and attributes to utterances."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.annotations.spreadsheet import Row, Spreadsheet
from voxlens.datamodules.corpora.names import RecordingIndex, list_audio_paths, normalize_name
from voxlens.datamodules.utterance import Utterance

log = logging.getLogger("voxlens")


def apply_spreadsheet(utterances: list[Utterance], sheet: Spreadsheet, root: Path) -> list[Utterance]:
    """Apply each row with a file to that recording, and each row with only a speaker to all of theirs."""
    names = RecordingIndex(utterances, root)
    rows_by_id: dict[str, list[Row]] = defaultdict(list)
    rows_by_speaker: dict[str, list[Row]] = defaultdict(list)
    for row in sheet.rows:
        if row.file:
            for utterance in _find_row_utterances(row, names, sheet.path):
                rows_by_id[utterance.id].append(row)
        elif row.speaker:
            rows_by_speaker[normalize_name(row.speaker)].append(row)
    assigned = _assign_speakers(utterances, rows_by_id, sheet.path)
    rows = {
        u.id: [*rows_by_id.get(u.id, ()), *rows_by_speaker.get(normalize_name(u.speaker), ())]
        for u in assigned
    }
    matched_lines = {row.line_number for utterance_rows in rows.values() for row in utterance_rows}
    if not matched_lines:
        example = utterances[0]
        raise VoxlensError(
            f"No row of {sheet.path} matches a recording or a speaker in {root}. Name a file as in "
            f"{example.id!r}, or a speaker as in {example.speaker!r}. {_format_rows(sheet.rows)}"
        )
    unmatched_rows = [row for row in sheet.rows if row.line_number not in matched_lines]
    if unmatched_rows:
        examples = _format_rows(unmatched_rows)
        log.warning(f"{sheet.path}: {len(unmatched_rows)} row(s) match no recording or speaker. {examples}")
    unmatched_files = [u.audio for u in assigned if not rows[u.id]]
    if unmatched_files:
        log.warning(
            f"{sheet.path} has no row for {len(unmatched_files)} recording(s), such as {unmatched_files[0]}."
        )
    return [_apply_rows(u, rows[u.id], sheet.path) if rows[u.id] else u for u in assigned]


def _find_row_utterances(row: Row, names: RecordingIndex, path: Path) -> list[Utterance]:
    matches = (names.find(f"{row.speaker}/{row.file}") if row.speaker else []) or names.find(row.file)
    if row.speaker and len(list_audio_paths(matches)) > 1:
        matches = [u for u in matches if normalize_name(u.speaker) == normalize_name(row.speaker)] or matches
    files = list_audio_paths(matches)
    if len(files) > 1:
        raise VoxlensError(
            f"{path}, line {row.line_number}: {row.file!r} may be {files[0]} or {files[1]}. "
            "Give the file's directory too, as in anna/001.wav."
        )
    return matches


def _assign_speakers(
    utterances: list[Utterance], rows_by_id: dict[str, list[Row]], path: Path
) -> list[Utterance]:
    """Set speakers from the rows. If those override the directories, a recording with no row gets none."""
    spellings = {normalize_name(u.speaker): u.speaker for u in utterances}
    directory_speakers = {u.speaker for u in utterances}
    row_speakers: dict[str, str] = {}
    for name, rows in rows_by_id.items():
        for row in (row for row in rows if row.speaker):
            canonical = spellings.setdefault(normalize_name(row.speaker), row.speaker)
            speaker = row.speaker if row.speaker in directory_speakers else canonical
            if row_speakers.setdefault(name, speaker) != speaker:
                raise _make_conflict_error(path, row, "speaker", speaker, row_speakers[name], name)
    confirmed = {u.speaker for u in utterances if row_speakers.get(u.id) == u.speaker}
    overridden = {u.speaker for u in utterances if row_speakers.get(u.id, u.speaker) != u.speaker}
    # A directory that no row mentions is a speaker only if no row overrides any directory.
    trusted = confirmed - overridden if overridden else directory_speakers
    return [
        replace(u, speaker=row_speakers.get(u.id, u.speaker if u.speaker in trusted else ""))
        for u in utterances
    ]


def _apply_rows(utterance: Utterance, rows: list[Row], path: Path) -> Utterance:
    cells: dict[str, str | float] = {}
    for row in rows:
        for name, value in ({"text": row.text} if row.text else {}).items() | row.attributes.items():
            if cells.setdefault(name, value) != value:
                raise _make_conflict_error(path, row, name, value, cells[name], utterance.id)
    text = next((row.text for row in rows if row.text), utterance.text)
    attributes = {name: value for row in rows for name, value in row.attributes.items()}
    speaker_known = utterance.speaker_known or any(row.speaker for row in rows)
    return replace(
        utterance, text=text, attributes={**utterance.attributes, **attributes}, speaker_known=speaker_known
    )


def _make_conflict_error(
    path: Path, row: Row, column: str, value: object, other: object, name: str
) -> VoxlensError:
    return VoxlensError(
        f"{path}, line {row.line_number}: the {column} of {name} is {value!r} here, but {other!r} "
        "in another row. Keep one, or name each row's recording in a 'file' column, with its directory."
    )


def _format_rows(rows: list[Row]) -> str:
    examples = ", ".join(f"{row.file or row.speaker!r} (line {row.line_number})" for row in rows[:5])
    return f"It has {examples or 'no rows'}{' and more' if len(rows) > 5 else ''}."

"""Parsers for time-aligned phones and words: TextGrid, TIMIT, Festival, HTS, Buckeye, CTM and Audacity."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from voxlens.core.contract import Segment
from voxlens.core.errors import VoxlensError
from voxlens.datamodules.annotations.text_files import read_lines, read_text
from voxlens.datamodules.audio.files import AudioInfo

Tier = Literal["phone", "word"]
SUFFIXES: dict[Tier, tuple[str, ...]] = {
    "phone": (".textgrid", ".phn", ".phones", ".lab", ".txt"),
    "word": (".textgrid", ".wrd", ".words", ".txt"),
}
"""Suffixes of the files that label a single recording, in order of preference."""
CtmLines = list[tuple[int, str]]
"""One recording's lines of a CTM file, as (line number, line)."""

_TIER_NAME_PATTERNS = {"phone": r"(.* - )?(phones?|phonemes?|mau)", "word": r"(.* - )?(words?|ort-mau)"}
# Seconds by which a label may start before the previous one ends. CTM rounds its times to 10 ms, and TIMIT
# assigns a phone that two words share to both.
_MAX_PHONE_OVERLAP, _MAX_CTM_OVERLAP, _MAX_WORD_OVERLAP = 0.001, 0.011, 0.5
_HTS_RATE = 1e7
_TIMIT_RATE = 16000
_COMMON_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)
_MAX_COLOR = 999
_MAX_HEADER_LINES = 4
_HMM_STATE = re.compile(r"(.+)\[(\d{1,3})\]")
_RIGHT_CONTEXT = re.compile(r"([^+]+)\+([^=@/]+).*")
_NON_WORD = re.compile(r"<.*|\{.*\}|\[.*\]|!?sil|sp|spn|pau|")
_PUNCTUATION = '.,;:!?"¿¡«»“”…。、।،؟\uff0c\uff01\uff1f'
_TEXTGRID_VALUE = re.compile(r'(".*?")$|(?<![^\s=])([-+]?[\d.]+(?:[eE][-+]?\d+)?)$', re.DOTALL | re.MULTILINE)
_SECONDS = re.compile(r"-?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?")


class _Row(NamedTuple):
    """A segment before validation. An empty label marks a gap."""

    location: str
    start: float
    stop: float
    label: str


def read_segments(path: Path, tier: Tier = "phone", audio_rate: int = _TIMIT_RATE) -> list[Segment]:
    """Read one recording's phones or words, in time order.

    Args:
        path: A label file with a suffix in `SUFFIXES`.
        tier: The tier to read.
        audio_rate: The rate of the sample indices in a `.phn` or `.wrd` file.

    Raises:
        VoxlensError: If the file is malformed, or its labels overlap.
    """
    lines, suffix = read_lines(path), path.suffix.lower()
    if suffix == ".textgrid" or any("ooTextFile" in line for line in lines[:1]):
        rows = _parse_textgrid(path, lines, tier)
    elif suffix in (".phn", ".wrd"):
        rows = _parse_spans(path, lines, audio_rate)
    elif suffix in (".phones", ".words"):
        # Buckeye puts notes in brackets or after a semicolon, and numbers after a plus sign.
        rows = _parse_end_times(path, lines)
        rows = [row._replace(label=re.sub(r"[;{<].*|\+\d$", "", row.label)) for row in rows]
    elif "#" in lines:
        rows = _parse_end_times(path, lines)
    elif suffix == ".txt" and (segments := parse_timed_text(path, read_text(path))):
        rows = [_Row(f"label {number}", *segment) for number, segment in enumerate(segments, 1)]
    else:
        rows = _remove_contexts(_join_states(_parse_spans(path, lines, _HTS_RATE)))
    return _validate_rows(path, rows, tier, _MAX_PHONE_OVERLAP)


def infer_sample_rate(path: Path, audio: AudioInfo) -> int:
    """Return the rate of the sample indices in a `.phn` or `.wrd` file, whose audio may be resampled.

    It is the audio's own rate, or TIMIT's 16 kHz if only then the labels end where the audio does.

    Raises:
        VoxlensError: If the labels may count samples at another rate, and the rate can't be established.
    """
    last_sample = max((row.stop for row in _parse_spans(path, read_lines(path), 1)), default=0)
    rates = dict.fromkeys((audio.samplerate, _TIMIT_RATE, *_COMMON_RATES))
    rate = next((rate for rate in rates if math.isclose(last_sample / rate, audio.duration, rel_tol=0.02)), 0)
    if rate in (audio.samplerate, _TIMIT_RATE):
        return rate
    if audio.samplerate > _TIMIT_RATE and 0 < last_sample < audio.duration * _TIMIT_RATE:
        rate = rate or _TIMIT_RATE
    if 0 < rate < audio.samplerate:
        raise VoxlensError(
            f"{path} covers only {last_sample / audio.frames:.0%} of its audio at the audio's sample rate of "
            f"{audio.samplerate} Hz, so it may count samples at {rate} Hz. Rescale its times if the audio "
            "was resampled, or add a silence label that reaches the end of the audio."
        )
    return audio.samplerate


def parse_timed_text(path: Path, text: str) -> list[Segment]:
    """Parse rows of `start stop label` in seconds, as Audacity and ELAN export them, into time order.

    Returns:
        The segments, or an empty list if `text` is a plain transcript.

    Raises:
        VoxlensError: If some lines have times and another, which isn't a header, has none.
    """
    segments, header_length, malformed = [], 0, []
    for line_number, line in enumerate(text.splitlines(), 1):
        if not line.strip() or line.startswith("\\"):  # Audacity writes a frequency range after a backslash.
            continue
        has_tabs = "\t" in line.strip()
        fields = (
            line.split("\t") if has_tabs else re.split(r"; *| +|,(?=\d+\.|\D) *", line.strip(), maxsplit=2)
        )
        fields = [field.strip(' "') for field in fields]
        indices = [index for index, field in enumerate(fields) if _SECONDS.fullmatch(field)][:2]
        # Without tabs, integers are TIMIT's sample indices or spoken numbers.
        if len(indices) == 2 and (has_tabs or (indices == [0, 1] and not fields[1].isdigit())):
            start, stop = (float(fields[index].replace(",", ".")) for index in indices)
            segments.append(Segment(start, stop, next(filter(None, fields[: indices[1] : -1]), "")))
        elif segments or (has_tabs and indices and len(fields) > 2):
            malformed.append((line_number, line))
        else:
            header_length += 1
    if len(segments) < max(1, len(malformed), header_length - _MAX_HEADER_LINES):
        return []
    if malformed:
        raise _make_line_error(path, *malformed[0], "'start stop label', in seconds")
    return sorted(segments, key=lambda segment: segment.start)


def read_ctm(path: Path) -> dict[str, CtmLines]:
    """Group a CTM file's lines by recording, unparsed, so that a malformed line affects one recording."""
    lines_by_recording = defaultdict(list)
    for line_number, line in enumerate(read_lines(path), 1):
        if line and not line.startswith((";;", "#")):
            lines_by_recording[line.partition(" ")[0]].append((line_number, line))
    if not lines_by_recording:
        raise VoxlensError(f"{path} is empty.")
    return dict(lines_by_recording)


def list_ctm_channels(lines: CtmLines) -> list[str]:
    """Return the sorted channel names in one recording's lines."""
    return sorted({fields[1] for _, line in lines if len(fields := line.split()) > 4})


def parse_ctm_segments(path: Path, lines: CtmLines, tier: Tier, channel: str = "") -> list[Segment]:
    """Parse rows of `recording channel start duration label [confidence]`, which may be in any order.

    Raises:
        VoxlensError: If a row is malformed, or the rows have several channels and `channel` is empty.
    """
    channels = list_ctm_channels(lines)
    if len(channels) > 1 and not channel:
        name = lines[0][1].partition(" ")[0]
        raise VoxlensError(
            f"{path}: {name!r} has the channels {', '.join(channels)}, which its audio lacks. Give audio "
            f"with {len(channels)} channels, or a file for each channel, such as {name}-{channels[0]}.wav."
        )
    rows = []
    for line_number, line in lines:
        try:
            _, row_channel, start, duration, label, *_ = line.split()
            stop = round(float(start) + float(duration), 9)
        except ValueError:
            raise _make_line_error(path, line_number, line, "a row such as 'u1 1 0.10 0.08 AH0'") from None
        if channel in ("", row_channel):
            rows.append(_Row(f"line {line_number}", float(start), stop, label))
    return _validate_rows(path, sorted(rows, key=lambda row: (row.start, row.stop)), tier, _MAX_CTM_OVERLAP)


def list_textgrid_tiers(text: str) -> list[str]:
    """Return the names of a TextGrid's interval tiers, without parsing the intervals."""
    return re.findall(r'"IntervalTier"\s+(?:name\s*=\s*)?"(.*)"', text)


def has_tier(names: Sequence[str], tier: Tier) -> bool:
    """Return whether any of the TextGrid tier `names` denotes `tier`."""
    return any(re.fullmatch(_TIER_NAME_PATTERNS[tier], " ".join(name.lower().split())) for name in names)


def _parse_spans(path: Path, lines: list[str], rate: float) -> list[_Row]:
    """Parse rows of `start stop label`, with `rate` units per second. HTK may append a score and a word."""
    unit = "100 ns" if rate == _HTS_RATE else "samples"
    rows = []
    for line_number, line in enumerate(lines, 1):
        if not line:
            continue
        fields = line.split()
        if len(fields) < 3 or not all(re.fullmatch(r"[0-9]{1,15}(\.0*)?", time) for time in fields[:2]):
            raise _make_line_error(path, line_number, line, f"'start stop label', in integers of {unit}")
        rows.append(_Row(f"line {line_number}", float(fields[0]) / rate, float(fields[1]) / rate, fields[2]))
    if rate == _HTS_RATE and rows and rows[-1].stop < 0.002 * len(rows):
        raise VoxlensError(
            f"{path}, {rows[-1].location}: in units of 100 ns, the labels end at {rows[-1].stop:g} s. "
            "If the times are samples, name the file .phn."
        )
    return rows


def _join_states(rows: list[_Row]) -> list[_Row]:
    """Merge the ascending HMM states `name[2]`, `name[3]`... of each phone into one row."""
    joined: list[_Row] = []
    previous_name, previous_state = "", math.inf
    for location, start, stop, label in rows:
        match = _HMM_STATE.fullmatch(label)
        name, state = (match[1], int(match[2])) if match else (label, math.inf)
        if name == previous_name and previous_state < state < math.inf and start == joined[-1].stop <= stop:
            start = joined.pop().start
        joined.append(_Row(location, start, stop, name))
        previous_name, previous_state = name, state
    return joined


def _remove_contexts(rows: list[_Row]) -> list[_Row]:
    """Reduce the labels `a^b-c+d=e`, `b-c+d`, `b-c` and `c+d` to the center phone `c`.

    A phone may itself contain a hyphen, so the neighboring labels decide where its left context ends.
    """
    matches = [_RIGHT_CONTEXT.fullmatch(row.label) for row in rows]
    heads = [match[1] if match else row.label for match, row in zip(matches, rows, strict=True)]
    has_left_contexts = any(
        head != "ax-h" and re.match(rf"{re.escape(previous.rpartition('-')[2])}-.", head)
        for previous, head in pairwise(heads)
    )
    if not any(matches) and not has_left_contexts:
        return rows
    heads = [re.sub(r"^[^^]+\^(?=.+-)", "", head) for head in heads]
    stripped: list[_Row] = []
    for row, head, previous_match, next_head in zip(
        rows, heads, [None, *matches], [*heads[1:], ""], strict=False
    ):
        candidates = [head[boundary.end() :] for boundary in re.finditer(r"^|-(?=.)", head)]
        previous_phone = stripped[-1].label if stripped else ""
        by_priority = [
            *(phone for phone in candidates if previous_match and phone == previous_match[2]),
            *(phone for phone in candidates if phone == "ax-h" and previous_phone != "ax"),  # TIMIT's
            *(phone for phone in candidates if head == f"{previous_phone}-{phone}"),
            *(phone for phone in candidates if next_head.startswith(f"{phone}-")),
            candidates[-1],
        ]
        stripped.append(row._replace(label=by_priority[0]))
    return stripped


def _parse_end_times(path: Path, lines: list[str]) -> list[_Row]:
    """Parse Festival's and Buckeye's format: a header that ends in `#`, then rows of `stop color label`."""
    if "#" not in lines:
        raise VoxlensError(f"{path} lacks the line '#' that ends its header.")
    rows: list[_Row] = []
    header_length = lines.index("#") + 1
    for line_number, line in enumerate(lines[header_length:], header_length + 1):
        if not line:
            continue
        stop, color, label, *_ = *line.split(), "", ""
        try:
            if int(color or 0) > _MAX_COLOR:
                raise ValueError("the second field is a time, not a color")
            rows.append(_Row(f"line {line_number}", rows[-1].stop if rows else 0.0, float(stop), label))
        except ValueError:
            expected = "'stop color label', such as '0.25 125 pau'"
            raise _make_line_error(path, line_number, line, expected) from None
    return rows


def _parse_textgrid(path: Path, lines: list[str], tier: Tier) -> list[_Row]:
    """Parse a TextGrid's long or short text form, which are the same sequence of strings and numbers.

    praatio isn't used, since it drops the sign of a negative time and accepts a truncated file.
    """
    values = iter([string or number for string, number in _TEXTGRID_VALUE.findall("\n".join(lines))])
    try:
        tiers = [_parse_interval_tier(values) for value in values if value == '"IntervalTier"']
        if not tiers:
            raise ValueError("no interval tier")
    except (ValueError, StopIteration) as error:
        raise VoxlensError(
            f"{path} isn't a whole TextGrid: it doesn't hold the intervals that its header counts. "
            "Save it again from Praat as a text file."
        ) from error
    matching = [rows for name, rows in tiers if has_tier([name], tier)]
    if len(matching) != 1:
        names = ", ".join(repr(name) for name, _ in tiers)
        raise VoxlensError(f"{path} needs one interval tier named '{tier}' or '{tier}s'. Its tiers: {names}.")
    interval_count = sum(line.startswith("intervals [") for line in lines)
    if interval_count > sum(len(rows) for _, rows in tiers):
        raise VoxlensError(f"{path} has more intervals than its header counts. Save it again from Praat.")
    return [row for row in matching[0] if row.label]


def _parse_interval_tier(values: Iterator[str]) -> tuple[str, list[_Row]]:
    """Consume one interval tier from `values`, and return its name and intervals."""

    def read_string() -> str:
        value = next(values)
        if not value.startswith('"'):
            raise ValueError(f"expected a string, but found {value}")
        return value[1:-1].replace('""', '"').strip()

    name, _, _, size = read_string(), float(next(values)), float(next(values)), int(next(values))
    return name, [
        _Row(f"interval {index + 1}", float(next(values)), float(next(values)), read_string())
        for index in range(size)
    ]


def _validate_rows(path: Path, rows: list[_Row], tier: Tier, max_phone_overlap: float) -> list[Segment]:
    """Return ordered, disjoint segments. Words are lowercased, without punctuation, pauses or noises."""
    max_overlap = _MAX_WORD_OVERLAP if tier == "word" else max_phone_overlap
    min_duration = -_MAX_WORD_OVERLAP if tier == "word" else 0.0
    segments: list[Segment] = []
    previous_stop = -math.inf
    for location, start, stop, label in rows:
        if (
            not math.isfinite(stop - start)
            or start < previous_stop - max_overlap
            or stop - start < min_duration
        ):
            raise VoxlensError(
                f"{path}, {location}: {label[:40]!r} runs from {start:g} to {stop:g} s, after labels that "
                f"reach {max(previous_stop, 0):g} s. They must be in order and must not overlap."
            )
        if label and stop > max(start, previous_stop):
            segments.append(Segment(max(start, previous_stop), stop, label))
        previous_stop = max(previous_stop, stop)
    if tier == "word":
        words = (segment._replace(label=segment.label.lower().strip(_PUNCTUATION)) for segment in segments)
        return [word for word in words if not _NON_WORD.fullmatch(word.label)]
    if not segments:
        raise VoxlensError(f"{path} has no phones. Label it or remove it.")
    return segments


def _make_line_error(path: Path, line_number: int, line: str, expected: str) -> VoxlensError:
    return VoxlensError(f"{path}, line {line_number}: expected {expected}, but found {line[:60]!r}.")

"""Parsing of the CSV or TSV file that `labels` names."""

import csv
import io
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.annotations.text_files import read_text

log = logging.getLogger("voxlens")

# The built-in probe targets and labels. A column with such a name gets the suffix `_label`.
BUILT_IN_TARGET = re.compile(
    r"phone(_token)?|word|sentence|(source_|target_)?speaker|f0|band_energy|waveform|next_sample|wideband|narrowband"
    r"|mel|mfcc|abx_(within|across)|cca_(phone|word|mel)"
)
_ID_SUFFIX = r"_?(ids?|name|code|no|nr|num|number)"
# The headings of each key column, from the most specific pattern to the least.
_KEY_HEADINGS = {
    "file": ("file", r"((audio|wav)_?)?(files?|file_?name|(file_?)?path)"),
    "speaker": (
        "speaker",
        rf"(speaker|spkr?|talker)(s|{_ID_SUFFIX})?|client_?id",
        rf"(participant|subject|subj|informant|reader|actor|singer|person)(s|{_ID_SUFFIX})?"
        rf"|(patient|child|user|voice){_ID_SUFFIX}"  # Without the suffix, these may be classes.
        r"|locuteur|sprecher|hablante|locutor|falante|parlante|spreker|диктор|話者|说话人|說話人|화자",
    ),
    "text": ("text", r"transcript|transcription"),
}
_TYPE_SUFFIX = re.compile(r":\s*(class|quantity|file|speaker|text)\s*$", re.IGNORECASE)
_CLASS_HEADING, _QUANTITY_HEADING = r"(.*_)?(id|code)", r"(.*_)?age(_(in_)?(years|months))?"
_SENTENCE_ID = re.compile(r"(?a:[\w-]+)|[\w.-]*[ #]?\d+")
_MAX_TITLE_ROWS = 50
# Full-width forms, the minus sign, the en dash and the Arabic decimal separator
_ASCII_TRANSLATION = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_ASCII_TRANSLATION |= str.maketrans("\u2212\u2013\u066b", "--.")
_MISSING = re.compile(r"|#?N/A|n/a|nan|NaN|null|NULL|<NA>|#[A-Z/0]+[!?]")
_PLACEHOLDER = re.compile(r"[-\u2013\u2014?.]+")
_SYMBOL = re.compile(r"[-+±\uff0b/!,]+")
_NUMBER = re.compile(
    r"([-+]?(?:\d{1,3}(?:[.,' ]\d{3})+(?:[.,]\d+)?|\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d{1,2})?)"
    r"( ?(?:[%°]|[^\W\d_])[^\d]*)?"  # a unit
)
# Integers are classes if there are few distinct values, or if they are codes that count from 0 or 1.
_MAX_DISTINCT_CLASSES, _MAX_CLASS_CODE = 5, 10

_Cells = dict[int, str]  # a column's non-empty cells by line number


@dataclass(frozen=True)
class Row:
    """One data row. Absent cells are empty strings, or are omitted from `attributes`."""

    line_number: int
    file: str
    speaker: str
    text: str
    attributes: dict[str, str | float] = field(default_factory=dict)


@dataclass(frozen=True)
class Spreadsheet:
    """The parsed rows of a file."""

    path: Path
    rows: list[Row]

    @property
    def has_file_speakers(self) -> bool:
        """Whether any row assigns a speaker to a file."""
        return any(row.file and row.speaker for row in self.rows)


def read_spreadsheet(path: Path) -> Spreadsheet:
    """Read a CSV or TSV file that has a file or speaker column. Its other columns become attributes.

    Raises:
        VoxlensError: If the file is malformed, or a value is ambiguous.
    """
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise VoxlensError(f"{path} is a workbook. Save its sheet as CSV UTF-8, and give that file.")
    try:
        delimiter, columns, types = _parse_columns(path, read_text(path))
    except csv.Error as error:
        raise VoxlensError(f"{path} isn't a CSV file ({error}). Save it as CSV UTF-8.") from error
    sentences = columns.get("sentence", {}).values()
    has_text = 2 * sum(not _SENTENCE_ID.fullmatch(cell) for cell in sentences) > len(sentences)
    if sentences and (has_text or "client_id" in columns) and not _find_key_column(columns, types, "text"):
        types.setdefault("sentence", "text")  # as in Common Voice
    key_names = {role: _find_key_column(columns, types, role) for role in _KEY_HEADINGS}
    if key_names["speaker"] not in ("", "speaker"):
        log.info("%s: the column %r identifies the speaker.", path, key_names["speaker"])
    files, speakers, texts = (_drop_placeholders(columns.pop(name, {})) for name in key_names.values())
    rows = {
        line_number: Row(
            line_number, files.get(line_number, ""), speakers.get(line_number, ""), texts.get(line_number, "")
        )
        for line_number in sorted({*files, *speakers}.union(*map(_drop_placeholders, columns.values())))
    }
    descriptions = []
    for name, cells in columns.items():
        values = _parse_values(path, name, cells, delimiter, types.get(name))
        if BUILT_IN_TARGET.fullmatch(name):
            log.warning("%s: %r is a built-in probe target, so that column is %s_label.", path, name, name)
            while BUILT_IN_TARGET.fullmatch(name) or name in columns:
                name += "_label"
        for line_number, value in values.items():
            rows[line_number].attributes[name] = value
        classes = {value for value in values.values() if isinstance(value, str)}
        if values:
            descriptions.append(f"{name} ({len(classes)} classes)" if classes else f"{name} (a quantity)")
    if descriptions:
        log.info("Probe targets from %s: %s.", path, ", ".join(descriptions))
    return Spreadsheet(path, list(rows.values()))


def _iter_records(text: str, delimiter: str, has_quoting: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and its cells."""
    quotechar = '"' if has_quoting else None
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=delimiter, quotechar=quotechar, skipinitialspace=True
    )
    line_number = 1
    for cells in reader:
        yield line_number, cells
        line_number = reader.line_num + 1


def _has_quoting(text: str, delimiter: str) -> bool:
    """Return whether quotes enclose cells. In many tab- and pipe-separated files they are literal text."""
    if delimiter in ",;" or text.lstrip().startswith('"'):
        return True
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, strict=True)
    try:
        return not any(delimiter in cell and "\n" in cell for row in reader for cell in row)
    except csv.Error:
        return False


def _parse_headings(cells: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return a header's column names, and by name the types that suffixes such as `:class` state."""
    names = [to_target_name(_TYPE_SUFFIX.sub("", cell)) for cell in cells]
    suffixes = map(_TYPE_SUFFIX.search, cells)
    return names, {name: suffix[1].lower() for name, suffix in zip(names, suffixes, strict=True) if suffix}


def to_target_name(heading: str) -> str:
    """Convert a heading to a probe target name: `Accent / Region` becomes `accent_region`."""
    return re.sub(r"[\s!-/:-@\[-`{-~\ufeff\u200b]+", "_", heading.lower()).strip("_")


def _parse_columns(path: Path, text: str) -> tuple[str, dict[str, _Cells], dict[str, str]]:
    """Return the delimiter, the columns and their stated types.

    The header is the early row with a key column and the most headings. A row with a `file` or `speaker`
    column comes first, since a data cell may be a word such as `participant`.
    """
    headers = []
    for delimiter in ",;\t|":
        for line_number, cells in islice(_iter_records(text[: 1 << 16], delimiter), _MAX_TITLE_ROWS):
            names, types = _parse_headings(cells)
            file_name, speaker_name = (_find_key_column(names, types, role) for role in ("file", "speaker"))
            if file_name or speaker_name:
                heading_count = sum(map(bool, names))
                is_specific = heading_count > 1 and bool(file_name or "speaker" in speaker_name)
                headers.append(
                    ((is_specific, heading_count, -line_number), line_number, delimiter, names, types)
                )
    if not headers:
        first_line = next(iter(text.strip().splitlines()), "")[:80]
        raise VoxlensError(
            f"{path} needs a header with a column named 'file' or 'speaker', and commas, semicolons or tabs "
            f"between the columns. It starts with {first_line!r}."
        )
    _, header_line, delimiter, names, types = max(headers, key=lambda header: header[0])
    duplicates = [name for name, count in Counter(names).items() if name and count > 1]
    if duplicates:
        raise VoxlensError(f"{path} has more than one column named {duplicates[0]!r}. Rename one.")
    columns: dict[str, _Cells] = {name: {} for name in names}
    for line_number, cells in _iter_records(text, delimiter, _has_quoting(text, delimiter)):
        if line_number <= header_line or (
            _parse_headings(cells[:1])[0] == names[:1] and _parse_headings(cells)[0] == names
        ):
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            raise VoxlensError(
                f"{path}, line {line_number}: {len(cells)} cells, but the header has {len(names)}. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        if any(
            delimiter in cell.partition("\n")[2] and cell.count(delimiter) >= len(names) - 1 for cell in cells
        ):
            raise VoxlensError(
                f"{path}, line {line_number}: a quote opens here and runs on over later rows. Close it."
            )
        for name, cell in zip(names, cells, strict=False):
            cell = " ".join(cell.split())
            if not _MISSING.fullmatch(cell):
                columns[name][line_number] = cell
    if _drop_placeholders(columns.pop("", {})):
        log.warning("%s: a column with no heading is ignored.", path)
    return delimiter, columns, types


def _find_key_column(names: Collection[str], types: dict[str, str], role: str) -> str:
    """Return the name of the column that is stated or named to have `role`, or "" if there is none."""
    stated = (name for name in types if types[name] == role)
    named = (
        n for pattern in _KEY_HEADINGS[role] for n in names if n not in types and re.fullmatch(pattern, n)
    )
    return next(chain(stated, named), "")


def _drop_placeholders(cells: _Cells) -> _Cells:
    """Remove cells such as `-` and `?`, unless other cells show that the column's classes are symbols."""
    if any(_SYMBOL.fullmatch(cell) and not _PLACEHOLDER.fullmatch(cell) for cell in cells.values()):
        return cells
    return {line_number: cell for line_number, cell in cells.items() if not _PLACEHOLDER.fullmatch(cell)}


def _parse_values(
    path: Path, name: str, cells: _Cells, delimiter: str, stated_type: str | None
) -> dict[int, str] | dict[int, float]:
    """Parse a column as classes (strings) or as a quantity (floats), by `stated_type` if there is one."""
    cells = _drop_placeholders(cells)
    # NA is R's missing value, except among other two-letter codes such as UK and AU.
    if not any(re.fullmatch("(?!NA)[A-Z]{2}", cell) for cell in cells.values()):
        cells = {line_number: cell for line_number, cell in cells.items() if cell != "NA"}
    matches = {
        line_number: match
        for line_number, cell in cells.items()
        if (match := _NUMBER.fullmatch(_normalize_cell(cell)))
    }
    if 2 * sum(bool(match[2]) for match in matches.values()) < len(matches):
        # Among bare numbers, the letter in `3b` is part of a code rather than a unit.
        matches = {
            line_number: match
            for line_number, match in matches.items()
            if not re.fullmatch("[a-z]", match[2] or "")
        }
    digits = {line_number: match[1] for line_number, match in matches.items()}
    units = sorted({match[2].strip() for match in matches.values() if match[2]})
    word_lines = [line_number for line_number in cells if line_number not in digits]
    is_numeric = bool(digits) and len(units) <= 1 and len(word_lines) <= len(digits)
    if stated_type == "class" or (not is_numeric and stated_type != "quantity"):
        return _parse_classes(path, name, cells)
    if len(units) > 1:
        raise VoxlensError(
            f"{path}: the column {name!r} mixes the units {units[0]!r} and {units[1]!r}. Use one."
        )
    has_decimal_comma = _has_decimal_comma(path, name, digits, delimiter)
    numbers = {
        line_number: _parse_number(path, name, line_number, cell, has_decimal_comma)
        for line_number, cell in digits.items()
    }
    if stated_type != "quantity" and _is_categorical(name, set(numbers.values())):
        codes = {
            line_number: str(int(number))
            for line_number, number in numbers.items()
            if not matches[line_number][2]
        }
        return _parse_classes(path, name, cells | codes)
    if word_lines:
        raise VoxlensError(
            f"{path}, line {word_lines[0]}: the column {name!r} holds numbers, but {cells[word_lines[0]]!r} "
            f"isn't one. Correct it, leave the cell empty, or change the heading to '{name}:class'."
        )
    return numbers


def _is_categorical(name: str, numbers: set[float]) -> bool:
    """Return whether the distinct `numbers` of the column `name` are classes by default."""
    if not all(number.is_integer() for number in numbers):
        return False
    if re.fullmatch(_CLASS_HEADING, name):
        return True
    if re.fullmatch(_QUANTITY_HEADING, name) and len(numbers) > 2:
        return False
    return len(numbers) <= _MAX_DISTINCT_CLASSES or (
        min(numbers) in (0, 1) and max(numbers) <= _MAX_CLASS_CODE
    )


def _normalize_cell(cell: str) -> str:
    """Casefold a cell, map full-width characters to ASCII, and strip trailing periods."""
    return cell.translate(_ASCII_TRANSLATION).casefold().rstrip(".")


def _has_decimal_comma(path: Path, name: str, digits: _Cells, delimiter: str) -> bool:
    """Return whether the column's decimal mark is a comma. A cell such as 1,234 is ambiguous."""
    separated_cells = {line_number: cell for line_number, cell in digits.items() if re.search("[.,]", cell)}
    ambiguous_lines = [
        line_number
        for line_number, cell in separated_cells.items()
        if re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell)
    ]
    marks = [
        re.findall("[.,]", separated_cells[line_number])
        for line_number in separated_cells.keys() - ambiguous_lines
    ]
    # The last mark is the decimal one, unless it repeats and so groups thousands.
    comma_votes = {(cell_marks[-1] == ",") == (cell_marks.count(cell_marks[-1]) == 1) for cell_marks in marks}
    comma_lines = [line_number for line_number in ambiguous_lines if "," in separated_cells[line_number]]
    if comma_votes:
        undecided_lines = ambiguous_lines if len(comma_votes) > 1 else []
    elif delimiter != ";":
        undecided_lines = comma_lines
    else:  # Semicolons go with the decimal comma, and there a point may group thousands.
        may_be_thousands = not comma_lines and any(re.fullmatch(r"\d{3}", cell) for cell in digits.values())
        undecided_lines = ambiguous_lines if may_be_thousands else []
    if undecided_lines:
        raise VoxlensError(
            f"{path}, line {undecided_lines[0]}: {digits[undecided_lines[0]]!r} in the column {name!r} "
            "may be a decimal or thousands. Save the numbers with no thousands mark, or with other than "
            "three decimals."
        )
    return any(comma_votes) if comma_votes else bool(comma_lines)


def _parse_number(path: Path, name: str, line_number: int, cell: str, has_decimal_comma: bool) -> float:
    decimal_mark, thousands_mark = (",", ".") if has_decimal_comma else (".", ",")
    try:
        return float(
            re.sub(rf"(?<=\d)[{thousands_mark}' ](?=\d{{3}}(?!\d))", "", cell).replace(decimal_mark, ".")
        )
    except ValueError:
        raise VoxlensError(
            f"{path}, line {line_number}: the column {name!r} holds numbers with {decimal_mark!r} "
            f"as their decimal mark, but {cell!r} isn't one. Correct it, or leave the cell empty."
        ) from None


def _parse_classes(path: Path, name: str, cells: _Cells) -> dict[int, str]:
    """Merge spellings such as `Happy`, `happy` and `happy.` into the most frequent one."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for cell in cells.values():
        spellings[_normalize_cell(cell)][cell] += 1
    canonical = {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}
    for line_number, cell in cells.items():
        # Case may matter in a single letter: in SAMPA, e and E are different vowels.
        if len(cell) == 1 and cell.swapcase() == canonical[_normalize_cell(cell)] != cell:
            raise VoxlensError(
                f"{path}, line {line_number}: the column {name!r} has both {cell!r} and {cell.swapcase()!r}. "
                "Spell them alike if they are one class, or give them longer names if they are two."
            )
    return {line_number: canonical[_normalize_cell(cell)] for line_number, cell in cells.items()}

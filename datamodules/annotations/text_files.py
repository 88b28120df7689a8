"""Strict decoding of label files, transcripts and spreadsheets."""

import codecs
import unicodedata
from pathlib import Path

from voxlens.core.errors import VoxlensError

MAX_BYTES = 64 << 20


def read_text(path: Path) -> str:
    """Read a file in UTF-8, or in UTF-16 with a byte-order mark, and return its text in NFC form.

    Raises:
        VoxlensError: If the file is unreadable, larger than `MAX_BYTES`, or in another encoding.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise VoxlensError(f"{path} is over the limit of {MAX_BYTES >> 20} MB for a file of labels.")
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise VoxlensError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise VoxlensError(
            f"{path}, line {line_number}: this isn't UTF-8 text. Convert the file from its encoding, such "
            "as Windows-1252 or Shift JIS, to UTF-8."
        ) from error
    if "\0" in text:
        raise VoxlensError(
            f"{path} isn't UTF-8 text: it has null bytes, as UTF-16 without a byte-order mark does. "
            "Save it as UTF-8."
        )
    return unicodedata.normalize("NFC", text)


def read_lines(path: Path) -> list[str]:
    """Read all lines, including blank ones, with each run of whitespace collapsed to one space."""
    return [" ".join(line.split()) for line in read_text(path).splitlines()]

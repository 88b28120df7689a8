"""Reading and writing metrics.csv, without importing Lightning."""

import csv
import io
import os
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from voxlens.core.errors import VoxlensError
from voxlens.core.files import write_atomically
from voxlens.core.migrations import migrate_metric_rows
from voxlens.core.run_directory import RunDirectory

HEADER = ["step", "key", "value"]
TEST_KEY_PREFIXES = ("test/", "val_full/", "unseen/")
"""The key prefixes of `voxlens test`. Any checkpoint can be tested, and the most recent test is reported."""


class MetricsFile:
    """A file of `step,key,value` rows, flushed on each append."""

    def __init__(self, directory: str | Path) -> None:
        self.path = RunDirectory(directory).metrics

    def check(self) -> None:
        """Raise VoxlensError if the file exists and does not start with `HEADER`."""
        content = self.path.read_bytes() if self.path.is_file() else b""
        content, header = content.removeprefix(BOM_UTF8).replace(b"\r", b""), _encode_rows([HEADER])
        if not header.startswith(content[: len(header)]):
            raise VoxlensError(
                f"voxlens did not write {self.path}, and would add results to it. "
                "Move the checkpoint into its own directory."
            )

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append a row for each metric, after removing any incomplete line of an interrupted write."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        rows: list[Sequence[object]] = [(step, key, float(value)) for key, value in metrics.items()]
        with self.path.open("ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read() not in (b"", b"\n"):
                file.truncate(len(self._read_complete_lines()))
            file.write(_encode_rows(rows if file.seek(0, os.SEEK_END) else [HEADER, *rows]))

    def read_rows(self) -> list[tuple[int, str, float]]:
        """Return the complete rows, with keys in the current format."""
        try:
            text = self._read_complete_lines().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise VoxlensError(f"{self.path} is not valid UTF-8 at byte {error.start}.") from error
        reader = csv.reader(io.StringIO(text, newline=""))
        try:
            records = (record for record in reader if record and record != HEADER)
            rows = [(int(step), key, float(value)) for step, key, value in records]
        except (ValueError, csv.Error) as error:
            raise VoxlensError(f"{self.path}, line {reader.line_num}: expected step,key,value.") from error
        return migrate_metric_rows(rows)

    def truncate(self, step: int) -> None:
        """Remove the rows after `step`, which a resumed run writes again."""
        rows = [row for row in self.read_rows() if row[0] <= step]
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(_encode_rows([HEADER, *rows]))

    def _read_complete_lines(self) -> bytes:
        content = self.path.read_bytes() if self.path.exists() else b""
        return content[: content.rfind(b"\n") + 1]


def read_metrics(directory: str | Path) -> dict[str, dict[int, float]]:
    """Return the values by key and step, in write order. A later row replaces one with its key and step."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for step, key, value in MetricsFile(directory).read_rows():
        if key.startswith(TEST_KEY_PREFIXES):
            curves[key].pop(step, None)
        curves[key][step] = value
    return dict(curves)


def _encode_rows(rows: Iterable[Sequence[object]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue().encode()

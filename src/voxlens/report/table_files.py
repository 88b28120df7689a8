"""Storage of the `ResultTable`s of any analysis, as analysis/NAME.csv and analysis/NAME.json."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.core.result_files import ResultFiles
from voxlens.core.results import COLUMNS, Estimate, ResultTable, RowKey
from voxlens.core.run_directory import RunDirectory
from voxlens.report.figure_spec import format_csv

_JSON_PREFIX = b'{"voxlens_tables":'


def check_table_files(directory: Path, name: str) -> None:
    """Raise VoxlensError if `save_tables(directory, name, ...)` would refuse to write."""
    run = RunDirectory(directory)
    if not re.fullmatch(r"\w[\w.-]*", name) or not set(run.get_table_files(name.lower())).isdisjoint(
        vars(run).values()
    ):
        raise VoxlensError(f"The analysis name {name!r} is reserved or is not a file name. Rename it.")
    csv_path, json_path = run.get_table_files(name)
    ResultFiles(json_path).check([csv_path])


def save_tables(directory: Path, name: str, tables: Sequence[ResultTable]) -> Path:
    """Write `tables` as the analysis `name`, archiving any different result of that name.

    The CSV file is for the user. The JSON file holds everything that `load_tables` needs.

    Returns:
        The path of the CSV file.

    Raises:
        VoxlensError: If a destination holds a file that voxlens did not write.
    """
    check_table_files(directory, name)
    csv_path, json_path = RunDirectory(directory).get_table_files(name)
    text = format_csv([COLUMNS, *(record for table in tables for record in table.iter_records())])
    document = json.dumps({"voxlens_tables": list(map(_serialize, tables))}, default=lambda x: x.tolist())
    contents = {csv_path: text.encode(errors="backslashreplace"), json_path: document.encode()}
    ResultFiles(json_path).write(contents, identity=repr([replace(table, notices=[]) for table in tables]))
    return csv_path


def load_tables(directory: Path) -> dict[str, list[ResultTable]]:
    """Return the tables that `save_tables` wrote in `directory`, by analysis name."""
    tables = {}
    for path in sorted(filter(Path.is_file, RunDirectory(directory).analysis.glob("[!.]*.json"))):
        content = path.read_bytes()
        if content.startswith(_JSON_PREFIX):
            try:
                tables[path.stem] = list(map(_deserialize, json.loads(content)["voxlens_tables"]))
            except (ValueError, KeyError, TypeError) as error:
                raise VoxlensError(f"{path} is damaged. Delete it to report without it.") from error
    return tables


def _serialize(table: ResultTable) -> dict[str, Any]:
    return vars(table) | {
        "measures": list(map(asdict, table.measures)),
        "rows": [[key, _encode_nan([row.value, row.low, row.high])] for key, row in table.rows.items()],
        "series": [[key, _encode_nan(values)] for key, values in table.series.items()],
    }


def _deserialize(fields: dict[str, Any]) -> ResultTable:
    fields["measures"] = list(map(Measure.from_dict, fields["measures"]))
    fields["rows"] = {RowKey(*key): Estimate(*_decode_nan(values)) for key, values in fields["rows"]}
    fields["series"] = {RowKey(*key): _decode_nan(values) for key, values in fields["series"]}
    return ResultTable(**fields)


def _encode_nan(values: Sequence[float]) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values]


def _decode_nan(values: Sequence[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]

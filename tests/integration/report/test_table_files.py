import csv

import numpy as np
import pytest

from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.core.results import COLUMNS, Estimate, ResultTable, RowKey
from voxlens.report.results import read_results
from voxlens.report.table_files import load_tables, save_tables


def make_table(value, step=None):
    measure = Measure("sparsity", "Sparsity", limits=(0, 1), facts={"utterances": 9})
    table = ResultTable([measure], source="final", step=step, notices=["A"], data_description=["B"])
    table.add("sparsity", Estimate(value, 0.1, 0.9), layer="=T1")
    table.add("sparsity", 1 / 3, layer="=T1", condition="random")
    table.series[RowKey("spectrum", layer="=T1")] = [2.0, 1.0]
    return table


def test_tables_are_loaded_as_saved(tmp_path):
    tables = [make_table(0.5), make_table(np.float32(0.25), step=4)]
    path = save_tables(tmp_path, "sparsity", tables)
    (tmp_path / "analysis/mine.json").write_text("Not JSON")
    expected = {"sparsity": [make_table(0.5), make_table(0.25, step=4)]}
    assert repr(read_results([tmp_path])[0].tables) == repr(expected)  # NaN bounds are never equal.
    assert list(csv.reader(path.read_text().splitlines()))[:3] == [
        list(COLUMNS),
        ["final", "", "sparsity", "", "'=T1", "trained", "0.5", "0.1", "0.9"],
        ["final", "", "sparsity", "", "'=T1", "random", str(1 / 3), "", ""],
    ]


def test_only_a_different_result_of_the_same_analysis_is_archived(tmp_path):
    for name, value in [("lens", 0.5), ("lens", 0.5), ("other", 0.6), ("lens", 0.7)]:
        save_tables(tmp_path, name, [make_table(value)])
    (archive,) = tmp_path.glob("analysis/earlier-*")
    assert repr(load_tables(archive)) == repr({"lens": [make_table(0.5)]})
    assert repr(load_tables(tmp_path)) == repr({"lens": [make_table(0.7)], "other": [make_table(0.6)]})


@pytest.mark.parametrize("name", ["probes", "Measures", "probe_series", "../a", "", "mine"])
def test_reserved_invalid_or_occupied_name_is_refused(tmp_path, name):
    (tmp_path / "analysis").mkdir()
    (tmp_path / "analysis/mine.csv").write_text("My notes")
    with pytest.raises(VoxlensError, match=r"reserved|mine\.csv"):
        save_tables(tmp_path, name, [make_table(0.5)])

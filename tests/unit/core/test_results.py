import math

import pytest

from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure
from voxlens.core.results import COLUMNS, Estimate, ResultTable, to_dataframe


@pytest.fixture
def table():
    table = ResultTable([Measure("score/f0", "Score")], source="model", step=3)
    table.add("score", Estimate(0.5, 0.4, 0.6), target="f0", layer="L1")
    table.add("score", 0.1, target="f0", layer="L1", condition="chance")
    table.add("score", Estimate(0.2, 0.1, 0.3), target="f0", layer="L1", condition="initial")
    table.add("score", math.nan, target="f0", condition="log_mel")
    return table


def test_metric_keys_name_the_condition_and_the_bound(table):
    metrics = table.to_metrics()
    assert metrics["score/f0/L1"] == 0.5
    assert metrics["score_initial_high/f0/L1"] == 0.3
    assert len(metrics) == 7


def test_a_description_is_completed_from_the_rows(table):
    (measure,) = table.describe()
    assert measure.by_layer
    assert [(control.key, control.low) for control in measure.controls] == [
        ("score_initial/f0", "score_initial_low/f0"),
        ("score_chance/f0", None),
    ]
    assert [baseline.key for baseline in measure.baselines] == ["score_log_mel/f0"]


def test_the_dataframe_has_one_row_per_estimate(table):
    frame = to_dataframe([table])
    assert tuple(frame.columns) == COLUMNS
    assert frame.iloc[0].tolist() == ["model", 3, "score", "f0", "L1", "trained", 0.5, 0.4, 0.6]


def test_a_slash_in_a_metric_is_refused(table):
    with pytest.raises(VoxlensError, match="without '/'"):
        table.add("a/b", 1)

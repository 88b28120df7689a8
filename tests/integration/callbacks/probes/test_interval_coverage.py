import runpy
from pathlib import Path

import pytest

BENCHMARK = runpy.run_path(Path(__file__).parents[4] / "benchmarks" / "probe_coverage.py")


@pytest.mark.parametrize("measure", ["accuracy", "spearman"])
@pytest.mark.parametrize("level", ["frames", "utterances"])
def test_intervals_of_cross_validated_probes_cover_a_planted_score_and_its_gain(measure, level):
    case = BENCHMARK["Case"](measure, level, 1.0)
    (true, covered, width), (_, gain_covered, _) = BENCHMARK["coverage"](case, trials=40, fits=6)
    assert covered >= 0.9
    assert gain_covered >= 0.9
    assert true > 0.5
    assert width < (0.17 if level == "frames" else 0.33)

from types import SimpleNamespace

import pytest
from scipy import stats

from voxlens.core.measures import Measure, save_measures
from voxlens.core.metrics import MetricsFile
from voxlens.studies.figures import build_study_page
from voxlens.studies.plan import Job

ERRORS = {"base": [1.0, 2.0, 3.0], "better": [0.5, 1.51, 2.49], "same": [1.2, 1.8, 3.1]}
"""By seed. Seeds differ more than runs do, so only a paired interval can show the gain."""


def make_page(directory, seed_count):
    jobs = []
    for seed in range(seed_count):
        for name, errors in ERRORS.items():
            job = Job(name, seed, directory / f"{name}-seed{seed}", {})
            jobs.append(job)
            similarity = Measure("sim", "Sim", kind="similarity", by_layer=True)
            save_measures(job.directory, [Measure("test/error", "Error", better="lower"), similarity])
            MetricsFile(job.directory).append(5, {"test/error": errors[seed], "sim/A": 0.5, "sim/B": 0.25})
    figures = [{"draw": "scores", "measures": ["error"]}, {"draw": "controls"}]
    return build_study_page(SimpleNamespace(about="Does it help?", figures=figures), jobs, "mine", None)


def test_study_claims_the_differences_that_hold_across_seeds(tmp_path):
    page = make_page(tmp_path, seed_count=3)
    finding = page.findings[0]
    low, high = stats.ttest_rel(ERRORS["better"], ERRORS["base"]).confidence_interval()
    assert finding.text.endswith(f"better is lower than base, with a gap of -0.500 [{low:.3f}, {high:.3f}].")
    assert page.title == "Does it help?"
    assert finding.figure == "study_1_scores"
    assert [row[3] for row in page.figures[finding.figure].rows[:3]] == pytest.approx([1.0, 0.5, 1.2])


def test_one_seed_supports_no_claim_and_no_figure_appears_twice(tmp_path):
    page = make_page(tmp_path, seed_count=1)
    assert "no difference is claimed" in page.findings[0].text
    assert list(page.figures) == ["study_1_scores", "study_2_controls"]
    assert len({(finding.run or finding.topic, finding.text) for finding in page.findings}) == len(
        page.findings
    )


def test_study_draws_each_run_as_the_mean_of_its_seeds(tmp_path):
    page = make_page(tmp_path, seed_count=3)
    means = {row[2]: row[3:] for row in page.figures["study_1_scores"].rows if row[1] == "Mean"}
    assert means["same"][1:] == pytest.approx(stats.ttest_1samp(ERRORS["same"], 0).confidence_interval())
    assert {row[0] for row in page.figures["study_2_controls"].rows} == {
        f"{name} (3 seeds)" for name in ERRORS
    }

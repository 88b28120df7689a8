"""The rules that turn scores into claims."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from voxlens.core.measures import Measure, Series, save_measures
from voxlens.core.metrics import MetricsFile
from voxlens.core.results import Estimate, ResultTable
from voxlens.report import findings
from voxlens.report.charts import describe_sample_size
from voxlens.report.claims import get_findings
from voxlens.report.probe_files import ProbeFiles, ProbeScore
from voxlens.report.results import read_results
from voxlens.report.run_page import build_run_page
from voxlens.report.terminal import print_directory

SIMILARITY = "Similarity to initialization"


def get_findings_by_topic(source):
    return {finding.topic: finding for finding in get_findings(source)}


def get_claims(finding):
    return {name for name in ("positive", "above_chance", "differs_from_control") if getattr(finding, name)}


def make_estimate(value, half_width=0.01):
    return Estimate(value, value - half_width, value + half_width)


def assess_probe(trained=0.9, initial=0.5, chance=0.1, better="higher", **conditions):
    """Return the finding of a probe of one layer. A keyword replaces or adds a condition's estimate."""
    table = ResultTable([Measure("f0", "F0", kind="probe", better=better)])
    values = {"trained": trained, "initial": initial, "gain": trained - initial}
    estimates = {name: make_estimate(value) for name, value in values.items()} | {"chance": chance}
    for condition, estimate in (estimates | conditions).items():
        table.add("f0", estimate, layer="" if condition == "log_mel" else "T1", condition=condition)
    (finding,) = get_findings(table)
    return finding


def test_similarity_is_claimed_only_for_changed_layers_after_correction(log_measure):
    # The interval of C's gap excludes zero, but not after correction for four layers.
    layers = {"A": (1.0, 0.4, 0.0), "B": (0.8, 0.4, 0.05), "C": (0.46, 0.4, 0.05), "D": (0.3, 0.4, 0.01)}
    (finding,) = get_findings(log_measure("sim", layers))
    assert finding.positive
    assert "has not changed A." in finding.text
    assert "exceeds the control's in B." in finding.text
    assert get_findings(log_measure("sim", {"C": layers["C"]}, run="single"))[0].positive


@pytest.mark.usefixtures("limit_analyses", "disable_samples")
def test_untrained_run_has_no_positive_finding(run_cli, make_fit_arguments, disable_report, tmp_path):
    run_cli("fit", *make_fit_arguments("mlp", 2), "--model.lr=1e-30", "--out", tmp_path)
    by_topic = get_findings_by_topic(tmp_path)
    assert by_topic[SIMILARITY].text == "By SVCCA, no layer has changed from its initial weights."
    assert len(by_topic) > 2
    assert not any(finding.positive for finding in by_topic.values())


@pytest.mark.parametrize(("score", "is_claimed"), [(0.556, False), (0.548, False), (0.56, True)])
def test_difference_below_one_percent_is_not_claimed(log_measure, score, is_claimed):
    (finding,) = get_findings(log_measure("f0", {"A": (score, 0.552, 0.001)}, 10, "probe"))
    assert finding.differs_from_control == is_claimed


def test_false_claim_rate_over_many_layers_and_targets():
    """With 60 uncorrected 95% intervals, 95% of the trials would claim a difference."""
    generator, claim_count = np.random.default_rng(0), 0
    measure = Measure("probe", "Probe", kind="probe", facts={"blocks": 6})
    for _ in range(200):
        table, noise = ResultTable([measure]), generator.normal(size=(5, 12, 6))
        half_widths = stats.t.ppf(0.975, 5) * noise.std(2, ddof=1) / math.sqrt(6)
        for (target, layer), mean in np.ndenumerate(noise.mean(2)):
            for condition in ("trained", "gain"):
                estimate = make_estimate(mean, half_widths[target, layer])
                table.add("probe", estimate, layer=f"L{layer}", target=f"t{target}", condition=condition)
        claim_count += any(finding.differs_from_control for finding in get_findings(table))
    assert 0 < claim_count <= 16


@pytest.mark.parametrize("better", ["higher", "lower"])
@pytest.mark.parametrize(
    ("log_mel", "phrase"), [(0.932, "Log-mel does as well"), (0.905, "Log-mel may do as well"), (0.6, None)]
)
def test_finding_is_positive_only_if_it_beats_log_mel(better, log_mel, phrase):
    scores = np.array([0.914, 0.5, 0.1, log_mel])
    trained, initial, chance, baseline = scores if better == "higher" else 1 - scores
    finding = assess_probe(trained, initial, chance, better, log_mel=make_estimate(baseline))
    assert "better than with initial weights in T1." in finding.text
    assert finding.differs_from_control
    assert finding.positive == (phrase is None)
    assert ((phrase or "Log-mel") in finding.text) == (phrase is not None)


@pytest.mark.parametrize(
    "gain", [Estimate(0.4), Estimate(0.4, 0.3), Estimate(-0.4, high=-0.3), Estimate(0.4, 0.6, 0.2)]
)
def test_gain_without_a_valid_interval_is_not_claimed(gain):
    assert get_claims(assess_probe(gain=gain)) == {"above_chance"}


@pytest.mark.parametrize(("trained", "initial"), [(0.45, 0.2), (0.2, 0.45), (0.505, 0.2)])
def test_difference_between_scores_at_or_below_chance_is_not_claimed(trained, initial):
    finding = assess_probe(trained, initial, chance=0.5)
    assert not get_claims(finding)
    assert finding.text.startswith("No layer is shown to beat chance.")


def test_loss_against_the_control_is_a_claim_but_not_a_positive_one():
    assert get_claims(assess_probe(0.5, 0.9)) == {"above_chance", "differs_from_control"}


def test_score_without_an_interval_is_not_claimed_above_chance():
    table = ResultTable([Measure("f0", "F0", kind="probe")])
    table.add("f0", 0.9, layer="T1")
    table.add("f0", 0.1, layer="T1", condition="chance")
    assert not get_claims(*get_findings(table))


def test_best_layer_is_reported_with_the_layers_that_overlap_it(log_measure):
    layers = {"A": (0.5, 0.1, 0.02), "B": (0.8, 0.1, 0.02), "C": (0.79, 0.1, 0.02)}
    (finding,) = get_findings(log_measure("f0", layers, 10, "probe"))
    assert finding.text.startswith("Best at B,")
    assert "It is not distinguished from C." in finding.text


def test_probe_findings_state_where_each_target_is_encoded_and_used(probe_directory):
    page = build_run_page(read_results([probe_directory]))
    phone, abx, accent, erased = page.findings
    assert "Best at T1, with accuracy 0.800 (random weights 0.300; log-mel 0.350; chance 0.100)" in phone.text
    assert phone.text.endswith("random weights in T1.")
    assert abx.text.endswith("random weights in T2.")
    assert "uses it in T1." in erased.text
    assert "incomplete in T2:" in erased.text
    assert not get_claims(accent)  # Its gain is significant only because the control is below chance.
    assert all(finding.figure in page.figures for finding in page.findings)
    record_findings = get_findings(ProbeFiles(probe_directory).read())
    assert [finding.text for finding in record_findings] == [finding.text for finding in page.findings]


def test_confounded_target_has_no_finding_and_the_reason_is_shown(probe_directory, capsys):
    record, reason = ProbeFiles(probe_directory).read(), "Target 'phone' is confounded with speaker identity."
    targets = record.settings.targets
    targets["phone"] = replace(targets["phone"], facts={"confound": reason})
    ProbeFiles(probe_directory).write(record)
    page = build_run_page(read_results([probe_directory]))
    assert [finding.topic for finding in page.findings] == ["ABX within", "=accent"]
    assert [reason] in page.sections[0].lists.values()
    assert reason in page.figures["erased-phone_by_layer"].caption
    (best_layers,) = [table for part in page.sections for table in part.tables if table.name == "best_layers"]
    assert "Phone" not in best_layers.to_csv()
    print_directory(probe_directory)
    output = capsys.readouterr().out
    assert reason in output
    assert "Phone" not in output


@pytest.mark.parametrize(
    ("kind", "layer", "value", "is_used"),
    [
        ("intact", "", 0.0, True),
        ("intact", "", 0.8, True),
        ("intact", "", 0.849, False),
        ("intact", "", 0.9, False),
        ("intact", "", math.nan, False),
        ("layer", "T1", 0.11, False),
    ],
)
def test_use_requires_a_readable_target_and_a_cost(probe_directory, kind, layer, value, is_used):
    record = ProbeFiles(probe_directory).read()
    record.scores["trained", kind, "phone"][layer] = ProbeScore(value, value - 0.02, value + 0.02, 0.1)
    assert get_findings_by_topic(record)["Phone erased"].positive == is_used


@pytest.mark.parametrize("split", ["on unseen speakers", "within speakers"])
def test_caption_states_the_split(split):
    measure = Measure("a", "A", facts={"split": split.removeprefix("on ")})
    assert describe_sample_size(measure) == f"Scored {split}."


@pytest.mark.parametrize(
    ("half_width", "verdict"), [(None, "no difference is claimed"), (0.1, "is better than"), (2, "not shown")]
)
def test_quality_claim_requires_a_paired_interval(tmp_path, half_width, verdict):
    gap = Series("gap", "Gap", "gap_low", "gap_high")
    measure = Measure("error", "Error", better="lower", controls=(Series("copy", "Copying"),), gap=gap)
    save_measures(tmp_path, [measure])
    MetricsFile(tmp_path).append(1, {"error": 3, "copy": 2})
    bounds = {"gap_low": -1 - half_width, "gap_high": -1 + half_width} if half_width else {}
    MetricsFile(tmp_path).append(2, {"error": 1, "gap": -1} | bounds)
    (finding,) = get_findings(tmp_path)
    assert "Error: 1.000 (copying 2.000) at step 2. It was 3.000 at step 1." in finding.text
    assert verdict in finding.text
    assert finding.positive == (half_width == 0.1)


def test_interval_from_an_earlier_step_supports_no_claim(log_measure):
    directory = log_measure("sim", {"A": (0.8, 0.4, 0.01)})
    MetricsFile(directory).append(20, {"sim/A": 0.41})
    assert not get_claims(*get_findings(directory))


def test_consecutive_layers_are_formatted_as_a_range():
    assert findings.format_layers(list("abcegh"), list("abcdefgh")) == "a to c, e, g and h"


def test_final_nan_is_reported_and_the_curve_is_still_drawn(tmp_path):
    save_measures(tmp_path, [Measure("error", "Error")])
    for step, value in enumerate((2.0, 1.0, math.nan)):
        MetricsFile(tmp_path).append(step, {"error": value})
    page = build_run_page(read_results([tmp_path]))
    assert [finding.text for finding in page.findings] == ["The last value is NaN or infinite for Error."]
    assert list(page.figures["error_by_step"].create_figure().axes[0].lines[0].get_ydata()[:2]) == [2, 1]

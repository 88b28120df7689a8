"""Count the claims of the probes' tests of difference, with no difference and with a planted one.

Each trial draws synthetic activations for 16 speakers, who differ in how clearly they carry the label. It
fits real probes in folds of speakers, and reads the claim from the findings that a report would open with.

    python benchmarks/null_differences.py [--trials 200]
"""

import argparse
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from voxlens import probe_differences
from voxlens.callbacks.probes import scores
from voxlens.callbacks.probes.classifiers import classify
from voxlens.callbacks.probes.differences import BlockedScore, score_rows, subtract_scores
from voxlens.callbacks.probes.fitted import CrossValidation
from voxlens.callbacks.probes.prober import Reading
from voxlens.callbacks.probes.problems import Task
from voxlens.callbacks.probes.regression import Design, Linear
from voxlens.callbacks.probes.transfer import TransferScore
from voxlens.core.measures import Measure
from voxlens.core.results import ResultTable
from voxlens.report.claims import get_findings
from voxlens.report.probe_files import ProbeRecord, ProbeScore, ProbeSettings

SPEAKER_COUNT, UNIT_COUNT, CLASS_COUNT = 16, 6, 3
PLANTED_STRENGTH = 0.4
"""The signal of the weaker layer, model, group or corpus, as a fraction of the other's."""
CASES = {
    "accuracy of frames": ("accuracy", 60),
    "accuracy of utterances": ("accuracy", 10),
    "correlation of frames": ("spearman", 60),
}
"""The measure, and the rows of each speaker."""
QUESTIONS = ("layers", "models", "groups", "same speakers", "other speakers")
MAX_FALSE_CLAIMS = 16
"""In 200 trials. A test whose true rate is 5% exceeds it 2.4% of the time."""


class Speech:
    """The labels of one corpus, and each speaker's clarity."""

    def __init__(self, measure: str, row_count: int) -> None:
        self.measure, speakers = measure, torch.arange(SPEAKER_COUNT).repeat_interleave(row_count)
        if measure == "accuracy":
            y = torch.randint(CLASS_COUNT, speakers.shape)
            self.signal = 2 * torch.eye(UNIT_COUNT)[y]
        else:
            y = torch.randn(len(speakers), 1, dtype=torch.float64)
            self.signal = y.float() * torch.eye(UNIT_COUNT)[0]
        self.signal *= torch.randn(SPEAKER_COUNT, 1).mul(0.2).exp()[speakers]
        self.problem = scores.Problem(y, speakers % 4, speakers, speakers, speakers)

    def draw_layer(self, strength: Tensor | float = 1.0) -> Tensor:
        """Return (rows, units) activations, with new noise and a new offset for each speaker."""
        offsets = 0.3 * torch.randn(SPEAKER_COUNT, UNIT_COUNT)[self.problem.speakers]
        return strength * self.signal + offsets + torch.randn_like(self.signal)

    def fit(self, layer: str, strength: Tensor | float = 1.0) -> Reading:
        """Cross-validate a probe on a new layer."""
        x, problem, probes = self.draw_layer(strength), self.problem, list[Linear]()
        if self.measure == "accuracy":
            prediction, classes = classify(x, problem.y, problem.folds, fits=probes), np.arange(CLASS_COUNT)
        else:
            design = Design(x, problem.folds)
            fits = design.fit_least_squares(problem.y)
            probes = [replace(design.unstandardize(fit), bias=problem.y.mean(0)) for fit in fits]
            prediction, classes = design.predict(fits, intercepts=False), None
        fit = CrossValidation(Task(problem, problem.y, {}), probes, prediction, classes, np.empty(0))
        return Reading("label", layer, getattr(scores, self.measure)(prediction, problem), fit=fit)


def make_record(measure: str, readings: list[Reading], source: str = "") -> tuple[ProbeRecord, ResultTable]:
    """Return the record and the table of one model's readings."""
    targets = {"label": Measure("probe/label", "Label", kind="probe", facts={"blocks": SPEAKER_COUNT})}
    layers = dict.fromkeys(reading.layer for reading in readings)
    groups = ["a"] * (SPEAKER_COUNT // 2) + ["b"] * (SPEAKER_COUNT // 2)
    settings = ProbeSettings(None, 16000, [], layers, {"label": measure}, None, [], targets, source)
    record, table = ProbeRecord(replace(settings, groups=groups)), ResultTable()
    for reading in readings:
        record.scores["trained", "layer", "label"][reading.layer] = ProbeScore.from_estimate(reading.score)
        table.add("probe", reading.score, target="label", layer=reading.layer)
    return record, table


def score_transfer(reading: Reading, test: Speech, strength: float, first_block: int) -> TransferScore:
    """Score a reading's probes on a new layer of `test`, whose speakers are numbered from `first_block`."""
    assert reading.fit is not None
    prediction = reading.fit.predict(test.draw_layer(strength), test.problem.folds)
    score = score_rows(test.measure, prediction, test.problem.y, first_block + test.problem.speakers, 4)
    held_out = BlockedScore(reading.score, list(range(SPEAKER_COUNT)))
    return TransferScore(score.score, subtract_scores(score, held_out))


def run_trial(measure: str, row_count: int, strength: float) -> dict[str, bool]:
    """Return whether each of `QUESTIONS` gets a claim. With a `strength` of 1, nothing differs."""
    speech, records = Speech(measure, row_count), {}
    first = [speech.fit(layer) for layer in ("L1", "L2")]
    second = [speech.fit(layer, strength) for layer in ("L3", "L4")]

    records["layers"], table = make_record(measure, first + second)
    probe_differences.add_layer_differences(records["layers"], table)

    renamed = [replace(reading, layer=other.layer) for reading, other in zip(second, first, strict=True)]
    models, tables = zip(make_record(measure, first, "A"), make_record(measure, renamed, "B"), strict=True)
    probe_differences.add_model_differences(models, tables)
    records["models"] = replace(models[0], others=[models[1]])

    strengths = torch.where(speech.problem.speakers < SPEAKER_COUNT // 2, 1, strength)[:, None]
    grouped = first if strength == 1 else [speech.fit(layer, strengths) for layer in ("L1", "L2")]
    records["groups"] = make_record(measure, grouped)[0]
    probe_differences.add_group_scores(records["groups"], grouped)

    for question, test, first_block in (
        ("same speakers", speech, 0),
        ("other speakers", Speech(measure, row_count), SPEAKER_COUNT),
    ):
        records[question] = make_record(measure, first)[0]
        transfers = {("label", r.layer): score_transfer(r, test, strength, first_block) for r in first}
        probe_differences.add_transfer_scores(records[question], transfers)
    return {
        question: any(
            f.differs for f in get_findings(record) if (f.topic == "Label") == (question == "layers")
        )
        for question, record in records.items()
    }


def count_claims(case: str, strength: float, trial_count: int) -> Counter[str]:
    """Return the number of seeded trials in which each question gets a claim."""
    counts: Counter[str] = Counter()
    for seed in range(trial_count):
        torch.manual_seed(seed)
        counts.update(
            question for question, is_claimed in run_trial(*CASES[case], strength).items() if is_claimed
        )
    return counts


def main() -> None:
    """Print the counts, and exit with an error if a test makes too many false claims."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200, help="a quarter as many have a planted difference")
    trial_count, most_false_claims = parser.parse_args().trials, 0
    for case in CASES:
        null, planted = (
            count_claims(case, 1, trial_count),
            count_claims(case, PLANTED_STRENGTH, trial_count // 4),
        )
        most_false_claims = max([most_false_claims, *null.values()])
        for question in QUESTIONS:
            print(f"{case}, {question}: {null[question]} false, {planted[question]} found", flush=True)
    if most_false_claims > MAX_FALSE_CLAIMS * trial_count / 200:
        raise SystemExit(f"A test made {most_false_claims} false claims in {trial_count} trials.")


if __name__ == "__main__":
    main()

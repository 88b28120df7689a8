"""The gap between a model's held-out score and a baseline's, with a paired confidence interval."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

import torch
from lightning.pytorch import LightningModule

from voxlens.core.jackknife import Jackknife
from voxlens.core.measures import Measure, Series
from voxlens.zoo.distributed import gather_objects

MIN_SENTENCES = 5
Difference = tuple[Hashable, float, float]
"""A sentence id, the model's score minus the baseline's on one utterance, and that utterance's weight."""


def describe_split(
    measure: Measure, split: str, label: str, baselines: Mapping[str, str], method: str
) -> Measure:
    """Return `measure` under the key `<split>/<key>`. `baselines` maps each key suffix to its label."""
    key = f"{split}/{measure.key}"
    series = tuple(Series(f"{key}_{suffix}", name) for suffix, name in baselines.items())
    return replace(measure, key=key, label=label, baselines=series, method=method)


def add_gap(measure: Measure) -> Measure:
    """Return `measure` with its first baseline as the control, and the keys of `compute_gap_scores`."""
    gap = Series(f"{measure.key}_gap", "Gap", f"{measure.key}_gap_low", f"{measure.key}_gap_high")
    return replace(measure, controls=measure.baselines[:1], baselines=measure.baselines[1:], gap=gap)


def describe_loss(measure: Measure, baselines: Mapping[str, str]) -> list[Measure]:
    """Describe the validation, test and training keys of a loss that is compared with `baselines`."""
    scores = [
        add_gap(describe_split(measure, split, f"{title} {measure.label}", baselines, measure.method))
        for split, title in (("val", "Validation"), ("test", "Test"))
    ]
    return [
        *scores,
        replace(measure, key=f"train/{measure.key}", label=f"Training {measure.label}", kind="loss"),
    ]


def compute_gap_scores(key: str, differences: Iterable[Difference]) -> dict[str, float]:
    """Return the weighted mean and its 95% jackknife interval over at least `MIN_SENTENCES` sentences."""
    sums: dict[Hashable, torch.Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    for sentence, difference, weight in differences:
        sums[sentence] += torch.tensor([difference * weight, weight], dtype=torch.float64)
    if len(sums) < MIN_SENTENCES:
        return {}
    gap = Jackknife.from_ratio(*torch.stack(list(sums.values()), 1)).to_estimate()
    bounds = gap.value, gap.low, gap.high
    return {f"{key}_gap{suffix}": value for suffix, value in zip(("", "_low", "_high"), bounds, strict=True)}


def log_gap(module: LightningModule, key: str, differences: list[Difference]) -> None:
    """Gather `differences` from all ranks, log their gap scores, and clear the list."""
    gathered = [item for rank_items in gather_objects(module.trainer, differences) for item in rank_items]
    module.log_dict(compute_gap_scores(key, gathered), sync_dist=True)
    differences.clear()

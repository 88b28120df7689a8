"""Runs that differ only in their seed, combined into their mean with an interval over the seeds."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import yaml

from voxlens.core.measures import Measure, Series
from voxlens.core.metrics import TEST_KEY_PREFIXES
from voxlens.core.results import Estimate
from voxlens.core.run_directory import RunDirectory
from voxlens.report.probe_files import ProbeRecord
from voxlens.report.profiles import Limits, Profile, Scores, clip_interval, get_gap_limits
from voxlens.report.results import Curve, Results

BOUND_PREFIXES = "seeds_low/", "seeds_high/"
"""Prefixes of the keys of an interval over seeds."""
UNSEEN_SPEAKERS_KEY = "unseen/speakers"
"""Its description names the speakers that `test --unseen` scored."""
IGNORED_SETTINGS = ("wandb", "checkpoints.every", "checkpoints.keep", "trainer.default_root_dir")
"""Settings that affect no result."""


def _compute_interval(values: np.ndarray) -> np.ndarray:
    """Map (seeds, ...) to (3, ...): the mean, and the bounds of its 95% Student's t interval."""
    from scipy.special import stdtrit

    with np.errstate(invalid="ignore"):  # A diverged seed makes the mean NaN.
        mean, standard_error = values.mean(0), values.std(0, ddof=1) / math.sqrt(len(values))
        half_width = stdtrit(len(values) - 1, 0.975) * standard_error
        return np.stack([mean, mean - half_width, mean + half_width])


def average_values(values: Sequence[float], limits: Limits = None) -> Estimate:
    """Return the mean of `values`, with a 95% interval clipped to `limits` if there are several."""
    if len(values) == 1:
        return Estimate(values[0])
    return clip_interval(Estimate(*_compute_interval(np.array(values)).tolist()), limits)


def _get_common_keys[Key](mappings: Sequence[Mapping[Key, object]]) -> list[Key]:
    return [key for key in mappings[0] if all(key in mapping for mapping in mappings)]


def average_points[Key](
    seeds: Sequence[Mapping[Key, Estimate]], limits: Limits = None
) -> dict[Key, Estimate]:
    """Average the estimates at the layers or steps that every seed has."""
    return {
        key: average_values([seed[key].value for seed in seeds], limits) for key in _get_common_keys(seeds)
    }


def _describe_mean(measures: Sequence[Measure]) -> Measure:
    """Return the description of the mean of one measure. It is confounded if any seed's is."""
    method = f"{measures[0].method} It is the mean of {len(measures)} seeds, with an interval over the seeds."
    confound = max(measure.facts.get("confound") or "" for measure in measures)
    metadata = measures[0].facts | {"blocks": len(measures), "confound": confound}
    return replace(measures[0], method=method.strip(), facts=metadata)


def average_profiles(seeds: Sequence[Profile], run: str) -> Profile:
    """Average one measure's profiles over `seeds`, under the label `run`."""
    if len(seeds) == 1:
        return replace(seeds[0], run=run)
    limits = seeds[0].measure.limits

    def average_by_label(scores: Sequence[Mapping[str, Scores]]) -> dict[str, Scores]:
        return {
            label: average_points([seed[label] for seed in scores], limits)
            for label in _get_common_keys(scores)
        }

    return replace(
        seeds[0],
        measure=_describe_mean([seed.measure for seed in seeds]),
        run=run,
        values=average_points([seed.values for seed in seeds], limits),
        references=average_by_label([seed.references for seed in seeds]),
        variants=average_by_label([seed.variants for seed in seeds]),
        gap=average_points([seed.gap for seed in seeds], get_gap_limits(limits)),
        incomplete=[layer for layer in seeds[0].values if any(layer in seed.incomplete for seed in seeds)],
        differences=(),
        seeds=seeds,
    )


def _describe_mean_curves(measures: Sequence[Measure]) -> Measure:
    """Return the description of a mean in metrics.csv, with interval keys for each of its series."""

    def set_bounds[SeriesType: Series](series: SeriesType) -> SeriesType:
        return replace(series, low=BOUND_PREFIXES[0] + series.key, high=BOUND_PREFIXES[1] + series.key)

    measure = set_bounds(_describe_mean(measures))
    return replace(
        measure,
        controls=tuple(map(set_bounds, measure.controls)),
        baselines=tuple(map(set_bounds, measure.baselines)),
        gap=measure.gap and set_bounds(measure.gap),
    )


@dataclass(frozen=True)
class _MeanResults(Results):
    @cached_property
    def undescribed(self) -> list[Measure]:
        measures = [measure for measure in self.seeds[0].undescribed if measure.key in self.metrics]
        return [_describe_mean_curves([measure] * len(self.seeds)) for measure in measures]


def _average_curves(key: str, curves: Sequence[Curve]) -> dict[str, Curve]:
    """Return the mean and its bounds by key, at the steps that every seed has."""
    if key.startswith(TEST_KEY_PREFIXES):  # Each seed is tested at its best step.
        last_points = [next(reversed(curve.items())) for curve in curves]
        curves = [{max(last_points)[0]: value} for _, value in last_points]
    steps = _get_common_keys(curves)
    if not steps:
        return {}
    rows = _compute_interval(np.array([[curve[step] for step in steps] for curve in curves])).tolist()
    prefixes = ("", *BOUND_PREFIXES)
    return {
        prefix + key: dict(zip(steps, row, strict=True)) for prefix, row in zip(prefixes, rows, strict=True)
    }


def _average_series(seeds: Sequence[ProbeRecord]) -> ProbeRecord:
    """Return a record with the mean series and no scores, which are averaged as profiles."""
    mean = ProbeRecord(seeds[0].settings)
    for quantity in _get_common_keys([seed.series for seed in seeds]):
        for layer in _get_common_keys([seed.series[quantity] for seed in seeds]):
            rows = [seed.series[quantity][layer] for seed in seeds]
            if len(set(map(len, rows))) == 1:
                mean.series[quantity][layer] = np.mean(rows, 0).tolist()
    return mean


def _can_average_records(seeds: Sequence[ProbeRecord], last_steps: Sequence[int]) -> bool:
    """Return whether all seeds were probed on the same rows, at one step or each at its last."""
    settings, steps = [seed.settings for seed in seeds], [seed.settings.step for seed in seeds]
    same_rows = all(
        (other.scored, other.rows) == (settings[0].scored, settings[0].rows) for other in settings
    )
    return same_rows and (len(set(steps)) == 1 or steps == list(last_steps))


def _format_steps(steps: Iterable[int]) -> str:
    return ", ".join(f"{step:,}" for step in steps)


def average_results(seeds: Sequence[Results], name: str) -> Results:
    """Average the results that every seed has. The samples and settings are the first seed's."""
    if len(seeds) == 1:
        return seeds[0]
    first, labels = seeds[0], ", ".join(seed.label for seed in seeds)
    notices = [f"This is the mean of {labels}. The samples and settings are those of {first.label}."]
    keys = _get_common_keys([seed.metrics for seed in seeds])
    if any(
        seed.descriptions.get(UNSEEN_SPEAKERS_KEY) != first.descriptions.get(UNSEEN_SPEAKERS_KEY)
        for seed in seeds
    ):
        keys = [key for key in keys if not key.startswith("unseen/")]
    if test_key := next((key for key in keys if key.startswith(TEST_KEY_PREFIXES)), None):
        steps = _format_steps(next(reversed(seed.metrics[test_key])) for seed in seeds)
        notices.append(f"The seeds were tested at steps {steps}. Their mean is shown at the latest of those.")
    metrics: dict[str, Curve] = {}
    for key in keys:
        metrics |= _average_curves(key, [seed.metrics[key] for seed in seeds])
    last_steps = [max(map(max, seed.metrics.values()), default=0) for seed in seeds]
    if len(set(last_steps)) > 1:
        notices.append(
            f"The seeds ended at steps {_format_steps(last_steps)}. Curves cover their common steps."
        )
    if any(len(seed.metrics) > len(keys) for seed in seeds):
        notices.append("Metrics that only some seeds have, such as the scores of a `test`, are omitted.")
    records = [seed.probe_record for seed in seeds if seed.probe_record]
    has_mean_record = len(records) == len(seeds) and _can_average_records(records, last_steps)
    if records and not has_mean_record:
        notices.append(
            "The results of `probe` are omitted: the seeds were not all probed with the same settings."
        )
    return _MeanResults(
        first.directory,
        f"{name} ({len(seeds)} seeds)",
        metrics,
        {
            key: _describe_mean_curves([seed.descriptions.get(key, measure) for seed in seeds])
            for key, measure in first.descriptions.items()
        },
        first.layers,
        first.metadata,
        [*notices, *dict.fromkeys(line for seed in seeds for line in seed.notices)],
        probe_record=_average_series(records) if has_mean_record else None,
        seeds=seeds,
    )


def _get_group_key(run: Results) -> tuple[str, object]:
    """Return a key of everything that determines a run's results except its seed, and the seed.

    A run that its config does not fully describe gets a unique key.
    """
    if run.metadata.objects:
        return str(run.directory), None
    try:
        config = yaml.safe_load(RunDirectory(run.directory).config.read_bytes())
        seed = config.pop("seed_everything")
    except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError):
        return str(run.directory), None
    for name in IGNORED_SETTINGS:
        section, _, key = name.rpartition(".")
        (config.get(section) or {} if section else config).pop(key, None)
    version = run.metadata.versions.get("voxlens")  # Another version may give a key another meaning.
    return json.dumps(
        [config, run.metadata.model, run.metadata.data, version], sort_keys=True, default=str
    ), seed


def combine_seeds(runs: Sequence[Results]) -> list[Results]:
    """Average the runs that differ only in their seed. Two runs of one seed are never averaged."""
    groups: dict[str, list[tuple[object, Results]]] = {}
    for run in runs:
        group_key, seed = _get_group_key(run)
        groups.setdefault(group_key, []).append((seed, run))
    combined: list[Results] = []
    for group in groups.values():
        seeds, members = zip(*group, strict=True)
        if len(set(seeds)) < len(seeds):
            combined += members
            continue
        name = re.sub(r"[\W_]*(seed)?[\W_]*\d*$", "", members[0].label)
        others = (run.label for run in runs if all(run is not member for member in members))
        ambiguous = any(label.startswith(name) for label in others) or not name
        combined.append(average_results(members, members[0].label if ambiguous else name))
    return combined

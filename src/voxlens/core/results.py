"""`ResultTable`: rows of values with intervals, which every analysis returns and every display draws."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure, Series

if TYPE_CHECKING:
    import pandas as pd

TRAINED = "trained"
"""The condition of the analysed model itself."""
COLUMNS = ("source", "step", "metric", "target", "layer", "condition", "value", "low", "high")


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval. The bounds are NaN if there is no interval."""

    value: float
    low: float = math.nan
    high: float = math.nan
    replicates: tuple[float, ...] = field(default=(), kw_only=True, compare=False, repr=False)
    """The value with each group of utterances left out in turn. Paired intervals are computed from them."""

    @property
    def has_interval(self) -> bool:
        return not (math.isnan(self.low) or math.isnan(self.high))


class Condition(NamedTuple):
    """What a row was measured on, other than the analysed model."""

    label: str
    role: Literal["control", "baseline", "difference"]
    """A `difference` is the trained value minus that of the first control, with a paired interval."""


CONDITIONS = {
    "initial": Condition("Initial weights", "control"),
    "random": Condition("Random weights", "control"),
    "seed": Condition("Unrelated initialization", "control"),
    "shuffled": Condition("Shuffled labels", "control"),
    "intact": Condition("Intact model", "control"),
    "null": Condition("Chance", "control"),
    "chance": Condition("Chance", "control"),
    "log_mel": Condition("Log-mel", "baseline"),
    "gain": Condition("Gain over the initial weights", "difference"),
    "gap": Condition("Difference from the control", "difference"),
}
"""In order of precedence. A condition that is not listed is a control, labelled by its name."""


class RowKey(NamedTuple):
    """Identifies a row within one source and step. `target` and `layer` are "" where they don't apply."""

    metric: str
    target: str = ""
    layer: str = ""
    condition: str = TRAINED

    def format(self, bound: str = "") -> str:
        """Return the key in metrics.csv: `<metric>[_<condition>][_<bound>][/<target>][/<layer>]`."""
        condition = "" if self.condition == TRAINED else self.condition
        family = "_".join(filter(None, [self.metric, condition, bound]))
        return "/".join(filter(None, [family, self.target, self.layer]))


@dataclass
class ResultTable:
    """The results of one analysis of one model at one step.

    Example:
        table = ResultTable([Measure("sparsity", "Sparsity", limits=(0, 1))])
        table.add("sparsity", Estimate(0.4, 0.38, 0.42), layer="T2")

    Attributes:
        measures: One description for each metric, under the key `<metric>` or `<metric>/<target>`. Its
            interval keys, controls and gap may be omitted: `describe` derives them from the rows.
        rows: The estimates, in insertion order, with layers in network order.
        series: Sequences without intervals, such as a layer's singular values.
        source: The model's name.
        step: The training step, or None for a model without one.
        notices: Messages about what was skipped or approximated.
        data_description: Sentences about the speech that was read.
    """

    measures: list[Measure] = field(default_factory=list)
    rows: dict[RowKey, Estimate] = field(default_factory=dict)
    series: dict[RowKey, list[float]] = field(default_factory=dict, kw_only=True)
    source: str = ""
    step: int | None = None
    notices: list[str] = field(default_factory=list)
    data_description: list[str] = field(default_factory=list)

    def add(
        self,
        metric: str,
        estimate: Estimate | float,
        *,
        layer: str = "",
        target: str = "",
        condition: str = TRAINED,
    ) -> None:
        """Add a row, replacing any with the same key. A bare number has no interval."""
        if not metric or "/" in metric or "/" in condition:
            raise VoxlensError(f"metric={metric!r} and condition={condition!r} must be names without '/'.")
        estimate = estimate if isinstance(estimate, Estimate) else Estimate(float(estimate))
        self.rows[RowKey(metric, target, layer, condition)] = estimate

    def select(self, metric: str, target: str = "", condition: str = TRAINED) -> dict[str, Estimate]:
        """Return the matching estimates by layer."""
        return {
            key.layer: estimate
            for key, estimate in self.rows.items()
            if (key.metric, key.target, key.condition) == (metric, target, condition)
        }

    def extend(self, other: "ResultTable") -> None:
        """Add the rows and series of `other`, and those of its measures that this table lacks."""
        keys = {measure.key for measure in self.measures}
        self.measures += [measure for measure in other.measures if measure.key not in keys]
        self.rows |= other.rows
        self.series |= other.series

    def to_metrics(self) -> dict[str, float]:
        """Return the finite values and bounds, by their keys in metrics.csv and W&B."""
        return {
            key.format(bound): value
            for key, estimate in self.rows.items()
            for bound, value in (("", estimate.value), ("low", estimate.low), ("high", estimate.high))
            if math.isfinite(value)
        }

    def describe(self) -> list[Measure]:
        """Return `measures`, completed with the interval keys, controls and gap that the rows have."""
        return [self._complete_measure(measure) for measure in self.measures]

    def iter_records(self) -> Iterator[tuple[object, ...]]:
        """Yield each row's cells, in the order of `COLUMNS`."""
        for key, estimate in self.rows.items():
            yield self.source, self.step, *key, estimate.value, estimate.low, estimate.high

    def _complete_measure(self, measure: Measure) -> Measure:
        metric, _, target = measure.key.partition("/")
        rows = {key: row for key, row in self.rows.items() if (key.metric, key.target) == (metric, target)}
        present = dict.fromkeys(key.condition for key in rows if key.condition != TRAINED)

        def make_series(condition: str, label: str) -> Series:
            key = RowKey(metric, target, condition=condition)
            if any(row.has_interval for other, row in rows.items() if other.condition == condition):
                return Series(key.format(), label, key.format("low"), key.format("high"))
            return Series(key.format(), label)

        by_role: dict[str, list[Series]] = {"control": [], "baseline": [], "difference": []}
        for name in dict.fromkeys([*(name for name in CONDITIONS if name in present), *present]):
            label, role = CONDITIONS.get(name, (name.replace("_", " ").capitalize(), "control"))
            by_role[role].append(make_series(name, label))
        series = make_series(TRAINED, measure.label)
        return replace(
            measure,
            low=measure.low or series.low,
            high=measure.high or series.high,
            by_layer=measure.by_layer or any(key.layer for key in rows),
            controls=measure.controls or tuple(by_role["control"]),
            baselines=measure.baselines or tuple(by_role["baseline"]),
            gap=measure.gap or next(iter(by_role["difference"]), None),
        )


def to_dataframe(tables: Iterable[ResultTable]) -> "pd.DataFrame":
    """Return the rows of all `tables` as one DataFrame with `COLUMNS`."""
    import pandas as pd

    records = [record for table in tables for record in table.iter_records()]
    return pd.DataFrame(records, columns=list(COLUMNS)).astype({"step": "Int64"})

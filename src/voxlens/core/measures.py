"""Descriptions of the values in metrics.csv, stored in analysis/measures.json.

Code that logs a measure also describes it. The terminal, W&B and the report use only these descriptions, and
never infer a meaning from the spelling of a key.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from voxlens.core.errors import VoxlensError
from voxlens.core.files import write_atomically
from voxlens.core.run_directory import RunDirectory

Kind = Literal["quality", "loss", "similarity", "probe", "health"]


@dataclass(frozen=True)
class Series:
    """A family of values in metrics.csv, with its 95% interval if it has one."""

    key: str
    """The full key or, for a per-layer measure, the part before `/<layer>`."""
    label: str
    low: str | None = None
    """The key of the interval's lower bound, in the same form."""
    high: str | None = None

    def keys(self) -> Iterator[str]:
        """Return the keys of the value and of its bounds."""
        return (key for key in (self.key, self.low, self.high) if key is not None)

    def rename_keys(self, rename: Callable[[str], str]) -> Self:
        """Return a copy with `rename` applied to every key."""
        low, high = (key and rename(key) for key in (self.low, self.high))
        return replace(self, key=rename(self.key), low=low, high=high)


@dataclass(frozen=True, kw_only=True)
class Measure(Series):
    """A result series with its controls and baselines. The field names are stored in measures.json."""

    kind: Kind = "quality"
    by_layer: bool = False
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    limits: tuple[float, float] | None = None
    """The minimum and maximum possible values."""
    controls: tuple[Series, ...] = ()
    """The same measurement under the null hypothesis, strongest control first."""
    baselines: tuple[Series, ...] = ()
    """The scores of simpler methods."""
    gap: Series | None = None
    """The measure minus its first control, with a paired interval."""
    detail: bool = False
    """Whether it is secondary: collapsed in the report, and omitted from findings, the terminal and W&B."""
    method: str = ""
    """A sentence or two for a caption: what was measured, on which split and on how much speech."""
    facts: dict[str, Any] = field(default_factory=dict)
    """JSON metadata that applies to every score, such as `split`, `classes` and `utterances`."""

    def keys(self) -> Iterator[str]:
        """Yield its keys, and those of its controls, baselines and gap."""
        yield from super().keys()
        for series in (*self.controls, *self.baselines, *filter(None, [self.gap])):
            yield from series.keys()

    def rename_keys(self, rename: Callable[[str], str]) -> Self:
        return replace(
            super().rename_keys(rename),
            controls=tuple(series.rename_keys(rename) for series in self.controls),
            baselines=tuple(series.rename_keys(rename) for series in self.baselines),
            gap=self.gap and self.gap.rename_keys(rename),
        )

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Build a measure from the result of `dataclasses.asdict`, as stored in JSON."""
        nested_fields: dict[str, Any] = {
            "limits": fields["limits"] and tuple(fields["limits"]),
            "controls": tuple(Series(**series) for series in fields["controls"]),
            "baselines": tuple(Series(**series) for series in fields["baselines"]),
            "gap": fields["gap"] and Series(**fields["gap"]),
        }
        return cls(**fields | nested_fields)


def read_measures(directory: Path) -> dict[str, Measure]:
    """Return the descriptions stored in `directory` by key, in write order."""
    path = RunDirectory(directory).measures
    if not path.exists():
        return {}
    try:
        return {fields["key"]: Measure.from_dict(fields) for fields in json.loads(path.read_bytes())}
    except (ValueError, KeyError, TypeError) as error:
        raise VoxlensError(f"{path} is not a list of measures. Delete it to continue without it.") from error


def save_measures(directory: Path, measures: Iterable[Measure]) -> None:
    """Add `measures` to the descriptions stored in `directory`, replacing any with the same key."""
    stored = read_measures(directory)
    updated = stored | {measure.key: measure for measure in measures}
    if updated != stored:
        with write_atomically(RunDirectory(directory).measures) as temporary_path:
            temporary_path.write_text(json.dumps(list(map(asdict, updated.values())), indent=1))

"""Loading the contents of a run directory, or of the output directory of a callback or an analysis."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from voxlens.core.errors import VoxlensError
from voxlens.core.measures import Measure, read_measures
from voxlens.core.metrics import read_metrics
from voxlens.core.migrations import migrate_measures
from voxlens.core.results import ResultTable
from voxlens.core.run_directory import RunDirectory
from voxlens.report.probe_files import ProbeFiles, ProbeRecord
from voxlens.report.run_metadata import RunMetadata
from voxlens.report.table_files import load_tables

Curve = dict[int, float]
"""Values by step."""
NO_LAYER = ""
"""The layer name of a value that belongs to no layer."""


@dataclass(frozen=True)
class Results:
    """The values and descriptions stored in one directory.

    Attributes:
        label: The name in legends.
        described: The descriptions of `metrics`, by key.
        layers: The entries of analysis/layers.json by layer name, in network order.
        seeds: The runs that this is the mean of, if any.
        tables: The results of `analyze`, by analysis name.
    """

    directory: Path
    label: str
    metrics: dict[str, Curve]
    descriptions: dict[str, Measure]
    layers: dict[str, dict[str, Any]] = field(default_factory=dict)
    metadata: RunMetadata = field(default_factory=RunMetadata)
    notices: Sequence[str] = ()
    probe_record: ProbeRecord | None = None
    seeds: Sequence["Results"] = ()
    tables: dict[str, list[ResultTable]] = field(default_factory=dict)

    @property
    def probed_sources(self) -> list["Results"]:
        """These results or, if `probe` read several sources, a `Results` of each one's record."""
        if self.probe_record is None or not self.probe_record.others:
            return [self]
        return [wrap_probe_record(replace(record, others=[])) for record in self.probe_record.sources]

    @property
    def probe_records(self) -> list[ProbeRecord]:
        """The record of each source that `probe` read."""
        return self.probe_record.sources if self.probe_record else []

    @cached_property
    def families(self) -> dict[str, dict[str, Curve]]:
        """The curves by series key and layer. A key without a description is its own family."""
        keys = {key: measure.by_layer for measure in self.descriptions.values() for key in measure.keys()}  # noqa: SIM118
        families: dict[str, dict[str, Curve]] = defaultdict(dict)
        for key, curve in self.metrics.items():
            # Layer and target names may contain slashes, so the longest described prefix is the family.
            prefixes = (key[:end] for end in range(len(key) - 1, 0, -1) if key[end] == "/")
            family = key if key in keys else next(filter(keys.get, prefixes), key)
            families[family][key[len(family) + 1 :]] = curve
        order = {name: index for index, name in enumerate(self.layers)}
        return {
            family: dict(sorted(curves.items(), key=lambda item: order.get(item[0], len(order))))
            for family, curves in families.items()
        }

    @cached_property
    def measures(self) -> list[Measure]:
        """The described measures that have values."""
        return [measure for key, measure in self.descriptions.items() if key in self.families]

    @cached_property
    def undescribed(self) -> list[Measure]:
        """A default measure for each key that has no description."""
        described_keys = {key for measure in self.descriptions.values() for key in measure.keys()}  # noqa: SIM118
        return [Measure(key, key) for key in self.families if key not in described_keys]


def wrap_probe_record(probed: ProbeRecord) -> Results:
    """Return the `Results` of a directory that holds only `probed`."""
    return Results(Path(), probed.settings.source, {}, {}, probe_record=probed)


def read_results(directories: Sequence[Path]) -> list[Results]:
    """Load each directory, labeled with the shortest path suffix that distinguishes all of them."""
    paths = list(dict.fromkeys(Path(directory).resolve() for directory in directories))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [_read_directory(RunDirectory(path), "/".join(path.parts[1:][-depth:])) for path in paths]


def _read_directory(run: RunDirectory, label: str) -> Results:
    metrics = read_metrics(run.path)
    return Results(
        run.path,
        label,
        metrics,
        migrate_measures(metrics, read_measures(run.path)),
        _read_json(run.layers, lambda layers: {layer["name"]: layer for layer in layers}) or {},
        _read_json(run.about, lambda fields: RunMetadata(**fields)) or RunMetadata(),
        _read_json(run.notices, list) or [],
        ProbeFiles(run.path).read(),
        tables=load_tables(run.path),
    )


def _read_json[Parsed](path: Path, parse: Callable[[Any], Parsed]) -> Parsed | None:
    if not path.exists():
        return None
    try:
        return parse(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError) as error:
        raise VoxlensError(f"{path} is damaged. Delete it to report without it.") from error

"""The record of `voxlens probe`, and its files under analysis/."""

import csv
import io
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, Self, get_type_hints
from zipfile import BadZipFile

import numpy as np

from voxlens.core.errors import VoxlensError
from voxlens.core.fitted_probes import Difference, FittedProbe
from voxlens.core.measures import Measure
from voxlens.core.migrations import migrate_probe_settings
from voxlens.core.result_files import ResultFiles
from voxlens.core.results import Estimate
from voxlens.core.run_directory import RunDirectory
from voxlens.report.figure_spec import escape_cell, format_csv
from voxlens.report.probe_fit_files import encode_fits, format_class_scores, format_confusions, read_fits

_VALUE_COLUMNS = ("value", "low", "high", "chance")
COLUMNS = ("step", "weights", "kind", "target", "layer", "measure", *_VALUE_COLUMNS, "source", "group")
_SERIES_COLUMNS = ("weights", "quantity", "layer", "index", "value", "source")
_DIFFERENCE_TYPES = get_type_hints(Difference).items()
ERASURE_KINDS = ("intact", "erased", "erased_control", "erased_change", "erased_gap")
"""The kinds of row that hold the model's task score rather than a probe's."""


@dataclass(frozen=True)
class ProbeSettings:
    """The model, data and targets of an analysis. The field names are stored in probes.json."""

    step: int | None
    """None for a pretrained model."""
    sample_rate: int
    band_edges: list[float]
    """Hz."""
    receptive_fields: dict[str, float | None]
    """Seconds, by layer in network order."""
    measures: dict[str, str]
    """By target: the name of its score, such as `accuracy`."""
    median_f0: float | None
    scored: list[str]
    """The IDs of the scored utterances."""
    targets: dict[str, Measure] = field(default_factory=dict)
    """By target: its label, unit, direction and method, with its split and counts as `facts`."""
    source: str = ""
    """The model's name."""
    data: str = ""
    """A description of the speech that was read."""
    about: dict[str, str] = field(default_factory=dict)
    """The description of each layer whose tap has one."""
    notices: list[str] = field(default_factory=list)
    own_score: Measure | None = None
    """The model's task score, if targets were erased."""
    versions: dict[str, str] = field(default_factory=dict)
    rows: dict[str, dict[str, int]] = field(default_factory=dict)
    """By target and layer: the frames, tokens or utterances that were read. They vary with the frame rate."""
    speakers: list[str] = field(default_factory=list)
    """The speaker of each of `scored`."""
    group_by: str = ""
    """The label that defines `groups`."""
    groups: list[str] = field(default_factory=list)
    """The group of each of `scored`, or "" for an utterance without one."""
    control: str = ""
    """The condition of the weights `initial`: `initial` or `random`. The default follows from `step`."""


@dataclass(frozen=True)
class ProbeScore:
    """A score, its 95% interval, and chance. An unknown value is NaN."""

    value: float
    low: float
    high: float
    chance: float

    @classmethod
    def from_estimate(cls, score: Estimate) -> Self:
        """Convert an estimate, which has a `chance` if it is a probe's."""
        return cls(score.value, score.low, score.high, getattr(score, "chance", math.nan))


@dataclass(frozen=True)
class ProbeRecord:
    """All results of `probe` for one model.

    The weights are `trained` or `initial`. The kinds of score are:

        layer           a probe, ABX or CCA of one layer
        gain            the trained score minus the initial score, with a paired interval
        baseline        the same measure of log-mel frames, under the layer `BASELINE`
        cumulative      a probe of all layers up to this one
        reference       a waveform that needs no probe, such as linear prediction's
        best_unit       the unit most correlated with the target
        intact          the model's task score with nothing erased, under the layer ""
        erased          its score with the target erased at the layer
        erased_control  its score with shuffled labels erased instead
        erased_change   `erased` minus `intact`, with a paired interval
        erased_gap      `erased` minus `erased_control`, with a paired interval
        after_erasure   the target's probe at the layer where it was erased
        transfer        the layer's probe, scored on the test data
    """

    settings: ProbeSettings
    scores: dict[tuple[str, str, str], dict[str, ProbeScore]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """By weights, kind and target, and then by layer."""
    series: dict[tuple[str, str], dict[str, list[float]]] = field(default_factory=lambda: defaultdict(dict))
    """By weights and quantity, and then by layer."""
    spectrograms: dict[str, np.ndarray] = field(default_factory=dict)
    fits: dict[tuple[str, str], FittedProbe] = field(default_factory=dict)
    """By target and layer: the weights and held-out predictions of the trained model's linear probes."""
    groups: dict[tuple[str, str], dict[str, ProbeScore]] = field(default_factory=lambda: defaultdict(dict))
    """By target and group, and then by layer: the rows of the kind `group`."""
    history: dict[tuple[str, int], dict[str, ProbeScore]] = field(default_factory=lambda: defaultdict(dict))
    """By target and step, and then by layer: the scores of earlier checkpoints."""
    differences: list[Difference] = field(default_factory=list)
    """A difference between two models is in the record of its `first`."""
    others: list["ProbeRecord"] = field(default_factory=list)
    """The records of further sources that read the same speech."""

    @property
    def sources(self) -> list["ProbeRecord"]:
        """This record and `others`."""
        return [self, *self.others]

    def iter_rows(self) -> Iterator[tuple[object, ...]]:
        """Yield the cells of each of this source's scores, in the order of `COLUMNS`."""
        settings, last_step = self.settings, self.settings.step or 0
        entries = [
            *((step, "trained", "layer", target, "", rows) for (target, step), rows in self.history.items()),
            *((last_step if key[0] == "trained" else 0, *key, "", rows) for key, rows in self.scores.items()),
            *((last_step, "trained", "group", *key, rows) for key, rows in self.groups.items()),
        ]
        for step, weights, kind, target, group, points in entries:
            model_measure = settings.own_score if kind in ERASURE_KINDS else None
            for layer, point in points.items():
                measure = model_measure.key if model_measure else settings.measures[target]
                yield step, weights, kind, target, layer, measure, *astuple(point), settings.source, group


class ProbeFiles:
    """Reads and writes the probe results of a run or result directory."""

    def __init__(self, directory: Path) -> None:
        run = RunDirectory(directory)
        self.settings, self.scores = run.probe_settings, run.probe_scores
        self.series, self.spectrograms = run.probe_series, run.probe_spectrograms
        self.fits, self.differences = run.probe_fits, run.probe_differences
        self.classes, self.confusions = run.probe_classes, run.probe_confusions

    def check(self) -> None:
        """Raise VoxlensError if `write` would replace a user's file."""
        ResultFiles(self.settings).check(vars(self).values())

    def write(self, record: ProbeRecord) -> None:
        """Write `record`, archiving existing results whose scores or settings differ."""
        series_rows = (
            (weights, quantity, layer, index, float(f"{value:.6g}"), source.settings.source)
            for source in record.sources
            for (weights, quantity), layers in source.series.items()
            for layer, values in layers.items()
            for index, value in enumerate(values)
        )
        score_rows = (row for source in record.sources for row in source.iter_rows())
        # The columns `source` and `group` are written only where they tell rows apart.
        omitted_count = 0 if record.others or record.groups else 2
        scores = format_csv(row[: len(COLUMNS) - omitted_count] for row in [COLUMNS, *score_rows])
        series = format_csv(row[: None if record.others else -1] for row in [_SERIES_COLUMNS, *series_rows])
        differences = [(s.settings.source, *row) for s in record.sources for row in s.differences]
        spectrograms, fits = io.BytesIO(), {s.settings.source: s.fits for s in record.sources}
        arrays = {
            f"{index}/{name}" if index else name: array
            for index, source in enumerate(record.sources)
            for name, array in source.spectrograms.items()
        }
        np.savez_compressed(spectrograms, allow_pickle=False, **arrays)
        settings = asdict(record.settings) | {"others": [asdict(other.settings) for other in record.others]}
        contents = {
            self.settings: json.dumps(settings, indent=1).encode(),
            self.scores: scores.encode(),
            self.series: series.encode(),
            self.spectrograms: spectrograms.getvalue(),
        }
        if differences:
            contents[self.differences] = format_csv([("source", *Difference._fields), *differences]).encode()
        if any(fits.values()):
            contents[self.fits] = encode_fits(fits)
            contents[self.classes] = format_class_scores(fits).encode()
            contents[self.confusions] = format_confusions(fits).encode()
        # Notices depend on the state of the feature cache, so they are not part of the identity.
        identity = [(replace(s.settings, notices=[]), s.spectrograms.get("layer")) for s in record.sources]
        ResultFiles(self.settings).write(contents, repr((identity, scores)))

    def read(self) -> ProbeRecord | None:
        """Return the stored results, or None if there are none."""
        if not self.settings.exists():
            return None
        try:
            fields = json.loads(self.settings.read_bytes())
            others = [ProbeRecord(_parse_settings(other)) for other in fields.pop("others", [])]
            record = ProbeRecord(_parse_settings(fields), others=others)
            self._read_values(record.sources)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, EOFError, BadZipFile) as error:
            raise VoxlensError(
                f"The probe results in {self.settings.parent} cannot be read ({error!r}). "
                "Delete the probe* files there, and run `voxlens probe` again or report without them."
            ) from error
        return record

    def _read_values(self, records: Sequence[ProbeRecord]) -> None:
        by_source = {record.settings.source: record for record in records}
        names = {
            escape_cell(name): name
            for settings in (record.settings for record in records)
            for name in [settings.source, *settings.receptive_fields, *settings.measures, *settings.groups]
        }

        def iter_rows(path: Path) -> Iterator[tuple[ProbeRecord, dict[str, str]]]:
            for row in _read_csv(path, names):
                yield by_source[row.pop("source")] if "source" in row else records[0], row

        for record, row in iter_rows(self.scores):
            weights, kind, target = row["weights"], row["kind"], row["target"]
            if kind == "group":
                points = record.groups[target, row["group"]]
            elif weights == "trained" and int(row["step"]) != (record.settings.step or 0):
                points = record.history[target, int(row["step"])]
            else:
                points = record.scores[weights, kind, target]
            points[row["layer"]] = ProbeScore(*(float(row[name] or "nan") for name in _VALUE_COLUMNS))
        for record, row in iter_rows(self.series):
            layers = record.series[row["weights"], row["quantity"]]
            layers.setdefault(row["layer"], []).append(float(row["value"] or "nan"))
        with np.load(self.spectrograms) as arrays:
            for key, array in arrays.items():
                index, _, name = key.rpartition("/")
                records[int(index or 0)].spectrograms[name] = array
        for record, row in iter_rows(self.differences) if self.differences.exists() else ():
            cells = (kind(row[name] or ("nan" if kind is float else "")) for name, kind in _DIFFERENCE_TYPES)
            record.differences.append(Difference(*cells))
        for source, key, fit in read_fits(self.fits) if self.fits.exists() else ():
            by_source[source].fits[key] = fit


def _parse_settings(fields: dict[str, Any]) -> ProbeSettings:
    fields = migrate_probe_settings(fields)
    fields["targets"] = {name: Measure.from_dict(measure) for name, measure in fields["targets"].items()}
    fields["own_score"] = fields.get("own_score") and Measure.from_dict(fields["own_score"])
    return ProbeSettings(**fields)


def _read_csv(path: Path, unescaped_names: Mapping[object, str]) -> Iterator[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            yield {column: unescaped_names.get(cell, cell) for column, cell in row.items()}

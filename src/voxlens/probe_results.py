"""The return value of `voxlens.probe`, and its storage."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import nn

from voxlens import report
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.fitted_probes import Difference, FittedProbe
from voxlens.core.run_directory import RunDirectory
from voxlens.report.probe_files import COLUMNS, ERASURE_KINDS, ProbeFiles, ProbeRecord, ProbeSettings
from voxlens.report.probe_fit_files import CLASS_COLUMNS, list_class_scores
from voxlens.result_directory import choose_result_directory
from voxlens.sources import Model

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_TEXT_COLUMNS = ("split", "level")
_COUNT_COLUMNS = ("classes", "rows", "utterances", "speakers", "trained_on")


@dataclass(repr=False)
class ProbeResults:
    """The results of `probe`.

    Attributes:
        record: The scores and their settings.
        folder: The directory that holds report.html, and the values under analysis/.
    """

    record: ProbeRecord
    folder: Path

    @classmethod
    def load(cls, directory: str | Path) -> Self:
        """Return the results that `probe` wrote in `directory`."""
        directory = Path(directory).expanduser()
        record = ProbeFiles(directory).read()
        if record is None:
            raise VoxlensError(f"{directory} holds no results of `probe`. Pass its output directory.")
        return cls(record, directory)

    @cached_property
    def table(self) -> "pd.DataFrame":
        """The rows of probes.csv, each with its label, unit, direction, split and counts."""
        import pandas as pd

        rows = [
            _describe_row(record.settings, dict(zip(COLUMNS, cells, strict=True)))
            for record in self.record.sources
            for cells in record.iter_rows()
        ]
        return pd.DataFrame(rows).astype(dict.fromkeys(_COUNT_COLUMNS, "Int64"))

    @cached_property
    def differences(self) -> "pd.DataFrame":
        """The rows of probe_differences.csv: the tests between layers, models, groups and corpora."""
        import pandas as pd

        rows = [
            (record.settings.source, *row) for record in self.record.sources for row in record.differences
        ]
        return pd.DataFrame(rows, columns=["source", *Difference._fields])

    def get_predictions(self, target: str, layer: str, source: str | None = None) -> "pd.DataFrame":
        """Return the held-out predictions from which a score was computed.

        Args:
            target: The target's name.
            layer: The layer's name.
            source: The model's name, as in `table`. It is required if several were probed.

        Returns:
            A row for each frame, token or utterance, with `utterance`, `speaker`, `time`, `label`,
            `prediction`, `fold` and, after `group_by`, `group`. The label and the prediction of a target
            with several dimensions are arrays.
        """
        import pandas as pd

        settings, fit = self._find_fit(target, layer, source)
        if fit.label is None or fit.prediction is None:
            raise VoxlensError(
                f"The predictions of {target!r} have several dimensions, and are kept only if `targets=` "
                "names it."
            )

        def decode(values: np.ndarray) -> Any:
            if fit.classes is not None:
                return fit.classes[values]
            return values[:, 0] if values.shape[1] == 1 else list(values)

        columns = {
            "utterance": np.array(settings.scored)[fit.utterance],
            "speaker": np.array(settings.speakers)[fit.utterance],
            "time": fit.time,
            "label": decode(fit.label),
            "prediction": decode(fit.prediction),
            "fold": fit.fold,
        }
        groups = {"group": np.array(settings.groups)[fit.utterance]} if settings.groups else {}
        return pd.DataFrame(columns | groups, copy=True)

    def get_confusion_matrix(
        self, target: str, layer: str, source: str | None = None, group: str | None = None
    ) -> "pd.DataFrame":
        """Return the counts of held-out rows, with a row for each label and a column for each prediction.

        Args:
            target: The name of a target that has classes.
            layer: The layer's name.
            source: As for `get_predictions`.
            group: One value of the `group_by` label. The default is all utterances.
        """
        import pandas as pd

        settings, fit = self._find_fit(target, layer, source)
        if fit.classes is None:
            raise VoxlensError(f"The target {target!r} is a quantity, and only classes have confusions.")
        if group is not None and group not in settings.groups:
            raise make_unknown_name_error("group", str(group), sorted(set(settings.groups) - {""}))
        utterances = None if group is None else [n for n, name in enumerate(settings.groups) if name == group]
        axes = (pd.Index(fit.classes, name=name) for name in ("label", "prediction"))
        return pd.DataFrame(fit.count_confusions(utterances), *axes)

    def get_class_scores(
        self, target: str, layer: str, source: str | None = None, group: str | None = None
    ) -> "pd.DataFrame":
        """Return each class's `rows`, `recall` and `precision`. The arguments select a confusion matrix."""
        import pandas as pd

        matrix = self.get_confusion_matrix(target, layer, source, group)
        rows = list_class_scores(matrix.index.to_numpy(), matrix.to_numpy())
        return pd.DataFrame(rows, columns=list(CLASS_COLUMNS)).set_index("label")

    def get_probe(self, target: str, layer: str, source: str | None = None) -> nn.Linear:
        """Return the mean of the folds' probes, as a frozen map from the layer's raw (..., units) output.

        The arguments are those of `get_predictions`. Its attribute `classes` names the logits that it
        returns, or is None for a quantity.
        """
        fit = self._find_fit(target, layer, source)[1]
        probe = nn.Linear(fit.weight.shape[1], len(fit.weight), device="meta")
        probe.load_state_dict(
            {"weight": torch.tensor(fit.weight), "bias": torch.tensor(fit.bias)}, assign=True
        )
        vars(probe)["classes"] = None if fit.classes is None else fit.classes.tolist()
        return probe.requires_grad_(False)

    def _find_fit(self, target: str, layer: str, source: str | None) -> tuple[ProbeSettings, FittedProbe]:
        records = {record.settings.source: record for record in self.record.sources}
        if source is None and len(records) > 1:
            raise VoxlensError(f"Several models were probed. Pass `source=`, one of: {', '.join(records)}.")
        if source is not None and source not in records:
            raise make_unknown_name_error("source", str(source), records)
        record = self.record if source is None else records[source]
        if target not in record.settings.targets:
            raise make_unknown_name_error("probed target", target, record.settings.targets)
        if not (layers := [key[1] for key in record.fits if key[0] == target]):
            raise VoxlensError(
                f"No probe of {target!r} is stored. ABX and CCA fit none, and voxlens kept none before 0.4.0."
            )
        if layer not in layers:
            raise make_unknown_name_error("probed layer", layer, layers)
        return record.settings, record.fits[target, layer]

    @cached_property
    def figures(self) -> "dict[str, Figure]":
        """The figures of these results by name, regardless of later writes to `folder`."""
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory, self.folder.resolve().name)
            ProbeFiles(directory).write(self.record)
            return report.draw_figures([directory])

    def __repr__(self) -> str:
        names = ", ".join(record.settings.source for record in self.record.sources)
        return f"<voxlens.ProbeResults of {names}, in {self.folder}>"

    def _repr_html_(self) -> str:
        """Return the trained scores, with a row for each layer and a column for each target."""
        rows = self.table.query("weights == 'trained' and kind in ('layer', 'baseline')")
        index = [name for name in ("source", "step") if rows[name].nunique() > 1]
        scores = rows.pivot_table("value", [*index, "layer"], "target", sort=False)
        return scores.to_html(float_format="{:.3f}".format, na_rep="")


def _describe_row(settings: ProbeSettings, row: dict[str, Any]) -> dict[str, Any]:
    model_measure = settings.own_score if row["kind"] in ERASURE_KINDS else None
    measure = model_measure or settings.targets[row["target"]]
    metadata = {} if row["kind"] in ("after_erasure", "group", "transfer") else measure.facts
    if row["kind"] in ("layer", "gain", "baseline"):
        metadata = metadata | {"rows": settings.rows.get(row["target"], {}).get(row["layer"])}
    description = {"label": measure.label, "unit": measure.unit, "better": measure.better}
    return row | description | {name: metadata.get(name) for name in (*_TEXT_COLUMNS, *_COUNT_COLUMNS)}


def choose_probe_directory(model: Model, out: str | Path | None, *others: Model) -> Path:
    """Return the output directory of `probe`, after checking that its files can be written."""
    directory = choose_result_directory("probe", [model, *others], out)
    ProbeFiles(directory).check()
    return directory


def save_probe_results(record: ProbeRecord, model: Model, directory: Path) -> ProbeResults:
    """Write `record` and its report into `directory`, which `choose_probe_directory` returned."""
    ProbeFiles(directory).write(record)
    report.write_report([directory], RunDirectory(directory).report)
    return ProbeResults(record, directory)

"""`voxlens.Run`: a run directory, with its numbers, its figures and its model."""

__lazy_modules__ = [
    *("lightning.pytorch", "matplotlib.figure", "pandas", "voxlens.converting", "voxlens.report"),
    *("voxlens.report.results", "voxlens.training.runs", "voxlens.training.scoring", "voxlens.unseen"),
    *("voxlens.zoo.checkpoint", "voxlens.zoo.conversion.voices"),
]

import html
import os
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from lightning.pytorch import LightningModule
from matplotlib.figure import Figure

from voxlens.converting import convert_array, prepare_converter
from voxlens.core.errors import VoxlensError
from voxlens.report import draw_figures
from voxlens.report.results import read_results
from voxlens.training.runs import open_run
from voxlens.training.scoring import score_run
from voxlens.unseen import score_unseen
from voxlens.zoo.checkpoint import ModelLike
from voxlens.zoo.conversion.voices import NewVoice, Recordings, Target, resolve_voice

COLUMNS = {"step": "int64", "key": "str", "value": "float64", "family": "str", "name": "str", "layer": "str"}


class Run:
    """What `fit` returns. `Run(folder)` opens an earlier one. It serves wherever a run directory does.

    Args:
        folder: The run directory.
        model: FILE.py:Class, a class or an instance, if the run's model isn't registered.
        data: Your own data, as `fit` took it, if the run wasn't on a corpus.
    """

    def __init__(
        self, folder: str | os.PathLike[str], model: ModelLike | None = None, data: Any = None
    ) -> None:
        self.folder, self.model, self.data = Path(folder).expanduser().absolute(), model, data
        if not self.folder.is_dir():
            raise VoxlensError(f"There is no run directory {self.folder}.")

    def __fspath__(self) -> str:
        return str(self.folder)

    @cached_property
    def module(self) -> LightningModule:
        """The model at its last step. If `fit` was given an instance, this is that instance."""
        return open_run(self).module

    @cached_property
    def best(self) -> LightningModule:
        """The model at its best validation, which `convert` and `test` use."""
        return open_run(self, which="best").module

    def metrics(self) -> pd.DataFrame:
        """Return metrics.csv as the columns `step`, `key` and `value`, and the parts of each key.

        `probe/f0/R1` has the `family` probe, the `name` f0 and the `layer` R1. `svcca/R1` has no name, and
        `val/nll` no layer. A part that a key lacks is "".
        """
        (results,) = read_results([self.folder])
        rows = []
        for series, curves in results.families.items():
            family, _, name = series.partition("/")
            for layer, curve in curves.items():
                key = f"{series}/{layer}" if layer else series
                rows += [(step, key, value, family, name, layer) for step, value in curve.items()]
        return pd.DataFrame(rows, columns=list(COLUMNS)).astype(COLUMNS)

    @property
    def figures(self) -> dict[str, Figure]:
        """The report's figures by name, drawn afresh. They are matplotlib's, to restyle and save."""
        return draw_figures([self.folder])

    def convert(
        self, waveform: np.ndarray, rate: int, target: Target, source: str | None = None, pitch: float = 0
    ) -> tuple[np.ndarray, int]:
        """Return the waveform in the voice `target`, and its sample rate. See `convert_array`."""
        return convert_array(self.best, waveform, rate, target, source, pitch)

    def voice(self, recordings: Recordings) -> NewVoice:
        """Enroll a new `target` for `convert`, from a file, a directory, a (waveform, rate) or a list."""
        with prepare_converter(self.best) as model:
            return resolve_voice(model, recordings)

    def test(
        self,
        split: Literal["test", "val"] = "test",
        data: Any = None,
        unseen: str | os.PathLike[str] | None = None,
    ) -> dict[str, float]:
        """Score the best checkpoint on a whole split, and add the scores to metrics.csv and the report.

        Args:
            split: "val" is for tuning.
            data: `root` and `labels` in a dict if the corpus has moved, or your own data as `fit` takes it.
            unseen: A directory of new speakers, among whom to score conversions in place of the split.
        """
        if unseen is not None:
            return score_unseen(open_run(self, which="best"), unseen)
        return score_run(open_run(self, which="best"), split, self.data if data is None else data)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def _repr_html_(self) -> str:
        (results,) = read_results([self.folder])
        keys = [measure.key for measure in results.measures if not measure.by_layer]
        last_scores = {key: max(results.metrics[key].items()) for key in keys if key in results.metrics}
        last = pd.DataFrame.from_dict(last_scores, orient="index", columns=["step", "value"])
        layers = self.metrics().query("family in ('svcca', 'probe') and layer != ''")
        layers = layers.assign(measure=layers["name"].where(layers["name"] != "", layers["family"]))
        by_layer = layers.pivot_table("value", "layer", "measure", aggfunc="last", sort=False)
        tables = [
            table.to_html(float_format="{:.3g}".format, na_rep="") for table in (by_layer, last) if len(table)
        ]
        return f"<p>The run in <code>{html.escape(str(self.folder))}</code></p>{''.join(tables)}"

"""The layout of a run directory, and of the output directory of an analysis."""

import os
from pathlib import Path
from typing import Self

ARCHIVE_PREFIX = "earlier-"
"""Superseded results are moved to a directory named `earlier-N`."""


class RunDirectory:
    """The paths in a run or result directory. Results are written through `core/result_files.py`.

    Attributes:
        path: The directory itself.
        config: The resolved settings of `fit`.
        metrics: The `step,key,value` rows.
        lock: Held by the process that trains.
        report: The page of all results in the directory.
        comparison_page: The page of `compare`.
        comparisons: The parent of the default output directories of `compare`.
        analysis: The directory of metadata and offline results.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.csv"
        self.lock = self.path / ".lock"
        self.report = self.path / "report.html"
        self.comparison_page = self.path / "compare.html"
        self.comparisons = self.path / "compare"
        self.samples = self.path / "samples"
        self.wandb = self.path / "wandb"
        self.wandb_id = self.wandb / "id"

        self.checkpoints = self.path / "checkpoints"
        self.last_checkpoint = self.checkpoints / "last.ckpt"
        self.best_checkpoint = self.checkpoints / "best.ckpt"

        is_archive = self.path.match(f"analysis/{ARCHIVE_PREFIX}*")
        self.analysis = self.path if is_archive else self.path / "analysis"
        self.about = self.analysis / "about.json"
        self.layers = self.analysis / "layers.json"
        self.measures = self.analysis / "measures.json"
        self.notices = self.analysis / "notices.json"
        self.probe_settings = self.analysis / "probes.json"
        self.probe_scores = self.analysis / "probes.csv"
        self.probe_series = self.analysis / "probe_series.csv"
        self.probe_spectrograms = self.analysis / "probe_spectrograms.npz"
        self.probe_fits = self.analysis / "probe_fits.npz"
        self.probe_differences = self.analysis / "probe_differences.csv"
        self.probe_classes = self.analysis / "probe_classes.csv"
        self.probe_confusions = self.analysis / "probe_confusions.csv"

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def from_checkpoint(cls, checkpoint: Path) -> Self:
        """Return the run that contains `checkpoint`, or the parent directory of a copied checkpoint."""
        run = cls(checkpoint.parent.parent)
        return run if run.checkpoints == checkpoint.parent else cls(checkpoint.parent)

    def get_periodic_checkpoint(self, step: int) -> Path:
        """Return the path of the periodic checkpoint of `step`."""
        return self.checkpoints / f"step-{step:07d}.ckpt"

    def list_periodic_checkpoints(self) -> dict[int, Path]:
        """Return the existing periodic checkpoints by step, in ascending order."""
        return _list_by_step(self.checkpoints, ".ckpt")

    def get_sample_directory(self, step: int) -> Path:
        """Return the directory for the audio samples of `step`."""
        return self.samples / f"step-{step:07d}"

    def list_sample_directories(self) -> dict[int, Path]:
        """Return the existing sample directories by step, in ascending order."""
        return _list_by_step(self.samples, "")

    def get_layers_file(self, suffix: str = "") -> Path:
        """Return the layer metadata file of the callback whose metric keys end in `suffix`."""
        return self.layers.with_name(f"layers{suffix}.json")

    def get_table_files(self, name: str) -> tuple[Path, Path]:
        """Return the CSV file and the JSON file of the analysis `name`."""
        return self.analysis / f"{name}.csv", self.analysis / f"{name}.json"


def get_figure_directory(page: Path) -> Path:
    """Return the directory for the figures, tables and methods.txt of the HTML file `page`."""
    return page.with_name(f"{page.stem}_figures")


def _list_by_step(directory: Path, suffix: str) -> dict[int, Path]:
    paths = {
        path.name.removeprefix("step-").removesuffix(suffix): path
        for path in directory.glob(f"step-*{suffix}")
    }
    return dict(sorted((int(step), path) for step, path in paths.items() if step.isdecimal()))

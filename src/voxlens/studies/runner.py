"""`voxlens.study`: train the runs of a study, and write its page."""

__lazy_modules__ = ["pandas"]

import html
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from voxlens.comparing import compare
from voxlens.core.comparison import LayerComparison
from voxlens.core.errors import VoxlensError
from voxlens.core.run_directory import RunDirectory
from voxlens.probing import probe
from voxlens.report.page import check_page
from voxlens.runs import Run
from voxlens.studies import figures
from voxlens.studies.plan import Job, Settings, Study, plan_jobs, read_study
from voxlens.studies.progress import find_pending_work, to_fit_options
from voxlens.training.config import is_serializable, to_builtin_types
from voxlens.training.fitting import train

log = logging.getLogger("voxlens")


@dataclass(frozen=True)
class StudyResults:
    """The runs and the page of a study.

    Attributes:
        folder: The study's directory.
        runs: The runs by directory name, such as `base-seed0`.
        commands: A shell command for each unfinished run. It is empty unless `plan_only` was set.
    """

    folder: Path
    runs: dict[str, Run]
    commands: list[str]

    @property
    def report(self) -> Path:
        """The page. Its figures and their data are in the directory report_figures beside it."""
        return RunDirectory(self.folder).report

    def metrics(self) -> pd.DataFrame:
        """Return every run's `Run.metrics`, in one DataFrame with a `run` column."""
        return pd.concat(
            [run.metrics().assign(run=name) for name, run in self.runs.items()], ignore_index=True
        )

    def _repr_html_(self) -> str:
        names = "".join(f"<li>{html.escape(name)}</li>" for name in self.runs)
        return (
            f"<p>A study, with its page at <code>{html.escape(str(self.report))}</code></p><ul>{names}</ul>"
        )


def study(
    name: str | os.PathLike[str],
    /,
    *,
    preset: str | None = None,
    seeds: Sequence[int] = (0,),
    out: str | os.PathLike[str] | None = None,
    plan_only: bool = False,
    **settings: Any,
) -> StudyResults:
    """Run an experiment and write its page, continuing from where it stopped.

    Args:
        name: A built-in study, or a FILE.yaml.
        preset: "paper" by default, or "demo" on the embedded corpus.
        seeds: Each run is repeated with each seed.
        out: The study's directory. The default is runs/NAME.
        plan_only: Train nothing, and give a shell command for each unfinished run.
        **settings: Sections for every run, as in `fit`: `data="demo"`, `trainer={"max_steps": 100}`. Under a
            run's name they apply to that run only: `transferred={"data": {"root": "VCC2018"}}`.

    Raises:
        VoxlensError: If `out` holds runs with other settings, or the page would replace a user's file.
    """
    definition = read_study(os.fspath(name))
    figures.check_figures(definition)
    directory = Path(out or Path("runs", Path(name).stem)).expanduser()
    overrides = to_builtin_types(_flatten_settings(settings, definition))
    if object_keys := [key for key, value in overrides.items() if not is_serializable(value)]:
        raise VoxlensError(
            f"A study's runs would share the object in {object_keys[0]}. Specify it as in a config file, "
            'such as {"class_path": "EarlyStopping", "init_args": {...}}.'
        )
    jobs = plan_jobs(definition, preset, list(dict.fromkeys(seeds)), overrides, directory)
    pending = [work for job in jobs if (work := find_pending_work(definition, job))]
    if plan_only:
        unfinished = {work.directory for work in pending}
        finished = [job for job in jobs if job.directory not in unfinished]
        return StudyResults(directory, _open_runs(finished), [work.format_command() for work in pending])
    page_path = RunDirectory(directory).report
    check_page(page_path)
    for work in pending:
        log.info(f"\n{work.directory.name}")
        if work.fit_settings:
            train(to_fit_options(work.fit_settings))
        if "test" in work.commands:
            Run(work.directory).test()
        if "probe" in work.commands:
            probe(work.directory)
    page = figures.build_study_page(definition, jobs, Path(name).stem, _compare_runs)
    page.write(page_path, ("pdf", "png"), identity=repr((definition, [job.directory.name for job in jobs])))
    return StudyResults(directory, _open_runs(jobs), [])


def _open_runs(jobs: Sequence[Job]) -> dict[str, Run]:
    return {job.directory.name: Run(job.directory) for job in jobs}


def _flatten_settings(settings: Mapping[str, Any], definition: Study) -> Settings:
    """Return `settings` by flag name, such as `trainer.max_steps` and `transferred.data.root`."""
    flattened: Settings = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            section = _flatten_settings(value, definition) if key in definition.runs else value
            flattened |= {f"{key}.{name}": setting for name, setting in section.items()}
        else:
            flattened["data.corpus" if key == "data" else key] = value
    return flattened


def _compare_runs(first: Path, second: Path) -> LayerComparison:
    return compare(first, second, crossed=False).record

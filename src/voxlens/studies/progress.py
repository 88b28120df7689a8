"""Detection of the work that remains for each run of a study."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from voxlens.core.errors import VoxlensError
from voxlens.core.metrics import read_metrics
from voxlens.core.result_files import OUT_REMEDY
from voxlens.core.run_directory import RunDirectory
from voxlens.datamodules.summary import Summary
from voxlens.studies.plan import Job, Settings, Study
from voxlens.training.config import flatten_config, read_config, to_builtin_types, unflatten_config
from voxlens.training.fitting import prepare_run
from voxlens.training.request import Options
from voxlens.training.trainer import resolve_config
from voxlens.zoo.checkpoint import read_checkpoint

_RUNTIME_KEYS = {
    *("devices", "num_nodes", "accelerator", "strategy"),
    *("enable_progress_bar", "root", "download", "wandb"),
}
"""Settings that do not affect training results, and so may change when a study continues."""
_VARIABLE_DEFAULT_KEYS = {"precision", "decay", "svcca", "probes"}
"""Settings whose defaults depend on the machine or the version. They are compared only if set explicitly."""


@dataclass(frozen=True)
class PendingWork:
    """The steps that remain for one run.

    Attributes:
        fit_settings: The settings of `fit`, or None if training is complete.
        commands: The commands to run after training.
    """

    directory: Path
    fit_settings: Settings | None
    commands: list[str]

    def format_command(self) -> str:
        """Return a shell command that performs the steps."""
        flags = [
            f"--{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in to_builtin_types(self.fit_settings or {}).items()
        ]
        commands = [["fit", *flags]] if flags else []
        commands += [[name, str(self.directory)] for name in self.commands]
        return " && ".join(f"voxlens {shlex.join(command)}" for command in commands)


def to_fit_options(settings: Settings) -> Options:
    """Convert settings by flag name into the options of `fit`."""
    sections = dict(settings)
    model, preset = sections.pop("model", None), sections.pop("preset", None)
    config, resume, out = (sections.pop(key, None) for key in ("config", "resume", "out"))
    return Options(
        model, unflatten_config(sections), None, preset, [Path(config)] if config else [], resume, out
    )


def find_pending_work(study: Study, job: Job) -> PendingWork | None:
    """Return the steps that remain for `job`, or None if it is complete.

    Raises:
        VoxlensError: If the job's directory holds a run with other settings or data.
    """
    run = RunDirectory(job.directory)
    if not run.config.exists():
        return PendingWork(run.path, job.settings | {"out": run.path}, study.then)
    checkpoint = read_checkpoint(run.last_checkpoint, "latest") if run.last_checkpoint.exists() else None
    _check_existing_run(job, checkpoint.metadata.summary if checkpoint else None)
    if not (checkpoint and checkpoint.finished):
        runtime = {key: value for key, value in job.settings.items() if _RUNTIME_KEYS & set(key.split("."))}
        return PendingWork(run.path, {"resume": run.path, **runtime}, study.then)
    is_complete = {
        "test": any(key.startswith("test/") for key in read_metrics(run.path)),
        "probe": run.probe_settings.exists(),
    }
    commands = [command for command in study.then if not is_complete[command]]
    return PendingWork(run.path, None, commands) if commands else None


def _check_existing_run(job: Job, stored_summary: Summary | None) -> None:
    """Check that the existing run matches `job`, since its results are reported under the job's name."""
    with prepare_run(to_fit_options(job.settings)) as cli:
        resolve_config(cli, "cpu")
        expected = dict(flatten_config(cli.get_checkpoint_metadata().config))
    stored = dict(flatten_config(read_config(RunDirectory(job.directory).config)))
    for key, value in expected.items():
        ignored = _RUNTIME_KEYS | {"init_from"} | (set() if key in job.settings else _VARIABLE_DEFAULT_KEYS)
        if ignored.isdisjoint(key.split(".")) and stored.get(key, value) != value:
            raise VoxlensError(
                f"{job.directory} was trained with {key}={stored[key]}, but this study sets {value}. "
                f"{OUT_REMEDY}."
            )
    if stored_summary and cli.summary and not stored_summary.has_same_data(cli.summary):
        raise VoxlensError(
            f"{job.directory} was trained on other recordings than this study's. {OUT_REMEDY}."
        )

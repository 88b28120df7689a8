"""Choice of the output directory of an offline analysis, with the checks to run before it starts."""

import re
from collections.abc import Sequence
from pathlib import Path

from voxlens.core.errors import VoxlensError
from voxlens.core.metrics import MetricsFile
from voxlens.core.result_files import OUT_REMEDY, ResultFiles
from voxlens.core.run_directory import RunDirectory
from voxlens.report.table_files import check_table_files
from voxlens.sources import Model
from voxlens.training.runs import make_run_path


def format_file_name(model: Model) -> str:
    """Return the model's name with only characters that are safe in a file name."""
    return re.sub(r"[^\w.-]+", "-", model.name)


def choose_result_directory(command: str, models: Sequence[Model], out: str | Path | None) -> Path:
    """Return `out`, or else the directory of a single run, or else a new directory under runs/.

    Raises:
        VoxlensError: If the directory belongs to another run, or its report would replace a user's file.
    """
    default = models[0].folder if len(models) == 1 else None
    if out is None:
        out = default or make_run_path(f"{command}-{format_file_name(models[0])}")
    directory = RunDirectory(Path(out).expanduser())
    if any(model.folder and model.folder.resolve() == directory.path.resolve() for model in models):
        MetricsFile(directory.path).check()
    elif directory.metrics.exists() or directory.checkpoints.exists():
        raise VoxlensError(f"{directory.path} holds another training run. {OUT_REMEDY}.")
    ResultFiles(directory.report).check()
    return directory.path


def choose_analysis_directory(name: str, models: Sequence[Model], out: str | Path | None) -> Path:
    """Return the output directory of the analysis `name`, after checking that its files can be written."""
    directory = choose_result_directory(name, models, out)
    check_table_files(directory, name)
    return directory

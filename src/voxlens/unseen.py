"""`test --unseen`: records the scores of `voxlens.zoo.conversion.unseen` in a run."""

import os
from pathlib import Path

from voxlens.converting import prepare_converter
from voxlens.core.measures import save_measures
from voxlens.training.runs import OpenedRun
from voxlens.training.scoring import record_scores
from voxlens.zoo.conversion.descriptions import describe_unseen_scores
from voxlens.zoo.conversion.unseen import find_unseen_speakers, score_speakers


def score_unseen(run: OpenedRun, directory: str | os.PathLike[str]) -> dict[str, float]:
    """Score conversions among the speakers in `directory`, and add the scores to the run's metrics."""
    run.check_directory()
    with prepare_converter(run.module) as model:
        speakers = find_unseen_speakers(model, Path(directory).expanduser())
        scores = score_speakers(model, speakers, str(run.module.device))
    save_measures(run.directory, describe_unseen_scores(list(speakers)))
    record_scores(run, scores)
    return scores

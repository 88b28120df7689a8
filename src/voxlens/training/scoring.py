"""Scoring a trained model on a complete split."""

from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import voxlens.report
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.metrics import MetricsFile
from voxlens.core.run_directory import RunDirectory
from voxlens.datamodules.speech import SpeechData
from voxlens.training import hardware
from voxlens.training.config import to_builtin_types
from voxlens.training.metric_routing import describe_logged_keys
from voxlens.training.process import restore_process_state
from voxlens.training.runs import OpenedRun, get_needs
from voxlens.training.trainer import QUIET_TRAINER_OPTIONS
from voxlens.training.user_data import MODEL_LOADERS, as_datamodule, split_data
from voxlens.zoo.registry import import_class, is_file_spec


def score_run(run: OpenedRun, split: Literal["test", "val"], data: Any = None) -> dict[str, float]:
    """Score the run into its metrics.csv and its report. `data` is as `Run.test` takes it."""
    if split not in ("test", "val"):
        raise make_unknown_name_error("split", split, ["test", "val"])
    run.check_directory()
    scores = _score(run.module, _make_datamodule(run, data), split)
    record_scores(run, scores)
    return scores


def record_scores(run: OpenedRun, scores: dict[str, float]) -> None:
    """Append `scores` to the run's metrics.csv, and update its report if it has one."""
    MetricsFile(run.directory).append(run.step, scores)
    describe_logged_keys(run.directory, run.module, scores, "quality")
    if (page := RunDirectory(run.directory).report).exists():
        voxlens.report.write_report([run.directory], page)


def _make_datamodule(run: OpenedRun, data: Any) -> LightningDataModule | None:
    """Return the datamodule to score on, or None for the model's loaders."""
    stored_settings = run.stored.metadata.config["data"]
    overrides, user_data = split_data(data)
    overrides = to_builtin_types(overrides)
    settings = stored_settings | (overrides or {})
    corpus = settings.pop("corpus")
    if overrides and is_file_spec(overrides.get("corpus")):
        user_data = import_class(corpus, LightningDataModule)
    if isinstance(user_data, type):
        user_data = user_data(**settings)
    if isinstance(user_data, SpeechData):
        user_data.prepare(get_needs(run.module), run.stored.metadata.seed, run.stored.metadata.summary)
    if user_data is not None:
        return as_datamodule(user_data)
    if corpus == MODEL_LOADERS:
        return None
    changed_settings = {
        key: value for key, value in (overrides or {}).items() if value != stored_settings.get(key)
    }
    if fixed_keys := [key for key in changed_settings if key not in ("root", "labels")]:
        raise VoxlensError(f"A run is tested on its own splits, so --data.{fixed_keys[0]} can't change.")
    return run.load_data(**changed_settings)


def _score(
    module: LightningModule, data: LightningDataModule | None, split: Literal["test", "val"]
) -> dict[str, float]:
    """Score with the model's `evaluate(data, split)`, or else with its test or validation step."""
    accelerator = hardware.choose_accelerator(1)
    with restore_process_state(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        if isinstance(data, SpeechData) and hasattr(module, "evaluate"):
            scores = module.to(accelerator).evaluate(data, split)  # type: ignore[operator]
            # These differ from the validation metric of training, so they need other keys.
            return {key.replace("val/", "val_full/", 1): value for key, value in scores.items()}
        rank_zero_only.rank = 0  # type: ignore[attr-defined]  # A SLURM job's other tasks take no part.
        trainer = Trainer(
            accelerator=accelerator, devices=1, plugins=[LightningEnvironment()], **QUIET_TRAINER_OPTIONS
        )
        module.configure_callbacks = list  # type: ignore[method-assign]  # They could save checkpoints.
        try:
            loop = trainer.test if split == "test" else trainer.validate
            by_loader = loop(module, datamodule=data, verbose=False)
        except MisconfigurationException as error:
            raise VoxlensError(f"{type(module).__name__} can't be scored on `{split}`: {error}") from error
    return {key: value for scores in by_loader for key, value in scores.items()}

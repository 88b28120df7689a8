"""Building a run's Trainer from validated settings, and rejecting unsupported ones."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from voxlens.callbacks import SVCCA, Analyses, Probes
from voxlens.callbacks.activations.state import collect_weights
from voxlens.callbacks.live.callback import AnalysisCallback
from voxlens.callbacks.live.metrics_logger import MetricsLogger
from voxlens.core.errors import VoxlensError
from voxlens.core.run_directory import RunDirectory
from voxlens.datamodules.speech import SpeechData
from voxlens.training import cluster, hardware, lightning_private
from voxlens.training.checkpoints import AtomicIO, Checkpoints
from voxlens.training.cli import VoxlensCLI
from voxlens.training.compiling import CompileCallback
from voxlens.training.exact_resume import ExactResume
from voxlens.training.metric_routing import MetricRouter
from voxlens.training.report_writer import ReportWriter
from voxlens.training.terminal import TerminalProgress
from voxlens.training.unrelated import make_unrelated_factory
from voxlens.training.wandb_logger import SafeWandbLogger
from voxlens.zoo.base import SpeechModel
from voxlens.zoo.checkpoint import CheckpointMetadata
from voxlens.zoo.schedule import get_decay, scale_decay

log = logging.getLogger("voxlens")
DEFAULT_STEPS = 1000
CONTRACT_ARGUMENTS = ("layers", "data", "feed", "contents", "unit_axis", "hop")
# voxlens starts the processes itself, so these all mean plain data-parallel training.
DATA_PARALLEL = ("auto", "ddp", "ddp_spawn", "ddp_fork", "ddp_notebook")
QUIET_TRAINER_OPTIONS: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def get_deterministic_data(cli: VoxlensCLI) -> SpeechData | None:
    """Return the datamodule if its training batches are a function of the step, and otherwise None."""
    data: Any = cli.datamodule
    return data if getattr(type(data), "train_dataloader", None) is SpeechData.train_dataloader else None


def resolve_config(cli: VoxlensCLI, accelerator: str) -> None:
    """Replace defaults that depend on the data or the machine by values, so that config.yaml replays them."""
    options, data = cli.config.trainer, get_deterministic_data(cli)
    _refuse_options(cli)
    epoch_steps = _count_steps_per_epoch(data, options) if data else None
    in_epochs = options.max_epochs is not None and options.max_epochs >= 0
    if epoch_steps and in_epochs:
        limit = options.max_epochs * epoch_steps
        options.max_steps = min(options.max_steps, limit) if options.max_steps >= 0 else limit
    endless = options.max_epochs == -1 or cli.get_arguments("trainer")["max_time"] is not None
    if options.max_steps < 0 and not (in_epochs or endless):
        options.max_steps = DEFAULT_STEPS
        log.info(
            f"No length is set, so this trains for {DEFAULT_STEPS} steps. Set it with --trainer.max_steps."
        )
    if 0 in (options.max_steps, options.max_epochs):
        raise VoxlensError("--trainer.max_steps and --trainer.max_epochs can't be 0.")
    if options.max_steps > 0:
        _scale_default_decay(cli, options.max_steps)
    if options.val_check_interval is None:  # Once an epoch, as in Lightning, unless that draws no curve.
        is_short = epoch_steps and 0 < options.max_steps < 2 * epoch_steps
        options.val_check_interval = max(options.max_steps // 10, 1) if is_short else 1.0
        options.check_val_every_n_epoch = options.check_val_every_n_epoch or 1
    # Any other module may hold operations that bfloat16 breaks, so it keeps Lightning's default.
    fastest = hardware.choose_precision(accelerator) if isinstance(cli.model, SpeechModel) else "32-true"
    options.precision = options.precision or fastest


def _scale_default_decay(cli: VoxlensCLI, step_count: int) -> None:
    """Make a decay that ended with a preset's or an earlier run's last step end with this run's."""
    decay = get_decay(cli.model)
    if decay and cli.request.scales_decay and decay[1] != step_count:
        scaled = scale_decay(decay, step_count)
        cli.model.hparams["decay"] = cli.config.model.decay = scaled
        cli.settings["decay"] = list(scaled)


def _count_steps_per_epoch(data: SpeechData, options: Any) -> int:
    accumulated, limit = options.accumulate_grad_batches, options.limit_train_batches
    batches = total_batches = data.steps_per_epoch * accumulated
    if limit is not None:
        batches = min(limit, total_batches) if isinstance(limit, int) else int(total_batches * limit)
    if batches < 1 or batches % accumulated:
        raise VoxlensError(
            f"--trainer.limit_train_batches leaves {batches} of an epoch's {total_batches} batches. It must "
            f"leave a positive multiple of --trainer.accumulate_grad_batches, which is {accumulated}."
        )
    return batches // accumulated


def _refuse_options(cli: VoxlensCLI) -> None:
    arguments = cli.get_arguments("trainer")
    requeues = (
        isinstance(plugin, SLURMEnvironment) and plugin.auto_requeue
        for plugin in _as_list(arguments["plugins"])
    )
    refusals = {
        "fast_dev_run": (
            arguments["fast_dev_run"],
            "it turns off the run directory. Use --trainer.max_steps",
        ),
        "default_root_dir": (arguments["default_root_dir"], "the run's files go to --out. Use that"),
        "overfit_batches": (
            arguments["overfit_batches"] and get_deterministic_data(cli),
            "a corpus's batches differ at every step. Use fewer recordings, or your own loaders",
        ),
        "accumulate_grad_batches": (
            arguments["accumulate_grad_batches"] > 1 and not cli.model.automatic_optimization,
            f"{cli.request.model_name} steps its own optimisers, so it can't accumulate batches",
        ),
        "val_check_interval": (
            not isinstance(arguments["val_check_interval"], int | float | None),
            "it takes steps, or a fraction of an epoch such as 1.0",
        ),
        "plugins": (any(requeues), "Lightning's auto_requeue doesn't apply. Requeue on exit status 143"),
    }
    for name, (refused, reason) in refusals.items():
        if refused:
            raise VoxlensError(f"--trainer.{name}: {reason}.")


@contextmanager
def _convert_lightning_errors() -> Iterator[None]:
    """Convert the errors that Lightning raises for inconsistent settings to VoxlensError."""
    try:
        yield
    except VoxlensError:
        raise
    except (ValueError, RuntimeError, MisconfigurationException, ModuleNotFoundError) as error:
        raise VoxlensError(f"--trainer: {error}") from error


def make_layout_trainer(cli: VoxlensCLI) -> Trainer:
    """Return a Trainer that only resolves the accelerator, the ranks and their launcher."""
    arguments = cli.get_arguments("trainer")
    options = {name: arguments[name] for name in ("accelerator", "devices", "num_nodes", "plugins")}
    if options["accelerator"] == "auto":
        options["accelerator"] = hardware.choose_accelerator(options["devices"])
    with _convert_lightning_errors(), warnings.catch_warnings(action="ignore"):  # The real Trainer warns.
        plugins = _as_list(arguments["plugins"])
        if cluster.is_slurm_job(plugins, arguments["strategy"]):
            local_plugins = [*plugins, LightningEnvironment()]
            local_options: dict[str, Any] = options | {"plugins": local_plugins}
            layout = Trainer(**local_options, **QUIET_TRAINER_OPTIONS)
            if not cluster.is_launched_by_srun(layout.num_devices, layout.num_nodes):
                options["plugins"], cli.cluster_plugins = local_plugins, local_plugins[-1:]
        layout = Trainer(**options, **QUIET_TRAINER_OPTIONS)
        if environment := getattr(layout.strategy, "cluster_environment", None):
            environment.validate_settings(num_devices=layout.num_devices, num_nodes=layout.num_nodes)
    cluster.check_world_size(layout)
    rank_zero_only.rank = layout.global_rank  # type: ignore[attr-defined]  # It defaults to SLURM_PROCID.
    return layout


class UserCallbackSetup(Callback):
    """Configures or rejects the user's callbacks, after `configure_callbacks` has run."""

    def __init__(self, run_directory: Path, metadata: CheckpointMetadata, exact: bool) -> None:
        self.run_directory, self.metadata, self.exact = run_directory, metadata, exact

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        collect_weights(pl_module)  # It refuses lazy layers, which have no initial weights to save.
        get_factory = cache(partial(make_unrelated_factory, pl_module, self.metadata))
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, AnalysisCallback) and callback.every != 0 and callback.unrelated is None:
                callback.unrelated = get_factory()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            name = type(callback).__name__
            if isinstance(callback, callbacks.BatchSizeFinder | callbacks.LearningRateFinder):
                raise VoxlensError(f"{name} trains and rewinds. Run it in a Trainer of its own, before fit.")
            if isinstance(callback, callbacks.GradientAccumulationScheduler) and self.exact:
                raise VoxlensError(
                    f"{name} can't apply, since --data.batch_size is every step's whole batch."
                )
            if isinstance(callback, AnalysisCallback) and callback.out is None:
                callback.out = self.run_directory
            if isinstance(callback, callbacks.ModelCheckpoint):
                self._assign_directory(callback)

    def _assign_directory(self, callback: callbacks.ModelCheckpoint) -> None:
        shared = RunDirectory(self.run_directory).checkpoints.resolve()
        callback.dirpath = callback.dirpath or str(shared)
        if Path(callback.dirpath).resolve() == shared:  # The run's own files keep their names.
            callback.CHECKPOINT_NAME_LAST = "own-last"
            if callback.filename in ("best", "last") or (callback.filename or "").startswith("step-"):
                callback.filename = f"own-{callback.filename}"


def make_trainer(cli: VoxlensCLI, layout: Trainer, run_directory: Path) -> Trainer:
    """Return the Trainer of a run, with voxlens's callbacks and loggers around the user's."""
    config, options, data = cli.config, cli.get_arguments("trainer"), get_deterministic_data(cli)
    resolved = ("max_steps", "precision", "val_check_interval", "check_val_every_n_epoch")
    options |= {name: config.trainer[name] for name in resolved}
    if isinstance(options["val_check_interval"], int):  # Steps, counted across epochs.
        options["val_check_interval"] *= options["accumulate_grad_batches"]
        if options["check_val_every_n_epoch"] == 1:
            options["check_val_every_n_epoch"] = None
    if options["accelerator"] == "auto":  # By name, since Lightning takes any other for CUDA in autocast.
        options["accelerator"] = layout.strategy.root_device.type
    if layout.world_size == 1 and str(options["strategy"]).startswith("ddp"):
        options["strategy"] = "auto"
    elif layout.world_size > 1 and options["strategy"] in DATA_PARALLEL:
        # Each of a GAN's backward passes leaves the other network's weights unused.
        has_unused_parameters = getattr(cli.model, "unused_parameters", not cli.model.automatic_optimization)
        options["strategy"] = cluster.DataParallelStrategy(has_unused_parameters)

    checkpoints = Checkpoints(**cli.get_arguments("checkpoints"))
    checkpoints.run_directory, checkpoints.metadata = run_directory, cli.get_checkpoint_metadata()
    user_callbacks, user_loggers = _as_list(options["callbacks"]), _as_list(options["logger"])
    has_user_bar = any(isinstance(callback, callbacks.ProgressBar) for callback in user_callbacks)
    shows_progress = options["enable_progress_bar"] is not False and not has_user_bar
    wandb_logger = SafeWandbLogger(**cli.get_arguments("wandb"))
    wandb_logger.run_directory, wandb_logger.config = run_directory, checkpoints.metadata.config
    if options["logger"] is False or any(isinstance(logger, WandbLogger) for logger in user_loggers):
        wandb_logger.mode = "disabled"
    options |= {
        "callbacks": [
            ExactResume(cli.seed if data else None, checkpoints.on_batch_boundary),
            UserCallbackSetup(run_directory, checkpoints.metadata, exact=bool(data)),
            MetricRouter(run_directory),
            *([CompileCallback()] if config.compile else []),
            SVCCA(**cli.get_arguments("svcca"), out=run_directory),
            Probes(**cli.get_arguments("probes"), out=run_directory),
            *_make_analyses_callbacks(cli, run_directory),
            *user_callbacks,
            checkpoints,
            ReportWriter(run_directory),
            *([TerminalProgress(cli.request, options["precision"])] if shows_progress else []),
        ],
        # The first is the model's `self.logger`.
        "logger": [*user_loggers, wandb_logger, MetricsLogger(run_directory)],
        "plugins": [AtomicIO(), *_as_list(options["plugins"]), *cli.cluster_plugins],
        "max_epochs": -1 if options["max_epochs"] is None else options["max_epochs"],
        "default_root_dir": run_directory,
        "enable_checkpointing": any(
            isinstance(callback, callbacks.Checkpoint) for callback in user_callbacks
        ),
        "enable_progress_bar": has_user_bar,
        "enable_model_summary": bool(options["enable_model_summary"]),
    }
    with _convert_lightning_errors():
        trainer = Trainer(**options)
    lightning_private.disable_signal_handling(trainer)
    if data:
        data.check_batch_divisible(trainer.world_size, trainer.accumulate_grad_batches)
        warnings.filterwarnings("ignore", ".*sync_dist=True")  # Every rank validates on the whole split.
    if isinstance(cli.model, SpeechModel):  # Its scores are in float32, whatever it trains in.
        trainer.precision_plugin.val_step_context = nullcontext  # type: ignore[method-assign, assignment]
    return trainer


def _make_analyses_callbacks(cli: VoxlensCLI, run_directory: Path) -> list[Analyses]:
    """Return the callback for `analyses`, if any. It shares the probes' interval and analysis contract."""
    analyses = cli.request.objects.get("analyses", cli.config.analyses)
    if not analyses:
        return []
    probe_arguments = cli.get_arguments("probes")
    contract = {name: probe_arguments[name] for name in CONTRACT_ARGUMENTS if name in probe_arguments}
    # Turning the probes off must not also turn off analyses that were asked for.
    return [Analyses(analyses, every=probe_arguments["every"] or None, out=run_directory, **contract)]


def _as_list(option: Any) -> list[Any]:
    if isinstance(option, list | tuple):
        return list(option)
    return [] if option in (None, True, False) else [option]

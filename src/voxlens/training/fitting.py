"""Training one run, from its options to its finished directory."""

import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.seed import isolate_rng

from voxlens.core.errors import VoxlensError
from voxlens.core.files import write_atomically
from voxlens.core.run_directory import RunDirectory
from voxlens.report.run_metadata import write_run_metadata
from voxlens.training import cluster, runs, signals
from voxlens.training.checkpoints import DivergenceError
from voxlens.training.cli import VoxlensCLI
from voxlens.training.config import format_config
from voxlens.training.loader_workers import mask_loader_workers
from voxlens.training.process import (
    NoticeCollector,
    collect_notices,
    override_environment,
    restore_process_state,
)
from voxlens.training.report_writer import ReportWriter
from voxlens.training.request import Options, resolve_request
from voxlens.training.trainer import get_deterministic_data, make_layout_trainer, make_trainer, resolve_config
from voxlens.training.worker import start_workers
from voxlens.zoo.checkpoint import ModelLike, read_checkpoint
from voxlens.zoo.registry import is_file_spec
from voxlens.zoo.schedule import get_decay

log = logging.getLogger("voxlens")


class TrainingResult(NamedTuple):
    """What `train` returns."""

    run_directory: Path
    model: ModelLike
    """What the run's checkpoints can be loaded into."""
    is_global_zero: bool


def train(options: Options) -> TrainingResult:
    """Train the run that `options` describe."""
    with ExitStack() as cleanup:
        cleanup.enter_context(restore_process_state())
        notices = cleanup.enter_context(collect_notices(first_rank=True))
        request = resolve_request(options)
        cli = VoxlensCLI(request)
        layout = make_layout_trainer(cli)
        if not layout.is_global_zero:
            log.setLevel(logging.ERROR)  # Its notices would repeat rank 0's.
        elif request.out and not request.in_place:
            runs.check_directory_empty(request.out)
        is_in_file = is_file_spec(request.model_name)
        model_spec: ModelLike = request.model_name if is_in_file else request.model_class
        if cluster.starts_child_ranks(layout):
            if not options.is_dedicated_process:
                run_directory = _train_in_worker(replace(options, is_dedicated_process=True))
                if cli.model_holds_objects:
                    model_spec = read_checkpoint(run_directory, "latest").load_into(cli.make_model())
                return TrainingResult(run_directory, model_spec, layout.is_global_zero)
            cleanup.enter_context(override_environment({signals.PARENT_PID_VARIABLE: str(os.getpid())}))
        for notice in request.notices:
            log.info(notice)
        # A script that made its own model and loaders has its own seed too, as with a plain Trainer.
        is_seeded_by_caller = (
            request.user_data and "model" in request.objects and not options.is_dedicated_process
        )
        if not is_seeded_by_caller or request.get_setting("seed_everything") is not None:
            cleanup.enter_context(isolate_rng(include_cuda=torch.cuda.is_initialized()))
            seed_everything(cli.seed, verbose=False)
        cli.build()
        resolve_config(cli, layout.strategy.root_device.type)
        _check_resume(cli)
        run_directory = (request.out or runs.make_run_path(request.model_name)).absolute()
        trainer = make_trainer(cli, layout, run_directory)
        cleanup.enter_context(signals.defer_signals())
        if trainer.is_global_zero:
            cleanup.callback(runs.lock_directory(run_directory).release)
            _initialize_run_directory(cli, run_directory, notices)
        cleanup.enter_context(mask_loader_workers())
        model = cli.model if cli.model_holds_objects else model_spec
        return TrainingResult(_fit(cli, trainer, run_directory), model, trainer.is_global_zero)


@contextmanager
def prepare_run(options: Options) -> Iterator[VoxlensCLI]:
    """Yield the CLI with its model and data built as for a run, and the feature cache filled."""
    with restore_process_state(), isolate_rng(include_cuda=False):
        cli = VoxlensCLI(resolve_request(options), "prepare")
        seed_everything(cli.seed, verbose=False)
        cli.build()
        yield cli


def _train_in_worker(options: Options) -> Path:
    """Train in a new process, forward signals to it, and return the run directory.

    Lightning starts the other ranks by repeating the command line, which must not be the caller's script.
    """
    with (
        start_workers(lambda index: str(train(options).run_directory), 1) as (worker,),
        signals.handle_signals(worker.send_signal),
    ):
        return Path(worker.get_result())


def _check_resume(cli: VoxlensCLI) -> None:
    if (resumed := cli.request.resumed) is None:
        return
    options, epoch = cli.config.trainer, resumed.contents.get("position", {}).get("epoch", 0)
    limits = ("epoch", epoch, options.max_epochs or -1), ("step", resumed.step, options.max_steps)
    for unit, reached, limit in limits:
        if 0 <= limit <= reached:
            raise VoxlensError(
                f"{resumed.path} has already reached {unit} {reached}. "
                f"To continue, increase --trainer.max_{unit}s."
            )
    decay = get_decay(cli.model)
    if decay and resumed.metadata.config["trainer"]["max_steps"] == decay[1] < options.max_steps:
        log.warning(
            f"model.decay ends at step {decay[1]}, so later steps use the final learning rate. "
            "For a new schedule, use --init_from."
        )
    if not get_deterministic_data(cli):
        log.warning(
            f"Resumed at step {resumed.step} on your own data. As in Lightning, random draws and the "
            "order of the batches may differ from an uninterrupted run's."
        )


def _initialize_run_directory(cli: VoxlensCLI, run_directory: Path, notices: NoticeCollector) -> None:
    request, metadata = cli.request, cli.get_checkpoint_metadata()
    if not request.in_place:
        runs.check_directory_empty(run_directory)  # Checked again under the lock.
    runs.rewind_run(run_directory, request.resumed)
    with write_atomically(RunDirectory(run_directory).config) as temporary_path:
        temporary_path.write_text(format_config(metadata.config, metadata.objects), encoding="utf-8")
    notices.save_to(run_directory)
    data, departures = getattr(cli.datamodule, "describe", None), getattr(cli.model, "departures", None)
    write_run_metadata(
        run_directory,
        model=cli.format_title(),
        data=data() if cli.summary and data else ["The user's own data."],
        objects=bool(cli.request.objects),
        departures=departures() if callable(departures) else [],
    )


def _fit(cli: VoxlensCLI, trainer: Trainer, run_directory: Path) -> Path:
    request, resumed, stop_signal = cli.request, cli.request.resumed, 0
    try:
        trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=resumed.path if resumed else None)
    except signals.StopSignalError as stop:
        stop_signal = stop.signal_number
    except Exception as error:
        if isinstance(error, DivergenceError) and signals.is_child_rank():
            sys.exit(0)  # Rank 0 reports it. Lightning would kill rank 0 if this rank failed.
        cluster.abandon_process_group(trainer)
        if trainer.is_global_zero and not (request.in_place or trainer.global_step):
            runs.discard_run(run_directory)
        elif trainer.is_global_zero and isinstance(error, VoxlensError):
            ReportWriter(run_directory).write_report()
        if isinstance(error, MisconfigurationException):
            raise VoxlensError(str(error)) from error
        raise
    # Without --out, each rank generated a different name.
    run_directory = Path(trainer.strategy.broadcast(str(run_directory)))
    if request.options.is_dedicated_process:
        cluster.destroy_process_group(trainer)
    if signals.is_child_rank() and request.options.is_dedicated_process:
        sys.exit(0)
    if trainer.is_global_zero:
        ReportWriter(run_directory).write_report()
    if stop_signal:
        log.warning(
            f"Stopped and saved at step {trainer.global_step}. "
            f"Continue with: voxlens fit --resume {shlex.quote(str(run_directory))}"
        )
    elif stop_signal := signals.get_deferred_signal():
        log.warning(
            f"Stopped and saved at step {trainer.global_step}, the last. The run is in {run_directory}."
        )
    if stop_signal:
        signals.raise_stop(stop_signal, reported=True)
    return run_directory

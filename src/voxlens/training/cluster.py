"""Process groups for training: which launcher starts the ranks, their timeouts, and their shutdown."""

import atexit
import os
import signal
import sys
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy

from voxlens.core.errors import VoxlensError
from voxlens.training import signals

RENDEZVOUS_TIMEOUT = timedelta(days=1)
"""A node with a full feature cache waits here for a node that is filling its own."""
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


class DataParallelStrategy(DDPStrategy):
    """DDP with a long timeout for the rendezvous, and a short one for every later collective."""

    def __init__(self, find_unused_parameters: bool) -> None:
        super().__init__(find_unused_parameters=find_unused_parameters, timeout=RENDEZVOUS_TIMEOUT)

    def setup_distributed(self) -> None:
        # Local rank 0 and its children exit when one of them dies. Any other peer may never arrive, and
        # a Python signal handler can't run during the rendezvous.
        is_supervised = isinstance(self.cluster_environment, LightningEnvironment) and self.num_nodes == 1
        with nullcontext() if is_supervised else signals.handle_signals(None):
            if not is_supervised and signals.get_deferred_signal():
                signal.raise_signal(signals.get_deferred_signal())
            super().setup_distributed()
        torch.distributed.set_timeout(COLLECTIVE_TIMEOUT)


def is_slurm_job(plugins: list[Any], strategy: Any) -> bool:
    """Return whether Lightning would take the ranks from SLURM's environment variables."""
    environments = [*plugins, getattr(strategy, "cluster_environment", None)]
    has_environment = any(isinstance(environment, ClusterEnvironment) for environment in environments)
    return not has_environment and not TorchElasticEnvironment.detect() and SLURMEnvironment.detect()


def is_launched_by_srun(device_count: int, node_count: int) -> bool:
    """Return whether the tasks of this SLURM job are the ranks of one run.

    Otherwise this process is an independent run, which starts a process for each further device itself.
    """
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    is_task = "SLURM_PROCID" in os.environ and not is_batch_script
    has_peers = is_task and int(os.environ["SLURM_NTASKS"]) > 1
    if node_count > 1 and not has_peers and "NODE_RANK" not in os.environ:
        raise VoxlensError(
            f"trainer.num_nodes={node_count}, but SLURM started only this process. "
            f"Start it with srun --nodes={node_count} --ntasks-per-node={device_count}."
        )
    return has_peers and device_count * node_count > 1


def check_world_size(layout: Trainer) -> None:
    """Raise VoxlensError if the launcher started another number of processes than `layout` needs."""
    environment = getattr(layout.strategy, "cluster_environment", None)
    if TorchElasticEnvironment.detect():
        launcher, process_count = "torchrun", int(os.environ["WORLD_SIZE"])
    elif isinstance(environment, SLURMEnvironment):
        launcher, process_count = "srun", environment.world_size()
    else:
        return
    if process_count != layout.num_devices * layout.num_nodes:
        raise VoxlensError(
            f"{launcher} started {process_count} processes, but trainer.devices={layout.num_devices} and "
            f"trainer.num_nodes={layout.num_nodes}. Their product must be {process_count}."
        )


def starts_child_ranks(layout: Trainer) -> bool:
    """Return whether Lightning will start the other local ranks by repeating this process's command."""
    environment = getattr(layout.strategy, "cluster_environment", None)
    return environment is not None and not environment.creates_processes_externally


def destroy_process_group(trainer: Trainer) -> None:
    """Destroy the process group. Every rank must call this, because under NCCL it is a collective."""
    if trainer.world_size > 1 and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def abandon_process_group(trainer: Trainer) -> None:
    """After an error on this rank, let the process exit without waiting for the other ranks.

    Lightning destroys an NCCL group at exit, which would hang. This handler runs before that one.
    """

    def exit_immediately() -> None:
        if trainer.strategy.launcher is not None:  # It has processes only in the rank that started them.
            trainer.strategy.launcher.kill(signal.SIGKILL)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)

    if trainer.world_size > 1:
        atexit.register(exit_immediately)

"""Run a function on several devices of one machine, without a Trainer."""

import logging
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import FileStore, ProcessGroupGloo

from voxlens.core.errors import VoxlensError
from voxlens.core.threads import limit_torch_threads
from voxlens.training import hardware
from voxlens.training.process import override_environment
from voxlens.training.worker import Worker, start_workers

COLLECTIVE_TIMEOUT = timedelta(hours=2)
"""It must cover any work that rank 0 does alone. A rank that exits is detected at once."""
POLL_SECONDS = 0.05
EXIT_TIMEOUT_SECONDS = 30
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


class CollectiveError(RuntimeError):
    """A collective failed, because another rank exited or timed out."""


@dataclass
class LocalStrategy:
    """The subset of Lightning's `Strategy` that the analyses use.

    Collectives use a private gloo group, also between GPUs: unlike NCCL, it raises when a peer exits.
    """

    root_device: torch.device
    global_rank: int = 0
    world_size: int = 1
    group: Any = None

    def reduce(self, tensor: Tensor, reduce_op: Literal["sum", "mean"] = "sum") -> Tensor:
        """Return the sum or mean of `tensor` over all ranks, on its device."""
        if self.world_size == 1:
            return tensor
        total = tensor.detach().to("cpu", copy=True).contiguous()
        self._run_collective("allreduce", [total])
        return (total / self.world_size if reduce_op == "mean" else total).to(tensor.device)

    def broadcast[T](self, obj: T, src: int = 0) -> T:
        """Return the `obj` of rank `src`, which must be picklable."""
        if self.world_size == 1:
            return obj
        is_source = self.global_rank == src
        payload = bytearray(pickle.dumps(obj) if is_source else b"")
        byte_count = torch.tensor([len(payload)])
        self._run_collective("broadcast", byte_count, src)
        payload = payload if is_source else bytearray(int(byte_count))
        self._run_collective("broadcast", torch.frombuffer(payload, dtype=torch.uint8), src)
        return obj if is_source else pickle.loads(payload)

    def _run_collective(self, name: str, *arguments: Any) -> None:
        try:
            getattr(self.group, name)(*arguments).wait()
        except RuntimeError as error:
            raise CollectiveError(f"{name} failed on rank {self.global_rank}: {error}") from error


def run_on_devices[Result](function: Callable[..., Result], devices: int, *args: Any) -> Result:
    """Call `function(strategy, *args)` in `devices` processes, and return rank 0's result.

    The calling process is rank 0. The other ranks get cloudpickled copies of `function` and `args`, and
    log only errors. Each rank has one GPU, or else an equal fraction of torch's CPU threads.

    Raises:
        VoxlensError: If `devices` is invalid, or if any rank raises one or dies.
    """
    if type(devices) is not int or devices < 1:
        raise VoxlensError(f"devices={devices!r} is invalid. Pass a positive integer.")
    accelerator = hardware.choose_accelerator(devices)
    if devices == 1:
        return function(LocalStrategy(torch.device(accelerator)), *args)
    thread_count = max(torch.get_num_threads() // devices, 1)
    with TemporaryDirectory(prefix="voxlens-") as directory:
        join_group = partial(_join_group, Path(directory), accelerator, devices, thread_count)
        job = partial(_run_worker_rank, Path(directory), join_group, function, args)
        with start_workers(job, devices - 1) as workers:
            for index in range(len(workers)):  # The rendezvous itself can't detect a dead worker.
                while not Path(directory, f"ready-{index}").exists():
                    _raise_worker_failure(workers)
                    time.sleep(POLL_SECONDS)
            with join_group(0) as strategy:
                try:
                    result = function(strategy, *args)
                except CollectiveError:
                    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
                    while time.monotonic() < deadline and all(worker.poll() is None for worker in workers):
                        time.sleep(POLL_SECONDS)
                    _raise_worker_failure(workers)
                    raise
            for worker in workers:
                worker.get_result()
    return result


def _raise_worker_failure(workers: list[Worker]) -> None:
    exited_workers = [worker for worker in workers if worker.poll()]
    for worker in workers:
        worker.raise_reported_error()
    for worker in exited_workers:
        worker.get_result()


@contextmanager
def _join_group(
    directory: Path, accelerator: str, world_size: int, thread_count: int, rank: int
) -> Iterator[LocalStrategy]:
    store = FileStore(str(directory / "store"), world_size)
    has_gpu = accelerator == "cuda"
    device = torch.device(f"cuda:{rank}" if has_gpu else accelerator)
    strategy = LocalStrategy(device, rank, world_size)
    with override_environment({"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}):
        strategy.group = ProcessGroupGloo(store, rank, world_size, COLLECTIVE_TIMEOUT)
    try:
        with limit_torch_threads(thread_count), torch.cuda.device(rank) if has_gpu else nullcontext():
            yield strategy
    finally:
        strategy.group = None  # Dropping the only reference closes its sockets.


def _run_worker_rank(
    directory: Path, join_group: Callable[[int], Any], function: Callable[..., Any], args: Any, index: int
) -> None:
    logging.getLogger("voxlens").setLevel(logging.ERROR)
    (directory / f"ready-{index}").touch()
    with join_group(index + 1) as strategy:
        try:
            function(strategy, *args)
        except CollectiveError:
            time.sleep(EXIT_TIMEOUT_SECONDS)  # Rank 0 reports the rank that failed first, and kills this one.
            raise

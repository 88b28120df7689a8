"""Argument parsing, training and timing helpers that several benchmarks use."""

import argparse
import logging
import resource
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

from voxlens.training.hardware import choose_precision

FLOAT32 = "32-true"

warnings.filterwarnings("ignore", ".*LeafSpec")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Create a parser whose help keeps the line breaks of `description`."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def create_trainer(device: str, **options: Any) -> Trainer:
    """Create a one-device Trainer without validation, checkpoints or terminal output."""
    disabled = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = dict.fromkeys(disabled, False) | options
    return Trainer(accelerator=device, devices=1, limit_val_batches=0, **options)


def list_precisions(device: str) -> list[str]:
    """Return float32, followed by bfloat16 if `device` supports it natively."""
    return list(dict.fromkeys([FLOAT32, choose_precision(device)]))


def use_precision(device: str, precision: str) -> torch.autocast:
    """Return an autocast context without the weight cache, so that optimizer steps can run inside it."""
    return torch.autocast(device, torch.bfloat16, enabled=precision != FLOAT32, cache_enabled=False)


def step_optimizer(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    """Backpropagate `loss` and update the parameters."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def get_synchronized_time() -> float:
    """Wait for queued CUDA kernels, and return `time.perf_counter()`."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def get_peak_megabytes() -> float:
    """Return this process's peak resident memory."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def compare_timings(
    title: str, functions: Mapping[str, Callable[[], object]], rounds: int = 5, warmup_rounds: int = 1
) -> dict[str, float]:
    """Time `functions` in interleaved rounds, and print each one's speedup over the first.

    Returns:
        The median seconds of each function, by name.
    """
    durations: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(warmup_rounds + rounds):
        for name, function in functions.items():
            start = get_synchronized_time()
            function()
            durations[name].append(get_synchronized_time() - start)
    medians = {name: statistics.median(seconds[warmup_rounds:]) for name, seconds in durations.items()}
    reference = next(iter(medians.values()))
    print(f"{title} (median of {rounds}, {torch.get_num_threads()} threads, torch {torch.__version__})")
    for name, median in medians.items():
        print(f"  {name:<36}{median:10.4f} s{reference / median:9.2f}x", flush=True)
    return medians


def print_throughputs(title: str, samples_per_second: Mapping[str, float]) -> None:
    """Print each throughput, and its ratio to the first."""
    reference = next(iter(samples_per_second.values()))
    print(title)
    for name, throughput in samples_per_second.items():
        print(f"  {name:<36}{throughput:12,.0f} samples/s{throughput / reference:8.2f}x")

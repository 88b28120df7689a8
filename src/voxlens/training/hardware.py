"""The default accelerator and precision of this machine."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import torch

from voxlens.core.errors import VoxlensError
from voxlens.core.torch_private import has_native_bfloat16

log = logging.getLogger("voxlens")


def _has_visible_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and (torch.cuda.device_count() > 0 or any(Path("/dev").glob("nvidia[0-9]*")))


def _get_cuda_error() -> str | None:
    """Return why torch can't use the machine's GPU, or None if it can."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # The first is for a build without CUDA.
        return str(error).strip().rstrip(".")
    major, minor = torch.cuda.get_device_capability(0)
    architectures = [
        int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", name))
    ]
    oldest = min(architectures, default=0)
    if 10 * major + minor < oldest:
        return f"it is sm_{major}{minor}, and torch {torch.__version__} is built for sm_{oldest} and later"
    return None


def choose_accelerator(devices: Any) -> str:
    """Return "cuda" for a usable GPU, and otherwise "cpu". MPS lacks the analyses' float64."""
    if not _has_visible_gpu():
        return "cpu"
    if cause := _get_cuda_error():
        problem = f"torch can't use this machine's GPU: {cause}. Install a torch that suits it"
        if "SLURM_JOB_ID" in os.environ and "CUDA_VISIBLE_DEVICES" in os.environ:  # A job is unattended.
            raise VoxlensError(f"{problem}, or pass --trainer.accelerator cpu.")
        log.warning(f"{problem}. This runs on the CPU.")
        return "cpu"
    if str(devices).isdigit() and int(devices) > (gpu_count := torch.cuda.device_count()):
        slurm_hint = " Under SLURM, use --gpus-per-node, not --gpus-per-task."
        hint = slurm_hint if "SLURM_JOB_ID" in os.environ else ""
        raise VoxlensError(
            f"devices={devices}, but this process sees {gpu_count} GPU(s). Lower it, or use the CPU with "
            f"CUDA_VISIBLE_DEVICES='' or, in fit, --trainer.accelerator cpu.{hint}"
        )
    return "cuda"


def choose_precision(accelerator: str) -> str:
    """Return bfloat16 precision where the hardware supports it. Emulated, it is slower than float32."""
    if accelerator == "cpu":
        has_bfloat16 = has_native_bfloat16()
    else:
        has_bfloat16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16-mixed" if has_bfloat16 else "32-true"

"""Write the tiny run directories that test later versions against the current checkpoint format.

    python scripts/write_format_runs.py

Run it once, when a new format is first released. It writes tests/data/format-N/, and never replaces one.
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import voxlens
from voxlens.zoo.checkpoint import FORMAT

MODELS: dict[str, dict[str, Any]] = {
    "mlp": {"first_units": 4, "second_units": 4, "val_stride": 160, "warmup": 0},
    "stargan": {"width": 4, "channels": 8, "blocks": 1, "discriminator_width": 2, "crop": 64, "warmup": 0},
    "wavenet": {"layers_per_block": 2, "units": 4, "skip_units": 4, "crop": 256, "warmup": 0},
}
STORED_PATHS = ("config.yaml", "metrics.csv", "analysis", "checkpoints/last.ckpt")


def write_run(name: str, output_directory: Path, working_directory: Path) -> None:
    """Train for two steps. after.csv is the metrics.csv of a resume to step 4."""
    run = voxlens.fit(
        name,
        model=MODELS[name],
        data={"corpus": "demo", "speakers": ["john", "cori"], "batch_size": 4, "f0_tracker": "dio"},
        trainer={"max_steps": 2, "val_check_interval": 2, "log_every_n_steps": 1, "precision": 32},
        svcca={"every": 2},
        probes={"every": 0},
        checkpoints={"keep": 0},
        wandb={"mode": "disabled"},
        out=working_directory / name,
    )
    for path in STORED_PATHS:
        (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (run.folder / path).is_dir() else shutil.copy)(
            run.folder / path, output_directory / path
        )
    voxlens.fit(resume=run, trainer={"max_steps": 4})
    shutil.copy(run.folder / "metrics.csv", output_directory / "after.csv")


if __name__ == "__main__":
    format_directory = Path(__file__).resolve().parents[1] / "tests" / "data" / f"format-{FORMAT}"
    if format_directory.exists():
        sys.exit(f"{format_directory} exists, and a released format's runs never change.")
    with TemporaryDirectory() as working_directory:
        for name in MODELS:
            write_run(name, format_directory / name, Path(working_directory))

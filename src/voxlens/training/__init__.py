"""Running a training job: its settings, run directory, checkpoints and W&B."""

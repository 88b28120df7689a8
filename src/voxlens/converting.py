"""The API of voice conversion: device selection and output files around `voxlens.zoo.conversion`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from voxlens.core.errors import VoxlensError
from voxlens.output_paths import plan_outputs
from voxlens.outputs import check_outputs, write_output
from voxlens.training.hardware import choose_accelerator
from voxlens.zoo.contract import Converts
from voxlens.zoo.conversion.converter import Converter, as_converter
from voxlens.zoo.conversion.voices import Target, is_training_speaker, iter_recordings
from voxlens.zoo.waveforms import resample_waveform


class ConversionResult(NamedTuple):
    """The files that `convert_files` wrote, and an error message for each unreadable input."""

    outputs: list[Path]
    errors: list[str]
    voice_file: Path | None


@contextmanager
def prepare_converter(module: nn.Module) -> Iterator[Converts]:
    """Yield `module` in eval mode, on a GPU if there is one. Restore its device and modes afterwards."""
    model, device = as_converter(module), next(module.parameters(), torch.empty(0)).device
    modes = {layer: layer.training for layer in module.modules()}
    module.eval().to(choose_accelerator(1) if device.type == "cpu" else device)
    try:
        yield model
    finally:
        module.to(device)
        for layer, training in modes.items():
            layer.training = training


def convert_array(
    module: nn.Module,
    waveform: np.ndarray,
    rate: int,
    target: Target,
    source: str | None = None,
    pitch: float = 0,
) -> tuple[np.ndarray, int]:
    """Convert a waveform to the voice `target`, keeping its duration and level.

    Args:
        module: A trained model, as `voxlens.zoo.load` returns it.
        waveform: (samples,), or with a channel axis, which is mixed down.
        rate: The sample rate of `waveform`.
        target: A training speaker, a new speaker's recordings, or a saved voice.
        source: The training speaker whose statistics to use. By default they come from `waveform`.
        pitch: Semitones to add to the target's pitch.

    Returns:
        The converted waveform and its sample rate, which is the model's.
    """
    with prepare_converter(module) as model:
        model_rate = model.summary.features.sample_rate
        samples = resample_waveform(waveform, rate, model_rate)
        return Converter(model, target, source, pitch).convert_waveform(samples), model_rate


def convert_files(
    module: nn.Module,
    inputs: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    target: Target,
    source: str | None = None,
    pitch: float = 0,
    overwrite: bool = False,
    keep: str | os.PathLike[str] | None = None,
) -> ConversionResult:
    """Convert audio files, and directories of them, to WAV files under `out`.

    Args:
        module: A trained model, as `voxlens.zoo.load` returns it.
        inputs: Audio files and directories.
        out: The output directory.
        target: A training speaker, a new speaker's recordings, or a saved voice.
        source: The training speaker whose statistics to use. By default each speaker's come from the inputs.
        pitch: Semitones to add to the target's pitch.
        overwrite: Also replace files that aren't earlier outputs.
        keep: A name under which to save the new voice.
    """
    with prepare_converter(module) as model:
        is_known = is_training_speaker(model, target)
        if keep is not None and (is_known or is_training_speaker(model, keep)):
            raise VoxlensError("--keep is for a new voice, under a name that no training speaker has.")
        if keep is not None and isinstance(target, str):
            target = Path(target)  # A path means the recordings, even after they are saved under their name.
        target_files = (
            [] if is_known else [item for item in iter_recordings(target) if isinstance(item, Path)]
        )
        paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        jobs = plan_outputs([Path(path).expanduser() for path in paths], Path(out).expanduser(), target_files)
        check_outputs(jobs, "convert", overwrite)
        converter = Converter(model, target, source, pitch)
        voice_file = converter.new_voice.save(keep, overwrite) if keep and converter.new_voice else None
        rate = converter.features.sample_rate
        errors = converter.convert_files(
            jobs, lambda path, x: write_output(path, x, rate, "convert", overwrite)
        )
    return ConversionResult([path for path in jobs if path not in errors], [*errors.values()], voice_file)

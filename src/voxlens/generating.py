"""Sampling speech from a trained model into files."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.datamodules.annotations.formats import infer_sample_rate, read_segments
from voxlens.datamodules.annotations.segments import UNLABELED, fold_phones, make_phone_track
from voxlens.datamodules.audio.files import read_audio, read_audio_info
from voxlens.datamodules.summary import Features, Summary
from voxlens.outputs import check_outputs, write_output
from voxlens.zoo.contract import Generates
from voxlens.zoo.synthesis import MAX_SECONDS


def as_generator(module: nn.Module) -> Generates:
    """Return `module`, or raise VoxlensError if it has no `generate` method."""
    if not isinstance(module, Generates):
        raise VoxlensError(
            f"{type(module).__name__} can't generate. To change a voice, use `voxlens convert`."
        )
    return module


def generate_files(module: nn.Module, out: Path, overwrite: bool = False, **options: Any) -> list[Path]:
    """Write the output of `module.generate(**options)`. Several go to `<stem of out>-<name>.wav`.

    `prompt` and `phones` are given as files. Without `overwrite`, only earlier outputs are replaced.
    """
    generate, out = as_generator(module).generate, out.expanduser()
    summary: Summary = getattr(module, "summary", None) or Summary(Features(), [], [])
    if out.suffix.lower() != ".wav" or out.is_dir():
        raise VoxlensError(f"--out must name a .wav file, not {out}.")
    if (options.get("seed") or 0) < 0:
        raise VoxlensError("--seed can't be negative.")
    try:
        inspect.signature(generate).bind(**options)
    except TypeError as error:
        raise VoxlensError(f"{type(module).__name__} can't generate with these options: {error}.") from None
    if inspect.signature(generate).return_annotation is np.ndarray:  # One file, so refuse before the work.
        check_outputs([out], "generate", overwrite)
    rate, prompt = summary.features.sample_rate, options.get("prompt")
    if prompt:
        options["prompt"] = read_audio(prompt, rate)
    if options.get("phones"):
        options["phones"] = _read_phones(Path(options["phones"]), summary)

    result = generate(**options)
    waveforms = result if isinstance(result, Mapping) else {"": result}
    paths = [out.with_stem(f"{out.stem}-{label}") for label in waveforms] if len(waveforms) > 1 else [out]
    if prompt and any(path.exists() and path.samefile(prompt) for path in paths):
        raise VoxlensError(f"--out would overwrite the prompt, {prompt}. Choose another file.")
    check_outputs(paths, "generate", overwrite)
    for path, waveform in zip(paths, waveforms.values(), strict=True):
        write_output(path, np.asarray(waveform), rate, "generate", overwrite)
    return paths


def _read_phones(path: Path, summary: Summary) -> np.ndarray:
    # A .PHN file counts samples. Without its recording beside it, the rate is TIMIT's.
    recordings = [file for file in map(path.with_suffix, (".wav", ".WAV", ".flac")) if file.is_file()]
    has_rate = recordings and path.suffix.lower() == ".phn"
    label_rate = infer_sample_rate(path, read_audio_info(recordings[0])) if has_rate else 16000
    phones = read_segments(path, "phone", label_rate)
    if phones[-1].stop > MAX_SECONDS:
        raise VoxlensError(f"{path} runs to {phones[-1].stop:g} s, and the limit is {MAX_SECONDS}.")
    vocabulary = {UNLABELED, *summary.phones}
    # The model may have trained on folded phones.
    versions = (
        [phone._replace(label=name) for phone in phones for name in fold_phones([phone.label], fold)]
        for fold in (None, "stress", "timit39")
    )
    phones = next((v for v in versions if v and {phone.label for phone in v} <= vocabulary), phones)
    unseen = [phone.label for phone in phones if phone.label not in vocabulary]
    if unseen and len(summary.phones) > 1:
        raise VoxlensError(f"{path}: {make_unknown_name_error('phone', unseen[0], summary.phones[1:])}")
    rate = summary.features.sample_rate
    return make_phone_track(phones, summary.phones, round(phones[-1].stop * rate), 1 / rate)

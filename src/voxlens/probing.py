"""`voxlens.probe`: what each layer of a model encodes, and what the model uses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from voxlens import sources
from voxlens.callbacks.probes.analysis import list_targets
from voxlens.callbacks.probes.rows import POSITIONS
from voxlens.callbacks.probes.targets import TargetLike
from voxlens.core.errors import VoxlensError
from voxlens.offline import check_positive
from voxlens.probe_differences import add_model_differences
from voxlens.probe_job import ProbeJob
from voxlens.probe_results import ProbeResults, choose_probe_directory, save_probe_results
from voxlens.report.probe_files import ProbeRecord
from voxlens.sources.model import DataSettings, Layers, Model, normalize_data_settings
from voxlens.training.process import collect_notices


def probe(
    *source: Any,
    data: DataSettings = None,
    targets: TargetLike | Sequence[TargetLike] | None = None,
    erase: TargetLike | Sequence[TargetLike] = (),
    layers: Layers = None,
    utterances: int | None = None,
    group_by: str | None = None,
    test_data: DataSettings = None,
    all_checkpoints: bool = False,
    out: str | Path | None = None,
    model: Any = None,
    sample_rate: int | None = None,
    hop: float | None = None,
    positions: int = POSITIONS,
    spectrogram_layer: str | None = None,
    devices: int = 1,
) -> ProbeResults:
    """Score every layer at the trained and the initial weights, beside log-mel, and write the report.

    Args:
        *source: Anything that `voxlens.open` takes. Several sources read the same utterances, and are tested
            against each other. A list or directory of checkpoints is one source, with a curve over its steps.
        data: A corpus's name, a `SpeechData` or its arguments, such as `{"root": "voices"}`. A run has its
            own.
        targets: Names, FILE.py:function, functions or Targets. The default is all that apply.
        erase: Targets to remove from each layer in turn, to test whether the model uses them.
        layers: Names or patterns. The default is all.
        utterances: How many to read. The default is enough for the widest layer, and at least 128 if so many
            are held out. Training sentences are added if the held-out ones are too few.
        group_by: A column of the data's labels, such as sex. Its groups are scored and tested separately.
        test_data: A second corpus, given as `data` is, on which the fitted probes are also scored.
        all_checkpoints: Probe every checkpoint of each source, and not only the latest.
        out: The output directory. The default is a single run's, or a new one under runs/.
        model: FILE.py:Class for a run whose model isn't registered, or FILE.py:factory for a weights file.
        sample_rate: The rate that your own module reads. The default is its `sample_rate`, or 16000.
        hop: Seconds between frames, for .npy files from elsewhere or layers whose timing can't be inferred.
        positions: The most frames of a layer that its probes read.
        spectrogram_layer: The layer to reconstruct spectrograms from. The default is the best.
        devices: The number of GPUs, or CPU processes, that share the forward passes.

    Returns:
        The scores, predictions, weights and tests of difference.
    """
    check_positive(utterances=utterances, positions=positions)
    if not source:
        raise VoxlensError("probe needs a source as its first argument: a run, a checkpoint or a model.")
    targets, erase = list_targets(targets or ()), list_targets(erase or ())
    job = ProbeJob(targets, erase, layers, positions, spectrogram_layer, devices, group_by or "")
    with collect_notices(True) as notices:
        series = _open_series(source, all_checkpoints, model, sample_rate=sample_rate, hop=hop)
        models = [next(checkpoints) for checkpoints in series]
        directory = choose_probe_directory(models[0], out, *models[1:])
        owner = next((opened for opened in models if opened.folder), models[0])
        job.select_speech(owner, models, data, utterances)
        if test_data:
            job.select_test_speech(owner, models, _inherit_settings(data, test_data))
        shared_notices, records, tables = list(notices.messages), list[ProbeRecord](), []
        for first, checkpoints, name in zip(models, series, _name_models(models), strict=True):
            notices.messages[:] = shared_notices
            record, table = job.run(first, checkpoints, name, owns_speech=first is owner)
            record.settings.notices.extend(notices.messages)
            records.append(record)
            tables.append(table)
    add_model_differences(records, tables)
    return save_probe_results(replace(records[0], others=records[1:]), models[0], directory)


def _open_series(
    source: Sequence[Any], all_checkpoints: bool, model: Any, **options: Any
) -> list[Iterator[Model]]:
    """Return each source's checkpoints in the order of their steps, or the source alone."""
    is_series = [all_checkpoints or sources.holds_checkpoints(one) for one in source]
    singles = [one for one, is_many in zip(source, is_series, strict=True) if not is_many]
    opened = iter(sources.open_all(singles, model, **options))
    return [
        sources.iter_checkpoints(one, model, **options) if is_many else iter([next(opened)])
        for one, is_many in zip(source, is_series, strict=True)
    ]


def _name_models(models: Sequence[Model]) -> list[str]:
    """Return each model's name, numbered where several have the same."""
    names = [model.name for model in models]
    return [
        name if names.count(name) == 1 else f"{name} ({names[: index + 1].count(name)})"
        for index, name in enumerate(names)
    ]


def _inherit_settings(data: DataSettings, test_data: DataSettings) -> dict[str, Any]:
    """Return the settings of `test_data`. A `root` alone is read as that of `data` is, with its labels."""
    settings, test_settings = normalize_data_settings(data), normalize_data_settings(test_data)
    is_root_alone = "root" in settings and "corpus" not in test_settings
    inherited = ("phone_folding", "sample_rate", *(("corpus", "labels") if is_root_alone else ()))
    return {name: settings[name] for name in inherited if name in settings} | test_settings

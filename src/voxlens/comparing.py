"""`voxlens.compare`: two models layer by layer, or a run's checkpoints with its initial weights."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from voxlens import sources
from voxlens.callbacks.activations import Contract, Layer, Weights
from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.callbacks.activations.loaders import read_all
from voxlens.callbacks.probes.analysis import ProbeAnalysis
from voxlens.callbacks.runner import run_analyses
from voxlens.callbacks.similarity import MEASURES
from voxlens.callbacks.similarity.comparison import ComparisonAnalysis, Network
from voxlens.callbacks.similarity.sampling import estimate_required_speech
from voxlens.comparison_results import Comparison, check_comparison_directory, format_label, make_comparison
from voxlens.core.comparison import LayerComparison
from voxlens.core.contract import DataRequirement
from voxlens.core.errors import VoxlensError
from voxlens.core.run_directory import RunDirectory
from voxlens.datamodules.audio.files import get_duration_seconds
from voxlens.datamodules.batcher import Batcher
from voxlens.datamodules.speech import SpeechData
from voxlens.offline import check_positive, find_layers, open_context, select_speech
from voxlens.sources.features import ExtractedFeatures, FeatureModel
from voxlens.sources.model import DataSettings, Layers, Model
from voxlens.sources.run import RunModel
from voxlens.training.distributed import run_on_devices
from voxlens.zoo.checkpoint import read_checkpoint

log = logging.getLogger("voxlens")
MIN_SPEECH = DataRequirement(seconds=60, utterances=40)


def compare(
    first: Any,
    second: Any = None,
    *,
    data: DataSettings = None,
    layers: Layers = None,
    out: str | Path | None = None,
    model: Any = None,
    sample_rate: int | None = None,
    hop: float | None = None,
    utterances: int | None = None,
    seconds: float | None = None,
    measures: Sequence[Any] | None = None,
    crossed: bool = True,
    devices: int = 1,
) -> Comparison:
    """Compare every layer of one model with every layer of another, on the same speech.

    Layers with different frame rates are aligned by time. A single source is compared with its initial
    weights, and so is each checkpoint of a run directory.

    Args:
        first: A run directory, a checkpoint, a Hugging Face model, or whatever else `voxlens.open` takes.
        second: Another, which reads the same speech.
        data: A corpus's name, a `SpeechData` or its arguments, such as `{"root": "voices"}`. A run has its
            own.
        layers: Names or patterns, which both models must have. The default is all.
        out: A directory for compare.html and its figures. By default the command writes them in the first
            run's directory or under runs/, and the function writes nothing.
        model: FILE.py:factory for a weights file, or FILE.py:Class for a run whose model isn't registered.
        sample_rate: The rate that your own module reads. The default is its `sample_rate`, or 16000.
        hop: The seconds between frames, for .npy files from elsewhere, or where it can't be inferred.
        utterances: How many to read. The default is as many as the widest layer needs.
        seconds: The most to read of each utterance.
        measures: Measures in addition to SVCCA. The default is all that are registered.
        crossed: If False, only layers with the same name are paired.
        devices: The number of GPUs, or CPU processes, that share the work.

    Returns:
        The similarities as a table and as figures.
    """
    check_positive(utterances=utterances, seconds=seconds)
    if out is not None:
        check_comparison_directory(out)
    source_arguments = [first] if second is None else [first, second]
    models = sources.open_all(source_arguments, model, sample_rate=sample_rate, hop=hop)
    if second is None and isinstance(models[0], FeatureModel):
        raise VoxlensError(f"{models[0].name} has no initial weights to compare with. Give a second source.")
    if len(models) == 2:
        models = [models[0].match_input(models[1]), models[1].match_input(models[0])]
    live_settings = models[0].get_callback_settings("svcca")
    if measures is None and live_settings.get("measures") is not None:
        measures = [name for name in live_settings["measures"] if name in MEASURES]
    settings: dict[str, Any] = {"measures": measures, "crossed": crossed}
    settings |= {key: value for key, value in live_settings.items() if key in ("variance", "samples")}
    # A run knows its corpus and its splits, and so do extracted features.
    owner = min(models, key=lambda m: (not isinstance(m, RunModel), not isinstance(m, ExtractedFeatures)))
    speech = owner.prepare_data(data)
    for other in models:
        if other is not owner:
            other.restrict_data(speech)
    if isinstance(models[0], RunModel) and (second, utterances, seconds) == (None, None, None):
        # The excerpts that the run's callbacks read, so that the values are those of its curves.
        contracts = [
            models[0].make_contract(
                speech.build_excerpt_supply(getattr(models[0].module, "excerpt_seconds", 1.0)), layers
            )
        ]
    else:
        contracts = _load_contracts(models, speech, layers, utterances, seconds)
    record = run_on_devices(_compare_on_rank, devices, models, contracts, speech, settings)
    descriptions = [sentence for m in models for sentence in m.describe()]
    record = replace(record, speech=" ".join([record.speech, *descriptions]))
    for notice in record.notices:
        log.warning(notice)
    comparison = make_comparison(record, models[0], None if second is None else models[1])
    if out is not None:
        comparison.write(out)
    return comparison


def _load_contracts(
    models: Sequence[Model], data: SpeechData, layers: Layers, count: int | None, seconds: float | None
) -> list[Contract]:
    """Return each model's contract for the same utterances: `count`, or as many as the widest layer needs."""

    def select(count: int) -> Batcher:
        return data.select_analysis_utterances(count, DataRequirement(utterances=count))

    requirement = MIN_SPEECH
    for model in models if count is None else ():
        requirement |= estimate_required_speech(find_layers(model, data, layers, "svcca"))
    batches = (
        select(count)
        if count
        else select_speech(select, requirement.utterances, requirement.seconds, seconds)
    )
    utterances = [
        u if seconds is None else replace(u, stop=u.start + min(get_duration_seconds(u), seconds))
        for u in batches.utterances
    ]
    return [model.make_contract(read_all(model.make_batches(data, utterances)), layers) for model in models]


def _get_live_requirement(model: Model, layers: Sequence[Layer]) -> DataRequirement:
    """Return how much speech the run's callbacks asked for."""
    has_probes = model.get_callback_settings("probes").get("every") != 0
    return estimate_required_speech(layers) | (
        ProbeAnalysis().get_data_requirement(layers) if has_probes else DataRequirement()
    )


def _compare_on_rank(
    strategy: Any,
    models: Sequence[Model],
    contracts: Sequence[Contract],
    data: SpeechData,
    settings: dict[str, Any],
) -> LayerComparison:
    with ExitStack() as stack:
        contexts = [
            stack.enter_context(
                open_context(
                    model, contract, data, strategy, get_requirement=partial(_get_live_requirement, model)
                )
            )
            for model, contract in zip(models, contracts, strict=True)
        ]
        model, context = models[0], contexts[0]

        def compare_with(
            second: Network, control: ControlWeights | None, weights: Weights | None = None, **overrides: Any
        ) -> LayerComparison:
            analysis = ComparisonAnalysis(format_label(model), second, control, **settings | overrides)
            analysis.setup(context)
            run_analyses([analysis], weights)
            return analysis.record

        if len(models) == 2:
            return compare_with(
                Network(contexts[1].extractor, format_label(models[1])), models[1].control_weights
            )
        if not isinstance(model, RunModel):  # Its initial weights are unknown.
            return compare_with(
                Network(context.extractor, f"{model.name} with random weights", model.initial), None
            )
        initial = Network(context.extractor, f"{model.name}, step 0", model.initial)
        record, directory = compare_with(initial, model.control_weights), RunDirectory(model.run.directory)
        history = {model.run.step: record.group_by_layer()}
        is_last = model.run.checkpoint.name == directory.last_checkpoint.name
        for step, path in directory.list_periodic_checkpoints().items() if is_last else ():
            if step not in history:
                weights = read_checkpoint(path, "latest").contents["state_dict"]
                history[step] = compare_with(initial, None, weights, crossed=False).group_by_layer()
        return replace(record, history=dict(sorted(history.items())) if len(history) > 1 else {})

"""`voxlens.extract`: save a model's activations on a corpus, with aligned labels."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from voxlens import sources
from voxlens.callbacks.activations import Activation, ActivationExtractor, Contract, Layer
from voxlens.callbacks.activations.heldout import build_held_out_batches
from voxlens.callbacks.activations.state import collect_weights
from voxlens.core.contract import DataRequirement
from voxlens.core.errors import VoxlensError
from voxlens.core.files import TEMPORARY_PREFIX, move_to_archive, remove_path, write_atomically
from voxlens.core.progress import show_progress
from voxlens.core.result_files import OUT_REMEDY, ResultFiles
from voxlens.core.tensors import view_bytes
from voxlens.datamodules.annotations.segments import UNLABELED, read_utterance_segments
from voxlens.datamodules.batch import Batch
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.splits.fingerprints import compute_fingerprints, take_usable
from voxlens.datamodules.utterance import Utterance
from voxlens.offline import check_positive, select_utterances, use_device
from voxlens.sources.feature_files import (
    INDEX_FILE,
    LABELS_FILE,
    FeatureIndex,
    StoredLayer,
    check_file_names,
    get_feature_path,
    map_features,
)
from voxlens.sources.features import ExtractedFeatures, FeatureModel
from voxlens.sources.model import DataSettings, Layers, Model
from voxlens.training.distributed import run_on_devices

log = logging.getLogger("voxlens")

TRIAL_UTTERANCES = 16
"""The extractor finds the layers, and any unset normalization statistics, on this many utterances."""
MAX_RESUME_ERROR = 0.01
"""The relative difference between a stored file and its recomputation that rounding can explain."""


def extract(
    source: Any,
    *,
    out: str | Path,
    data: DataSettings = None,
    layers: Layers = None,
    utterances: int | None = None,
    model: Any = None,
    sample_rate: int | None = None,
    hop: float | None = None,
    devices: int = 1,
) -> ExtractedFeatures:
    """Save each layer's activations as OUT/<layer>/<utterance id>.npy, with their timing and labels.

    Each file is (time, units), in float32. Repeating the call writes only the files that are missing.

    Args:
        source: A run directory, a checkpoint, a Hugging Face model's name or directory, or anything else
            that `voxlens.open` takes.
        out: The output directory.
        data: A corpus's name, a `SpeechData` or its arguments, such as `{"root": "voices"}`. A run has its
            own.
        layers: Names or patterns. The default is all.
        utterances: How many to read, held-out ones first. The default is all.
        model: FILE.py:factory for a weights file, or FILE.py:Class for a run whose model isn't registered.
        sample_rate: The rate that your own module reads. The default is its `sample_rate`, or 16000.
        hop: The seconds between frames, for layers whose timing can't be inferred.
        devices: The number of GPUs, or CPU processes, that share the forward passes.

    Returns:
        The features, which `load_frames` loads, and which are a source for `probe`, `compare` and `analyze`.
    """
    check_positive(utterances=utterances)
    directory = Path(out).expanduser().absolute()
    ResultFiles(directory / INDEX_FILE).check([directory / LABELS_FILE])
    opened = sources.open(source, model, sample_rate=sample_rate, hop=hop)
    if isinstance(opened, FeatureModel):
        raise VoxlensError(f"{opened.path} already holds saved features. Give a model as the source.")
    speech, previous = opened.prepare_data(data), FeatureIndex.read(directory)
    corpus = {u.id: u for u in speech.get_all_utterances()}
    if utterances is None:
        selected = take_usable(list(corpus.values()))
    else:
        selected = [corpus[u.id] for u in select_utterances(speech, utterances, DataRequirement).utterances]
    if not selected:
        raise VoxlensError("The corpus has no usable recording to extract.")
    batches = opened.make_batches(speech, selected)
    contract = replace(opened.make_contract(batches, layers, "probes"), data=batches[:TRIAL_UTTERANCES])
    extractor = opened.make_extractor(contract)
    index = _make_index(opened, speech, selected, extractor.layers)
    check_file_names([*index.layers, *(previous.layers if previous else ())], index.utterances)
    is_resumed = previous is not None and _is_same_result(previous, index, corpus)
    if previous and is_resumed:
        recheck = [corpus[name] for name in previous.utterances][:1]
        is_resumed = _matches_files(directory, extractor, opened.make_batches(speech, recheck)[0])
    _check_destinations(directory, index, previous, is_resumed)
    if previous and is_resumed:
        index.layers, index.utterances = (
            previous.layers | index.layers,
            previous.utterances | index.utterances,
        )
    elif previous:
        files = INDEX_FILE, LABELS_FILE, ResultFiles(directory / INDEX_FILE).manifest.name
        archive = move_to_archive(directory, [*previous.layers, *files])
        log.warning(f"{directory} held different features, which are now in {archive}.")
    index.write(directory)  # It lists each file before that exists, so any interruption can be resumed.
    names = [layer.name for layer in extractor.layers]
    for temporary_path in [
        path for name in names for path in (directory / name).rglob(f"{TEMPORARY_PREFIX}*")
    ]:
        remove_path(temporary_path)
    pending = [
        row
        for row, utterance in enumerate(selected)
        if not all(get_feature_path(directory, name, utterance.id).exists() for name in names)
    ]
    run_on_devices(_write_features, devices, opened, contract, speech, selected, pending, directory)
    index.layers |= {name: replace(index.layers[name], is_complete=True) for name in names}
    index.write(directory)
    return ExtractedFeatures(directory, index)


def _make_index(
    model: Model, data: SpeechData, utterances: Sequence[Utterance], layers: Sequence[Layer]
) -> FeatureIndex:
    digest = hashlib.sha256()
    for tensor in collect_weights(model.module).values():
        digest.update(view_bytes(tensor.cpu()).numpy().data)
    fingerprints, _ = compute_fingerprints(utterances)
    lines = {
        u.id: {"utterance": u.id, "speaker": u.speaker, "split": u.split, "text": u.text}
        | {"attributes": dict(u.attributes), "fingerprint": fingerprints[u.id]}
        | {
            tier: [s for s in read_utterance_segments(u, tier, data.phone_folding) if s.label != UNLABELED]
            for tier in ("phone", "word")
        }
        for u in utterances
    }
    paths = {
        name: str(path.resolve()) for name, path in (("root", data.root), ("labels", data.labels)) if path
    }
    stored_layers = {
        layer.name: StoredLayer(
            layer.tap.hop if layer.is_timed else None,
            layer.tap.offset,
            layer.bands,
            layer.tap.group,
            layer.tap.about,
            is_pooled=layer.time_axis is None,
            is_complete=False,
        )
        for layer in layers
    }
    return FeatureIndex(
        model.name,
        model.step,
        digest.hexdigest(),
        data.features.sample_rate,
        data.settings | paths,
        stored_layers,
        lines,
        data.summary.text_overlap_unknown,
    )


def _is_same_result(previous: FeatureIndex, index: FeatureIndex, corpus: dict[str, Utterance]) -> bool:
    """Return whether `previous` has the same weights and timing, and only recordings of this corpus."""
    if (previous.identity, previous.sample_rate) != (index.identity, index.sample_rate):
        return False
    for name in previous.layers.keys() & index.layers.keys():
        if replace(previous.layers[name], is_complete=False) != index.layers[name]:
            return False
    fingerprints, _ = compute_fingerprints([u for u in corpus.values() if u.id in previous.utterances])
    return all(
        fingerprints.get(name) == line["fingerprint"] and corpus[name].text == line["text"]
        for name, line in previous.utterances.items()
    )


def _matches_files(directory: Path, extractor: ActivationExtractor, batch: Batch) -> bool:
    """Return whether the model reproduces the batch's existing files. An edited `forward` doesn't."""
    matches = []

    def compare_with_file(activation: Activation) -> None:
        if (path := get_feature_path(directory, activation.layer.name, batch.ids[0])).exists():
            values, stored = _to_array(activation), map_features(path)
            matches.append(
                values.shape == stored.shape
                and np.linalg.norm(values - stored) <= MAX_RESUME_ERROR * np.linalg.norm(stored)
            )

    with extractor.use_weights() as network:
        network.stream(build_held_out_batches([batch], Batch.contents)[0], compare_with_file)
    return all(matches)


def _check_destinations(
    directory: Path, index: FeatureIndex, previous: FeatureIndex | None, is_resumed: bool
) -> None:
    """Raise VoxlensError if a destination holds a file that `previous` doesn't list."""
    for layer in index.layers:
        if previous and layer in previous.layers:
            new_ids = index.utterances.keys() - previous.utterances.keys() if is_resumed else ()
            paths = [get_feature_path(directory, layer, name) for name in new_ids]
        else:
            paths = [directory / layer] if (directory / layer).is_file() else [*(directory / layer).glob("*")]
        for path in filter(os.path.lexists, paths):
            raise VoxlensError(
                f"{path} is among the features' paths, but voxlens did not write it. {OUT_REMEDY}."
            )


def _to_array(activation: Activation) -> np.ndarray:
    return activation.values[0, : int(activation.lengths[0])].flatten(1).float().cpu().contiguous().numpy()


def _write_features(
    strategy: Any,
    model: Model,
    contract: Contract,
    data: SpeechData,
    utterances: Sequence[Utterance],
    pending_rows: Sequence[int],
    directory: Path,
) -> None:
    """Write this rank's part of `pending_rows`, with one utterance in memory at a time."""

    def save_activation(activation: Activation) -> None:
        path = get_feature_path(directory, activation.layer.name, activation.batch.data.ids[0])
        if not path.exists():
            with write_atomically(path) as temporary_path:
                np.save(temporary_path, _to_array(activation))

    batches, rows = (
        model.make_batches(data, utterances),
        pending_rows[strategy.global_rank :: strategy.world_size],
    )
    title = f"Extracting {len(pending_rows):,} of {len(utterances):,} utterances"
    with (
        use_device(model, strategy),
        model.optimize_inference(),
        model.make_extractor(contract).use_weights() as network,
        show_progress(title, len(rows), strategy.global_rank == 0) as advance,
    ):
        for row in rows:
            network.stream(build_held_out_batches([batches[row]], Batch.contents)[0], save_activation)
            advance()

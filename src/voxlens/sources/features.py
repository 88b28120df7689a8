"""A directory of saved features, as a `Model` without weights."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.core.contract import Segment, Tap
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.torch_private import has_hooks
from voxlens.datamodules.annotations.segments import make_phone_track
from voxlens.datamodules.audio.files import get_duration_seconds
from voxlens.datamodules.batch import Batch
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.splits.fingerprints import compute_fingerprints
from voxlens.datamodules.utterance import Utterance
from voxlens.sources.feature_files import FeatureIndex, StoredLayer, get_feature_path, map_features
from voxlens.sources.model import DataSettings, Model, normalize_data_settings

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("voxlens")

MAX_DURATION_ERROR_SECONDS = 0.1
"""In addition to two hops: how far the frames may fall short of a recording's duration, or exceed it."""

FeaturePaths = dict[str, dict[str, Path]]
"""By layer, and then by utterance id."""


class _FeatureReader(nn.Module):
    """Passes a batch's saved features through one identity module for each layer."""

    def __init__(self, layers: Mapping[str, StoredLayer], paths: FeaturePaths) -> None:
        super().__init__()
        self.layers, self.paths = layers, paths
        self.outputs = nn.ModuleList(nn.Identity() for _ in layers)

    def analysis_taps(self) -> list[Tap]:
        return [
            Tap(
                name,
                output,
                unit_axis=-1,
                time_axis=None if layer.is_pooled else 1,
                hop=layer.hop,
                offset=layer.offset,
                group=layer.group,
                lengths=partial(self._count_frames, name),
                about=layer.about,
            )
            for (name, layer), output in zip(self.layers.items(), self.outputs, strict=True)
        ]

    def analysis_feed(self, batch: Batch) -> None:
        for (name, layer), output in zip(self.layers.items(), self.outputs, strict=True):
            if has_hooks(output):  # Only the selected layers are read from disk.
                values = torch.from_numpy(np.array(map_features(self.paths[name][batch.ids[0]]), np.float32))
                output(values if layer.is_pooled else values.unflatten(1, (layer.bands, -1))[None])

    def _count_frames(self, name: str, batch: Batch) -> Tensor:
        """Count the saved frames, up to the end of the batch, which may hold only an utterance's start."""
        layer, frame_count = self.layers[name], len(map_features(self.paths[name][batch.ids[0]]))
        if layer.hop:
            seconds = batch.mask.shape[1] * batch.hop
            frame_count = min(frame_count, math.ceil((seconds - layer.offset) / layer.hop) + 1)
        return torch.tensor([frame_count])


class FeatureModel(Model):
    """Saved features. They have no weights, and so no control but chance and log-mel."""

    path: Path

    def __init__(self, directory: Path, name: str) -> None:
        super().__init__(nn.Module(), name)
        self.path = directory

    @cached_property
    def control_weights(self) -> ControlWeights:
        return ControlWeights(self.module)

    def describe(self) -> list[str]:
        timings = {
            f"every {1000 * tap.hop:.6g} ms from {1000 * tap.offset:.4g} ms": None
            for tap in (self.module.analysis_taps() if isinstance(self.module, _FeatureReader) else [])
            if tap.hop
        }
        return [
            f"{self.name} holds saved features, with frames {', or '.join(timings) or 'untimed'}. "
            "It has no weights, so there is no control with random weights."
        ]

    def load_recording(self, audio: Any, speaker: str | None = None) -> NoReturn:
        raise VoxlensError(f"{self.path} holds saved features, and no model that could read a recording.")

    def get_scorer(self, data: SpeechData) -> NoReturn:
        raise VoxlensError(f"{self.path} holds saved features, and no model whose error could be measured.")

    def _select_common(self, paths: FeaturePaths, corpus: Sequence[Utterance]) -> list[Utterance]:
        """Return the utterances that every layer has."""
        common = [u for u in corpus if paths and all(u.id in files for files in paths.values())]
        if not common:
            raise VoxlensError(
                f"{self.path} has no features for this corpus, whose files would be named like "
                f"<layer>/{corpus[0].id}.npy. Give the corpus that they were computed from as `data=`."
            )
        if len(common) < len(corpus):
            log.warning(f"{self.name} has features for {len(common):,} of the {len(corpus):,} utterances.")
        return common


class ExtractedFeatures(FeatureModel):
    """A directory that `voxlens.extract` wrote. It is a source for `probe`, `compare` and `analyze`.

    Attributes:
        path: The directory.
        layers: The timing of each layer by name, as `.hop` and `.offset` in seconds.
    """

    def __init__(self, directory: Path, index: FeatureIndex) -> None:
        super().__init__(directory, directory.name)
        self.index, self.step, self.sample_rate = index, index.step, index.sample_rate
        self.layers = {name: layer for name, layer in index.layers.items() if layer.is_complete}
        if unfinished := ", ".join(name for name in index.layers if name not in self.layers):
            message = f"The extraction of {unfinished} into {directory} is unfinished. Repeat it to resume."
            if not self.layers:
                raise VoxlensError(message)
            log.warning(message)

    def load_frames(self, layer: str) -> "tuple[np.ndarray, pd.DataFrame]":
        """Load one layer's frames for all utterances into memory.

        Returns:
            The (N, units) values, and a table of N rows with the columns utterance, speaker, time (the
            frame's center, in seconds), phone and word. A missing label or time is NA.
        """
        import pandas as pd

        if layer not in self.layers:
            raise make_unknown_name_error("layer", layer, self.layers)
        timing, arrays, tables = self.layers[layer], [], []
        for utterance_id, path in self._find_files(layer).items():
            arrays.append(np.array(map_features(path)))
            labels, frame_count = self.index.utterances[utterance_id], len(arrays[-1])
            columns = {"utterance": utterance_id, "speaker": labels["speaker"]}
            columns["time"] = timing.offset + np.arange(frame_count) * (timing.hop or math.nan)
            for tier in ("phone", "word"):
                segments = [Segment(*segment) for segment in labels[tier] if timing.hop]
                names = ["", *{segment.label for segment in segments}]
                codes = make_phone_track(segments, names, frame_count, timing.hop or 1, timing.offset)
                columns[tier] = pd.array(np.array([None, *names[1:]], object)[codes], dtype="str")
            tables.append(pd.DataFrame(columns))
        return np.concatenate(arrays), pd.concat(tables, ignore_index=True)

    def prepare_data(self, data: DataSettings = None) -> SpeechData:
        """Return the extracted utterances, by default from the corpus's location at that time."""
        settings, stored = normalize_data_settings(data), self.index.data | {"download": False}
        return super().prepare_data(settings if {"corpus", "root"} & settings.keys() else stored | settings)

    def restrict_data(self, data: SpeechData) -> None:
        paths, stored = {layer: self._find_files(layer) for layer in self.layers}, self.index.utterances
        common = self._select_common(paths, data.get_all_utterances())
        for utterance_id, fingerprint in compute_fingerprints(common)[0].items():
            if fingerprint != stored[utterance_id]["fingerprint"]:
                raise VoxlensError(
                    f"The features of {utterance_id} in {self.path} were computed from other audio than "
                    "this corpus has. Give their corpus as `data=`, or extract them again."
                )
        self.module = _FeatureReader(self.layers, paths)
        data.restrict({u.id: u.split if u.split == "train" else stored[u.id]["split"] for u in common})
        if self.index.text_overlap_unknown:
            data.summary = replace(data.summary, text_overlap_unknown=True)

    def _find_files(self, layer: str) -> dict[str, Path]:
        paths = {name: get_feature_path(self.path, layer, name) for name in self.index.utterances}
        return {name: path for name, path in paths.items() if path.is_file()}


class ExternalFeatures(FeatureModel):
    """Anyone's (time, units) .npy files, named by utterance. `voxlens.open` describes the arguments."""

    def __init__(self, directory: Path, hop: float | None, offset: float | None) -> None:
        super().__init__(directory, directory.name)
        if hop is None:
            raise VoxlensError(
                f"{directory} holds .npy files without their timing. Give the seconds between frames as "
                "`hop=`, such as 0.02."
            )
        self.hop, self.offset = hop, hop / 2 if offset is None else offset

    def restrict_data(self, data: SpeechData) -> None:
        corpus = data.get_all_utterances()
        paths = self._match_files(corpus)
        common = self._select_common(paths, corpus)
        for utterance in common:
            seconds = get_duration_seconds(utterance)
            for path in (files[utterance.id] for files in paths.values()):
                frame_count = len(map_features(path))
                if abs(frame_count * self.hop - seconds) > 2 * self.hop + MAX_DURATION_ERROR_SECONDS:
                    raise VoxlensError(
                        f"{path} has {frame_count:,} frames, which take {frame_count * self.hop:.2f} s at "
                        f"hop={self.hop:g}, but {utterance.id} takes {seconds:.2f} s. Check `hop=`, and that "
                        "the file is (time, units) without padding."
                    )
        self.module = _FeatureReader(dict.fromkeys(paths, StoredLayer(self.hop, self.offset)), paths)
        data.restrict({u.id: u.split for u in common})

    def _match_files(self, corpus: Sequence[Utterance]) -> FeaturePaths:
        """Match each file by an utterance's id, or else by the id's last part if that is unique.

        The first subdirectories are layers, unless no two of them have an utterance in common.
        """
        ids, stem_counts = {u.id for u in corpus}, Counter(Path(u.id).name for u in corpus)
        ids_by_stem = {Path(name).name: name for name in ids if stem_counts[Path(name).name] == 1}
        paths: FeaturePaths = defaultdict(dict)
        for path in sorted(self.path.rglob("*.npy"), key=_get_natural_order):
            name = path.relative_to(self.path).as_posix().removesuffix(".npy")
            parent, _, remainder = name.partition("/")
            utterance_id = next((n for n in (name, remainder) if n in ids), ids_by_stem.get(path.stem))
            files = paths[parent if remainder and name not in ids else self.path.name] if utterance_id else {}
            if utterance_id and files.setdefault(utterance_id, path) != path:
                raise VoxlensError(f"{files[utterance_id]} and {path} are both features of {utterance_id}.")
        merged = {name: path for files in paths.values() for name, path in files.items()}
        is_disjoint = len(paths) > 1 and len(merged) == sum(map(len, paths.values()))
        return {self.path.name: merged} if is_disjoint else dict(paths)


def _get_natural_order(path: Path) -> str:
    """Return a sort key in which layer2 precedes layer10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), str(path))

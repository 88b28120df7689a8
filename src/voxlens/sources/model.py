"""`Model`, the base class of everything that can be analysed."""

import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from voxlens.callbacks.activations import Activation, ActivationExtractor, Contract, Weights
from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.callbacks.erasure.validation import build_validation_scorer
from voxlens.core.contract import Tap, Track
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.scoring import HasScorer, Scorer
from voxlens.datamodules.annotations.segments import UNLABELED
from voxlens.datamodules.batch import Batch, Needs
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.summary import Features, Summary
from voxlens.datamodules.utterance import Utterance
from voxlens.recordings import Audio, make_recording_batch

DEFAULT_SAMPLE_RATE = 16000

Layers = str | Sequence[str | Tap] | None
DataSettings = Mapping[str, Any] | str | SpeechData | None
"""The arguments of `SpeechData`, a corpus's name, or a `SpeechData`."""


def normalize_data_settings(data: DataSettings) -> dict[str, Any]:
    """Return `data` as the arguments of `SpeechData` that it sets."""
    parameters = inspect.signature(SpeechData).parameters
    if isinstance(data, SpeechData):
        return {name: value for name, value in data.settings.items() if value != parameters[name].default}
    if isinstance(data, str):
        return {"corpus": data}
    if not isinstance(data, Mapping | None):
        raise VoxlensError(
            f"data={data!r} is invalid. Pass a corpus's name, a SpeechData, or its arguments as a dict."
        )
    settings = {name: value for name, value in (data or {}).items() if value is not None}
    if unknown_names := [name for name in settings if name not in parameters]:
        raise make_unknown_name_error("data setting", unknown_names[0], parameters)
    return settings


class Model:
    """A model that `voxlens.open` has loaded. There is a subclass for each kind of source.

    Attributes:
        module: The torch module.
        name: The run directory's name, or the pretrained model's.
        step: The training step, for a run.
        folder: The run directory, for a run.
        path: The file or directory that it was opened from, if any.
    """

    step: int | None = None
    folder: Path | None = None
    path: Path | None = None
    sample_rate = DEFAULT_SAMPLE_RATE

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name

    def __repr__(self) -> str:
        return f"<voxlens.Model {self.name}{'' if self.step is None else f', step {self.step:,}'}>"

    @property
    def control_weights(self) -> ControlWeights:
        """The initial weights, and draws of random ones."""
        raise NotImplementedError

    @property
    def initial(self) -> Weights | None:
        """A run's weights at step 0. For any other model they are random, and the same each time."""
        return self.control_weights.initial

    @property
    def needs(self) -> Needs:
        """The streams that the model reads."""
        return getattr(self.module, "needs", Needs())

    def describe(self) -> list[str]:
        """Return sentences for the report, on what was inferred or assumed about the model."""
        return []

    def activations(
        self, audio: Audio, layers: Layers = None, *, speaker: str | None = None, text: str = ""
    ) -> dict[str, Track]:
        """Return each layer's output for one recording, on the CPU, as (1, time, units) without padding.

        A layer with a frequency axis gives all its units for one band after another. The hop is NaN where
        positions aren't times, as in a decoder.

        Args:
            audio: A file, or `(waveform, rate)`. A model that reads phones takes them from the label file
                beside the audio.
            layers: Names or patterns, such as `["T2", "C*"]`. The default is all.
            speaker: The speaker, for a speaker-conditioned model. The default is the one with the nearest
                voice.
            text: The transcript, for a decoder to read.
        """
        batch, tracks = replace(self.load_recording(audio, speaker), texts=(text,)), {}

        def store_track(activation: Activation) -> None:
            layer, values = activation.layer, activation.values.flatten(2)[:, : int(activation.lengths[0])]
            tracks[layer.name] = Track(
                values.to("cpu", copy=True), layer.tap.hop or math.nan, layer.tap.offset
            )

        extractor = self.make_extractor(self.make_contract([batch], layers))
        with extractor.use_weights() as network:
            network.stream(extractor.batches[0], store_track)
        return tracks

    def load_recording(self, audio: Audio, speaker: str | None = None) -> Batch:
        """Return one recording as the batch that the model reads."""
        return make_recording_batch(
            audio, self.needs, self.make_summary([speaker or "speaker"]), None, speaker, False
        )

    def make_summary(self, speakers: list[str]) -> Summary:
        """Return the features, speakers and phones with which batches are made for the model."""
        return Summary(Features(self.sample_rate), speakers, [UNLABELED])

    def make_contract(self, batches: Any, layers: Layers = None, callback: str = "svcca") -> Contract:
        """Return the analysis contract for `batches`. A run's defaults are those of its `callback`."""
        return Contract(layers, batches)

    def make_extractor(self, contract: Contract, **options: Any) -> ActivationExtractor:
        """Return the model's activation extractor. `options` are passed to its constructor."""
        return ActivationExtractor(self.module, contract, **options)

    def get_callback_settings(self, callback: str) -> dict[str, Any]:
        """Return the arguments of a run's `svcca` or `probes` callback."""
        return {}

    def get_scorer(self, data: SpeechData) -> Scorer:
        """Return the model's own error measure on `data`."""
        module = self.module
        return (
            module.analysis_scorer(data) if isinstance(module, HasScorer) else build_validation_scorer(module)
        )

    def optimize_inference(self) -> AbstractContextManager[object]:
        """Return a context manager in which forward passes may be faster."""
        return nullcontext()

    def match_input(self, other: "Model") -> "Model":
        """Return this model with `other`'s preprocessing, where a difference would distort a comparison."""
        return self

    def prepare_data(self, data: DataSettings = None) -> SpeechData:
        """Return the speech to analyse the model on. All of it is held out."""
        speech = SpeechData(**normalize_data_settings(data))
        speech.features = self.make_summary([]).features
        speech.prepare_held_out(self.needs)
        self.restrict_data(speech)
        return speech

    def restrict_data(self, data: SpeechData) -> None:
        """Remove from `data`, in place, the utterances that the model can't read."""

    def make_batches(self, data: SpeechData, utterances: Sequence[Utterance]) -> Sequence[Batch]:
        """Return whole `utterances` of `data`, which may be another model's, as this model reads them."""
        data = copy.copy(data)
        data.needs, data.summary = self.needs, self.make_summary(sorted({u.speaker for u in utterances}))
        data.features = data.summary.features
        return data.build_batcher(utterances)

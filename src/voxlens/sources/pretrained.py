"""A Hugging Face speech model, as a `Model`."""

import logging
import math
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

from voxlens.callbacks.activations import ActivationExtractor, Contract
from voxlens.callbacks.activations.control_weights import ControlWeights
from voxlens.callbacks.activations.running import read_tap_outputs
from voxlens.callbacks.activations.taps import choose_taps
from voxlens.core.contract import Track
from voxlens.core.errors import VoxlensError
from voxlens.recordings import Audio
from voxlens.sources.model import Layers, Model
from voxlens.zoo.onednn import use_onednn_linear
from voxlens.zoo.pretrained import Pretrained

log = logging.getLogger("voxlens")


class PretrainedModel(Model):
    """A model whose initial weights are unknown, so that random weights are its control."""

    module: Pretrained

    def __init__(self, module: Pretrained, name: str) -> None:
        super().__init__(module, name)
        self.sample_rate = module.encoder.sample_rate

    @cached_property
    def control_weights(self) -> ControlWeights:
        control_weights = ControlWeights(self.module)
        control_weights.initial = control_weights.unrelated
        return control_weights

    def activations(
        self, audio: Audio, layers: Layers = None, *, speaker: str | None = None, text: str = ""
    ) -> dict[str, Track]:
        batch, framing = (
            replace(self.load_recording(audio), texts=(text,)),
            self.module.encoder.coarsest_timing,
        )
        if not framing.count_frames(batch.mask.shape[1]):
            seconds = framing.span / batch.sample_rate
            raise VoxlensError(
                f"The recording is too short for this model, whose first frame takes {seconds:g} s."
            )
        taps = choose_taps(self.module, self.make_contract([batch], layers).layers)
        if not {tap.name for tap in taps} <= {tap.name for tap in self.module.analysis_taps()}:
            return super().activations(audio, layers, text=text)
        # These taps state their axes and lengths, so the extractor's trial pass isn't needed.
        outputs = read_tap_outputs(self.module, taps, lambda: self.module.analysis_feed(batch))
        return {
            tap.name: Track(values[:, : int(tap.lengths(batch)[0])], tap.hop or math.nan, tap.offset)  # type: ignore[misc,index]
            for tap, values in outputs.items()
        }

    def make_contract(self, batches: Any, layers: Layers = None, callback: str = "svcca") -> Contract:
        taps = choose_taps(self.module, layers)
        return Contract(
            self.module.select_readable_layers(taps, batches, required=bool(layers)) or layers, batches
        )

    def make_extractor(self, contract: Contract, **options: Any) -> ActivationExtractor:
        extractor = super().make_extractor(contract, **options)
        extractor.shares_parameters = True
        return extractor

    def optimize_inference(self) -> AbstractContextManager[object]:
        return use_onednn_linear(self.module)

    def match_input(self, other: Model) -> Model:
        module = self.module.match_padding(other.module)
        if module is self.module:
            return self
        log.warning(
            f"{self.name} reads only the real frames here, without padding to its window, as {other.name} "
            "does."
        )
        return PretrainedModel(module, self.name)

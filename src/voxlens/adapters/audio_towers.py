"""The Whisper-style audio towers of speech LLMs: Voxtral and Qwen2-Audio."""

from typing import Any

from torch import Tensor

from voxlens.adapters.layers import FrameTiming, LayerSpec, list_transformer_layers
from voxlens.adapters.whisper import ENCODER_TIMING, WhisperEncoderAdapter


class AudioTowerAdapter(WhisperEncoderAdapter):
    """The Whisper encoder of a speech LLM, loaded without the language model."""

    def __init__(self, config: Any) -> None:
        super().__init__(getattr(config, "audio_config", config))
        self.weight_prefix = r"(?:model\.)?audio_tower" if self.config is not config else None


class Qwen2AudioAdapter(AudioTowerAdapter):
    """Qwen2-Audio's tower, which does not attend to padding, and averages pairs of frames at its output."""

    pads_to_window = False

    def list_layers(self, encoder: Any) -> list[LayerSpec]:
        timing = ENCODER_TIMING.convolve(2, 2)
        output = LayerSpec("Z", encoder.layer_norm, timing, "latent", "pooled input of the projector")
        return [*super().list_layers(encoder), output]

    def _list_blocks(self, stack: Any, timing: FrameTiming | None) -> list[LayerSpec]:
        return list_transformer_layers(stack.layers, timing)

    def compute_output(self, encoder: Any, states: Tensor) -> Tensor:
        return encoder.layer_norm(encoder.avg_pooler(states.mT).mT)

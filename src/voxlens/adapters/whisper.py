"""Whisper and Distil-Whisper."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from voxlens.adapters.base import ArchitectureAdapter
from voxlens.adapters.encoder_decoder import EncoderDecoderAdapter
from voxlens.adapters.files import ModelFiles
from voxlens.adapters.layers import FrameTiming, LayerSpec, list_convolution_layers, list_transformer_layers
from voxlens.core.errors import VoxlensError

STFT_SIZE = 400
MEL_TIMING = FrameTiming().subsample(160)
ENCODER_TIMING = MEL_TIMING.subsample(2)
MIN_MULTILINGUAL_VOCAB_SIZE = 51865
"""English-only models have one token fewer, and their prompt has no language or task."""


class WhisperEncoderAdapter(ArchitectureAdapter):
    """Two padded convolutions and a transformer on a 30 s log-mel spectrogram."""

    encoder_children = ("conv1", "layers")
    feature_extractor_class = "WhisperFeatureExtractor"
    required_preprocessing: ClassVar[dict[str, Any]] = {"hop_length": MEL_TIMING.hop}
    pads_to_window = True

    @property
    def window_size(self) -> int:
        return self.config.max_source_positions * ENCODER_TIMING.hop

    def list_layers(self, encoder: Any) -> list[LayerSpec]:
        convolutions = list_convolution_layers([encoder.conv1, encoder.conv2], [MEL_TIMING, ENCODER_TIMING])
        return convolutions + self._list_blocks(encoder, ENCODER_TIMING)

    def _list_blocks(self, stack: Any, timing: FrameTiming | None) -> list[LayerSpec]:
        # transformers' last hidden state follows the final norm, unless the config unties the two.
        is_tied = getattr(self.config, "tie_last_hidden_states", None) is not False
        return list_transformer_layers(stack.layers, timing, stack.layer_norm if is_tied else None)

    def get_default_preprocessing(self) -> dict[str, Any]:
        return {"feature_size": self.config.num_mel_bins}

    def extract_features(self, extractor: Any, waveforms: Sequence[np.ndarray]) -> Any:
        # The last frames extend past the speech, and must see silence there, not a reflection.
        max_length = min(len(waveforms[0]) + STFT_SIZE, self.window_size)
        return extractor(
            waveforms, sampling_rate=extractor.sampling_rate, return_tensors="pt", max_length=max_length
        )

    def run_encoder(self, encoder: Any, features: Any, sample_count: int) -> Tensor:
        if sample_count >= self.window_size:
            return super().run_encoder(encoder, features, sample_count)
        # transformers' own forward accepts only a full window.
        frame_count = ENCODER_TIMING.count_frames(sample_count)
        states = F.gelu(encoder.conv2(F.gelu(encoder.conv1(features["input_features"])))).mT[:, :frame_count]
        states = states + encoder.embed_positions.weight[:frame_count]
        states = F.dropout(states, encoder.dropout, encoder.training)
        for block in encoder.layers:
            if not (encoder.training and torch.rand(()) < encoder.layerdrop):
                states = block(states, None)
        return self.compute_output(encoder, states)

    def compute_output(self, encoder: Any, states: Tensor) -> Tensor:
        """Return the encoder's output, given the (batch, frames, units) `states` of its last block."""
        return encoder.layer_norm(states)

    def freeze_constants(self, encoder: Any) -> None:
        encoder.embed_positions.requires_grad_(False)


class WhisperAdapter(WhisperEncoderAdapter, EncoderDecoderAdapter):
    """Two padded convolutions and a transformer on a 30 s log-mel spectrogram, and a text decoder."""

    max_prompt_length = 4  # Start, language, task and "no timestamps".

    @property
    def is_multilingual(self) -> bool:
        """Whether the prompt names a language and a task."""
        return self.config.vocab_size >= MIN_MULTILINGUAL_VOCAB_SIZE

    def list_decoder_layers(self, decoder: Any) -> list[LayerSpec]:
        return self._list_blocks(decoder, None)

    def get_model_class(self, with_head: bool) -> Any:
        if "WhisperEncoder" in (self.config.architectures or []):
            return _import_encoder_class()
        return super().get_model_class(with_head)

    def build_encoder(self) -> nn.Module:
        return _import_encoder_class()(self.config)

    def load_language(self, model: Any, files: ModelFiles, language: str | None) -> str | None:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        if not (self.is_multilingual and files.has_tokenizer):
            return super().load_language(model, files, language)
        language = language or self._read_saved_language(files)
        if language is None:
            return None
        name = str(language).lower().strip("<|>")
        code = TO_LANGUAGE_CODE.get(name, name)
        token_id = files.tokenizer.get_vocab().get(f"<|{code}|>")
        if token_id not in self._get_language_ids(files.tokenizer):
            raise VoxlensError(
                f"{files.source} has no token for the language {language!r}. "
                f"Use one code or English name, as in {files.source}:fr."
            )
        return code

    def _read_saved_language(self, files: ModelFiles) -> str | None:
        """Return the language that transformers' `generate` would use instead of detecting one."""
        settings = files.read_json("generation_config.json")
        if settings.get("language") or settings.get("task"):
            return settings.get("language")
        forced_ids = settings.get("forced_decoder_ids") or getattr(self.config, "forced_decoder_ids", None)
        token_id = dict(forced_ids or []).get(1)
        if token_id is None or token_id not in self._get_language_ids(files.tokenizer):
            return None
        return files.tokenizer.convert_ids_to_tokens(token_id)

    def _get_language_ids(self, tokenizer: Any) -> range:
        return range(self.config.decoder_start_token_id + 1, tokenizer.convert_tokens_to_ids("<|translate|>"))

    def tokenize_transcript(self, tokenizer: Any, text: str) -> list[int]:
        # Whisper generates a leading space, and never all capitals as in LibriSpeech.
        return super().tokenize_transcript(tokenizer, " " + (text.capitalize() if text.isupper() else text))

    def build_prompt(self, decoder: Any, tokenizer: Any, states: Tensor, language: str | None) -> Tensor:
        start = super().build_prompt(decoder, tokenizer, states, language)

        def repeat_token(token: str) -> Tensor:
            return torch.full_like(start, tokenizer.convert_tokens_to_ids(token))

        if not self.is_multilingual:
            return torch.cat([start, repeat_token("<|notimestamps|>")], 1)
        if language is None:
            ids = self._get_language_ids(tokenizer)
            logits = (
                self.run_decoder(decoder, start, states) @ decoder.embed_tokens.weight[ids.start : ids.stop].T
            )
            language_ids = ids.start + logits.argmax(2)
        else:
            language_ids = repeat_token(f"<|{language}|>")
        return torch.cat([start, language_ids, *map(repeat_token, ["<|transcribe|>", "<|notimestamps|>"])], 1)

    def compute_logits(self, decoder: Any, output: Tensor) -> Tensor:
        return (
            output @ decoder.embed_tokens.weight[: self.config.eos_token_id + 1].T
        )  # Special tokens follow.


def _import_encoder_class() -> Any:
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    return WhisperEncoder

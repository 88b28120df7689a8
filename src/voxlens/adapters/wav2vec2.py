"""wav2vec 2.0 and its family: XLS-R, MMS, HuBERT, WavLM, data2vec, UniSpeech, the conformer and SEW."""

from typing import Any

from torch import nn

from voxlens.adapters.base import ArchitectureAdapter
from voxlens.adapters.files import ModelFiles
from voxlens.adapters.layers import FrameTiming, LayerSpec, list_convolution_layers, list_transformer_layers
from voxlens.adapters.xvector import XVectorAdapter
from voxlens.core.errors import VoxlensError


class Wav2Vec2Adapter(ArchitectureAdapter):
    """Unpadded convolutions on the waveform, followed by a transformer."""

    encoder_children = ("feature_extractor", "encoder")

    def list_timings(self) -> list[FrameTiming]:
        """Return the frame timing after each step from the waveform to the transformer."""
        timings = [FrameTiming()]
        for kernel_size, stride in zip(self.config.conv_kernel, self.config.conv_stride, strict=True):
            timings.append(timings[-1].convolve(kernel_size, stride))
        return timings[1:]

    def get_transformer_timing(self) -> FrameTiming:
        """Return the frame timing of `T0..Tn`."""
        return self.list_timings()[-1]

    def find_final_norm(self, encoder: Any) -> nn.Module | None:
        """Return the layer norm that follows the last block, if there is one."""
        return encoder.encoder.layer_norm if getattr(self.config, "do_stable_layer_norm", False) else None

    def list_layers(self, encoder: Any) -> list[LayerSpec]:
        convolutions = list_convolution_layers(encoder.feature_extractor.conv_layers, self.list_timings())
        # transformers' last hidden state precedes the final norm, unless the config ties the two.
        is_tied = getattr(self.config, "tie_last_hidden_states", None)
        final_norm = self.find_final_norm(encoder) if is_tied else None
        blocks = encoder.encoder.layers
        return convolutions + list_transformer_layers(blocks, self.get_transformer_timing(), final_norm)

    def get_output_timing(self, encoder: Any) -> FrameTiming:
        timing = self.list_timings()[-1]
        if not getattr(self.config, "add_adapter", False):
            return timing
        stride = self.config.adapter_stride**self.config.num_adapter_layers
        return timing.convolve(stride, stride)

    def add_head_layers(self) -> ArchitectureAdapter:
        has_xvector_head = any(name.endswith("ForXVector") for name in self.config.architectures or [])
        return XVectorAdapter(self) if has_xvector_head else self

    def remove_head_settings(self) -> None:
        if getattr(self.config, "add_adapter", False):  # It downsamples the output for the head.
            self.config.add_adapter = False

    @property
    def has_language_adapters(self) -> bool:
        """Whether each block has a language-specific adapter layer, as in MMS."""
        return getattr(self.config, "adapter_attn_dim", None) is not None

    def get_model_class(self, with_head: bool) -> Any:
        # An adapter file also holds the language's CTC head, so it loads only into a model that has one.
        return super().get_model_class(with_head or self.has_language_adapters)

    def load_language(self, model: Any, files: ModelFiles, language: str | None) -> str | None:
        if not (self.has_language_adapters and hasattr(model, "load_adapter")):
            return super().load_language(model, files, language)
        if language is None:
            return files.read_json("tokenizer_config.json").get("target_lang") or "unspecified"
        filenames = (f"adapter.{language}.safetensors", f"adapter.{language}.bin")
        if not any(map(files.find_file, filenames)):
            raise VoxlensError(
                f"{files.source} has no {filenames[0]} for the language {language!r}. "
                "Use the ISO 639-3 code of one of its adapter files, such as 'fra'."
            )
        with files.guard_loading():
            model.load_adapter(language)
            if files.has_tokenizer:
                files.tokenizer.set_target_lang(language)
        return language

    @property
    def min_training_frames(self) -> int:
        return self.config.mask_time_length + 1  # SpecAugment raises on a shorter sequence.

    def freeze_front_end(self, encoder: Any) -> None:
        # This also stops it from requiring the waveform's gradient. HuBERT and SEW have no public method.
        encoder.feature_extractor._freeze_parameters()


class ConformerAdapter(Wav2Vec2Adapter):
    """wav2vec 2.0 with conformer blocks."""

    def find_final_norm(self, encoder: Any) -> nn.Module | None:
        return encoder.encoder.layer_norm


class SEWAdapter(Wav2Vec2Adapter):
    """SEW, which average-pools the frames before its transformer and upsamples them after it."""

    def get_transformer_timing(self) -> FrameTiming:
        return self.list_timings()[-1].convolve(self.config.squeeze_factor, self.config.squeeze_factor)

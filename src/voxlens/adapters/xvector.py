"""X-vector heads on the wav2vec 2.0 family."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from voxlens.adapters.base import ArchitectureAdapter
from voxlens.adapters.files import import_transformers
from voxlens.adapters.layers import FrameTiming, LayerSpec, ModuleView


class XVectorAdapter(ArchitectureAdapter):
    """The layers of a `backbone`, then the head's TDNN layers `X1..Xm` and its embedding `xvector`."""

    encoder_children = ("projector", "tdnn")

    def __init__(self, backbone: ArchitectureAdapter) -> None:
        super().__init__(backbone.config)
        self.backbone = backbone

    def prepare_encoder(self, encoder: Any) -> None:
        from transformers.utils.output_capturing import maybe_install_capturing_hooks

        # The weighted layer sum needs these hooks. If an analysis installed them, it would afterward reset
        # the attribute that records them, and the next one would install them again.
        maybe_install_capturing_hooks(encoder.base_model)

    def list_layers(self, encoder: Any) -> list[LayerSpec]:
        layers = self.backbone.list_layers(encoder.base_model)
        timing = self.backbone.get_output_timing(encoder.base_model)
        for number, tdnn in enumerate(encoder.tdnn, 1):
            timing = timing.convolve((tdnn.kernel_size - 1) * tdnn.dilation + 1, 1)
            layers.append(LayerSpec(f"X{number}", tdnn, timing, "x-vector head", f"TDNN layer {number}"))
        linear = encoder.feature_extractor
        view = ModuleView(linear, partial(torch.unsqueeze, dim=1), partial(torch.squeeze, dim=1))
        return [*layers, LayerSpec("xvector", view, None, "embedding", "speaker embedding", block=linear)]

    def get_output_timing(self, encoder: Any) -> FrameTiming:
        timing = self.list_layers(encoder)[-2].timing
        assert timing is not None
        return timing

    def get_model_class(self, with_head: bool) -> Any:
        return import_transformers().AutoModelForAudioXVector

    def get_default_preprocessing(self) -> dict[str, Any]:
        return self.backbone.get_default_preprocessing()

    def build_feature_extractor(self, preprocessing: dict[str, Any]) -> Any:
        return self.backbone.build_feature_extractor(preprocessing)

    def run_encoder(self, encoder: Any, features: Any, sample_count: int) -> Tensor:
        outputs: list[Tensor] = []
        with encoder.tdnn[-1].register_forward_hook(lambda module, inputs, output: outputs.append(output)):
            # Nothing is padded, so no attention mask is needed.
            encoder(features[encoder.main_input_name])
        return outputs[0]

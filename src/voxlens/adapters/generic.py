"""The adapter for any transformers audio model that has no adapter of its own."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from voxlens.adapters.base import ArchitectureAdapter
from voxlens.adapters.files import import_transformers
from voxlens.adapters.layers import FrameTiming, LayerSpec, get_first_output
from voxlens.core.errors import VoxlensError
from voxlens.core.timing import infer_layouts

log = logging.getLogger("voxlens")

AUDIO_ARGUMENTS = {"input_values", "input_features"}
TEXT_ARGUMENTS = {"input_ids", "decoder_input_ids"}
REMEDY = "docs/pretrained.md shows how to add an architecture."


def is_audio_architecture(model_type: str) -> bool:
    """Return whether transformers has a feature extractor or an audio task for `model_type`."""
    auto = import_transformers().models.auto
    return any(
        model_type in names
        for names in (
            auto.feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
            auto.modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
            auto.modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        )
    )


class GenericAdapter(ArchitectureAdapter):
    """The audio encoder's blocks as `L1..Ln`, with timing that is inferred from lengths and impulses."""

    encoder_children = ()

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._extractor: Any = None
        self._layouts: dict[str, tuple[FrameTiming, int]] = {}  # The timing and unit axis, by module path.
        self._output_size = 0

    def get_model_class(self, with_head: bool) -> Any:
        transformers = import_transformers()
        return getattr(transformers, (self.config.architectures or ["AutoModel"])[0], transformers.AutoModel)

    def find_encoder(self, model: nn.Module) -> nn.Module:
        for module in getattr(model, "base_model", model).modules():
            arguments = inspect.signature(module.forward).parameters.keys()
            is_model = isinstance(module, import_transformers().PreTrainedModel)
            if is_model and arguments & AUDIO_ARGUMENTS and not arguments & TEXT_ARGUMENTS:
                return module
        raise VoxlensError(f"{type(model).__name__} has no submodel that reads only audio. {REMEDY}")

    def find_ctc_head(self, model: nn.Module) -> None:
        return None

    def build_feature_extractor(self, preprocessing: dict[str, Any]) -> Any:
        transformers = import_transformers()
        names = transformers.models.auto.feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES
        name = preprocessing.get("feature_extractor_type") or names.get(self.config.model_type)
        extractor_class = getattr(transformers, name or self.feature_extractor_class, None)
        if not (
            inspect.isclass(extractor_class)
            and issubclass(extractor_class, transformers.FeatureExtractionMixin)
        ):
            raise VoxlensError(
                f"feature_extractor_type={name!r} is not a transformers feature extractor. {REMEDY}"
            )
        self._extractor = extractor_class(**preprocessing)
        return self._extractor

    @property
    def sample_rate(self) -> int:
        return self._extractor.sampling_rate

    @property
    def output_size(self) -> int:
        return self._output_size

    def prepare_encoder(self, encoder: Any) -> None:
        if self._layouts:  # A control has the timing of the trained model.
            return
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(torch.no_grad())
            stack.callback(encoder.train, encoder.training)
            try:
                self._infer_layouts(encoder.eval())
            except Exception as error:  # An unknown network may raise any type.
                raise VoxlensError(
                    f"model_type={self.config.model_type!r} has no adapter, and its layers can't be "
                    f"inferred: {error}. {REMEDY}"
                ) from error
        lines = [
            f"L{number} is {path}, with frame i centered on sample {timing.center:g} + {timing.hop} i"
            for number, (path, (timing, _)) in enumerate(self._layouts.items(), 1)
        ]
        log.warning(
            f"model_type={self.config.model_type!r} has no adapter, so its layers and timing are inferred. "
            f"{'; '.join(dict.fromkeys([lines[0], lines[-1]]))}."
        )

    def _infer_layouts(self, encoder: Any) -> None:
        """Keep the blocks that return one (batch, time, units) or (batch, units, time) tensor in a pass."""

        def feed(waveforms: Tensor) -> None:
            features = self.extract_features(self._extractor, list(waveforms.numpy()))
            _call_encoder(encoder, features.to(encoder.device))

        blocks, row_count = dict(_iter_blocks(encoder)), 2
        shapes: dict[str, list[tuple[int, ...]]] = defaultdict(list)

        def record_shape(path: str, module: nn.Module, inputs: Any, output: Any) -> None:
            shapes[path].append(getattr(get_first_output(output), "shape", ()))

        with ExitStack() as hooks:
            for path, block in blocks.items():
                hooks.enter_context(block.register_forward_hook(partial(record_shape, path)))
            feed(torch.randn(row_count, self.sample_rate) / 10)
        candidates = {
            path: blocks[path]
            for path, (shape, *other_calls) in shapes.items()
            if not other_calls and len(shape) == 3 and shape[0] == row_count
        }
        layouts, problems = infer_layouts(feed, candidates, self.sample_rate)
        for path, layout in layouts.items():
            if layout.time_axis and layout.hop.is_integer():
                timing = FrameTiming(int(layout.hop), max(1, round(layout.span)), layout.center)
                self._layouts[path] = timing, layout.unit_axis
                self._output_size = shapes[path][0][layout.unit_axis]
        if not self._layouts:
            reasons = (f"for {path}, {reason}" for path, reason in problems.items())
            raise ValueError(next(reasons, "no block returns frames at a constant rate"))

    def list_layers(self, encoder: Any) -> list[LayerSpec]:
        return [
            LayerSpec(
                f"L{number}", encoder.get_submodule(path), timing, "blocks", f"{path} (inferred timing)", axis
            )
            for number, (path, (timing, axis)) in enumerate(self._layouts.items(), 1)
        ]

    def run_encoder(self, encoder: Any, features: Any, sample_count: int) -> Tensor:
        layers, output = self.list_layers(encoder), torch.empty(0)

        def store_output(unit_axis: int, module: nn.Module, inputs: Any, values: Any) -> None:
            nonlocal output
            output = get_first_output(values).transpose(unit_axis, 2)

        with ExitStack() as hooks:
            for layer in layers:  # LayerDrop may skip the last one.
                hooks.enter_context(
                    layer.module.register_forward_hook(partial(store_output, layer.unit_axis))
                )
            _call_encoder(encoder, features)
        return output


def _call_encoder(encoder: nn.Module, features: Any) -> None:
    parameters = inspect.signature(encoder.forward).parameters
    encoder(**{name: values for name, values in features.items() if name in parameters})


def _iter_blocks(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the members that have parameters of the outermost `nn.ModuleList`s and `nn.Sequential`s."""
    for name, child in parent.named_children():
        if not isinstance(parent, nn.ModuleList | nn.Sequential) or isinstance(child, nn.ModuleList):
            yield from _iter_blocks(child, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:
            yield prefix + name, child

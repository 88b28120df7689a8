"""The base class of architecture adapters."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from voxlens.adapters.files import ModelFiles, import_transformers
from voxlens.adapters.layers import FrameTiming, LayerSpec
from voxlens.core.errors import VoxlensError


def has_children(module: nn.Module, names: Sequence[str]) -> bool:
    """Return whether `module` has a submodule for each of `names`, which may be dotted paths."""
    try:
        for name in names:
            module.get_submodule(name)
    except AttributeError:
        return False
    return True


class ArchitectureAdapter(ABC):
    """Everything that voxlens needs to know about one transformers architecture.

    A subclass sets `encoder_children` and implements `list_layers`. The other members have defaults for an
    encoder that takes its feature extractor's output and returns `last_hidden_state`. The caller handles
    batching, padding, long recordings and hooks, so an adapter only sees waveforms of equal length.

    Args:
        config: The model's transformers config.
    """

    encoder_children: ClassVar[tuple[str, ...]]
    """Names of submodules that identify the speech encoder inside any model of this architecture."""
    feature_extractor_class: ClassVar[str] = "Wav2Vec2FeatureExtractor"
    """The name of the transformers class that converts waveforms to the encoder's input."""
    required_preprocessing: ClassVar[dict[str, Any]] = {}
    """Feature extractor settings that the layers' timing assumes. Other values are refused."""
    pads_to_window: ClassVar[bool] = False
    """Whether the model was trained on audio that is padded with silence to `window_size`."""
    is_discoverable: ClassVar[bool] = True
    """Whether the layers can be hooked in a user's own forward pass, without `run_encoder`."""
    weight_prefix: str | None = None
    """If only the encoder is loaded from a larger model, a regular expression for its path in that model."""

    def __init__(self, config: Any) -> None:
        self.config = config

    # Layers and timing

    def prepare_encoder(self, encoder: Any) -> None:  # noqa: B027
        """Modify voxlens's own instance of the encoder, before `list_layers` is called on it."""

    @abstractmethod
    def list_layers(self, encoder: Any) -> list[LayerSpec]:
        """Return the layers of `encoder`, in execution order."""

    def get_output_timing(self, encoder: Any) -> FrameTiming:
        """Return the frame timing of the output of `run_encoder`."""
        timing = self.list_layers(encoder)[-1].timing
        assert timing is not None
        return timing

    @property
    def output_size(self) -> int:
        """The number of units in the output of `run_encoder`."""
        return self.config.hidden_size

    @property
    def sample_rate(self) -> int:
        """The sample rate of a model that comes without a feature extractor, in Hz."""
        return 16000

    @property
    def window_size(self) -> int:
        """The maximum number of samples in one forward pass. A longer recording is split."""
        return 30 * self.sample_rate

    # Loading

    def get_model_class(self, with_head: bool) -> Any:
        """Return the class whose `from_pretrained` loads the weights."""
        transformers = import_transformers()
        is_ctc = any(name.endswith("ForCTC") for name in self.config.architectures or [])
        return transformers.AutoModelForCTC if with_head and is_ctc else transformers.AutoModel

    def load_network(self, files: ModelFiles, with_head: bool, **options: Any) -> tuple[Any, dict[str, Any]]:
        """Return the model in `files` and transformers' loading info. `options` go to `from_pretrained`."""
        if self.weight_prefix is None:
            return self.get_model_class(with_head).from_pretrained(
                files.source, config=self.config, **options
            )
        weights = files.read_weights(self.weight_prefix)
        model_class = import_transformers().MODEL_MAPPING[type(self.config)]
        return model_class.from_pretrained(None, config=self.config, state_dict=weights, **options)

    def add_head_layers(self) -> "ArchitectureAdapter":
        """Return an adapter that also lists the layers of the model's head, if the head has any."""
        return self

    def remove_head_settings(self) -> None:  # noqa: B027
        """Disable, in `config`, the parts of the encoder that serve only the model's own head."""

    def load_language(self, model: Any, files: ModelFiles, language: str | None) -> str | None:
        """Configure `model` for `language`, or for its saved language if that is None.

        Returns:
            The language in effect, or None if the model has no fixed language.

        Raises:
            VoxlensError: If the model does not support `language`.
        """
        if language is not None:
            raise VoxlensError(f"{files.source} has no language setting. Remove ':{language}' from its name.")
        return None

    def build_encoder(self) -> nn.Module:
        """Build the encoder with random weights from torch's global generator."""
        model = import_transformers().AutoModel.from_config(self.config, trust_remote_code=False)
        self.complete_initialization(model)
        return self.find_encoder(model)

    def complete_initialization(self, model: Any) -> None:  # noqa: B027
        """Draw the random weights that the constructor of `model` leaves at zero, such as codebooks."""

    def find_encoder(self, model: nn.Module) -> nn.Module:
        """Return the speech encoder in `model`, which may be `model` itself."""
        for module in model.modules():
            if has_children(module, self.encoder_children):
                return module
        raise VoxlensError(
            f"{type(model).__name__} has no module with {type(self).__name__}'s "
            f"encoder_children={self.encoder_children}."
        )

    def find_ctc_head(self, model: nn.Module) -> nn.Module | None:
        """Return the module that maps the encoder's output to CTC logits, if `model` has one."""
        return (
            dict(model.named_children()).get("lm_head") if type(model).__name__.endswith("ForCTC") else None
        )

    def find_decoder(self, model: nn.Module) -> nn.Module | None:
        """Return the text decoder in `model`. Only an `EncoderDecoderAdapter` finds one."""
        return None

    # Preprocessing and inference

    def get_default_preprocessing(self) -> dict[str, Any]:
        """Return the feature extractor's arguments for a model that was saved without them."""
        return {}

    def build_feature_extractor(self, preprocessing: dict[str, Any]) -> Any:
        """Build the feature extractor from the settings in preprocessor_config.json."""
        for key, expected in self.required_preprocessing.items():
            if preprocessing.get(key, expected) != expected:
                raise VoxlensError(
                    f"preprocessor_config.json has {key}={preprocessing[key]!r}, but the frame timing of "
                    f"{self.config.model_type} requires {key}={expected!r}."
                )
        return getattr(import_transformers(), self.feature_extractor_class)(**preprocessing)

    def extract_features(self, extractor: Any, waveforms: Sequence[np.ndarray]) -> Any:
        """Convert `waveforms`, which have equal lengths, to a `BatchFeature` of tensors."""
        return extractor(waveforms, sampling_rate=extractor.sampling_rate, return_tensors="pt")

    def run_encoder(self, encoder: Any, features: Any, sample_count: int) -> Tensor:
        """Return the (batch, frames, units) output for the `features` of `sample_count` samples."""
        return encoder(**features).last_hidden_state

    # Fine-tuning

    @property
    def min_training_frames(self) -> int:
        """The minimum number of output frames that the encoder accepts in training mode."""
        return 1

    def freeze_front_end(self, encoder: Any) -> None:
        """Disable gradients for the layers in the group `front end`."""
        for layer in self.list_layers(encoder):
            if layer.group == "front end":
                layer.module.requires_grad_(False)

    def freeze_constants(self, encoder: Any) -> None:  # noqa: B027
        """Disable gradients for parameters that the architecture never trains."""

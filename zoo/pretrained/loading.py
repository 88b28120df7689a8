"""Loading a model from a directory or from Hugging Face, without running any code that comes with it."""

import copy
import logging
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from voxlens.adapters import ADAPTERS, ArchitectureAdapter
from voxlens.adapters.files import ModelFiles, NoFiles, import_transformers
from voxlens.adapters.generic import GenericAdapter, is_audio_architecture
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.zoo.pretrained.lora import apply_lora, merge_lora_layers, read_base_name

log = logging.getLogger("voxlens")

RUNTIME_KEYS = re.compile(
    r"_.*|.*_implementation|auto_map|custom_pipelines|output_\w+s|return_dict|.*dtype|gradient_.*"
)
"""Config keys that name remote code or runtime options. They are ignored."""
DERIVED_PREPROCESSING_KEYS = ("mel_filters", "window", "n_samples", "nb_max_frames")


def split_language(source: str | Path) -> tuple[str | Path, str | None]:
    """Split `MODEL:LANGUAGE` into its parts. The language is None if there is none, or the path exists."""
    match = re.fullmatch(r"(.+):([A-Za-z][\w-]*)", str(source))
    if match is None or Path(source).expanduser().exists():
        return source, None
    return (Path(match[1]) if isinstance(source, Path) else match[1]), match[2]


def is_hub_name(source: str | Path) -> bool:
    """Return whether `source` is a Hugging Face OWNER/NAME, as opposed to an existing or mistyped path."""
    source, _ = split_language(source)
    if not (isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)):
        return False
    path = Path(source)
    return not (path.parent.exists() or path.parent.name == "runs" or path.suffix == ".ckpt")


def make_missing_source_error(source: str | Path) -> VoxlensError:
    """Return the error for a `source` path that does not exist."""
    path = Path(source).expanduser()
    siblings = sorted(entry.name for entry in path.parent.iterdir()) if path.parent.is_dir() else []
    suggestion = re.search(r" Did you mean .*?\?", str(make_unknown_name_error("name", path.name, siblings)))
    return VoxlensError(
        f"There is no file or folder {source}.{suggestion[0] if suggestion else ''} A model on Hugging Face "
        "is named OWNER/NAME, such as openai/whisper-tiny, where OWNER is not a local directory."
    )


@dataclass(frozen=True)
class StoredModelConfig:
    """A model's configuration, in built-in types. Checkpoints store these fields.

    Attributes:
        config: The contents of config.json.
        preprocessing: The feature extractor's arguments.
    """

    config: dict[str, Any]
    preprocessing: dict[str, Any]

    def build_adapter(self, with_head: bool = True) -> ArchitectureAdapter:
        """Build the architecture's adapter, with a new transformers config."""
        model_type = self.config.get("model_type", "")
        if model_type not in ADAPTERS and not is_audio_architecture(model_type):
            raise VoxlensError(
                f"config.json has model_type={model_type!r}, which has no adapter and is not one of "
                f"transformers' audio models. Adapters exist for: {', '.join(ADAPTERS)}. docs/pretrained.md "
                "shows how to add an architecture."
            )
        if self.config.get("quantization_config"):
            raise VoxlensError("config.json has a quantization_config. Use the unquantized model.")
        settings = {key: value for key, value in self.config.items() if not RUNTIME_KEYS.fullmatch(key)}
        adapter_class = ADAPTERS[model_type] if model_type in ADAPTERS else GenericAdapter
        adapter = adapter_class(import_transformers().AutoConfig.for_model(**settings))
        if with_head:
            return adapter.add_head_layers()
        adapter.remove_head_settings()
        return adapter


class LoadedModel(NamedTuple):
    """A transformers model with its origin.

    Attributes:
        network: The model in float32, or only its encoder if no head or decoder can be used.
        adapter: The adapter for its architecture.
        files: Its files.
        config: Its stored configuration.
        language: The language that it is set to, if any.
    """

    network: Any
    adapter: ArchitectureAdapter
    files: ModelFiles
    config: StoredModelConfig
    language: str | None


def load_model(source: str | Path, with_head: bool) -> LoadedModel:
    """Load a model's configuration and weights.

    Args:
        source: A directory or OWNER/NAME, optionally followed by `:LANGUAGE`. It may hold a LoRA adapter.
        with_head: Keep the CTC head or the decoder, if the model has one and a tokenizer.

    Raises:
        VoxlensError: If the files are missing or damaged, or would be read incorrectly.
    """
    source, requested_language = split_language(source)
    files = source_files = _locate_files(source)
    settings, base_name = _read_config(files), read_base_name(files)
    if base_name is not None:
        files = _locate_base_files(base_name, source_files)
        settings = _read_config(files)
    config = _make_stored_config(settings, source_files, files)
    with files.guard_loading():
        adapter = config.build_adapter(with_head)
        network, loading_info = adapter.load_network(
            files,
            with_head,
            dtype=torch.float32,
            weights_only=True,
            trust_remote_code=False,
            use_kernels=False,  # On a GPU, transformers would download kernels and replace layers.
            ignore_mismatched_sizes=True,  # `_check_weights` refuses them by name.
            output_loading_info=True,
        )
    adapter.config = network.config  # from_pretrained copies it.
    language = adapter.load_language(network, files, requested_language)
    if language is not None and requested_language is None:
        log.warning(
            f"{source} uses the language that it was saved with: {language}. "
            f"To select another, pass {source}:LANGUAGE."
        )
    missing_names = {*loading_info["missing_keys"], *(name for name, *_ in loading_info["mismatched_keys"])}
    tensors = network.state_dict(keep_vars=True)
    missing = {name: tensors[name] for name in missing_names}
    if base_name is not None:
        network = apply_lora(network, source_files, adapter.weight_prefix)
    head = adapter.find_decoder(network) or adapter.find_ctc_head(network)
    has_head = head is not None and not set(head.parameters()) <= set(missing.values())
    if not (with_head and has_head and files.has_tokenizer):
        network = adapter.find_encoder(network)
    _check_weights(network, missing, files.source)
    return LoadedModel(network, adapter, files, config, language)


def is_transformers_model(model: object) -> bool:
    """Return whether `model` is an instance of one of transformers' own model classes, or peft's wrapper."""
    if "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel):
        model = model.get_base_model()
    return isinstance(model, nn.Module) and type(model).__module__.startswith("transformers.models.")


def copy_model(model: Any) -> LoadedModel:
    """Copy the speech layers of an in-memory transformers or peft `model`, with its LoRA layers merged."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    class_name = type(model).__name__
    files: ModelFiles = NoFiles(class_name)
    if model.name_or_path:
        with suppress(VoxlensError):  # Its origin may be deleted or unreachable.
            origin = _locate_files(model.name_or_path)
            files = origin if origin.find_file("config.json") else files
    config = _make_stored_config(model.config.to_dict() | {"architectures": [class_name]}, files)
    adapter = config.build_adapter()
    if files.has_tokenizer and adapter.find_decoder(model):
        model = model.base_model
    elif not (files.has_tokenizer and adapter.find_ctc_head(model)):
        model = adapter.find_encoder(model)
    network = copy.deepcopy(model).float()
    merge_lora_layers(network)
    network.config.return_dict = True
    language = getattr(network, "target_lang", None) or adapter.load_language(network, files, None)
    return LoadedModel(network, adapter, files, config, language)


def _check_weights(network: nn.Module, missing: dict[str, torch.Tensor], source: str) -> None:
    """Raise if `network` uses any of the `missing` tensors, which were not loaded."""
    used_tensors = set(network.state_dict(keep_vars=True).values())
    missing = {name: tensor for name, tensor in missing.items() if tensor in used_tensors}
    for name in [name for name in missing if name.endswith("masked_spec_embed")]:  # Only training uses it.
        missing.pop(name).detach().uniform_(generator=torch.Generator().manual_seed(0))
    if missing:
        raise VoxlensError(
            f"The weights of {source} don't match its config.json: {len(missing)} are missing or have "
            f"another shape, such as {min(missing)}. Save the model again with save_pretrained."
        )


def _locate_files(source: str | Path) -> ModelFiles:
    if not is_hub_name(source):
        directory = Path(source).expanduser()
        if not directory.exists():
            raise make_missing_source_error(source)
        if not directory.is_dir():
            raise VoxlensError(f"{source} is a file. Pass a directory that save_pretrained wrote.")
        source = directory.absolute()
    return ModelFiles(str(source))


def _locate_base_files(base_name: str, lora_files: ModelFiles) -> ModelFiles:
    try:
        files = _locate_files(base_name)
        if read_base_name(files) is not None:
            raise VoxlensError("It is a LoRA adapter too.")
    except VoxlensError as error:
        raise VoxlensError(
            f"{lora_files.source} is a LoRA adapter whose base_model_name_or_path={base_name!r} can't be "
            f"loaded. Correct it in adapter_config.json. Cause: {error}"
        ) from error
    return files


def _read_config(files: ModelFiles) -> dict[str, Any]:
    with files.guard_loading():
        return import_transformers().PreTrainedConfig.get_config_dict(files.source)[0]


def _read_preprocessing(files: ModelFiles) -> dict[str, Any]:
    processor = files.read_json("processor_config.json")
    return (
        processor.get("feature_extractor")
        or processor.get("audio_processor")
        or files.read_json("preprocessor_config.json")
    )


def _make_stored_config(config: dict[str, Any], *candidates: ModelFiles) -> StoredModelConfig:
    """Combine `config` with the preprocessing of the first of `candidates` that has any."""
    files = candidates[-1]
    if "model_type" not in config:
        raise VoxlensError(
            f"{files.source} has no config.json with a model_type. Pass a model that save_pretrained wrote."
        )
    with files.guard_loading():
        adapter = StoredModelConfig(config, {}).build_adapter()
    preprocessing = next(filter(None, map(_read_preprocessing, candidates)), None)
    if preprocessing is None:
        log.warning(
            f"{files.source} has no preprocessor_config.json, so the default preprocessing for "
            f"{config['model_type']} is used. To change that, save its feature extractor with the model."
        )
        preprocessing = adapter.get_default_preprocessing()
    if "auto_map" in config:
        log.warning(f"{files.source} includes code, which isn't run. It is read as {config['model_type']}.")
    return StoredModelConfig(
        config,
        {
            key: value
            for key, value in preprocessing.items()
            if key not in DERIVED_PREPROCESSING_KEYS and not RUNTIME_KEYS.fullmatch(key)
        },
    )

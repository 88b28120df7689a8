"""Merging LoRA adapters, as peft saves them, into the weights of their base model."""

import re
from typing import Any

import torch
from torch import nn

from voxlens.adapters.files import ModelFiles
from voxlens.core.errors import VoxlensError

MERGE_REMEDY = "Merge it into its model with merge_and_unload(), and save the result with save_pretrained."


def read_base_name(files: ModelFiles) -> str | None:
    """Return the name of the base model if `files` hold a LoRA adapter, and None if they hold no adapter.

    Raises:
        VoxlensError: If they hold another kind of adapter, or one whose base model is unknown.
    """
    if not files.find_file("adapter_config.json"):
        return None
    settings = files.read_json("adapter_config.json")
    for key, is_supported in {
        "peft_type": settings.get("peft_type") == "LORA",
        "base_model_name_or_path": settings.get("base_model_name_or_path"),
        "revision": settings.get("revision") in (None, "main"),
        "megatron_config": not settings.get("megatron_config"),  # peft would import a module that it names.
    }.items():
        if not is_supported:
            raise VoxlensError(
                f"{files.source} holds a PEFT adapter with {key}={settings.get(key)!r}, which can't be "
                f"loaded. {MERGE_REMEDY}"
            )
    return settings["base_model_name_or_path"]


def apply_lora(network: Any, files: ModelFiles, weight_prefix: str | None) -> Any:
    """Merge the LoRA adapter in `files` into `network`, whatever head it was trained under.

    Args:
        network: The base model, or the part of it that is analyzed. It is modified.
        files: The adapter's files.
        weight_prefix: A regular expression for the path of `network` in the base model, if it is a part.

    Returns:
        `network`, or its `base_model` if the adapter has a head of another size.

    Raises:
        VoxlensError: If peft is not installed, or the adapter's weights don't fit `network`.
    """
    try:
        import peft
    except ImportError as error:
        raise VoxlensError(
            f"{files.source} is a LoRA adapter, which requires peft. In voxlens's directory, run: "
            "pip install '.[lora]'"
        ) from error
    with files.guard_loading(), torch.random.fork_rng(devices=[]):
        config = peft.LoraConfig.from_pretrained(files.source)
        config.modules_to_save = None  # Their saved weights replace the base model's directly.
        weights = peft.load_peft_weights(files.source, device="cpu")
        weights = {name.removeprefix("base_model.model."): tensor for name, tensor in weights.items()}
        head_weight = weights.get("lm_head.weight")
        if hasattr(network, "lm_head") and head_weight is not None:
            network = network if head_weight.shape == network.lm_head.weight.shape else network.base_model
        root = _mount_network(network, weight_prefix, list(weights))
        paths = tuple(f"{name}." for name, _ in root.named_children())
        if weight_prefix is not None:
            paths = tuple(f"{name}." for name, module in root.named_modules() if module is network)
        weights = {name: tensor for name, tensor in weights.items() if name.startswith(paths)}
        if not any(".lora_" in name for name in weights):
            raise VoxlensError(
                f"{files.source} has no LoRA weights for the speech layers of {type(network).__name__}. If "
                f"it adapts only other layers, open {config.base_model_name_or_path}. Otherwise: "
                f"{MERGE_REMEDY}"
            )
        peft.inject_adapter_in_model(config, root)
        result: Any = peft.set_peft_model_state_dict(root, weights)
        unmatched_names = [
            *result.unexpected_keys,
            *(name for name in result.missing_keys if ".lora_" in name),
        ]
        if unmatched_names:
            raise VoxlensError(
                f"The LoRA weights of {files.source} don't match its base model: {len(unmatched_names)} are "
                f"missing or unexpected, such as {min(unmatched_names)}. {MERGE_REMEDY}"
            )
        merge_lora_layers(root)
    return network.requires_grad_(True)  # peft froze it.


def _mount_network(network: Any, weight_prefix: str | None, weight_names: list[str]) -> nn.Module:
    """Return a module in which the submodules of `network` have the paths that `weight_names` use."""
    pattern = re.compile(rf"({weight_prefix or network.base_model_prefix})\.")
    match = next(filter(None, map(pattern.match, weight_names)), None)
    if match is None:
        return network.base_model
    if network.base_model is not network:
        return network
    for name in reversed(match[1].split(".")):
        network = nn.ModuleDict({name: network})
    return network


def merge_lora_layers(module: nn.Module) -> None:
    """Replace each of peft's layers in `module` with a plain layer that has the merged weights."""
    for name, child in list(module.named_children()):
        if not type(child).__module__.startswith("peft."):
            merge_lora_layers(child)
            continue
        layer: Any = child
        if hasattr(layer, "unload_and_optionally_merge_module"):
            merged = layer.unload_and_optionally_merge_module(
                merge=True, safe_merge=False, adapter_names=None
            )
        else:
            if not (layer.merged or layer.disable_adapters):
                layer.merge()
            merged = layer.get_base_layer()
        setattr(module, name, merged)

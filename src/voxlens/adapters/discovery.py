"""Discovery of transformers speech networks inside any module, such as a user's LightningModule."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from voxlens.adapters.base import has_children
from voxlens.adapters.encoder_decoder import EncoderDecoderAdapter
from voxlens.adapters.layers import LayerSpec
from voxlens.adapters.registry import ADAPTERS
from voxlens.core.contract import Tap


def list_network_layers(module: nn.Module) -> list[LayerSpec]:
    """Return the layers of `module` if it is the encoder or decoder of a registered architecture."""
    config = vars(module).get("config")
    model_type = getattr(config, "model_type", "")
    if model_type not in ADAPTERS or not ADAPTERS[model_type].is_discoverable:
        return []
    adapter = ADAPTERS[model_type](config)
    if has_children(module, adapter.encoder_children):
        return adapter.list_layers(module)
    if isinstance(adapter, EncoderDecoderAdapter) and has_children(module, adapter.decoder_children):
        return adapter.list_decoder_layers(module)
    return []


def _iter_networks(model: nn.Module) -> Iterator[tuple[str, Any, list[LayerSpec]]]:
    for path, module in model.named_modules():
        if layers := list_network_layers(module):
            yield path, module, layers


def _count_decoder_tokens(pad_token_id: int | None, batch: Any) -> Tensor | None:
    """Return the number of decoder tokens in each row, if `batch` uses transformers' key names."""
    if not isinstance(batch, Mapping):
        return None
    if "decoder_attention_mask" in batch:
        return batch["decoder_attention_mask"].sum(1)
    if "decoder_input_ids" in batch:
        mask = batch["decoder_input_ids"] != pad_token_id
    elif "labels" in batch:
        mask = batch["labels"] >= 0
    else:
        return None
    return (mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1)


def find_taps(model: nn.Module) -> list[Tap]:
    """Return taps for the layers of every speech network in `model`.

    If layer names collide, as for a teacher and its student, each is prefixed with its network's path.
    """
    networks = list(_iter_networks(model))
    names = [layer.name for _, _, layers in networks for layer in layers]
    taps = []
    for path, network, layers in networks:
        prefix = f"{path}." if len(set(names)) < len(names) else ""
        sample_rate = ADAPTERS[network.config.model_type](network.config).sample_rate
        for layer in layers:
            lengths = None if layer.timing else partial(_count_decoder_tokens, network.config.pad_token_id)
            taps.append(replace(layer.to_tap(sample_rate), name=prefix + layer.name, lengths=lengths))
    return taps


def draw_random_weights(model: nn.Module) -> dict[str, Tensor] | None:
    """Draw new weights for the speech networks in `model`, from torch's global generator.

    Returns:
        The parameters and buffers, by their names in `model`. None if it has no such network, or if one has
        modules that its config does not describe, such as LoRA layers.
    """
    replacements: dict[int, Tensor] = {}
    for _, network, _ in _iter_networks(model):
        random_tensors = _get_tensors(type(network)(network.config))
        for name, tensor in _get_tensors(network).items():
            if name not in random_tensors or random_tensors[name].shape != tensor.shape:
                return None
            replacements[id(tensor)] = random_tensors[name].detach()
    tensors = _get_tensors(model).items()
    return {name: replacements[id(tensor)] for name, tensor in tensors if id(tensor) in replacements} or None


def _get_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))

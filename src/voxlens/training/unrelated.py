"""An independent random initialization of a model that provides none."""

from collections.abc import Callable
from itertools import chain

import torch
from lightning.pytorch import LightningModule

from voxlens.adapters.discovery import list_network_layers
from voxlens.callbacks.activations.state import isolate_rng
from voxlens.core.contract import HasUnrelated
from voxlens.zoo.checkpoint import CheckpointMetadata, build_model


def make_unrelated_factory(
    module: LightningModule, metadata: CheckpointMetadata
) -> Callable[[], LightningModule] | None:
    """Return a function that rebuilds the model from its settings, or None if its shapes would differ.

    It is also None if the model has its own factory, or a Hugging Face config that provides one.
    """
    if isinstance(module, HasUnrelated) or any(list_network_layers(part) for part in module.modules()):
        return None

    def make_module() -> LightningModule:
        new_module = type(module)(**metadata.settings)
        if metadata.summary:
            build_model(new_module, metadata.summary, metadata.seed)
        new_module.configure_model()
        return new_module

    try:
        with isolate_rng(module.device):
            return make_module if _get_shapes(make_module()) == _get_shapes(module) else None
    except Exception:  # An instance may have been made with arguments that it didn't keep.
        return None


def _get_shapes(module: LightningModule) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in chain(module.named_parameters(), module.named_buffers())}

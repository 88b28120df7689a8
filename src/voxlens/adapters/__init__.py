"""An adapter for each pretrained architecture: its layers, frame timing, preprocessing and decoding.

Importing this package does not import transformers.
"""

from voxlens.adapters.base import ArchitectureAdapter
from voxlens.adapters.discovery import draw_random_weights, find_taps
from voxlens.adapters.encoder_decoder import EncoderDecoderAdapter
from voxlens.adapters.layers import FrameTiming, LayerSpec, list_convolution_layers, list_transformer_layers
from voxlens.adapters.registry import ADAPTERS

__all__ = [
    "ADAPTERS",
    "ArchitectureAdapter",
    "EncoderDecoderAdapter",
    "FrameTiming",
    "LayerSpec",
    "draw_random_weights",
    "find_taps",
    "list_convolution_layers",
    "list_transformer_layers",
]

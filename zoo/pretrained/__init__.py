"""Hugging Face speech models under the analysis contract. voxlens.adapters describes the architectures."""

from voxlens.zoo.pretrained.loading import (
    is_hub_name,
    is_transformers_model,
    make_missing_source_error,
    split_language,
)
from voxlens.zoo.pretrained.model import Pretrained, load_pretrained, wrap_pretrained

__all__ = [
    "Pretrained",
    "is_hub_name",
    "is_transformers_model",
    "load_pretrained",
    "make_missing_source_error",
    "split_language",
    "wrap_pretrained",
]

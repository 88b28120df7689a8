"""User-supplied data in place of a corpus: a LightningDataModule, loaders, or the model's methods."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.utterance import SPLITS
from voxlens.zoo.registry import is_file_spec

PYTHON_DATA = "(given in Python)"
"""The value of `data.corpus` for data that was a Python object."""
MODEL_LOADERS = "(the model's own)"
"""The value of `data.corpus` for the model's `train_dataloader` method."""


def is_user_data(corpus: object) -> bool:
    """Return whether this value of `data.corpus` denotes user-supplied data."""
    return corpus in (PYTHON_DATA, MODEL_LOADERS) or is_file_spec(corpus)


def as_datamodule(data: Any) -> LightningDataModule:
    """Wrap a training loader, or a tuple or mapping of loaders by split, in a LightningDataModule."""
    if isinstance(data, LightningDataModule):
        return data
    if isinstance(data, tuple | list) and 0 < len(data) <= len(SPLITS) and isinstance(data[0], DataLoader):
        data = dict(zip(SPLITS, data, strict=False))
    datamodule = LightningDataModule()
    for split, loader in (data if isinstance(data, Mapping) else {"train": data}).items():
        if loader is None:
            continue
        if isinstance(loader, Dataset) or not hasattr(loader, "__iter__"):
            raise VoxlensError(
                f"`data` got a {type(loader).__name__} for {split}. It takes a corpus's settings as a dict, "
                "a lightning.pytorch.LightningDataModule, or DataLoaders as (train, val)."
            )
        setattr(datamodule, f"{split}_dataloader", partial(_return_loader, loader))
    return datamodule


def _return_loader(loader: Any) -> Any:
    return loader


def split_data(data: Any) -> tuple[dict[str, Any] | None, Any]:
    """Return the `data` argument as (settings, None) or as (None, object)."""
    if isinstance(data, str):
        return {"corpus": data}, None
    if isinstance(data, os.PathLike):
        return {"root": data}, None
    if isinstance(data, Mapping) and not (data and data.keys() <= set(SPLITS)):
        return dict(data), None
    return None, data

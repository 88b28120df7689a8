"""Initialization of a model from another run's weights."""

from fnmatch import fnmatchcase

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from voxlens.core.errors import VoxlensError
from voxlens.datamodules.summary import Summary
from voxlens.zoo.checkpoint import Checkpoint


def match_rows(table: Tensor, old: list[str], new: list[str]) -> Tensor:
    """Reorder a table that has a row for each name. New names get the mean of the old rows."""
    rows = dict(zip(old, table, strict=True))
    return torch.stack([rows.get(name, table.mean(0)) for name in new])


def transfer_weights(source: Checkpoint, module: LightningModule, summary: Summary | None) -> None:
    """Load `source` into a model that may know other speakers and phones."""
    old, current = source.metadata.summary, module.state_dict()
    weights = dict(source.contents["state_dict"])
    for kind in ("speaker", "phone") if old and summary else ():
        old_names, new_names = getattr(old, f"{kind}s"), getattr(summary, f"{kind}s")
        patterns = getattr(module, f"{kind}_tables", ())
        for name, table in weights.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns):
                weights[name] = match_rows(table, old_names, new_names)
    shapes = [{name: tuple(values.shape) for name, values in side.items()} for side in (weights, current)]
    if mismatches := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
        name = mismatches[0]
        raise VoxlensError(
            f"--init_from: {source.path} is another network. {name} is "
            f"{shapes[0].get(name, 'missing')} there and {shapes[1].get(name, 'missing')} here. "
            "Give the model the same size settings."
        )
    module.load_state_dict(weights)

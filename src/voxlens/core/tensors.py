"""Access to the tensors in nested batches and module outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence


def iterate_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested tuples, lists, mappings and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from iterate_tensors(list(value.values()))
    elif is_dataclass(value):
        yield from iterate_tensors([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, tuple | list):
        for part in value:
            yield from iterate_tensors(part)


def view_bytes(tensor: Tensor) -> Tensor:
    """Return the tensor's values in row-major order as flat uint8, on its own device."""
    return tensor.detach().flatten().contiguous().view(torch.uint8)


def unpack_output(output: Any) -> tuple[Tensor | None, Tensor | None]:
    """Return the first floating-point tensor in `output`, and its lengths if it was packed."""
    first = output[0] if type(output) in (tuple, list) and output else output
    if isinstance(first, PackedSequence):
        return pad_packed_sequence(first, batch_first=True)
    return next((tensor for tensor in iterate_tensors(output) if tensor.is_floating_point()), None), None

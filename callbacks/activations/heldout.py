"""The fixed held-out set: its utterances and folds, and where each row's padding starts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from voxlens.callbacks.statistics.folds import FOLDS, assign_folds
from voxlens.callbacks.statistics.origins import Origins, encode_keys
from voxlens.core.contract import Contents
from voxlens.core.errors import VoxlensError
from voxlens.core.tensors import iterate_tensors
from voxlens.datamodules.batch import Batch

MIN_PADDING_REPEATS = 4
"""A closing frame that repeats this often is padding, whatever it holds."""


@dataclass
class HeldOutBatch:
    """A held-out batch of B rows and what is known of it, all on the CPU."""

    index: int
    """Its index in the held-out set."""
    data: Any
    contents: Contents
    utterances: Tensor
    """(B,) each row's utterance, numbered from 0 over the whole set."""
    folds: Tensor
    """(B,) each row's fold, below `FOLDS`. An utterance has one fold, on any number of ranks."""
    unpadded_fractions: Tensor
    """(B,) the fraction of each row of the model's input that comes before its padding."""
    main_input: Tensor | None
    """(B, ...) the input whose padding stands for the batch's."""

    @property
    def row_size(self) -> float:
        """Input values in a row, padding included."""
        return 1 if self.main_input is None else self.main_input.numel() / len(self.unpadded_fractions)

    @property
    def durations(self) -> Tensor:
        """(B,) seconds where the lengths are stated, and otherwise input values before the padding."""
        lengths = self.contents.lengths
        return (
            self.unpadded_fractions * self.row_size
            if lengths is None
            else torch.as_tensor(lengths).double().cpu()
        )


def _get_main_input(batch: Any) -> Tensor | None:
    """Return a voxlens batch's mask, a mapping's largest real-valued input, or else the first input."""
    if isinstance(batch, Batch):
        return batch.mask
    first = batch[0] if type(batch) in (tuple, list) and batch else batch
    if isinstance(first, PackedSequence):
        return pad_packed_sequence(first, batch_first=True)[0]
    tensors = [tensor for tensor in iterate_tensors(batch) if tensor.ndim]
    if isinstance(batch, Mapping):  # The order of its keys means nothing.
        tensors.sort(key=lambda tensor: -tensor.numel() * tensor.is_floating_point())
    return max(tensors, key=lambda tensor: tensor.ndim > 1, default=None)


def build_held_out_batches(
    batches: Sequence[Any], get_contents: Callable[[Any], Contents], time_major: bool = False
) -> list[HeldOutBatch]:
    """Index the utterances and assign them to folds, keeping sentences and recordings together."""
    index_by_id: dict[object, int] = {}
    items = []
    for index, batch in enumerate(batches):
        contents, values = get_contents(batch), _get_main_input(batch)
        if time_major and values is not None:
            values = values.transpose(0, 1)
        if not isinstance(contents, Contents):
            raise VoxlensError(f"`contents` must return a Contents, not a {type(contents).__name__}.")
        sized = next((part for part in (contents.ids, contents.lengths, values) if part is not None), None)
        if sized is None:
            raise VoxlensError("A held-out batch holds no tensor. Give its `ids` through `contents=`.")
        ids: Any = contents.ids
        if ids is None:
            ids = [(index, row) for row in range(len(sized))]
        ids = ids.tolist() if isinstance(ids, Tensor) else ids
        utterances = torch.tensor([index_by_id.setdefault(name, len(index_by_id)) for name in ids])
        filled = _get_unpadded_fractions(batch, values, contents, len(ids))
        if contents.recordings is not None and len(contents.recordings) != len(ids):
            raise VoxlensError(
                f"Contents.recordings has {len(contents.recordings)} entries for a batch of {len(ids)} rows. "
                "Give one for each row."
            )
        items.append(HeldOutBatch(index, batch, contents, utterances, utterances, filled, values))
    if items:
        origins = Origins.from_contents(
            [item.contents for item in items], [item.utterances for item in items]
        )
        folds = assign_folds(encode_keys(origins.group_by(origins.choose_default_factors(FOLDS)).tolist()))
        for item, item_folds in zip(
            items, folds.split([len(item.utterances) for item in items]), strict=True
        ):
            item.folds = item_folds
    return items


def get_row_offsets(items: Sequence[HeldOutBatch]) -> Tensor:
    """Return the (batches + 1,) offsets of each batch's first row, and the total row count."""
    return torch.tensor([0, *(len(item.utterances) for item in items)]).cumsum(0)


def infer_unpadded_fractions(values: Tensor) -> Tensor:
    """Return the (rows,) fraction of each row before a constant final stretch, on any axis."""
    rows, values = len(values), values.cpu()
    candidates = []
    for axis, size in enumerate(values.shape[1:], 1):
        frames = values.movedim(axis, 1).reshape(rows, size, -1)
        last = frames[:, -1]
        used = frames != last[:, None]
        ends = (used.any(2) * torch.arange(1, size + 1)).amax(1)
        # A frame of one value is always flat, so there only zeros count.
        flat = (last == (last[:, :1] if last.shape[1] > 1 else 0)).all(1)
        # Normalising after padding leaves a frame that isn't flat, or isn't zero.
        padded = flat | ((ends > 0) & (size - ends >= MIN_PADDING_REPEATS))
        fractions = torch.where(padded, ends, size).double() / size
        if not ends[padded].any():
            continue
        # Sparse features, such as one-hot ones, end in zeros too. Time is mostly the longest axis.
        dense = used[padded].float().mean() > 0.5 * fractions[padded].mean()
        if dense or (size == max(values.shape[1:]) and ((values != 0) & (values != 1)).any()):
            candidates.append(fractions)
    # Padding differs from row to row, as the empty top bands of narrowband speech don't.
    unpadded = torch.ones(rows, dtype=torch.float64)
    return max(
        candidates,
        key=lambda candidate: (float(candidate.max() - candidate.min()), -float(candidate.mean())),
        default=unpadded,
    )


def infer_token_lengths(tokens: Tensor) -> Tensor:
    """Return the (rows,) lengths of (rows, T) ids before the padding: the longest final run's id."""
    tokens, size = tokens.cpu(), tokens.shape[1]
    runs = (tokens == tokens[:, -1:]).flip(1).cumprod(1).sum(1)
    padding = tokens[runs.argmax(), -1]
    # One closing token isn't padding, and a row that holds nothing else is a prompt of fixed length.
    padded = (tokens[:, -1] == padding) & (runs.max() > 1) & (runs < size)
    return size - runs * padded


def _get_unpadded_fractions(batch: Any, values: Tensor | None, contents: Contents, rows: int) -> Tensor:
    """Return the fraction of each row before its padding, from the lengths, a mask or the input itself."""
    lengths = None if contents.lengths is None else torch.as_tensor(contents.lengths).double().cpu()
    if lengths is not None and (waveform := contents.waveform) is not None:
        return (lengths / (waveform.values.shape[1] * waveform.hop)).clamp(max=1)
    observed_fractions = torch.ones(rows, dtype=torch.float64)
    if values is not None and len(values) == rows and values.numel():
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] in values.shape[1:]:
            values = mask
        observed_fractions = infer_unpadded_fractions(values)
    return observed_fractions if lengths is None else lengths / lengths.max() * observed_fractions.max()

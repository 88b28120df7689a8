"""A trial forward pass that infers each tapped layer's axes and the source of its lengths."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from voxlens.callbacks.activations.heldout import HeldOutBatch, infer_unpadded_fractions
from voxlens.callbacks.activations.layers import Layer
from voxlens.callbacks.activations.loaders import map_tensors
from voxlens.core.contract import Tap
from voxlens.core.tensors import iterate_tensors, unpack_output

MAX_CALLS = 8
"""A module that is called more often in one pass is treated as a recurrent cell, and is not read."""
NORMS_WITH_STATISTICS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
UNITS_SECOND = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.GroupNorm, *NORMS_WITH_STATISTICS),
)
UNITS_LAST = (nn.Linear, nn.Embedding, nn.RNNBase, nn.MultiheadAttention)

BatchRunner = Callable[[HeldOutBatch], object]


@dataclass(frozen=True)
class _AxisHint:
    """The most recently called module whose type determines its unit axis."""

    module: nn.Module
    shape: torch.Size
    unit_axis: int


class _AmbiguousAxesError(Exception):
    """An output's axes cannot be inferred. The message gives the reason."""


def _infer_unit_axis(module: nn.Module, shape: torch.Size, hint: _AxisHint | None) -> int:
    if len(shape) == 2:
        return 1
    if hint is not None:
        submodules = list(module.modules())
        is_builtin = all(type(part).__module__.startswith("torch.nn") for part in submodules)
        if hint.module is module or (
            is_builtin and hint.module in submodules and len(shape) == len(hint.shape)
        ):
            return hint.unit_axis
        width = hint.shape[hint.unit_axis]
        other_sizes = [size for axis, size in enumerate(hint.shape) if axis not in (0, hint.unit_axis)]
        for units in (width, width / 2):  # A gate halves the width.
            axes = [axis for axis in range(1, len(shape)) if shape[axis] == units]
            if units in other_sizes or len(axes) > 1:
                break
            if axes:
                return axes[0]
    raise _AmbiguousAxesError(f"any axis of its output {tuple(shape)} could hold the units. Give `unit_axis`")


def _infer_layer(
    tap: Tap, call: int, output: Any, item: HeldOutBatch, padded: bool, hint: _AxisHint | None
) -> Layer:
    values, packed = unpack_output(output)
    if values is None or values.ndim < 2:
        raise _AmbiguousAxesError("its output has no real-valued tensor of two or more axes")
    assert isinstance(tap.module, nn.Module)
    shape, rows = values.shape, len(item.folds)
    tap_axes = [axis for axis in (tap.unit_axis, tap.time_axis) if axis is not None]
    if len({axis % len(shape) for axis in tap_axes if -len(shape) <= axis < len(shape)}) < len(tap_axes):
        raise _AmbiguousAxesError(f"its output {tuple(shape)} doesn't have the separate axes {tap_axes}")
    unit = _infer_unit_axis(tap.module, shape, hint) if tap.unit_axis is None else tap.unit_axis % len(shape)
    time = None if tap.time_axis is None else tap.time_axis % len(shape)
    free_axes = [axis for axis in range(len(shape)) if axis not in (unit, time)]
    batch_axes = [axis for axis in free_axes[:2] if shape[axis] == rows]
    time_first = packed is None and not all(getattr(m, "batch_first", True) for m in tap.module.modules())
    batch = batch_axes[-1 if time_first else 0] if batch_axes else None
    if batch is None and rows > 1:
        raise _AmbiguousAxesError(
            f"no axis of its output {tuple(shape)} matches the batch's {rows} rows. "
            "Tap a module that keeps the rows separate, or pass their `ids` through `contents`"
        )
    free_axes = [axis for axis in free_axes if axis != batch]
    if time is None and free_axes:
        if len(free_axes) > 1 and (padded or tap.hop is not None):
            raise _AmbiguousAxesError(
                f"more than one axis of its output {tuple(shape)} could be time. Give `time_axis`"
            )
        time = free_axes.pop()
    name = f"{tap.name}#{call + 1}" if call else tap.name
    bands = torch.Size(shape[axis] for axis in free_axes).numel()
    positions = 1 if time is None else shape[time]
    return Layer(name, tap, tap.module, call, batch, time, unit, shape[unit], bands, positions, item.row_size)


def is_time_major(model: nn.Module, item: HeldOutBatch, run: BatchRunner) -> bool:
    """Return whether the input is (time, rows, ...), judging by the modules with a known batch axis."""
    assert item.main_input is not None
    batch_sizes = set()

    def record_batch_size(module: nn.Module, inputs: Any, output: Any) -> None:
        values, packed = unpack_output(output)
        if values is not None and values.ndim > 2:
            batch_sizes.add(values.shape[packed is None and not getattr(module, "batch_first", True)])

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, (nn.RNNBase, nn.MultiheadAttention, *UNITS_SECOND)):
                hooks.enter_context(module.register_forward_hook(record_batch_size))
        run(item)
    return batch_sizes == {item.main_input.shape[1]}


def infer_layers(
    model: nn.Module, taps: Sequence[Tap], item: HeldOutBatch, padded: bool, run: BatchRunner
) -> tuple[list[Layer], dict[str, str]]:
    """Return the layers in execution order, and by name the reason why any other called tap is unreadable."""
    candidates: list[Layer] = []
    problems: dict[str, str] = {}
    calls: Counter[str] = Counter()
    hint: _AxisHint | None = None
    tokens: dict[nn.Embedding, Tensor] = {}
    preceding_embeddings: dict[str, list[nn.Embedding]] = {}

    def record_axis_hint(module: nn.Module, inputs: Any, output: Any) -> None:
        nonlocal hint
        values, _ = unpack_output(output)
        if values is not None:
            hint = _AxisHint(module, values.shape, 1 if isinstance(module, UNITS_SECOND) else values.ndim - 1)
        if isinstance(module, nn.Embedding) and _are_tokens(inputs, item):
            tokens[module] = inputs[0]

    def record_layer(tap: Tap, module: nn.Module, inputs: Any, output: Any) -> None:
        try:
            if calls[tap.name] == MAX_CALLS:
                raise _AmbiguousAxesError(
                    f"it runs over {MAX_CALLS} times in a pass. Tap the module that contains it"
                )
            layer = _infer_layer(tap, calls[tap.name], output, item, padded, hint)
            depth_count = module.num_layers if isinstance(module, nn.LSTM | nn.GRU | nn.RNN) and inputs else 1
            candidates.extend(
                replace(layer, name=f"{layer.name}.l{n - 1}", depth=n) for n in range(1, depth_count)
            )
            candidates.append(layer)
            preceding_embeddings.setdefault(tap.name, list(tokens))
        except _AmbiguousAxesError as reason:
            problems[tap.name] = str(reason)
        calls[tap.name] += 1

    with ExitStack() as hooks:
        for module in model.modules():
            one_axis_norm = isinstance(module, nn.LayerNorm) and len(module.normalized_shape) == 1
            if one_axis_norm or isinstance(module, UNITS_SECOND + UNITS_LAST):
                hooks.enter_context(module.register_forward_hook(record_axis_hint))
        for tap in taps:
            assert isinstance(tap.module, nn.Module)
            hooks.enter_context(tap.module.register_forward_hook(partial(record_layer, tap)))
        run(item)
    layers = [layer for layer in candidates if layer.tap.name not in problems]
    unresolved_layers = [layer for layer in layers if _may_follow_another_input(layer, item)]
    input_embeddings = _find_input_embeddings(tokens, item, run) if unresolved_layers and tokens else set()
    for layer in unresolved_layers:
        embeddings = [
            embedding
            for embedding in preceding_embeddings[layer.tap.name]
            if embedding in input_embeddings and tokens[embedding].shape[1] == layer.positions
        ]
        follows = embeddings[0] if embeddings else _find_input_sequence(layer, item)
        if follows is not None:
            layers[layers.index(layer)] = replace(
                layer, tap=replace(layer.tap, hop=None), length_source=follows
            )
    return layers, problems


def _are_tokens(inputs: Sequence[Any], item: HeldOutBatch) -> bool:
    """Return whether an embedding's input holds token ids for each row, as opposed to position indices."""
    ids = inputs[0] if inputs else None
    if not isinstance(ids, Tensor) or ids.ndim != 2 or len(ids) != len(item.folds):
        return False
    return not bool((ids.diff() == 1).all())


def _may_follow_another_input(layer: Layer, item: HeldOutBatch) -> bool:
    """Return False if the tap defines the lengths, or if the positions match the main input's."""
    main = item.main_input
    if layer.time_axis is None or layer.get_tap_lengths(item) is not None or main is None:
        return False
    if layer.tap.hop is not None and item.contents.lengths is not None:
        padded_seconds = float(item.durations.max() / item.unpadded_fractions.max())
        return layer.tap.offset + layer.positions * layer.tap.hop < 0.8 * padded_seconds
    return not main.is_floating_point() or layer.positions not in main.shape[-1:]


def _find_input_embeddings(
    tokens: dict[nn.Embedding, Tensor], item: HeldOutBatch, run: BatchRunner
) -> set[nn.Embedding]:
    """Return the embeddings whose ids do not depend on the audio, which excludes a quantizer's codes."""
    unchanged = set()

    def compare_tokens(module: nn.Embedding, inputs: Any) -> None:
        if inputs and torch.equal(inputs[0], tokens[module]):
            unchanged.add(module)

    def add_noise(values: Tensor) -> Tensor:
        return (
            values + torch.rand_like(values) * values.std()
            if values.is_floating_point() and values.ndim > 1
            else values
        )

    with ExitStack() as hooks:
        for module in tokens:
            hooks.enter_context(module.register_forward_pre_hook(compare_tokens))
        run(replace(item, data=map_tensors(item.data, add_noise)))
    return unchanged


def _find_input_sequence(layer: Layer, item: HeldOutBatch) -> int | None:
    """Return the index of another sequence in the batch with as many frames as `layer` has positions."""
    main = item.main_input
    assert main is not None
    for index, values in enumerate(iterate_tensors(item.data)):
        is_sequence = values.is_floating_point() and values.ndim > 2 and len(values) == len(item.folds)
        has_same_length = (
            is_sequence and layer.positions in values.shape[1:] and layer.positions not in main.shape[1:]
        )
        if (
            has_same_length
            and layer.tap.hop is None
            and (not main.is_floating_point() or (infer_unpadded_fractions(values) < 1).any())
        ):
            return index
    return None

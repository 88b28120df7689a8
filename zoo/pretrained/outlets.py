"""Hook points that expose a network's layers as one unpadded batch, however many passes compute them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from voxlens.adapters import LayerSpec
from voxlens.adapters.layers import get_first_output
from voxlens.core.contract import Tap
from voxlens.core.errors import VoxlensError
from voxlens.core.torch_private import has_hooks
from voxlens.zoo.pretrained.windows import FrameRange, join_frames

TRACE_BATCH_SIZE = 2
"""Above 1, so that an output that is broadcast over the batch is recognized."""


@dataclass(frozen=True)
class ForwardPass:
    """One call of the network.

    Attributes:
        run: Makes the call.
        get_frame_ranges: Returns, for a layer, the part of the batch that each row of the call computes.
    """

    run: Callable[[], Tensor]
    get_frame_ranges: Callable[[LayerSpec], Sequence[FrameRange]]


class TappedNetwork(nn.Module):
    """A transformers network with an outlet for each layer.

    An outlet is an identity module through which the layer's (rows, time, units) output for the whole batch
    passes once. Hooks go on the outlets, since the network's own modules see windows and padding.

    Attributes:
        network: The transformers module.
        layers: The layers that its adapter lists.
        outlets: The outlets, by layer name.
    """

    def __init__(self, network: Any, layers: Sequence[LayerSpec]) -> None:
        super().__init__()
        self.network, self.layers = network, list(layers)
        self.outlets = nn.ModuleDict({layer.name: nn.Identity() for layer in layers})
        self._routed_layers = list(layers)  # In execution order, with those that `route_taps` adds.

    def make_tap(self, layer: LayerSpec) -> Tap:
        """Return a tap on the outlet of `layer`, with its timing and lengths."""
        raise NotImplementedError

    def run_trace(self) -> None:
        """Run `network` once on `TRACE_BATCH_SIZE` arbitrary rows."""
        raise NotImplementedError

    def list_taps(self) -> list[Tap]:
        """Return a tap for each of `layers`."""
        return [self.make_tap(layer) for layer in self.layers]

    def list_hooked_layers(self) -> list[LayerSpec]:
        """Return the layers whose outlets have hooks, in execution order."""
        return [layer for layer in self._routed_layers if has_hooks(self.outlets[layer.name])]

    def route_taps(self, taps: Sequence[Tap]) -> list[Tap]:
        """Move each tap on a module of `network` to an outlet, and return the others unchanged.

        Raises:
            VoxlensError: If such a module's output does not have the frames of one of `layers`.
        """
        inner_modules = {self, *self.network.modules()}
        unrouted_modules = inner_modules - {layer.module for layer in self._routed_layers}
        self._add_outlets([tap for tap in taps if tap.module in unrouted_modules])
        routed: dict[object, Tap] = {layer.module: self.make_tap(layer) for layer in self._routed_layers}
        return [
            replace(routed[tap.module], name=tap.name) if tap.module in inner_modules else tap for tap in taps
        ]

    def _add_outlets(self, taps: Sequence[Tap]) -> None:
        """Add an outlet for each tap's module, with the timing of the layer that has as many frames."""
        if not taps:
            return
        names = {tap.module: tap.name for tap in taps if isinstance(tap.module, nn.Module)}
        shapes = self._trace_shapes([*(layer.module for layer in self._routed_layers), *names])
        by_frame_count = {shapes[layer.module][0][3 - layer.unit_axis]: layer for layer in self.layers}
        for module, name in names.items():
            shape = shapes[module][0] if len(shapes.get(module, [])) == 1 else ()
            is_batched = len(shape) == 3 and shape[0] == TRACE_BATCH_SIZE
            time_axes = [axis for axis in (1, 2) if is_batched and shape[axis] in by_frame_count]
            if len(time_axes) != 1:
                raise VoxlensError(
                    f"Can't read layer {name}: it does not return one (batch, time, units) tensor with the "
                    f"frames of a known layer. Select a module that contains it, or one of "
                    f"{self.layers[0].name}..{self.layers[-1].name}."
                )
            reference = by_frame_count[shape[time_axes[0]]]
            key = f"module{len(self.outlets)}"
            self.outlets[key] = nn.Identity()
            self._routed_layers.append(
                LayerSpec(key, module, reference.timing, reference.group, "", unit_axis=3 - time_axes[0])
            )
            self._routed_layers.sort(key=lambda layer: list(shapes).index(layer.module))

    def _trace_shapes(self, modules: Sequence[nn.Module]) -> dict[nn.Module, list[tuple[int, ...]]]:
        """Return the output shape of each call of `modules`, with the modules in execution order."""
        shapes = defaultdict(list)

        def record_shape(module: nn.Module, inputs: Any, output: Any) -> None:
            values = get_first_output(output)
            shapes[module].append(tuple(values.shape) if isinstance(values, Tensor) else ())

        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(record_shape))
            self.run_trace()
        return shapes

    def run_passes(self, passes: Sequence[ForwardPass], row_count: int) -> list[Tensor]:
        """Run `passes`, and send each hooked layer's output through its outlet exactly once.

        If a hook on an outlet replaces that output or edits it in place, the later layers read the result.
        With one pass that is free. With several, all of them are repeated for each replacement.
        """
        layers = self.list_hooked_layers()
        pending_layers = set(layers)
        replacements: dict[LayerSpec, Tensor] = {}
        parts: dict[LayerSpec, list[tuple[FrameRange, Tensor]]] = defaultdict(list)

        def call_outlet(layer: LayerSpec) -> bool:
            """Return whether a hook changed the layer's output."""
            layer_parts = parts.pop(layer)
            # A single window needs no copy, so an in-place edit reaches the network directly.
            is_view = row_count == len(passes) == len(layer_parts) == 1 and len(layer_parts[0][1]) > 0
            joined = layer_parts[0][1][None] if is_view else join_frames(layer_parts, row_count)
            pending_layers.remove(layer)
            output = self.outlets[layer.name](joined)
            is_edited = not is_view and not all(
                joined[frame_range.row, frame_range.row_slice].equal(values)
                for frame_range, values in layer_parts
            )
            if output is not joined or is_edited:
                replacements[layer] = output
            return layer in replacements

        def hook(layer: LayerSpec, forward_pass: ForwardPass, module: Any, inputs: Any, output: Any) -> Any:
            values = get_first_output(output).transpose(layer.unit_axis, 2)
            frame_ranges = list(enumerate(forward_pass.get_frame_ranges(layer)))
            if layer in pending_layers:
                for index, frame_range in frame_ranges:
                    frames = values[index, frame_range.window_slice]
                    # The network may overwrite its output before the last pass ends.
                    parts[layer].append((frame_range, frames.clone() if len(passes) > 1 else frames))
                if len(passes) == 1:
                    call_outlet(layer)
            if layer not in replacements:
                return None
            values = values.clone()
            for index, frame_range in frame_ranges:
                values[index, frame_range.window_slice] = replacements[layer][
                    frame_range.row, frame_range.row_slice
                ]
            values = values.transpose(layer.unit_axis, 2)
            return (values, *output[1:]) if isinstance(output, tuple) else values

        while True:
            outputs = []
            for forward_pass in passes:
                with ExitStack() as hooks:
                    for layer in layers:
                        layer_hook = partial(hook, layer, forward_pass)
                        hooks.enter_context(layer.module.register_forward_hook(layer_hook))
                    outputs.append(forward_pass.run())
            if not any(call_outlet(layer) for layer in layers if layer in parts):
                return outputs
            parts.clear()

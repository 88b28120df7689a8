"""Descriptions of a pretrained network's layers and of their frame timing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from voxlens.core.contract import Tap


@dataclass(frozen=True)
class FrameTiming:
    """The position of a layer's frames in the waveform, in samples. The default describes the waveform.

    Attributes:
        hop: The distance between frames.
        span: The minimum input length that yields one frame.
        center: The center of frame 0. Frame `i` is centered on `center + i * hop`.
    """

    hop: int = 1
    span: int = 1
    center: float = 0.0

    def convolve(self, kernel_size: int, stride: int) -> "FrameTiming":
        """Return the timing after a convolution, pooling or STFT without padding."""
        span = self.span + (kernel_size - 1) * self.hop
        return FrameTiming(self.hop * stride, span, span / 2)

    def subsample(self, stride: int) -> "FrameTiming":
        """Return the timing after a strided convolution that is padded by half its kernel on each side."""
        return replace(self, hop=self.hop * stride)

    def count_frames(self, sample_count: int) -> int:
        """Return the number of frames for a waveform of `sample_count` samples."""
        return max(0, (sample_count - self.span) // self.hop + 1)


@dataclass(frozen=True)
class LayerSpec:
    """A layer of a pretrained network.

    Attributes:
        name: The name that `layers=` selects, such as `T3`.
        module: The module whose output, or first output, is the layer.
        timing: None if positions are not times: a decoder's tokens, or an encoder's one vector per window.
        group: The part of the network, such as `front end`, `transformer` or `decoder`.
        description: A few words for the report.
        unit_axis: 2 for an output of (batch, time, units), and 1 for (batch, units, time).
        block: The module that holds the layer's weights, if that is not `module`.
    """

    name: str
    module: nn.Module
    timing: FrameTiming | None
    group: str
    description: str
    unit_axis: int = 2
    block: nn.Module | None = None

    def to_tap(self, sample_rate: int) -> Tap:
        """Convert to a `Tap`, whose timing is in seconds."""
        tap = Tap(self.name, self.module, self.unit_axis, 3 - self.unit_axis, group=self.group)
        tap = replace(tap, weights=self.block or self.module, about=self.description)
        if self.timing is None:
            return tap
        return replace(tap, hop=self.timing.hop / sample_rate, offset=self.timing.center / sample_rate)


def get_first_output(output: Any) -> Any:
    """Return a module's `output`, or its first element if it is a tuple."""
    return output[0] if isinstance(output, tuple) else output


class ModuleInput(nn.Module):
    """Exposes the first argument of `module` to forward hooks, since it may not be any module's output."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.register_input_hook = module.register_forward_pre_hook

    def register_forward_hook(
        self, hook: Any, *, with_kwargs: bool = False, **options: Any
    ) -> RemovableHandle:
        def call_hook(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
            keyword_arguments: tuple[dict[str, Any], ...] = ({},) if with_kwargs else ()
            replacement = hook(self, inputs[:1], *keyword_arguments, inputs[0])
            return None if replacement is None else (replacement, *inputs[1:])

        return self.register_input_hook(call_hook)


class ModuleView(nn.Module):
    """Exposes to forward hooks a (batch, time, units) function of an output that has another layout.

    Args:
        module: The module whose output is a tensor.
        read: Converts that output to (batch, time, units).
        expand: Converts a change of the result of `read` to the change of the output that causes it.
    """

    def __init__(
        self, module: nn.Module, read: Callable[[Tensor], Tensor], expand: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.register_output_hook, self.read, self.expand = module.register_forward_hook, read, expand

    def register_forward_hook(
        self, hook: Any, *, with_kwargs: bool = False, **options: Any
    ) -> RemovableHandle:
        def call_hook(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
            keyword_arguments: tuple[dict[str, Any], ...] = ({},) if with_kwargs else ()
            original = self.read(output)
            values = original.clone()  # The hook may edit it in place.
            replacement = hook(self, inputs, *keyword_arguments, values)
            return output + self.expand((values if replacement is None else replacement) - original)

        return self.register_output_hook(call_hook)


def list_convolution_layers(modules: Iterable[nn.Module], timings: Iterable[FrameTiming]) -> list[LayerSpec]:
    """Describe `modules`, whose outputs are (batch, units, time), as the layers `C1..Ck`."""
    return [
        LayerSpec(f"C{number}", module, timing, "front end", f"convolution {number}", unit_axis=1)
        for number, (module, timing) in enumerate(zip(modules, timings, strict=True), 1)
    ]


def list_transformer_layers(
    blocks: Sequence[nn.Module], timing: FrameTiming | None, final_norm: nn.Module | None = None
) -> list[LayerSpec]:
    """Describe the input of the first block and the output of each, as in transformers' `hidden_states`.

    Args:
        blocks: The transformer blocks, in order.
        timing: Their frame timing, for the layers `T0..Tn`. None gives a decoder's `D0..Dn`.
        final_norm: The module whose output replaces that of the last block, if any.
    """
    prefix, group = ("D", "decoder") if timing is None else ("T", "transformer")
    layers = [LayerSpec(f"{prefix}0", ModuleInput(blocks[0]), timing, group, f"input of the {group}")]
    for number, block in enumerate(blocks, 1):
        layers.append(LayerSpec(f"{prefix}{number}", block, timing, group, f"{group} block {number}"))
    if final_norm is not None:
        description = f"{layers[-1].description}, normalised"
        layers[-1] = replace(layers[-1], module=final_norm, block=blocks[-1], description=description)
    return layers

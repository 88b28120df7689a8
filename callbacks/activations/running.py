"""Feeding a batch to a model at one set of weights, and reading its layers as they run."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.func import functional_call

from voxlens.callbacks.activations.heldout import HeldOutBatch, infer_token_lengths
from voxlens.callbacks.activations.layers import Activation, Layer, run_lower_layers
from voxlens.callbacks.activations.state import Weights, get_device, isolate_model_state
from voxlens.core.contract import Tap
from voxlens.core.errors import VoxlensError

if TYPE_CHECKING:
    from voxlens.callbacks.activations.extractor import ActivationExtractor


def feed_by_default(model: nn.Module, batch: Any) -> object:
    """Call `model` on a tensor, on a mapping's accepted keys, or on a sequence's first element."""
    if isinstance(batch, Mapping):
        accepted = inspect.signature(model.forward).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
            return model(**batch)
        arguments = {key: value for key, value in batch.items() if key in accepted}
        return model(**arguments) if arguments else model(batch)
    return model(batch if isinstance(batch, Tensor) else batch[0])


class _FunctionModule(nn.Module):
    """Wraps a function of a model as `forward`, the only method that `functional_call` can run."""

    def __init__(self, model: nn.Module, function: Callable[[], Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self) -> Any:
        return self.function()


def call_with_weights[T](model: nn.Module, weights: Weights, function: Callable[[], T]) -> T:
    """Call `function` while `weights` replace the parameters and buffers of `model`."""
    prefixed = {f"model.{name}": tensor for name, tensor in weights.items()}
    return functional_call(_FunctionModule(model, function), prefixed)


def read_tap_outputs(model: nn.Module, taps: Sequence[Tap], feed: Callable[[], object]) -> dict[Tap, Tensor]:
    """Call `feed` in evaluation mode and full precision, and return a CPU copy of each tap's output."""
    outputs = {}

    def store_output(tap: Tap, module: nn.Module, inputs: Any, output: Tensor) -> None:
        outputs[tap] = output.to("cpu", copy=True)

    with ExitStack() as hooks, isolate_model_state(model, get_device(model)):
        for tap in taps:
            assert isinstance(tap.module, nn.Module)
            hooks.enter_context(tap.module.register_forward_hook(partial(store_output, tap)))
        feed()
    return outputs


class ModelAtWeights:
    """The model at one set of weights. It is valid inside `ActivationExtractor.use_weights`."""

    def __init__(self, extractor: "ActivationExtractor", weights: Weights) -> None:
        self.extractor, self._weights = extractor, weights

    def run(self, batch: HeldOutBatch, function: Callable[[Any], Any] | None = None) -> Any:
        """Feed the batch to the model, or pass it to `function`, and return the result."""
        call = partial(function or self.extractor.feed, self.extractor.prepare_batch(batch.data))
        return call_with_weights(self.extractor.model, self._weights, call)

    def stream(
        self,
        batch: HeldOutBatch,
        on_activation: Callable[[Activation], object],
        layers: Sequence[Layer] | None = None,
    ) -> Any:
        """Feed the batch, and call `on_activation` with each layer's output as soon as it is computed."""
        pending_layers = {
            layer.name: layer for layer in (self.extractor.layers if layers is None else layers)
        }
        calls: Counter[str] = Counter()
        tokens: dict[object, Tensor] = {}

        def count_tokens(module: nn.Module, inputs: Any) -> None:
            tokens[module] = infer_token_lengths(inputs[0])

        def read_output(layer: Layer, module: nn.Module, inputs: Any, output: Any) -> None:
            if calls[layer.name] == layer.call:
                on_activation(
                    pending_layers.pop(layer.name).make_activation(
                        output, batch, tokens.get(layer.length_source)
                    )
                )
            calls[layer.name] += 1

        def read_inner_output(
            layer: Layer, module: Any, inputs: Any, options: dict[str, Any], output: Any
        ) -> None:
            read_output(layer, module, inputs, run_lower_layers(module, layer.depth or 0, *inputs, **options))

        with ExitStack() as hooks:
            for embedding in {layer.length_source for layer in pending_layers.values()}:
                if isinstance(embedding, nn.Embedding):
                    hooks.enter_context(embedding.register_forward_pre_hook(count_tokens))
            for layer in pending_layers.values():
                is_inner = layer.depth is not None
                layer_hook = partial(read_inner_output if is_inner else read_output, layer)
                hooks.enter_context(layer.module.register_forward_hook(layer_hook, with_kwargs=is_inner))
            result = self.run(batch)
        if pending_layers:
            raise VoxlensError(
                f"Layer {next(iter(pending_layers))} runs for some batches or weights and not for others. "
                "Choose `layers` that always run."
            )
        return result

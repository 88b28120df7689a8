"""How far each layer's weights have moved from their initial values, and the norm of their gradient."""

import math
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from voxlens.callbacks.activations import Layer
from voxlens.callbacks.analysis import Analysis, AnalysisContext
from voxlens.core.measures import Measure
from voxlens.core.results import ResultTable

WEIGHT_CHANGE = Measure(
    "weight_change",
    "Weight change",
    kind="health",
    by_layer=True,
    method="The norm of the change in a layer's weights, divided by the norm of its initial weights.",
)
GRADIENT_NORM = Measure(
    "grad_norm",
    "Gradient norm",
    kind="health",
    by_layer=True,
    method="The norm of the gradient of a layer's weights, before clipping.",
)


def find_layer_parameters(model: nn.Module, layers: Sequence[Layer]) -> dict[str, dict[str, nn.Parameter]]:
    """Return each layer's parameters, by their names in `model`.

    `Tap.weights` may name them. Otherwise a module without parameters, such as an identity that exists to be
    tapped, takes those of the enclosing block, provided that no other layer is in that block.
    """
    names = {parameter: name for name, parameter in model.named_parameters()}
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    tapped_modules = {layer.module for layer in layers}
    layer_parameters = {}
    for layer in layers:
        block, stated = layer.module, layer.tap.weights
        while block in parents and next(block.parameters(), None) is None:
            if tapped_modules & set(parents[block].modules()) != {layer.module}:
                break
            block = parents[block]
        owner = stated if isinstance(stated, nn.Module) else block
        parameters = {names[p]: p for p in owner.parameters() if p in names}
        if stated is None and isinstance(block, nn.RNNBase):
            suffix = rf"_l{(layer.depth or block.num_layers) - 1}(?!\d)"
            parameters = {name: p for name, p in parameters.items() if re.search(suffix, name)}
        elif not isinstance(stated, nn.Module | None):
            parameters = {
                n: p for p, n in names.items() if any(fnmatchcase(n, pattern) for pattern in stated)
            }
        if parameters:
            layer_parameters[layer.name] = parameters
    return layer_parameters


def compute_norm(tensors: Iterable[Tensor]) -> float:
    """Return the Euclidean norm of all the tensors' values together."""
    dense = (tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors)
    return math.hypot(
        *(float(torch.linalg.vector_norm(t.detach().cpu(), dtype=torch.float64)) for t in dense)
    )


class WeightStatistics(Analysis):
    """Each layer's relative weight change and, during training, its gradient norm."""

    controls = ()
    needs_initial_weights = True

    def __init__(self) -> None:
        self.gradient_norms: dict[str, float] = {}

    def setup(self, context: AnalysisContext) -> None:
        super().setup(context)
        self.gradient_norms = {}
        self._parameters = find_layer_parameters(self.extractor.model, self.extractor.layers)

    def record_gradients(self, optimizer: Optimizer, loss_scale: float) -> None:
        """Add the gradients of `optimizer`, divided by `loss_scale`, to `gradient_norms`."""
        # Another optimizer's loss may have left gradients that will never be applied.
        optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        for name, parameters in self._parameters.items():
            gradients = [p.grad for p in parameters.values() if p in optimized and p.grad is not None]
            if gradients:
                norm = compute_norm(gradients) / loss_scale
                self.gradient_norms[name] = math.hypot(self.gradient_norms.get(name, 0.0), norm)

    def compute(self) -> ResultTable:
        table, initial = ResultTable([WEIGHT_CHANGE, GRADIENT_NORM]), self.context.control_weights.initial
        assert initial is not None
        for layer, parameters in self._parameters.items():
            weights = self.extractor.active_weights or parameters
            change = compute_norm(
                weights[name].detach().cpu().double() - initial[name] for name in parameters
            )
            if initial_norm := compute_norm(initial[name] for name in parameters):
                table.add(WEIGHT_CHANGE.key, change / initial_norm, layer=layer)
        for layer, norm in self.gradient_norms.items():
            table.add(GRADIENT_NORM.key, norm, layer=layer)
        return table

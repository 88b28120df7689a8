"""Seeded initialization: weights depend only on the seed and the layer's name, unless `build` sets them."""

import copy
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from voxlens.core.tensors import view_bytes


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator, and restore its state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def get_named_tensors(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    """Return the parameters and buffers that are neither lazy nor on the meta device."""
    named = chain(module.named_parameters(recurse=recurse), module.named_buffers(recurse=recurse))
    return {name: tensor for name, tensor in named if not (is_lazy(tensor) or tensor.is_meta)}


def compute_checksum(tensor: Tensor) -> int:
    """Return the CRC-32 of the tensor's bytes."""
    return zlib.crc32(view_bytes(tensor.detach().to_dense().cpu()).numpy().data)


@contextmanager
def preserve_tensors(layer: nn.Module, tensors: Collection[Tensor]) -> Iterator[None]:
    """Restore `tensors` of `layer` after the block, even if the block replaces them."""
    saved = [(name, t, t.detach().clone()) for name, t in get_named_tensors(layer).items() if t in tensors]
    yield
    for name, tensor, values in saved:
        tensor.detach().copy_(values)
        path, _, attribute = name.rpartition(".")
        if getattr(owner := layer.get_submodule(path), attribute) is not tensor:
            setattr(owner, attribute, tensor)


@contextmanager
def _fill_empty_with_nan() -> Iterator[None]:
    """Enable deterministic mode, in which `torch.empty` returns NaN."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def _is_placeholder(tensor: Tensor) -> bool:
    """Return whether `tensor` is uninitialized or constant, which loaded weights are not."""
    return bool(tensor.isnan().all() or (tensor == tensor.flatten()[:1]).all())


def build_and_find_assigned(model: nn.Module, build: Callable[[], None]) -> set[Tensor]:
    """Call `build`, and return the tensors whose values it loaded or assigned.

    The others still hold what their layer's constructor left there. To tell them apart, each layer's
    `reset_parameters` is repeated from the random state in which the layer was made.
    """
    random_states: dict[nn.Module, Tensor] = {}
    defaults: set[tuple[type, str, int]] = set()

    def record_parameter(layer: nn.Module, name: str, parameter: Tensor) -> None:
        reset = getattr(layer, "reset_parameters", None)
        if reset is None or is_lazy(parameter) or parameter.is_meta or hasattr(layer, name):
            return
        random_states.setdefault(layer, torch.get_rng_state())
        if not reset.__module__.startswith("torch.") and _is_placeholder(parameter):
            defaults.add((type(layer), name, compute_checksum(parameter)))

    def iter_tensor_keys(layer: nn.Module) -> Iterator[tuple[Tensor, tuple[type, str, int]]]:
        for name, tensor in get_named_tensors(layer, recurse=False).items():
            yield tensor, (type(layer), name, compute_checksum(tensor))

    with register_module_parameter_registration_hook(record_parameter), _fill_empty_with_nan():
        build()
    for layer, state in random_states.items():
        with preserve_tensors(layer, set(get_named_tensors(layer).values())):
            torch.set_rng_state(state)
            layer.reset_parameters()  # type: ignore[operator]
            defaults.update(key for _, key in iter_tensor_keys(layer))
    untouched = {
        tensor for layer in model.modules() for tensor, key in iter_tensor_keys(layer) if key in defaults
    }
    return set(get_named_tensors(model).values()) - untouched


def reset_layers(model: nn.Module, seed: int, excluded: set[Tensor]) -> None:
    """Reset every tensor that isn't in `excluded`. Children go first, so that a parent can override them."""
    for name, layer in reversed(list(model.named_modules())):
        tensors = set(get_named_tensors(layer).values())
        if callable(reset := getattr(layer, "reset_parameters", None)) and not tensors <= excluded:
            key = np.random.SeedSequence([seed, zlib.crc32(name.encode())])
            torch.default_generator.manual_seed(int(key.generate_state(1)[0]))
            with preserve_tensors(layer, excluded):
                reset()


def sample_values(tensor: Tensor) -> Tensor:
    """Return up to 128 evenly spaced values of `tensor`."""
    return tensor.detach().to_dense().flatten()[:: 1 + tensor.numel() // 128].cpu().clone()


def find_shared_tensors(model: nn.Module, other: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of `model` that share storage with `other`, as when `build` reads a global."""

    def get_address(tensor: Tensor) -> int:
        return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)

    other_addresses = set(map(get_address, get_named_tensors(other).values()))
    return {
        name: t
        for name, t in get_named_tensors(model).items()
        if t.numel() and get_address(t) in other_addresses
    }


def copy_model[Module: nn.Module](model: Module) -> Module:
    """Deep-copy `model`, including non-leaf tensors such as those of the legacy `weight_norm`."""
    tensors = (
        value for layer in model.modules() for value in vars(layer).values() if isinstance(value, Tensor)
    )
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in tensors if not value.is_leaf})


def redraw_shared(model: nn.Module, seed: int, other: dict[str, Tensor]) -> None:
    """Reinitialize the tensors that equal another seed's, of which `other` holds `sample_values`.

    Those are the weights that both loaded. A parameter that no layer knows how to reset is shuffled.
    Constants, such as a head that starts at zero, are part of the method and stay.
    """
    tensors, shared = get_named_tensors(model), {}
    for name in other.keys() & tensors.keys():
        values = sample_values(tensors[name])
        if len(values[values == other[name]].unique()) > 1:
            shared[tensors[name]] = compute_checksum(tensors[name])
    reset_layers(model, seed, set(tensors.values()) - shared.keys())
    for parameter in model.parameters():
        if parameter in shared and shared[parameter] == compute_checksum(parameter):
            shuffled = parameter.detach().flatten()[torch.randperm(parameter.numel())]
            parameter.detach().copy_(shuffled.view_as(parameter))

"""Resolution of layer names, patterns and `Tap`s to the modules to hook."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Protocol, runtime_checkable

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from voxlens.adapters import find_taps
from voxlens.callbacks.activations.state import isolate_model_state
from voxlens.core.contract import HasTaps, Tap
from voxlens.core.errors import VoxlensError, make_unknown_name_error


@runtime_checkable
class RoutesTaps(Protocol):
    """A model whose inner modules see windows or padding, and so must be read through other modules."""

    def route_taps(self, taps: Sequence[Tap]) -> list[Tap]:
        """Return an equivalent of each tap that has the correct lengths and timing. It may run the model."""


def choose_taps(model: nn.Module, layers: str | Sequence[str | Tap] | None) -> list[Tap]:
    """Resolve `layers` to taps that hold their modules.

    Args:
        model: The model to analyze.
        layers: Each string names one of the model's `analysis_taps()`, or else a module. In a pattern, `*`
            does not match a dot. A `Tap` whose module is a pattern gives one tap for each match, named by
            its path. None selects the model's own taps, or those of a Hugging Face speech network inside
            it, or else its blocks.

    Raises:
        VoxlensError: If a name matches nothing, or two taps have the same name.
    """
    modules = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
    declared = list(model.analysis_taps()) if isinstance(model, HasTaps) else find_taps(model)
    declared_by_module = {modules.get(tap.module, tap.module): tap for tap in declared}

    def resolve_module(tap: Tap) -> list[Tap]:
        if not isinstance(tap.module, str):
            return [tap]
        if tap.module in modules:
            return [replace(tap, module=modules[tap.module])]
        names = [name for name in modules if _matches_pattern(name, tap.module)]
        if not names:
            raise make_unknown_name_error(
                "layer", tap.module, [*(known.name for known in declared), *modules]
            )
        return [replace(tap, name=name, module=modules[name]) for name in names]

    def inherit_settings(tap: Tap) -> Tap:
        """Give a tap without settings those of the declared tap on the same module."""
        if tap != Tap(tap.name, tap.module):
            return tap
        return replace(declared_by_module.get(tap.module, tap), name=tap.name, module=tap.module)

    requested: list[Tap] = []
    if layers is None:
        requested = declared or [Tap(*block) for block in _iter_blocks(model)] or [Tap("output", model)]
    for layer in [layers] if isinstance(layers, str | Tap) else layers or []:
        if isinstance(layer, Tap):
            requested.append(layer)
        else:
            requested += [tap for tap in declared if _matches_pattern(tap.name, layer)] or [Tap(layer, layer)]
    taps = list(
        dict.fromkeys(inherit_settings(tap) for request in requested for tap in resolve_module(request))
    )
    duplicate_names = [name for name, count in Counter(tap.name for tap in taps).items() if count > 1]
    if duplicate_names:
        raise VoxlensError(f"Two layers are named {duplicate_names[0]!r}. Give each Tap a unique name.")
    if isinstance(model, RoutesTaps) and any(tap.module not in declared_by_module for tap in taps):
        with isolate_model_state(model, next(model.parameters()).device):
            return model.route_taps(taps)
    return taps


def _matches_pattern(name: str, pattern: str) -> bool:
    parts, pattern_parts = name.split("."), pattern.split(".")
    return name == pattern or (
        len(parts) == len(pattern_parts) and all(map(fnmatchcase, parts, pattern_parts))
    )


def _is_stack(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(module, ParametrizationList)


def _iter_blocks(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the members of the outermost lists and sequences, and their siblings, that have parameters."""
    for name, child in parent.named_children():
        if name == "parametrizations" or next(child.parameters(), None) is None:
            continue
        contains_blocks = not _is_stack(parent) and any(map(_is_stack, child.modules()))
        if contains_blocks or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _iter_blocks(child, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", child

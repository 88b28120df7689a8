"""Loading of weights files that voxlens did not write, into a network from the user's factory."""

import inspect
import pickle
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from voxlens.callbacks.activations.state import isolate_rng
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.user_files import import_file
from voxlens.sources.module import Factory
from voxlens.zoo.initialization import copy_model

WEIGHTS_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors")
STATE_KEYS = ("state_dict", "model_state_dict", "model")
"""The keys under which a training checkpoint may hold its weights."""


class _Placeholder:
    """Replaces any class or function that a checkpoint names, so that none is imported or called."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_weights_file(path: Path) -> Mapping[str, Any]:
    """Return the contents of a safetensors or `torch.save` file, with placeholders for Python objects."""
    if path.suffix == ".safetensors":
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            return load_file(path)
        except SafetensorError as error:
            raise VoxlensError(f"{path} is damaged, or isn't a checkpoint.") from error
    try:
        is_archive = zipfile.is_zipfile(path)  # Files from before torch 1.6 are not.
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_archive else []
        placeholders: list[Any] = [(type("Placeholder", (_Placeholder,), {}), name) for name in names]
        with torch.serialization.safe_globals(placeholders):
            contents = torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except (pickle.UnpicklingError, EOFError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise VoxlensError(
            f"{path} is damaged, or isn't safe to open: it must hold weights and plain values."
        ) from error
    if not isinstance(contents, Mapping):
        raise VoxlensError(f"{path} holds no weights by name. Save the network's state_dict() in it.")
    return contents


def is_foreign_file(path: Path) -> bool:
    """Return whether `path` is a readable weights file that voxlens did not write."""
    try:
        return "voxlens" not in read_weights_file(path)
    except (VoxlensError, OSError):
        return False


def find_factory(model: Any, hyperparameters: Any = None) -> Factory:
    """Return a function without arguments that builds the network.

    Args:
        model: A class, a function, FILE.py:name of either, or an instance to copy.
        hyperparameters: A Lightning checkpoint's. Those that `model` has parameters for are passed to it.
    """
    if isinstance(model, str):
        file, _, name = model.rpartition(":")
        if not file.endswith(".py"):
            raise VoxlensError(f"Name the network as FILE.py:factory, a function or a class, not {model!r}.")
        members = vars(import_file(Path(file)))
        if name not in members:
            raise make_unknown_name_error(f"name in {file}:", name, [n for n in members if n[0] != "_"])
        model = members[name]
    if isinstance(model, nn.Module):
        return partial(copy_model, model)
    if not callable(model):
        raise VoxlensError(f"The factory must be a function or a class that returns an nn.Module: {model!r}.")
    signature = inspect.signature(model)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    stored = hyperparameters if isinstance(hyperparameters, Mapping) else {}
    arguments = {
        name: value
        for name, value in stored.items()
        if name in signature.parameters or (takes_any and not name.startswith("_"))
    }
    try:
        if objects := [name for name, value in arguments.items() if isinstance(value, _Placeholder)]:
            raise TypeError(f"the checkpoint's {objects[0]!r} is a Python object, which is never loaded")
        signature.bind(**arguments)
    except TypeError as error:
        raise VoxlensError(
            f"The factory {getattr(model, '__name__', model)} can't be called: {error}. Name a function "
            "without arguments that builds the network."
        ) from error
    return partial(model, **arguments)


def build_module(factory: Callable[[], Any]) -> nn.Module:
    """Return the factory's network in evaluation mode, with a seed that no control uses."""
    with isolate_rng(torch.device("cpu"), -1):
        module = factory()
    if not isinstance(module, nn.Module):
        raise VoxlensError(f"The factory must return an nn.Module, not a {type(module).__name__}.")
    return module.eval()


def load_weights(module: nn.Module, contents: Mapping[str, Any], path: Path) -> None:
    """Load every weight of `module` from the file's `contents`, where all may have a prefix like `model.`."""
    state = next((contents[key] for key in STATE_KEYS if isinstance(contents.get(key), Mapping)), contents)
    names = list(module.state_dict())
    prefixes = [key.removesuffix(name) for key in map(str, state) for name in names[:1] if key.endswith(name)]
    prefixes = [prefix for prefix in prefixes if all(prefix + name in state for name in names)]
    if len(prefixes) > 1 and "" not in prefixes:
        raise VoxlensError(
            f"{path} holds this network under each of {prefixes}. Let the factory return the module that "
            "contains them all."
        )
    prefix = min(prefixes, key=len, default="")
    try:
        module.load_state_dict(
            {key.removeprefix(prefix): value for key, value in state.items() if str(key).startswith(prefix)}
        )
    except (AttributeError, RuntimeError) as error:
        raise VoxlensError(f"{path} doesn't fit {type(module).__name__}: {error}") from error

"""`voxlens.open`: loading a run, a pretrained model, any network or saved features for analysis."""

import copy
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.run_directory import RunDirectory
from voxlens.sources.checkpoints import holds_checkpoints, index_by_step
from voxlens.sources.feature_files import FeatureIndex
from voxlens.sources.features import ExternalFeatures, ExtractedFeatures
from voxlens.sources.model import Model
from voxlens.sources.module import Factory, ModuleModel
from voxlens.sources.pretrained import PretrainedModel
from voxlens.sources.run import RunModel
from voxlens.sources.weights import (
    build_module,
    find_factory,
    is_foreign_file,
    load_weights,
    read_weights_file,
)
from voxlens.training.runs import open_run
from voxlens.zoo.checkpoint import CheckpointKind
from voxlens.zoo.pretrained import (
    Pretrained,
    is_hub_name,
    is_transformers_model,
    load_pretrained,
    make_missing_source_error,
    split_language,
    wrap_pretrained,
)
from voxlens.zoo.registry import is_file_spec

__all__ = ["Model", "holds_checkpoints", "iter_checkpoints", "open", "open_all"]

PRETRAINED_FILES = ("config.json", "adapter_config.json", "*.safetensors", "pytorch_model*.bin")


def open(
    source: "str | os.PathLike[str] | nn.Module | Model",
    model: Any = None,
    which: CheckpointKind = "latest",
    *,
    sample_rate: int | None = None,
    factory: Factory | None = None,
    hop: float | None = None,
    offset: float | None = None,
) -> Model:
    """Load a model for analysis. A module that is passed in keeps its mode, device and weights.

    Args:
        source: A run directory, a checkpoint or a `Run`; a model's name on Hugging Face, or its directory; an
            `nn.Module` that takes (batch, samples), FILE.py:factory for one, or its weights file; or a
            directory of .npy features.
        model: For a weights file, FILE.py:factory, or a function or class that builds the network. For a run
            whose model isn't registered, its class or FILE.py:Class.
        which: Of a run directory's checkpoints, the "latest" or the "best".
        sample_rate: The rate that a module reads. The default is its `sample_rate` attribute, or 16000.
        factory: Builds a module's architecture with new random weights, as its control. By default the
            control is a copy whose parameters are reset.
        hop: The seconds between frames, for .npy files that `extract` didn't write, and for a module's layers
            whose timing can't be inferred.
        offset: The center of those files' first frame, in seconds. The default is half of `hop`.

    Raises:
        VoxlensError: If `source` is none of these.
    """
    if isinstance(source, Model):
        return source
    if which not in ("latest", "best"):
        raise make_unknown_name_error("checkpoint", which, ("latest", "best"))
    if not (hop is None or 0 < hop < 10):
        raise VoxlensError(f"hop={hop!r} is invalid. Give the seconds between frames, such as 0.02.")
    if not (sample_rate is None or 8000 <= sample_rate <= 96000):
        raise VoxlensError(f"sample_rate={sample_rate!r} is invalid. It must be from 8000 to 96000 Hz.")
    if isinstance(source, Pretrained):
        return PretrainedModel(source, type(source).__name__)
    if isinstance(source, nn.Module):
        if is_transformers_model(source):
            return PretrainedModel(wrap_pretrained(source), type(source).__name__)
        return ModuleModel(source, type(source).__name__, factory and find_factory(factory), sample_rate, hop)
    if not isinstance(source, str | os.PathLike):
        raise VoxlensError(
            f"A {type(source).__name__} can't be opened. Give a run directory, a checkpoint, a model's name "
            "on Hugging Face or its directory, an nn.Module, or a directory of features."
        )
    if isinstance(source, str) and is_file_spec(source):
        factory = find_factory(source)
        return _open_built(build_module(factory), source.rpartition(":")[2], factory, sample_rate, hop)
    if isinstance(source, str) and is_hub_name(source):
        return PretrainedModel(load_pretrained(source), source)
    path, model = Path(source).expanduser(), factory if model is None else model
    if path.is_file() and model is not None and "voxlens" not in (contents := read_weights_file(path)):
        factory = find_factory(model, contents.get("hyper_parameters"))
        load_weights(module := build_module(factory), contents, path)
        opened, step = _open_built(module, path.stem, factory, sample_rate, hop), contents.get("global_step")
        opened.step = step if isinstance(step, int) else None
    elif (opened_directory := _open_directory(source, hop, offset)) is not None:
        opened = opened_directory
    else:
        return RunModel(open_run(source, model, which))
    opened.path = path.absolute()
    return opened


def _open_built(
    module: nn.Module, name: str, factory: Factory, sample_rate: int | None, hop: float | None
) -> Model:
    opened = open(module, sample_rate=sample_rate, factory=factory, hop=hop)
    opened.name = name
    return opened


def _open_directory(
    source: "str | os.PathLike[str]", hop: float | None, offset: float | None
) -> Model | None:
    """Open a directory of a pretrained model or of features. Return None for a run or its checkpoint."""
    path = Path(source).expanduser()
    directory, language = split_language(path)
    if language and Path(directory, "config.json").is_file():
        return PretrainedModel(load_pretrained(path), path.name)
    if not path.exists():
        raise make_missing_source_error(os.fspath(source))
    if path.is_file():
        if path.suffix != ".ckpt" and path.with_name("config.json").is_file():
            raise VoxlensError(
                f"{path} is one file of a pretrained model. Give its directory, {path.parent}."
            )
        if is_foreign_file(path):
            raise VoxlensError(
                f"{path} wasn't written by voxlens. Name its network with `model=`, as FILE.py:factory."
            )
        return None
    if any(RunDirectory(path).checkpoints.glob("*.ckpt")):
        return None
    if any(any(path.glob(name)) for name in PRETRAINED_FILES):
        return PretrainedModel(load_pretrained(path), path.absolute().name)
    # The layouts of transformers' Trainer and of its cache.
    if configs := [*path.glob("checkpoint-*/config.json"), *path.glob("snapshots/*/config.json")]:
        newest = max(configs, key=os.path.getmtime).parent
        raise VoxlensError(f"{path} holds its models in subdirectories. Give one, such as {newest}.")
    path = path.absolute()
    if index := FeatureIndex.read(path):
        return ExtractedFeatures(path, index)
    if (index := FeatureIndex.read(path.parent)) and path.name in index.layers:
        raise VoxlensError(f"{path} is one layer. Give {path.parent}, and select {path.name} with `layers`.")
    return ExternalFeatures(path, hop, offset) if any(path.rglob("*.npy")) else None


def open_all(sources: Sequence[Any], model: Any = None, **options: Any) -> list[Model]:
    """Open each source, with names that tell them apart. `options` are passed to `open`.

    Models with one name get as many parent directories as distinguish them, as in exp1/final and exp2/final.
    Any that still have the same name and step are numbered.
    """
    opened = [open(source, model, **options) for source in sources]
    names = []
    for current in opened:
        paths = {other.path for other in opened if other.name == current.name and other.path}
        depth = 0
        while len({path.parts[-depth - 1 :] for path in paths}) < len(paths):
            depth += 1
        parents = current.path.parent.parts[-depth:] if current.path and depth else ()
        names.append(Path(*parents, current.name).as_posix())
    keys = [(name, current.step) for name, current in zip(names, opened, strict=True)]
    for index, key in enumerate(keys):
        name = key[0] if keys.count(key) == 1 else f"{key[0]} ({keys[: index + 1].count(key)})"
        if name != opened[index].name:
            opened[index] = copy.copy(opened[index])  # The caller's `Model` keeps its name.
            opened[index].name = name
    return opened


def iter_checkpoints(source: Any, model: Any = None, **options: Any) -> Iterator[Model]:
    """Open a series of checkpoints one at a time, in step order, each with its `step` and the same `name`.

    Args:
        source: A run, a directory of `checkpoint-N` directories or of weights files, or a list of sources.
        model: As for `open`. The default is a `Run`'s own.
        **options: The other arguments of `open`.
    """
    model, name = getattr(source, "model", None) if model is None else model, None
    for step, checkpoint in index_by_step(source).items():
        opened = copy.copy(open(checkpoint, model, **options))
        name = name or (opened.path.parent.name if opened.path and not opened.folder else opened.name)
        opened.name, opened.step = name, step
        yield opened
        del opened  # Otherwise it would stay in memory while the next one loads.

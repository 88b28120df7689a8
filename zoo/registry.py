"""Models by name: built in, decorated, installed as an entry point, or given as FILE.py:Class."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.registry import Registry
from voxlens.core.user_files import import_file

ZOO_DIRECTORY = Path(__file__).resolve().parent
ModelClass = type[LightningModule]


def _validate_class(name: str, cls: Any, base: type = LightningModule) -> Any:
    if not (isinstance(cls, type) and issubclass(cls, base)):
        parents = (cls if isinstance(cls, type) else type(cls)).__mro__
        is_legacy_package = any(parent.__module__.startswith("pytorch_lightning.") for parent in parents)
        advice = " Import lightning.pytorch in place of pytorch_lightning." if is_legacy_package else ""
        raise VoxlensError(f"{name!r} must be a lightning.pytorch.{base.__name__}, and isn't.{advice}")
    return cls


MODELS: Registry[ModelClass] = Registry(
    "model",
    "voxlens.models",
    {name: f"{__package__}.{name}.module" for name in ("stargan", "wavenet", "mlp", "finetune")},
    _validate_class,
)
register = MODELS.register
"""`@register(name)` makes a LightningModule available as `--model name`."""


def list_models() -> list[str]:
    """Return the names of all registered models."""
    return sorted(MODELS)


def is_file_spec(spec: object) -> bool:
    """Return whether `spec` has the form FILE.py:name or FILE.py."""
    return isinstance(spec, str) and (spec.endswith(".py") or spec.rpartition(":")[0].endswith(".py"))


def import_class(spec: str, base: type) -> Any:
    """Import the subclass of `base` that `spec`, FILE.py:Class, names."""
    if spec.endswith(".py"):
        raise VoxlensError(f"Name the class too, as in {spec}:Class.")
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path.is_relative_to(ZOO_DIRECTORY):  # A second import would register the model twice.
        module = import_module(
            ".".join([str(__package__), *path.relative_to(ZOO_DIRECTORY).with_suffix("").parts])
        )
    else:
        module = import_file(path)
    if name not in vars(module):
        classes = [n for n, c in vars(module).items() if isinstance(c, type) and issubclass(c, base)]
        raise make_unknown_name_error(f"{base.__name__} in {file}:", name, classes)
    return _validate_class(name, getattr(module, name), base)


def find_model(spec: str | ModelClass) -> ModelClass:
    """Return the class for a registered name, a FILE.py:Class or a class."""
    if not isinstance(spec, str):
        return _validate_class(getattr(spec, "__name__", type(spec).__name__), spec)
    return import_class(spec, LightningModule) if is_file_spec(spec) else MODELS[spec]


def get_registered_name(cls: ModelClass) -> str | None:
    """Return the registered name of `cls`, if it has one."""
    return next((name for name, (_, registered) in MODELS.loaded.items() if registered is cls), None)


def find_presets(cls: ModelClass) -> dict[str, Path]:
    """Return the demo.yaml, small.yaml and paper.yaml beside the model's source file, by name."""
    source = getattr(sys.modules.get(cls.__module__), "__file__", None)
    files = {name: Path(source).with_name(f"{name}.yaml") for name in ("demo", "small", "paper") if source}
    return {name: file for name, file in files.items() if file.exists()}

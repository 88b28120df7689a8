"""Settings as nested dicts of serializable values, and as YAML files."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from voxlens.core.errors import VoxlensError
from voxlens.core.run_directory import RunDirectory

Config = dict[str, Any]
HEADER = "# Written by voxlens fit."
MAX_BYTES = 1_000_000


def to_builtin_types(value: Any) -> Any:
    """Convert paths to strings, NumPy scalars to Python's, and tuples to lists, recursively."""
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True)
    if isinstance(value, Mapping):
        return {key: to_builtin_types(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [to_builtin_types(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def is_serializable(value: Any) -> bool:
    """Return whether YAML and a checkpoint can store `value` without conversion."""
    if type(value) is dict:
        return all(map(is_serializable, [*value, *value.values()]))
    if type(value) in (list, tuple):
        return all(map(is_serializable, value))
    return value is None or type(value) in (bool, int, float, str)


def unflatten_config(dotted: Mapping[str, Any]) -> Config:
    """Convert dotted keys to a dict of sections."""
    config: Config = {}
    for key, value in dotted.items():
        section, dot, name = key.partition(".")
        (config.setdefault(section, {}) if dot else config)[name or section] = value
    return config


def flatten_config(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and value of each setting, one section deep."""
    for key, value in config.items():
        if isinstance(value, dict) and not prefix:
            yield from flatten_config(value, f"{key}.")
        else:
            yield f"{prefix}{key}", value


def escape_interpolations(value: Any) -> Any:
    """Escape `${` in every string, so that OmegaConf doesn't interpolate it."""
    if isinstance(value, dict):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def parse_speaker_names(names: Any) -> Any:
    """Convert only canonical integers. YAML would read 010 as 8, and `no` as false."""
    return [int(name) if re.fullmatch(r"0|[1-9][0-9]*", str(name)) else name for name in names]


def read_config(path: Path) -> Config:
    """Read a YAML config, expanding the short forms `model: NAME` and `data: NAME`."""
    if path.stat().st_size > MAX_BYTES:
        raise VoxlensError(f"{path} is over {MAX_BYTES:,} bytes, which is too large for a config.")
    try:
        with path.open("rb") as file:  # From bytes, PyYAML honours a byte-order mark.
            config: Any = OmegaConf.to_container(OmegaConf.load(file))
    except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError) as error:
        raise VoxlensError(f"{path} isn't a YAML config: {error}") from None
    if not isinstance(config, dict):
        raise VoxlensError(f"{path} must hold sections such as `model:` and `trainer:`.")
    for section, key in (("model", "name"), ("data", "corpus")):
        if isinstance(config.get(section), str):
            config[section] = {key: config[section]}
    if isinstance(data := config.get("data"), dict) and isinstance(names := data.get("speakers"), list):
        verbatim_names = yaml.load(path.read_bytes(), yaml.BaseLoader).get("data", {}).get("speakers", names)
        data["speakers"] = parse_speaker_names(verbatim_names)
    return {key: value for key, value in config.items() if value is not None}


def is_run_config(path: Path) -> bool:
    """Return whether a run wrote this config. Such a file is untrusted, and may not name code."""
    with path.open("rb") as file:
        run = RunDirectory(path.parent)
        is_in_run = path == run.config and run.checkpoints.is_dir()
        return is_in_run or file.readline().startswith(HEADER.encode())


def format_config(config: Config, objects: list[str]) -> str:
    """Return the text of config.yaml. `objects` are the keys that were Python objects."""
    omission_note = (
        f"# It leaves out what was given as Python objects: {', '.join(objects)}.\n" if objects else ""
    )
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    return f"{HEADER} `voxlens fit --config` replays it.\n{omission_note}{text}"

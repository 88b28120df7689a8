"""Layering a run's settings: a preset or stored run, then `--config` files, then flags or arguments."""

import argparse
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import LightningDataModule, LightningModule

from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.core.metrics import MetricsFile
from voxlens.core.migrations import migrate_model_settings
from voxlens.core.run_directory import RunDirectory
from voxlens.datamodules.speech import SpeechData
from voxlens.training.config import (
    Config,
    escape_interpolations,
    flatten_config,
    is_run_config,
    is_serializable,
    parse_speaker_names,
    read_config,
    to_builtin_types,
    unflatten_config,
)
from voxlens.training.user_data import MODEL_LOADERS, PYTHON_DATA, as_datamodule, is_user_data
from voxlens.zoo.checkpoint import Checkpoint, ModelLike, read_checkpoint
from voxlens.zoo.registry import (
    MODELS,
    ModelClass,
    find_model,
    find_presets,
    get_registered_name,
    import_class,
    is_file_spec,
)

DOTTED_NAME = re.compile(r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+", re.ASCII)
DEFAULTS = "the defaults"


@dataclass
class Options:
    """The user's input, from the command line or `voxlens.fit`."""

    model: ModelLike | None = None
    settings: Config = field(default_factory=dict)
    """By section, as in a config file. The values may be objects."""
    data: Any = None
    """A LightningDataModule, its class, or loaders. A corpus is named in `settings`."""
    preset: str | None = None
    configs: list[Path] = field(default_factory=list)
    resume: Path | None = None
    out: Path | None = None
    flags: list[str] = field(default_factory=list)
    """The rest of a command line, which overrides `settings`."""
    is_dedicated_process: bool = False
    """Whether the process runs only this run, so that Lightning may repeat its command for each rank."""


@dataclass
class Request:
    """The options, resolved far enough to build their parser."""

    model_class: ModelClass
    model_name: str
    options: Options
    layers: dict[str, Config] = field(default_factory=dict)
    """Serializable settings by origin, in increasing order of precedence."""
    objects: dict[str, Any] = field(default_factory=dict)
    """The settings that are objects, by dotted key. The keys `model` and `data` hold whole instances."""
    data_class: type[LightningDataModule] | None = SpeechData
    """None where there is no datamodule to make."""
    user_data: str | None = None
    """The value of `data.corpus` for user-supplied data."""
    out: Path | None = None
    in_place: bool = False
    """Whether `out` is the directory of the run that is resumed."""
    preset: str | None = None
    resumed: Checkpoint | None = None
    source: Checkpoint | None = None
    """The checkpoint of `init_from`."""
    user_settings_json: str | None = None
    """With a stored run among the layers, the user's own settings as JSON. Only code in those is imported."""
    scales_decay: bool = False
    """Whether `model.decay` is a default that ends at its source's last step, and so follows the length."""
    notices: list[str] = field(default_factory=list)

    @property
    def import_allowlist(self) -> list[str] | None:
        """The dotted names that settings may use, or None for any."""
        if self.user_settings_json is None:
            return None
        dotted_names = DOTTED_NAME.findall(self.user_settings_json)
        user_names = [name for name in dotted_names if not name.startswith("jsonargparse")]
        local_loggers = [f"lightning.pytorch.loggers.{name}" for name in ("CSVLogger", "TensorBoardLogger")]
        return ["lightning.pytorch.callbacks", *local_loggers, *user_names]

    def get_setting(self, key: str) -> Any:
        """Return the value of `key` in the layer with the highest precedence."""
        return _get_effective_value(self.layers, key)


def parse_options(argv: list[str]) -> Options:
    """Parse the flags that determine which other flags exist, and keep the rest in `flags`."""
    parser = argparse.ArgumentParser("voxlens fit", add_help=False, allow_abbrev=False)
    for name in ("--model", "--preset", "--init_from", "--data.root", "--data.speakers"):
        parser.add_argument(name)
    parser.add_argument("--data", "--data.corpus", dest="data.corpus")
    parser.add_argument("--config", "-c", type=Path, action="append", default=[])
    parser.add_argument("--resume", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--help", "-h", "--model.help", "--data.help", nargs="?", const="")
    parser.add_argument("--compile", nargs="?", const="true")
    arguments, flags = parser.parse_known_args(argv)
    keys = ("data.corpus", "data.root", "data.speakers", "init_from", "compile")
    return Options(
        arguments.model or arguments.help or None,
        unflatten_config({key: value for key in keys if (value := getattr(arguments, key))}),
        preset=arguments.preset,
        configs=arguments.config,
        resume=arguments.resume,
        out=arguments.out,
        flags=flags if arguments.help is None else [*flags, "--help"],
        is_dedicated_process=True,
    )


def _get_effective_value(layers: dict[str, Config], key: str) -> Any:
    values = [dict(flatten_config(layer)).get(key) for layer in layers.values()]
    return next((value for value in reversed(values) if value is not None), None)


def resolve_request(options: Options) -> Request:
    """Resolve the model, the data and the layers of settings that `options` specify."""
    resumed, configs = _find_resume_point(options)
    stored = {str(resumed.path): escape_interpolations(resumed.metadata.config)} if resumed else {}
    stored |= {str(path): escape_interpolations(read_config(path)) for path in configs if is_run_config(path)}
    for layer in stored.values():
        if isinstance(layer.get("model"), dict):
            migrate_model_settings(layer["model"])
    user_layers = {str(path): read_config(path) for path in configs if str(path) not in stored}
    arguments = dict(flatten_config(options.settings))
    if isinstance(names := arguments.get("data.speakers"), str) and names.startswith("["):
        with suppress(yaml.YAMLError):  # The parser reports the error.
            arguments["data.speakers"] = parse_speaker_names(yaml.load(names, yaml.BaseLoader))
    converted = to_builtin_types(arguments)
    values = {key: value for key, value in converted.items() if is_serializable(value)}
    origin = "the command line" if options.flags else "the arguments"
    user_layers[origin] = escape_interpolations(unflatten_config(values))

    source_path = None if resumed else _get_effective_value(stored | user_layers, "init_from")
    source = read_checkpoint(source_path, "best") if source_path else None
    inherited = {str(source.path): _get_inherited_settings(source)} if source else {}
    model = options.model if options.model is not None else _get_effective_value(user_layers, "model.name")
    if model is None and "--help" in options.flags:
        return Request(LightningModule, "", Options(flags=["--help"]))
    if model is None:
        model = _check_stored_model(_get_effective_value(inherited | stored, "model.name"))
    cls = find_model(type(model) if isinstance(model, LightningModule) else model)
    name = get_registered_name(cls) or (model if isinstance(model, str) else cls.__qualname__)
    request = Request(cls, name, options, out=options.out, resumed=resumed, source=source)
    request.objects = {key: value for key, value in arguments.items() if key not in values}
    if isinstance(model, LightningModule):
        request.objects["model"] = model
    # Resuming in place from an earlier checkpoint would overwrite later ones, so that starts a new run.
    if options.resume and (
        resumed is None or resumed.path == RunDirectory(resumed.run_directory).last_checkpoint
    ):
        run_directory = resumed.run_directory if resumed else options.resume
        request.out = options.out or run_directory
        request.in_place = request.out.resolve() == run_directory.resolve()
    if stored:
        request.user_settings_json = json.dumps([user_layers, options.flags], default=str)

    corpus = _choose_data(request, stored, user_layers)
    preset_paths = find_presets(cls)
    if options.preset and options.preset not in preset_paths:
        raise make_unknown_name_error(f"preset for {name}:", options.preset, preset_paths)
    default = None if stored or source else "demo" if corpus == "demo" else "paper"
    default_layers = dict(inherited)
    if (preset := options.preset or default) in preset_paths:
        request.preset = preset
        default_layers[f"the {preset} preset"] = read_config(preset_paths[preset])
    if source and source.metadata.summary:
        features = source.metadata.summary.features
        feature_settings = {"sample_rate": features.sample_rate, "f0_tracker": features.f0_tracker}
        default_layers[f"the features of {source.path}"] = {"data": feature_settings}
    request.layers = {DEFAULTS: {"data": {"corpus": corpus}}} | default_layers | stored | user_layers
    request.scales_decay = _is_default_decay(request, default_layers | stored, user_layers)
    _drop_unused_sections(request, defaults={DEFAULTS, *default_layers}, stored=set(stored))
    _require_objects_again(request, user_layers)
    return request


def _is_default_decay(request: Request, defaults: dict[str, Config], user_layers: dict[str, Config]) -> bool:
    is_given = "model" in request.objects or "model.decay" in _get_given_keys(request, user_layers)
    if request.resumed or is_given:
        return False
    decay = _get_effective_value(defaults, "model.decay")
    step_count = _get_effective_value(defaults, "trainer.max_steps")
    return isinstance(decay, list | tuple) and list(decay[1:]) == [step_count]


def _get_given_keys(request: Request, user_layers: dict[str, Config]) -> set[str]:
    """Return the dotted keys that the user's config files, arguments and flags set."""
    keys = {key for layer in user_layers.values() for key, _ in flatten_config(layer)}
    return keys | {flag[2:].partition("=")[0].rstrip("+") for flag in request.options.flags}


def _find_resume_point(options: Options) -> tuple[Checkpoint | None, list[Path]]:
    """Return the checkpoint to resume from, and the config files to read."""
    run = options.resume
    if run is None:
        return None, options.configs
    if options.preset or options.settings.get("init_from"):
        raise VoxlensError(
            "--resume continues with the run's settings, so it takes no --preset or --init_from."
        )
    paths = RunDirectory(run)
    if not paths.config.exists() or any(paths.checkpoints.glob("[!.]*.ckpt")):
        return read_checkpoint(run, "latest"), options.configs
    if any(step for step, *_ in MetricsFile(run).read_rows()):
        raise VoxlensError(f"{run} has trained, but has no checkpoint to resume from.")
    return None, [paths.config, *options.configs]  # It died before its first checkpoint.


def _choose_data(request: Request, stored: dict[str, Config], user_layers: dict[str, Config]) -> str:
    """Set the request's data source, and return the value of `data.corpus`."""
    data, user_corpus = request.options.data, _get_effective_value(user_layers, "data.corpus")
    corpus = user_corpus or _get_effective_value(stored, "data.corpus")
    has_loaders = request.model_class.train_dataloader is not LightningModule.train_dataloader
    if isinstance(data, type) and issubclass(data, LightningDataModule):
        request.data_class, corpus = data, PYTHON_DATA
    elif type(data) is SpeechData:
        request.objects["data"], corpus = data, data.corpus
        user_layers["the SpeechData"] = escape_interpolations({"data": to_builtin_types(data.settings)})
    elif data is not None:
        request.objects["data"], request.data_class, corpus = as_datamodule(data), None, PYTHON_DATA
    elif is_file_spec(user_corpus):
        request.data_class = import_class(user_corpus, LightningDataModule)
    elif corpus == PYTHON_DATA or is_file_spec(corpus):
        raise VoxlensError(
            f"The run trained on your own data, {corpus}, and a stored run never imports code. "
            "Pass --data again, as FILE.py:Class or a Python object."
        )
    elif corpus is None and _get_effective_value(user_layers, "data.root"):
        corpus = "folder"
    elif corpus in (None, MODEL_LOADERS) and has_loaders:
        request.data_class, corpus = None, MODEL_LOADERS
    elif corpus is None:
        request.notices.append(
            "No data given, so this uses the embedded synthetic corpus. For real speech, add "
            "--data.root DIR (a subdirectory for each speaker) or --data NAME --data.root DIR."
        )
    request.user_data = corpus if is_user_data(corpus) else None
    return corpus or "demo"


def _drop_unused_sections(request: Request, defaults: set[str], stored: set[str]) -> None:
    """Remove the `model` and `data` settings of objects that the parser doesn't construct."""
    for origin, layer in request.layers.items():
        for section in ("model", "data"):
            if not isinstance(layer.get(section, {}), dict):
                raise VoxlensError(f"`{section}` in {origin} must be a name, or settings by their names.")
        layer.get("model", {}).pop("name", None)
        if request.user_data:
            layer.get("data", {}).pop("corpus", None)
            if origin in defaults:
                layer.pop("data", None)
        for section, is_constructed in (
            ("model", "model" not in request.objects),
            ("data", request.data_class),
        ):
            if not is_constructed and layer.pop(section, None) and origin not in defaults | stored:
                subject = "a model that is made already" if section == "model" else "your own loaders"
                raise VoxlensError(f"The `{section}` settings in {origin} can't apply to {subject}.")


def _require_objects_again(request: Request, user_layers: dict[str, Config]) -> None:
    user_keys = _get_given_keys(request, user_layers)
    for key in request.resumed.metadata.objects if request.resumed else ():
        if key not in user_keys and not {key, key.partition(".")[0]} & request.objects.keys():
            raise VoxlensError(
                f"The run was given {key} as Python objects, which a checkpoint doesn't hold. "
                f"Pass {key} again, or pass it empty to continue without it."
            )


def _get_inherited_settings(source: Checkpoint) -> Config:
    """Return the model, batch size, length and intervals of `source`, which replace a preset."""
    config = source.metadata.config
    keys = {"data.batch_size", "trainer.max_steps", "trainer.val_check_interval"}
    keys |= {f"{section}.every" for section in ("svcca", "probes", "checkpoints")}
    if config["trainer"]["max_steps"] <= 0:  # Steps come first: another corpus has epochs of another length.
        keys.add("trainer.max_epochs")
    settings = {
        key: value for key, value in flatten_config(config) if key in keys or key.startswith("model.")
    }
    return escape_interpolations(unflatten_config(settings))


def _check_stored_model(name: str | None) -> str:
    if name is None:
        raise VoxlensError(f"Choose a model: --model {'|'.join(MODELS)}|FILE.py:Class.")
    if name not in MODELS:
        raise VoxlensError(
            f"The run's model {name!r} isn't registered, and a stored run never imports code. "
            "Pass --model FILE.py:Class again."
        )
    return name

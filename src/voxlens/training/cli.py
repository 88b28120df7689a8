"""The LightningCLI of `fit` and `prepare`, which validates the settings and builds the model and data."""

import inspect
import json
import os
from pathlib import Path
from types import NoneType
from typing import Any, NoReturn, get_args

import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from torch.nn.parameter import is_lazy

from voxlens.callbacks import SVCCA, Probes
from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.datamodules.speech import SpeechData
from voxlens.datamodules.summary import Summary
from voxlens.training.checkpoints import Checkpoints
from voxlens.training.config import Config, flatten_config, is_serializable, to_builtin_types
from voxlens.training.jsonargparse_private import get_setting_types, restrict_imports
from voxlens.training.request import Request
from voxlens.training.runs import get_needs
from voxlens.training.wandb_logger import SafeWandbLogger
from voxlens.zoo.base import SpeechModel
from voxlens.zoo.checkpoint import CheckpointMetadata, build_model, is_built
from voxlens.zoo.registry import is_file_spec
from voxlens.zoo.transfer import transfer_weights

DESCRIPTION = """\
Settings come from the preset, then from --config files, then from flags. With --model NAME, \
this help also lists that model's settings.\
"""
EARLY_OPTIONS = {
    "--model NAME|FILE.py:Class": "a name that `voxlens list` shows, or your own LightningModule",
    "--preset demo|small|paper": "demo for the embedded corpus and paper for any other, by default",
    "--data NAME|FILE.py:Class": "a corpus, or your own LightningDataModule; the embedded corpus by default",
    "--out DIR": "the run directory; a new one under runs/ by default",
    "--resume RUN": "continue from a run directory's latest checkpoint, or branch from a checkpoint file",
}
SECTION_CLASSES: dict[str, type] = {
    "svcca": SVCCA,
    "probes": Probes,
    "checkpoints": Checkpoints,
    "wandb": SafeWandbLogger,
}
# The contract comes from the model's methods or from Python, and the run directory from --out.
PYTHON_ONLY_ARGUMENTS = {"out", "data", "feed", "contents", "unrelated"}
# The keys of a pair are mutually exclusive: a layer that sets one resets the other to this value.
ALTERNATIVES: tuple[dict[str, Any], ...] = (
    {"trainer.max_steps": -1, "trainer.max_epochs": None},
    {"trainer.val_check_interval": None, "trainer.check_val_every_n_epoch": 1},
)
MAY_CHANGE_ON_RESUME = {"data.root", "data.download", "data.labels"}


class Parser(LightningArgumentParser):
    """A parser that raises VoxlensError in place of printing its usage and exiting."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise VoxlensError(message) from ex

    def format_usage(self, formatter: object = None) -> str:
        return ""


class VoxlensCLI(LightningCLI):
    """Construction validates `config`. `build` then sets `model`, `datamodule` and `summary`."""

    def __init__(self, request: Request, command: str = "fit") -> None:
        self.request = request
        self.cluster_plugins: list[Any] = []
        options = "\n".join(f"  {flag:<30}{purpose}" for flag, purpose in EARLY_OPTIONS.items())
        with restrict_imports(request.import_allowlist):
            super().__init__(
                request.model_class,
                save_config_callback=None,
                seed_everything_default=0,
                parser_class=Parser,
                parser_kwargs={
                    "prog": f"voxlens {command}",
                    "usage": f"voxlens {command} --model NAME [options]\n\n{options}",
                    "description": DESCRIPTION,
                    "parser_mode": "omegaconf+",
                    "allow_abbrev": False,
                },
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        request = self.request
        model = None if "model" in request.objects else request.model_class
        classes = {"trainer": Trainer, "model": model, "data": request.data_class, **SECTION_CLASSES}
        for section, cls in classes.items():
            if cls is not None:
                skip: set[str | int] = set(PYTHON_ONLY_ARGUMENTS if section in SECTION_CLASSES else ())
                skip |= set(self._get_objects(section) if section in ("model", "data") else ())
                parser.add_class_arguments(cls, section, skip=skip, instantiate=False, fail_untyped=False)
        defaults = {"devices": 1, "num_sanity_val_steps": 0, "log_every_n_steps": 50}
        parser.set_defaults({f"trainer.{name}": value for name, value in defaults.items()})
        parser.add_argument(
            "--init_from", type=str | None, metavar="RUN", help="start from this run's best weights"
        )
        parser.add_argument(
            "--analyses",
            type=list[str],
            default=[],
            metavar="'[NAME,...]'",
            help="further analyses to run during training, with the schedule and layers of --probes",
        )
        parser.add_argument("--compile", type=bool, default=False, help="train through torch.compile")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        request, types = self.request, get_setting_types(parser)
        flags = [flag[2:].partition("=")[0] for flag in request.options.flags if flag.startswith("--")]
        keys = {origin: [key for key, _ in flatten_config(layer)] for origin, layer in request.layers.items()}
        keys["the command line"] = keys.pop("the command line", []) + flags
        known_keys = {*types, "help", "print_config"}
        for section in SECTION_CLASSES:
            known_keys |= {f"{section}.{name}" for name in PYTHON_ONLY_ARGUMENTS - {"out"}}
        objects = [key for key in request.objects if key.partition(".")[0] not in ("model", "data")]
        for origin, names in [*keys.items(), ("the arguments", objects)]:
            for name in names:
                if not {name, ".".join(name.split(".")[:2]).rstrip("+")} & known_keys:
                    siblings = [key for key in sorted(types) if key.split(".")[0] == name.split(".")[0]]
                    raise make_unknown_name_error(f"setting in {origin}:", name, siblings or sorted(types))
        layers = [
            {key: part for key, part in layer.items() if part != {}} for layer in request.layers.values()
        ]
        texts = [f"--config={json.dumps(layer, ensure_ascii=False)}" for layer in layers if layer]
        self.config = parser.parse_args([*texts, *request.options.flags])
        defaults = parser.get_defaults()
        for key, annotation in types.items():  # jsonargparse lets an empty value through, whatever the type.
            optional = annotation is Any or NoneType in get_args(annotation) or defaults.get(key) is None
            if not optional and self.config.get(key, "") is None:
                raise VoxlensError(f"The setting {key} is empty. Give it a value, or leave it out.")
        for pair in ALTERNATIVES:
            keys_by_layer = [pair.keys() & names for names in keys.values() if pair.keys() & names]
            for key in pair.keys() - keys_by_layer[-1] if keys_by_layer else ():
                self.config[key] = pair[key]
        self.seed = self.config.seed_everything
        if isinstance(self.seed, bool) or not 0 <= self.seed < 2**32:
            raise VoxlensError(
                f"seed_everything={self.seed} is invalid. Pass an integer from 0 to 4294967295."
            )
        self.config.seed_everything = False  # Otherwise LightningCLI seeds the caller's RNGs here.

    def instantiate_classes(self) -> None:
        """Instantiate the classes named in settings. The model is left to `build`, as it can be slow."""
        self.config.seed_everything = self.seed
        for key in () if self.request.user_data else ("data.root", "data.labels"):
            if (path := self.config.get(key)) is not None:
                self.config[key] = str(Path(path).expanduser().absolute())
        self._refuse_stored_files()
        self.config_init = self.parser.instantiate(self.config)

    def _get_objects(self, section: str) -> dict[str, Any]:
        entries = ((key.partition("."), value) for key, value in self.request.objects.items())
        return {name: value for (prefix, _, name), value in entries if prefix == section and name}

    def get_arguments(self, section: str) -> dict[str, Any]:
        """Return the constructor arguments of a section: its settings and its Python objects."""
        arguments = dict(vars(self.config_init[section]) if section in self.config_init else {})
        return arguments | self._get_objects(section)

    def _refuse_stored_files(self) -> None:
        """Reject a FILE.py:name that only a stored run names, since a callback would execute the file."""
        if (user_settings_json := self.request.user_settings_json) is None:
            return
        for key, value in self.config.items():
            for spec in value if isinstance(value, list | tuple) else [value]:
                is_from_run = is_file_spec(spec) and json.dumps(spec)[1:-1] not in user_settings_json
                is_callback_setting = key.partition(".")[0] in (*SECTION_CLASSES, "analyses")
                if is_from_run and is_callback_setting and key not in self.request.objects:
                    raise VoxlensError(
                        f"The run uses {spec}, and a stored run never imports code. Pass --{key} again."
                    )

    @property
    def model_holds_objects(self) -> bool:
        """Whether the model is an instance or takes objects, so that its settings can't rebuild it."""
        return any(key.partition(".")[0] == "model" for key in self.request.objects)

    def make_model(self) -> LightningModule:
        instance = self.request.objects.get("model")
        return self.request.model_class(**self.get_arguments("model")) if instance is None else instance

    def format_title(self) -> str:
        parameter_count = sum(
            parameter.numel() for parameter in self.model.parameters() if not is_lazy(parameter)
        )
        preset = f", preset {self.request.preset}" if self.request.preset else ""
        size = f", {parameter_count:,} parameters" if parameter_count else ""
        return f"{self.request.model_name}{preset}{size}"

    def build(self) -> None:
        """Build the model and its data, and fill the feature cache."""
        request = self.request
        self.model, self.datamodule = self.make_model(), request.objects.get("data")
        if self.datamodule is None and request.data_class is not None:
            self.datamodule = request.data_class(**self.get_arguments("data"))
        self.settings = self._get_serializable_settings()
        if request.resumed:
            self._refuse_changes(request.resumed.metadata)
        self.summary = self._prepare(self.datamodule) if isinstance(self.datamodule, SpeechData) else None
        if self.summary is None and isinstance(self.model, SpeechModel):
            raise VoxlensError(
                f"{request.model_name} is a SpeechModel, which takes its sizes and batches from a corpus. "
                "Give it one with --data, or subclass LightningModule to train on your own loaders."
            )
        if self.summary and not is_built(self.model):
            build_model(self.model, self.summary, self.seed, request.resumed or request.source)
        if request.source:
            transfer_weights(request.source, self.model, self.summary)

    def _prepare(self, data: SpeechData) -> Summary:
        request, needs = self.request, get_needs(self.model)
        source = request.source.metadata.summary if request.source else None
        if source and data.features != source.features:
            raise VoxlensError(
                "--init_from keeps the run's features. Drop --data.sample_rate and --data.f0_tracker."
            )
        if request.resumed:
            return data.prepare(needs, self.seed, request.resumed.metadata.summary)
        if not is_built(self.model):
            return data.prepare(needs, self.seed, source=source)
        try:  # Its layers and statistics are those of the corpus that it was built for.
            return data.prepare(needs, self.seed, self.model.summary)
        except VoxlensError as error:
            raise VoxlensError(
                f"This {request.model_name} was built for another corpus. To train its weights on this one, "
                f"pass init_from=RUN instead. {error}"
            ) from error

    def get_checkpoint_metadata(self) -> CheckpointMetadata:
        """Return the checkpoint metadata for the current settings."""
        request = self.request
        with restrict_imports(request.import_allowlist):
            config: Config = yaml.safe_load(self.parser.dump(self.config, skip_unset=False, format="yaml"))
        config["model"] = {"name": request.model_name, **self.settings}
        if request.user_data:
            config["data"] = {**config.get("data", {}), "corpus": request.user_data}
        objects = [key for key in request.objects if key not in ("model", "data")]
        return CheckpointMetadata(request.model_name, self.settings, self.summary, self.seed, config, objects)

    def _get_serializable_settings(self) -> dict[str, Any]:
        """Return the model's settings, without defaults that a checkpoint can't store, such as classes."""
        if "model" in self.request.objects:
            hyperparameters = to_builtin_types(self.model.hparams)
            return {name: value for name, value in hyperparameters.items() if is_serializable(value)}
        settings, parameters = {}, inspect.signature(self.request.model_class).parameters
        for name, value in vars(self.config.model).items() if "model" in self.config else ():
            try:
                settings[name] = json.loads(json.dumps(value, default=os.fspath))
            except TypeError:
                if name not in parameters or value != parameters[name].default:
                    raise VoxlensError(
                        f"--model.{name}: a checkpoint holds plain values only. "
                        "Let the model take a name or a number."
                    ) from None
        return settings

    def _refuse_changes(self, stored: CheckpointMetadata) -> None:
        current = {"seed_everything": self.seed} | {
            f"model.{name}": value for name, value in self.settings.items()
        }
        if not self.request.user_data:
            current |= {
                f"data.{name}": to_builtin_types(value) for name, value in vars(self.config.data).items()
            }
        previous = dict(flatten_config(stored.config))
        changed = [key for key, value in current.items() if previous.get(key, value) != value]
        if isinstance(self.datamodule, SpeechData) != bool(stored.summary):
            changed.append("data")
        if flags := [f"--{key}" for key in changed if key not in MAY_CHANGE_ON_RESUME]:
            raise VoxlensError(
                f"--resume continues the same experiment, so {', '.join(flags)} can't change. "
                "To start a new one from its weights, use --init_from."
            )

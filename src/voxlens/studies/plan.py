"""Expansion of a study's YAML file and the user's options into the settings of each run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from voxlens.core.errors import VoxlensError, make_unknown_name_error
from voxlens.datamodules.corpora import list_utterances
from voxlens.training.config import read_config

Settings = dict[str, Any]
"""Values by the name of their `fit` flag."""
_CORPUS_KEYS = ("data.corpus", "data.root", "data.speakers")
_RESERVED_KEYS = {"model", "seed_everything", "resume", "init_from"}


@dataclass(frozen=True)
class Study:
    """The contents of a study file. With `like: NAME`, it inherits that study's model, data and presets.

    Attributes:
        about: The question that the study answers, used as the page title.
        data: The default corpus and speakers.
        runs: The settings of each run. `init_from` names an earlier run. A run that sets its own corpus
            ignores the user's.
        presets: By preset, settings for all runs, or as `RUN.key` for one.
        each_speaker: Whether to repeat the runs for each speaker separately.
        then: The commands to run after training each run: `test` or `probe`.
    """

    about: str
    model: str
    data: Settings
    runs: dict[str, Settings]
    figures: list[dict[str, Any]]
    presets: dict[str, Settings] = field(default_factory=dict)
    each_speaker: bool = False
    then: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Job:
    """One run of a study, with the settings of `fit` other than `out`."""

    name: str
    seed: int
    directory: Path
    settings: Settings


def list_studies() -> dict[str, Path]:
    """Return the files of the built-in studies, by name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def read_study(name: str) -> Study:
    """Read the built-in study or the YAML file `name`."""
    path = Path(name) if name.endswith((".yaml", ".yml")) else list_studies().get(name)
    if path is None:
        raise make_unknown_name_error("study", name, list_studies())
    try:
        contents = read_config(path)
        if parent_name := contents.pop("like", None):
            parent = read_study(parent_name)
            contents = {"model": {"name": parent.model}, "data": parent.data} | contents
            contents["presets"] = parent.presets | contents.get("presets", {})
        study = Study(**contents | {"model": contents["model"]["name"]})
        study.runs.update({run: dict(settings or {}) for run, settings in study.runs.items()})
    except VoxlensError:
        raise
    except (TypeError, KeyError, AttributeError, ValueError, RecursionError) as error:
        raise VoxlensError(
            f"{path} is not a valid study. It requires the keys about, model, data, runs and figures."
        ) from error
    for command in set(study.then) - {"test", "probe"}:
        raise make_unknown_name_error(f"command under `then` in {path}:", command, ["test", "probe"])
    return study


def parse_flags(arguments: Sequence[str]) -> Settings:
    """Parse `--key value` and `--key=value` arguments, leaving the values as strings."""
    settings, remaining = {}, list(arguments)
    while remaining:
        argument = remaining.pop(0)
        flag, separator, value = argument.partition("=")
        if not flag.startswith("--") or not (separator or remaining):
            raise VoxlensError(
                f"Expected a flag with its value, such as --trainer.max_steps 100, not {argument!r}."
            )
        settings["data.corpus" if flag == "--data" else flag[2:]] = value if separator else remaining.pop(0)
    return settings


def plan_jobs(
    study: Study, preset: str | None, seeds: Sequence[int], overrides: Settings, output_directory: Path
) -> list[Job]:
    """Return a job for each run and seed, and for each speaker if the study asks for that.

    In increasing precedence, the settings come from the study's preset, `overrides`, the run's entry in the
    study, and the `RUN.key` entries of `overrides`.

    Raises:
        VoxlensError: If `overrides` sets a key that the study controls.
    """
    if reserved_keys := _RESERVED_KEYS & overrides.keys():
        raise VoxlensError(f"A study sets --{min(reserved_keys)} itself. For seeds, use --seeds.")
    data = {f"data.{key}": value for key, value in study.data.items()}
    preset = preset or ("demo" if overrides.get("data.corpus") == "demo" else "paper")
    preset_settings = study.presets.get(preset, {})

    def select_shared(settings: Settings) -> Settings:
        return {key: value for key, value in settings.items() if key.partition(".")[0] not in study.runs}

    shared = _merge_settings(
        {"model": study.model, "preset": preset},
        data,
        select_shared(preset_settings),
        select_shared(overrides),
    )
    variants: dict[str, Settings] = {"": {}}
    if study.each_speaker:
        variants = {f"-{name}": {"data.speakers": [name]} for name in _list_speakers(shared)}
    jobs = []
    for seed in seeds:
        for suffix, variant in variants.items():
            for name, run_settings in study.runs.items():
                if "data.corpus" in run_settings and shared["data.corpus"] == "demo":
                    run_settings = _drop_corpus(run_settings)  # A demo must not require a second corpus.
                run_preset = _select_for_run(preset_settings, name)
                settings = _merge_settings(
                    _drop_corpus(shared) if "data.corpus" in run_settings else shared,
                    {key: value for key, value in run_preset.items() if key not in overrides},
                    variant,
                    run_settings,
                    _select_for_run(overrides, name),
                    {"seed_everything": seed},
                )
                ending = f"{suffix}-seed{seed}"
                if "init_from" in settings:
                    settings["init_from"] = str(output_directory / f"{settings['init_from']}{ending}")
                jobs.append(Job(name + suffix, seed, output_directory / f"{name}{ending}", settings))
    return jobs


def _drop_corpus(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in _CORPUS_KEYS}


def _select_for_run(settings: Settings, run_name: str) -> Settings:
    prefix = f"{run_name}."
    selected = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
    return {"data.corpus" if key == "data" else key: value for key, value in selected.items()}


def _merge_settings(*sources: Mapping[str, Any]) -> Settings:
    """Merge `sources`, later ones first in precedence. Changing the corpus resets its root and speakers."""
    merged: Settings = {}
    for source in sources:
        if source.get("data.corpus", merged.get("data.corpus")) != merged.get("data.corpus"):
            merged = _drop_corpus(merged)
        merged |= source
    return merged


def _list_speakers(settings: Settings) -> list[str]:

    if speakers := settings.get("data.speakers"):
        names = yaml.load(speakers, yaml.BaseLoader) if isinstance(speakers, str) else speakers
        return names if isinstance(names, list) else [names]
    utterances = list_utterances(settings["data.corpus"], settings.get("data.root"))
    return sorted({utterance.speaker for utterance in utterances})

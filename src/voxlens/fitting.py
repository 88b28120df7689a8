"""`voxlens.fit`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from voxlens.core.errors import VoxlensError
from voxlens.runs import Run
from voxlens.training.fitting import train
from voxlens.training.request import Options
from voxlens.training.user_data import is_user_data, split_data
from voxlens.zoo.checkpoint import ModelLike

Settings = Mapping[str, Any]
PathLike = str | os.PathLike[str]


def fit(
    module: ModelLike | None = None,
    /,
    *,
    model: Settings | ModelLike | None = None,
    data: Any = None,
    preset: str | None = None,
    trainer: Settings | None = None,
    svcca: Settings | None = None,
    probes: Settings | None = None,
    analyses: Sequence[Any] | str | None = None,
    checkpoints: Settings | None = None,
    wandb: Settings | None = None,
    config: PathLike | Sequence[PathLike] = (),
    resume: PathLike | None = None,
    init_from: PathLike | None = None,
    seed_everything: int | None = None,
    compile: bool | None = None,
    out: PathLike | None = None,
) -> Run:
    """Train a model and watch its layers, as `voxlens fit` does. Each argument is the flag of that name.

    Args:
        module: A registered name, "FILE.py:Class", a LightningModule class, or an instance, which is trained
            in place. It may be left out where `config`, `resume` or `init_from` names the model.
        model: The settings of a model that is given by name or class.
        data: A corpus's name or settings, such as `{"root": "voices"}`. Or your own: a LightningDataModule,
            a DataLoader, or DataLoaders as `(train, val)` or `(train, val, test)`. By default it is the
            model's own `train_dataloader`, or else the embedded corpus.
        preset: "demo", "small" or "paper".
        trainer: Arguments of Lightning's Trainer, with any callbacks and loggers of your own.
        svcca: Arguments of the `SVCCA` callback.
        probes: Arguments of the `Probes` callback.
        analyses: Further analyses to run during training, with the interval and layers of `probes`:
            registered names, FILE.py:Class, or `Analysis` instances.
        checkpoints: `every`, `keep` and `patience`.
        wandb: `mode`, `project` and `audio`.
        config: YAML files of settings, which the other arguments override.
        resume: A run to continue, or a checkpoint file to branch from.
        init_from: A run whose best weights are the start.
        seed_everything: Decides the initial weights and every batch. It is 0 by default, except that your
            own instance on your own data leaves the generators as your script set them.
        compile: Train through `torch.compile`.
        out: The run directory. By default it is a new one under runs/.

    Returns:
        The finished run.

    Raises:
        VoxlensError: If a setting is invalid, or training diverges.
    """
    if not isinstance(model, Mapping | None):
        if module is not None:
            raise VoxlensError("fit got two models. `model` takes the first one's settings, as a dict.")
        module, model = model, None
    if isinstance(resume, Run):
        module, data = (resume.model if module is None else module), (resume.data if data is None else data)
    if isinstance(init_from, Run) and module is None and not isinstance(init_from.model, LightningModule):
        module = init_from.model
    corpus, user_data = split_data(data)
    sections = {"model": model, "data": corpus, "trainer": trainer, "svcca": svcca, "probes": probes}
    sections |= {"checkpoints": checkpoints, "wandb": wandb}
    for name, section in sections.items():
        if not isinstance(section, Mapping | None):
            raise VoxlensError(f"`{name}` takes its settings as a dict, not a {type(section).__name__}.")
    top_level: dict[str, Any] = {
        "init_from": init_from,
        "seed_everything": seed_everything,
        "compile": compile,
    }
    if analyses is not None:
        top_level["analyses"] = list(analyses) if isinstance(analyses, list | tuple) else [analyses]
    settings: dict[str, Any] = {name: dict(section) for name, section in sections.items() if section}
    settings |= {name: value for name, value in top_level.items() if value is not None}
    files = [config] if isinstance(config, str | os.PathLike) else config
    options = Options(
        module,
        settings,
        user_data,
        preset,
        configs=[Path(file).expanduser() for file in files],
        resume=None if resume is None else Path(resume).expanduser(),
        out=None if out is None else Path(out).expanduser(),
    )
    run_directory, trained_model, _ = train(options)
    has_user_data = user_data is not None or is_user_data((corpus or {}).get("corpus"))
    run = Run(run_directory, trained_model, data if has_user_data else None)
    if isinstance(trained_model, LightningModule):
        run.module = trained_model
    return run

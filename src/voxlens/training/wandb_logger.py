"""Weights & Biases logging: online after a login, and otherwise offline."""

__lazy_modules__ = ["wandb"]

import logging
import os
import secrets
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import wandb
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger, rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only

from voxlens.callbacks.live import panels
from voxlens.callbacks.live.panels import STEP_KEY
from voxlens.core.measures import read_measures
from voxlens.core.run_directory import RunDirectory
from voxlens.training.wandb_private import has_stored_key

log = logging.getLogger("voxlens")
TIMEOUT_SECONDS = {"init_timeout": 15.0, "finish_timeout": 60.0}
"""Seconds to wait for the server, unless WANDB_INIT_TIMEOUT or WANDB_FINISH_TIMEOUT says otherwise."""


def is_logged_in() -> bool:
    """Return whether W&B has credentials, without contacting the server or prompting."""
    settings = wandb.setup().settings
    return bool(settings.api_key or settings.identity_token_file or has_stored_key(settings.base_url))


class SafeWandbLogger(Logger):
    """A W&B logger that disables itself on any error, so that it can't stop training."""

    run_directory: Path
    config: dict[str, Any]

    def __init__(
        self,
        mode: Literal["auto", "online", "offline", "disabled"] = "auto",
        project: str | None = None,
        audio: bool = False,
    ) -> None:
        """Configure Weights & Biases.

        Args:
            mode: `auto` follows WANDB_MODE if it is set, and is otherwise online only if you are logged in.
            project: By default WANDB_PROJECT, or `voxlens`.
            audio: Also upload the audio samples, which otherwise stay in the run directory.
        """
        super().__init__()
        self.mode: str = (os.environ.get("WANDB_MODE") or mode) if mode == "auto" else mode
        self.project, self.audio = project or os.environ.get("WANDB_PROJECT") or "voxlens", audio
        self.run: Any = None
        self._uploaded: set[Path] = set()
        self._logged_keys: set[str] = set()

    @property
    def name(self) -> str:
        return self.project

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return os.fspath(self.run_directory)

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The wandb run, which starts on first use. Without one, an object that ignores every call."""
        if self.run is None and self.mode != "disabled":
            with self._disable_on_error():
                self.run = self._start()
        return self.run or DummyLogger().experiment

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the config is sent when the run starts."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        with self._disable_on_error():
            if (charts := panels.get_panels(self, self.run_directory)) is None:
                return
            if new_keys := metrics.keys() - self._logged_keys:
                self._logged_keys |= new_keys
                charts.hide(new_keys & self._get_hidden_keys())
            self.run.log({**metrics, **self._collect_new_samples(), STEP_KEY: step})

    def finalize(self, status: str) -> None:
        if self.run is not None:
            with self._disable_on_error():
                panels.wait_for_panels([self])
                if samples := self._collect_new_samples():
                    self.run.log(samples)
                try:
                    self.run.finish(exit_code=int(status != "success"))
                except TimeoutError:
                    command = self._format_sync_command("run")
                    log.warning(f"W&B's server timed out during the upload. To upload the rest: {command}")
            self.mode, self.run = "disabled", None

    def _get_hidden_keys(self) -> set[str]:
        """Return the metric keys to hide in W&B: detail metrics, baselines and confidence bounds."""
        measures = read_measures(self.run_directory).values()
        visible_keys = {measure.key for measure in measures if not measure.detail}
        return {key for measure in measures for key in measure.keys()} - visible_keys  # noqa: SIM118

    def _collect_new_samples(self) -> dict[str, Any]:
        directories = RunDirectory(self.run_directory).list_sample_directories() if self.audio else {}
        newest_files = directories[max(directories)].glob("[!.]*.wav") if directories else ()
        files = sorted(set(newest_files) - self._uploaded)
        self._uploaded.update(files)
        return {f"samples/{file.stem}": wandb.Audio(str(file)) for file in files}

    def _start(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        if self.mode == "auto":
            offline = wandb.setup().settings.mode in ("offline", "dryrun")  # As `wandb offline` sets it.
            self.mode = "online" if is_logged_in() and not offline else "offline"
        try:
            run = self._open()
        except wandb.Error as error:
            if self.mode == "offline" or wandb.run is not None:
                raise
            log.warning(f"W&B's server didn't start the run, so it is kept offline. ({error})")
            wandb.teardown()  # Only this frees the run's id. It would also end a run of the user's own.
            self.mode = "offline"
            run = self._open()
        run.define_metric(STEP_KEY, hidden=True)
        run.define_metric("*", step_metric=STEP_KEY)
        log.info(
            f"W&B is offline. To upload: {self._format_sync_command('offline-run')}"
            if run.offline
            else f"W&B: {run.url}"
        )
        return run

    def _open(self) -> Any:
        id_file = RunDirectory(self.run_directory).wandb_id
        if not id_file.exists():
            id_file.parent.mkdir(parents=True, exist_ok=True)
            id_file.write_text(os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))
        timeouts: dict[str, Any] = {
            name: seconds
            for name, seconds in TIMEOUT_SECONDS.items()
            if f"WANDB_{name.upper()}" not in os.environ
        }
        return wandb.init(
            project=self.project,
            name=self.run_directory.resolve().name,
            id=id_file.read_text(),
            resume="allow",  # Offline too: without it, syncing a run's second part erases the first.
            dir=self.run_directory,
            config=self.config,
            mode=self.mode,  # type: ignore[arg-type]
            settings=wandb.Settings(console="off", finish_timeout_raises=True, **timeouts),
            reinit="create_new",
        )

    def _format_sync_command(self, kind: str) -> str:
        return f"wandb sync {shlex.quote(str(RunDirectory(self.run_directory).wandb))}/{kind}-*"

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(
                f"W&B failed, and training continues without it. metrics.csv has every number. ({error})"
            )
            self.mode, self.run = "disabled", None

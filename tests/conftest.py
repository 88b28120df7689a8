import gc
import os
import pkgutil
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import voxlens.datamodules

CHECKOUT = Path(__file__).resolve().parents[1]
DEMO = CHECKOUT / "datamodules" / "corpora" / "demo_speech"

if not Path(voxlens.datamodules.__file__).resolve().is_relative_to(CHECKOUT):
    raise pytest.UsageError(f"This Python has another voxlens installed. Run `make test` in {CHECKOUT}.")


# The tests expect CPU processes and the CPU's rounding. benchmarks/gpu.py checks a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exempt the imported libraries from garbage collection, which otherwise scans them repeatedly."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton reports its frozen objects as leaks.


@pytest.fixture(scope="session")
def build_shared_directory(tmp_path_factory, worker_id):
    """Return a function that calls `build(directory)` once for all xdist workers, and returns `directory`."""
    base_directory = tmp_path_factory.getbasetemp()
    root = (base_directory if worker_id == "master" else base_directory.parent) / "shared"

    def build_once(name, build):
        directory, marker_path = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not marker_path.exists():
                shutil.rmtree(directory, ignore_errors=True)  # An earlier build may have failed.
                directory.mkdir()
                build(directory)
                marker_path.touch()
        return directory

    root.mkdir(exist_ok=True)
    return build_once


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(build_shared_directory):
    """No test touches the user's cache or W&B account. The workers share one feature cache."""
    home = build_shared_directory("home", lambda directory: None)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("VOXLENS_CACHE", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
            patch.setenv(name, str(home / name.lower()))
        patch.setenv("WANDB_MODE", "disabled")
        yield


@pytest.fixture(scope="session")
def corpora():
    if not os.environ.get("VOXLENS_CORPORA"):
        pytest.skip("VOXLENS_CORPORA names no folder of real speech")
    return Path(os.environ["VOXLENS_CORPORA"]).resolve()


@pytest.fixture(scope="session")
def tiny_corpus(build_shared_directory):
    """Two synthetic voices that read the same twelve sentences, with phones. Don't change it: copy it."""

    def copy_voices(root):
        for voice in ("john", "ljspeech"):
            (root / voice).mkdir()
            for audio in sorted((DEMO / voice).glob("*.ogg"))[:12]:
                for file in (audio, audio.with_suffix(".lab")):
                    shutil.copy(file, root / voice)

    return build_shared_directory("tiny", copy_voices)


TINY = {
    "stargan": "--model.width=4 --model.channels=8 --model.blocks=2 --model.discriminator_width=2 "
    "--model.crop=64 --data.batch_size=4 --probes.layers=[D2,R1]",
    "wavenet": "--model.layers_per_block=3 --model.units=8 --model.skip_units=8 --model.crop=256",
    "mlp": "--model.first_units=16 --model.second_units=8 --model.val_stride=160 --data.batch_size=16",
}


@pytest.fixture(scope="session")
def make_fit_arguments(tiny_corpus):
    """The flags of a run that takes a few seconds."""

    def flags(model, steps=4, every=2):
        intervals = ["trainer.val_check_interval", "svcca.every", "probes.every", "checkpoints.every"]
        return [
            *f"--model={model} --preset=demo {TINY[model]} --data.f0_tracker=dio".split(),
            *(f"--{name}={every}" for name in intervals),
            *f"--trainer.max_steps={steps} --trainer.log_every_n_steps=1 --trainer.precision=32".split(),
            "--probes.positions=1024",
            f"--data.root={tiny_corpus}",
        ]

    return flags


REPORT_FUNCTION = "voxlens.report.write_report"
SAMPLE_METHODS = [
    "voxlens.zoo.conversion.base.ConversionModel.samples",
    "voxlens.zoo.mlp.module.MLP.samples",
    "voxlens.zoo.wavenet.module.WaveNet.samples",
]


def patch_analysis_limits(patch):
    runpy.run_path(CHECKOUT / "tests" / "analysis_limits.py")["limit_analyses"](patch.setattr)


def patch_rendering(patch):
    patch.setattr("voxlens.report.page._svg_cache", {})
    patch.setattr(
        "voxlens.report.figure_spec.FigureSpec.render", lambda self, formats: dict.fromkeys(formats, b"")
    )


@pytest.fixture(scope="session")
def build_shared_run(build_shared_directory):
    """Like `build_shared_directory`, for a run, with `limit_analyses` and `disable_rendering` applied."""
    originals = {name: pkgutil.resolve_name(name) for name in [REPORT_FUNCTION, *SAMPLE_METHODS]}

    def build_once(name, build):
        with pytest.MonkeyPatch.context() as patch:

            def build_patched(directory):
                for target, original in originals.items():  # The calling test may have disabled them.
                    patch.setattr(target, original)
                patch_analysis_limits(patch)
                patch_rendering(patch)
                build(directory / "run")

            return build_shared_directory(name, build_patched) / "run"

    return build_once


@pytest.fixture(scope="session")
def get_trained_run(run_cli, make_fit_arguments, build_shared_run):
    """A finished run of each model, made once for all workers. Don't change it: copy it."""
    return lambda model: build_shared_run(
        model, lambda directory: run_cli("fit", *make_fit_arguments(model), "--out", directory)
    )


@pytest.fixture
def limit_analyses(monkeypatch):
    """The live analyses read less speech, and each control gets the minimum number of draws."""
    patch_analysis_limits(monkeypatch)


@pytest.fixture
def disable_rendering(monkeypatch):
    """Pages and tables are written as usual, with empty images."""
    patch_rendering(monkeypatch)


@pytest.fixture
def disable_samples(monkeypatch):
    """The zoo's models synthesize no audio at their checkpoints."""
    for name in SAMPLE_METHODS:
        monkeypatch.setattr(name, lambda module, data: {})


@pytest.fixture
def disable_report(monkeypatch):
    """Skips the report, which takes longer than a tiny run's training."""
    monkeypatch.setattr(REPORT_FUNCTION, lambda *arguments: None)


@pytest.fixture
def isolate_registries(monkeypatch):
    """Forgets the plug-ins that the test registers."""
    from voxlens.callbacks.probes import TARGETS
    from voxlens.callbacks.similarity import MEASURES
    from voxlens.datamodules.corpora import CORPORA
    from voxlens.datamodules.streams import STREAMS
    from voxlens.zoo.registry import MODELS

    for registry in (MODELS, CORPORA, STREAMS, MEASURES, TARGETS):
        dict(registry)  # A built-in entry may register itself once, on import.
        monkeypatch.setattr(registry, "loaded", dict(registry.loaded))


@pytest.fixture
def disable_evaluators(monkeypatch):
    """As without the `eval` extra."""
    monkeypatch.setattr("voxlens.zoo.conversion.evaluators.find_spec", lambda name: None)


@pytest.fixture(scope="session")
def assert_same_weights():
    def check(first, second, tolerance=0):
        a, b = (torch.load(run / "checkpoints/last.ckpt")["state_dict"] for run in (first, second))
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance)

    return check


@pytest.fixture(scope="session")
def run_cli():
    """Runs the command line in this process. A user's mistake raises VoxlensError."""
    from voxlens.commands.main import dispatch

    return lambda *arguments: dispatch([str(argument) for argument in arguments])

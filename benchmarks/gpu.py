"""Compare a GPU's values with the CPU's, and time `paper` steps, their peers and the analysis callbacks.

python benchmarks/gpu.py [--stargan-peer CHECKOUT] [--wavenet-peer CHECKOUT]
python benchmarks/gpu.py --device cpu --quick

The speech is synthetic and the weights are random, so it needs no corpus, audio library or network. A check
that needs a missing library is reported as skipped. The timeout is 7.5 minutes. The exit status is 1 if a
check raised or a value differed.
"""

import argparse
import importlib.util
import logging
import math
import re
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import peers
import torch
import yaml
from common import (
    FLOAT32,
    create_parser,
    create_trainer,
    get_synchronized_time,
    list_precisions,
    step_optimizer,
    use_precision,
)
from lightning.pytorch import Callback, Trainer
from synthetic import SAMPLE_RATE, SUMMARY, SyntheticSupply, make_batch
from torch.nn import functional as F

from voxlens.callbacks import SVCCA, Probes
from voxlens.callbacks.activations.state import use_full_precision
from voxlens.callbacks.live.metrics_logger import MetricsLogger
from voxlens.core.memory import keep_freed_memory
from voxlens.core.metrics import read_metrics
from voxlens.datamodules.batch import Batch
from voxlens.zoo.base import SpeechModel
from voxlens.zoo.registry import MODELS
from voxlens.zoo.wavenet import mulaw

TIMEOUT_SECONDS = 450
TOLERANCE = 0.02
"""Relative, or absolute for values under 1. Rounding can change a few of a probe's predictions."""
SMALL_SETTINGS: dict[str, dict[str, Any]] = {
    "stargan": {"width": 4, "channels": 16, "blocks": 1, "discriminator_width": 4, "crop": 128},
    "wavenet": {"blocks": 1, "layers_per_block": 3, "units": 16, "skip_units": 16, "crop": 1600},
    "mlp": {"first_units": 32, "second_units": 16},
    "finetune": {"warmup": 0},
}
PEER_NAMES = {"mlp": "plain loop", "stargan": "authors'", "wavenet": "r9y9"}


class Row(NamedTuple):
    """One line of the printed table."""

    check: str
    value: str = ""
    reference: str = ""
    outcome: str = ""


class StepTimer(Callback):
    """Records the time at the end of each of `steps`, which are its only device synchronizations."""

    def __init__(self, *steps: int) -> None:
        self.steps, self.times = steps, list[float]()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if index + 1 in self.steps:
            self.times.append(get_synchronized_time())


class StopTrainingError(Exception):
    """Ends `Trainer.fit` without the callbacks' final measurement."""


class StopAfterFirstStep(Callback):
    def on_train_batch_end(self, *arguments: Any) -> None:
        raise StopTrainingError


def build_model(name: str, settings: dict[str, Any]) -> SpeechModel:
    model = MODELS[name](**settings)
    model.on_fit_start = lambda: None  # It would read the corpus.
    if name == "finetune":
        from voxlens.zoo.pretrained.loading import StoredModelConfig

        sizes = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
        model.blueprint = StoredModelConfig({"model_type": "whisper", "init_std": 0.1, **sizes}, {})
    torch.manual_seed(0)
    return model.initialise(SUMMARY, seed=0)


def make_training_batch(model: SpeechModel, batch_size: int) -> Batch:
    hop = SUMMARY.features.frame_period if model.needs.clock == "frames" else 1 / SAMPLE_RATE
    return make_batch(model.needs, batch_size, (model.needs.crop or SAMPLE_RATE) * hop)


def train(model: SpeechModel, batch: Batch, device: str, steps: int, **options: Any) -> None:
    create_trainer(device, max_epochs=1, **options).fit(model, repeat(batch, steps))


def create_analysis_callbacks(name: str, model: SpeechModel) -> list[Callback]:
    data = SyntheticSupply(model.needs, 0.64, max_batches=8)
    targets = ["f0", "band_energy", "phone", "speaker"]
    if name == "mlp":  # These read every model's layers in the same way, so one model suffices.
        targets += ["next_sample", "wideband", "cca_phone"]
        if importlib.util.find_spec("numba"):
            targets.append("abx_within")
    return [SVCCA(3, data=data), Probes(targets, every=3, data=data, positions=2048)]


def collect_metrics(
    name: str, device: str, analyze: bool, precision: str = FLOAT32
) -> dict[str, list[float]]:
    """Train for three steps, and return the logged values by measure, with its controls and gains."""
    model, values = build_model(name, SMALL_SETTINGS[name]), defaultdict(list)
    callbacks = create_analysis_callbacks(name, model) if analyze else []
    with tempfile.TemporaryDirectory() as log_directory, use_full_precision(torch.device(device)):
        options = {"callbacks": callbacks, "logger": MetricsLogger(log_directory), "log_every_n_steps": 1}
        train(model, make_training_batch(model, 4), device, 3, precision=precision, **options)
        curves = read_metrics(Path(log_directory))
    for key, curve in sorted(curves.items()):
        family, *parts = key.split("/")
        if family.endswith(("_low", "_high")) or family == "epoch":
            continue
        measure = re.sub("_(plain|seed|null|gap|initial|gain|chance).*", "", family)
        values[f"probe of {parts[0]}" if measure.startswith("probe") else measure] += curve.values()
    return values


def compute_error(actual: float, expected: float) -> float:
    if math.isnan(actual) or math.isnan(expected):
        return 0 if math.isnan(actual) and math.isnan(expected) else math.inf
    return abs(actual - expected) / max(1, abs(expected))


def compare_values(check: str, actual: Sequence[float], expected: Sequence[float], tolerance: float) -> Row:
    """Return the row for the pair of values with the largest error."""
    pairs = zip(actual, expected, strict=True)
    error, device_value, cpu_value = max((compute_error(*pair), *pair) for pair in pairs)
    outcome = f"{'agrees' if error <= tolerance else 'DIFFERS'}: {error:.0e}"
    return Row(f"{check}, worst of {len(actual)}", f"{device_value:.5g}", f"CPU {cpu_value:.5g}", outcome)


def check_values(name: str, options: argparse.Namespace) -> Iterator[Row]:
    actual, expected = (collect_metrics(name, device, analyze=True) for device in (options.device, "cpu"))
    for measure in expected:
        yield compare_values(measure, actual[measure], expected[measure], TOLERANCE)
    mixed = collect_metrics(name, options.device, analyze=False, precision="bf16-mixed")
    yield compare_values("train in bfloat16", mixed["train"], expected["train"], 5 * TOLERANCE)


def create_peer_loop(
    name: str, model: SpeechModel, batch: Batch, steps: int, options: argparse.Namespace
) -> Callable[[], None]:
    """Return a function that trains the model's peer for `steps` steps on a batch on the device."""
    batch = batch.to(options.device)
    if name == "stargan":
        return peers.create_stargan_loop(options.stargan_peer, batch["mcep"], batch.speaker, steps)
    if name == "wavenet":
        network = peers.create_wavenet(options.wavenet_peer).to(options.device)
        optimizer, codes = torch.optim.Adam(network.parameters()), mulaw.encode(batch["audio"])
    else:
        inputs, targets = peers.get_mlp_examples(model, batch)
        network = peers.create_mlp(inputs.shape[1]).to(options.device)
        optimizer = torch.optim.SGD(network.parameters())

    def train_peer() -> None:
        for _ in range(steps):
            if name == "wavenet":
                step_optimizer(optimizer, peers.compute_wavenet_loss(network, codes))
            else:
                step_optimizer(optimizer, F.mse_loss(network(inputs), targets))

    return train_peer


def measure_second_call(function: Callable[[], None]) -> float:
    function()
    start = get_synchronized_time()
    function()
    return get_synchronized_time() - start


def check_speed(name: str, options: argparse.Namespace) -> Iterator[Row]:
    """Time voxlens through Lightning. StarGAN's step is one after the identity phase, as is its peer's."""
    preset = yaml.safe_load((files("voxlens.zoo") / name / "paper.yaml").read_text())
    settings, batch_size = preset.get("model", {}), preset["data"]["batch_size"]
    steps = 300 if name == "mlp" else 10
    if options.quick:
        settings, batch_size, steps = SMALL_SETTINGS[name], 2, 1
    if name == "stargan":
        settings = settings | {"identity_steps": 0}
    for precision in list_precisions(options.device):
        model, timer = build_model(name, settings), StepTimer(steps, 2 * steps)
        batch = make_training_batch(model, batch_size)
        train(model, batch, options.device, 2 * steps, precision=precision, callbacks=[timer])
        step_seconds = (timer.times[1] - timer.times[0]) / steps
        reference, outcome = "no checkout given", ""
        if getattr(options, f"{name}_peer", True):
            train_peer = create_peer_loop(name, model, batch, steps, options)
            with use_precision(options.device, precision):
                peer_seconds = measure_second_call(train_peer) / steps
            reference = f"{PEER_NAMES[name]} {1000 * peer_seconds:.4g} ms"
            outcome = "sizes differ" if options.quick else f"{peer_seconds / step_seconds:.2f}x speedup"
        yield Row(f"step, {precision}", f"{1000 * step_seconds:.4g} ms", reference, outcome)

    for section, callback_class in (("svcca", SVCCA), ("probes", Probes)):
        model, before, after = build_model(name, settings), StepTimer(1), StepTimer(1)
        data = SyntheticSupply(model.needs, model.excerpt_seconds, max_batches=3 if options.quick else 1000)
        callbacks = [before, callback_class(every=1, data=data), after, StopAfterFirstStep()]
        with suppress(
            StopTrainingError
        ):  # The measurement at step 0 includes the setup, so step 1's is timed.
            train(model, batch, options.device, 3, precision=precision, callbacks=callbacks)
        seconds, interval = after.times[0] - before.times[0], preset.get(section, {}).get("every")
        overhead = f"{seconds / (interval * step_seconds):.1%} overhead, every {interval}" if interval else ""
        yield Row(
            f"{section} measurement", f"{seconds:.3g} s", f"{seconds / step_seconds:,.0f} steps", overhead
        )


def print_row(model_name: str, row: Row) -> None:
    print(f"{model_name:<10}{row.check:<38}{row.value:>12}  {row.reference:<22}{row.outcome}", flush=True)


def run_check(check: Callable[..., Iterator[Row]], name: str, options: argparse.Namespace) -> bool:
    """Print the check's rows, and return whether it passed. An exception is printed, not raised."""
    passed = True
    try:
        for row in check(name, options):
            print_row(name, row)
            passed &= "DIFFERS" not in row.outcome
    except Exception as error:
        for cause in (error, error.__cause__):
            if isinstance(cause, ModuleNotFoundError):
                print_row(name, Row(check.__name__, outcome=f"skipped: no {cause.name}"))
                return passed
        print_row(name, Row(check.__name__, outcome=f"FAILED: {type(error).__name__}"))
        traceback.print_exc()
        return False
    return passed


def main() -> int:
    parser = create_parser(__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--quick", action="store_true", help="time small models, only to test this script")
    parser.add_argument("--stargan-peer", type=Path, help=f"a checkout of {peers.STARGAN_REPOSITORY}")
    parser.add_argument("--wavenet-peer", type=Path, help=f"a checkout of {peers.WAVENET_REPOSITORY}")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To test the script itself, pass --device cpu --quick.")
    for name in ("lightning.pytorch.utilities.rank_zero", "voxlens"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    keep_freed_memory()
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"Timed out after {TIMEOUT_SECONDS} s."))
    signal.alarm(TIMEOUT_SECONDS)

    start = time.perf_counter()
    device_name = torch.cuda.get_device_name() if options.device == "cuda" else options.device
    print(f"{device_name}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    print_row("model", Row("check", options.device, "reference", "outcome"))
    outcomes = [run_check(check_values, name, options) for name in SMALL_SETTINGS]
    outcomes += [run_check(check_speed, name, options) for name in PEER_NAMES]
    print(f"It took {time.perf_counter() - start:.0f} s.")
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())

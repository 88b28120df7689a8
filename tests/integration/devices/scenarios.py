"""Run every model and command on the CPU and on the strict device, and save each result as JSON.

python tests/integration/devices/scenarios.py OUTPUT_DIRECTORY CORPUS PRETRAINED_DIRECTORY [MODEL...]

The libraries are imported once, and the two ranks are forks of this process.
"""

import csv
import importlib
import json
import multiprocessing
import os
import runpy
import socket
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import soundfile
import strict_device
import torch
from lightning.pytorch import Callback

import voxlens
import voxlens.report
from voxlens import converting
from voxlens.commands.main import dispatch
from voxlens.core.metrics import read_metrics
from voxlens.training import hardware
from voxlens.zoo.conversion import evaluators
from voxlens.zoo.registry import register
from voxlens.zoo.wavenet.module import WaveNet

OUTPUT_DIRECTORY, CORPUS, PRETRAINED_DIRECTORY = map(Path, sys.argv[1:4])
STEPS = 4
UNMEASURED_STEP = 3
"""It is neither the first nor the last, and isn't logged, validated, measured or saved."""
SETTINGS = {
    "stargan": {
        **{"width": 4, "channels": 8, "blocks": 1, "discriminator_width": 2, "crop": 64},
        **{"matching": 1.0, "modulation": 1.0},
    },
    "wavenet": {"blocks": 1, "layers_per_block": 2, "units": 4, "skip_units": 4, "crop": 256}
    | {"condition": "both"},
    "mlp": {"first_units": 8, "second_units": 4},
    "finetune": {
        "pretrained": str(PRETRAINED_DIRECTORY / "whisper"),
        "warmup": 0,
        "lr": 1e-3,
        "head": "frames",
    },
    "ctc": {"pretrained": str(PRETRAINED_DIRECTORY / "wav2vec2"), "warmup": 0, "lr": 1e-3},
}
LAYER = {"stargan": "R1", "wavenet": "L2", "mlp": "H2", "finetune": "T1", "ctc": "T1", "pretrained": "T1"}


class StepRecorder(Callback):
    """Records the host syncs and all-reduces of each step, and counts the validation batches that ran."""

    def __init__(self):
        self.syncs, self.all_reduce_sizes, self.validation_batches = {}, {}, 0

    def on_train_batch_start(self, trainer, *_):
        self.syncs[trainer.global_step] = dict(strict_device.syncs)
        self.all_reduce_sizes[trainer.global_step] = list(strict_device.all_reduce_sizes)
        strict_device.syncs.clear()
        strict_device.all_reduce_sizes.clear()

    def on_train_start(self, trainer, module):
        groups = [optimiser.param_groups[0] for optimiser in trainer.optimizers]
        self.parameter_counts = [sum(weight.numel() for weight in group["params"]) for group in groups]

    def on_validation_batch_start(self, trainer, module, *_):
        self.has_run = False
        self.hook = torch.nn.modules.module.register_module_forward_hook(self._record_forward)

    def _record_forward(self, module, *_):
        self.has_run |= not list(module.children())

    def on_validation_batch_end(self, *_):
        self.hook.remove()
        self.validation_batches += self.has_run


class RankUnawareWaveNet(WaveNet):
    """Logs a validation value without `sync_dist`."""

    def validation_step(self, batch):
        super().validation_step(batch)
        self.log("val/power", batch["audio"].square().mean(), batch_size=1)


def read_values(run, prefix=""):
    curves = read_metrics(run).items()
    return {
        f"{key} at {step}": value
        for key, curve in curves
        for step, value in curve.items()
        if key.startswith(prefix)
    }


def read_samples(directory):
    files = sorted(directory.glob("*.wav"))
    return {
        f"{path.name} {index}": value
        for path in files
        for index, value in enumerate(soundfile.read(path)[0][::20].tolist())
    }


def run_command(*arguments):
    dispatch([str(argument) for argument in arguments])


def run_fit(model, directory, devices=1):
    recorder, layers, analysis_interval = StepRecorder(), [LAYER[model]], STEPS * (model != "ctc")
    trainer = {"max_steps": STEPS, "val_check_interval": STEPS, "log_every_n_steps": STEPS, "precision": "32"}
    voxlens.fit(
        {"wavenet": "plug-in", "ctc": "finetune"}.get(model, model),
        model=SETTINGS[model],
        data={"root": str(CORPUS), "batch_size": 2, "f0_tracker": "dio"},
        trainer=trainer | {"callbacks": [recorder], "devices": devices, "num_sanity_val_steps": 0},
        svcca={"every": analysis_interval, "layers": layers},
        probes={
            "every": analysis_interval,
            "layers": layers,
            "positions": 512,
            "targets": ["band_energy", "phone"],
        },
        checkpoints={"every": STEPS},
        out=directory / "run",
    )
    return {
        "values": read_values(directory / "run") if os.environ.get("RANK", "0") == "0" else {},
        "syncs": recorder.syncs[UNMEASURED_STEP],
        "all_reduce_sizes": recorder.all_reduce_sizes[UNMEASURED_STEP],
        "validation_batches": recorder.validation_batches,
        "parameter_counts": recorder.parameter_counts,
    }


def run_resume(model, directory):
    trainer = {"max_steps": STEPS + 1, "callbacks": [StepRecorder()]}
    voxlens.fit(resume=directory / "run", trainer=trainer, svcca={"every": 0}, probes={"every": 0})
    return {"values": read_values(directory / "run")}


def run_test(model, directory):
    run_command("test", directory / "run")
    return {"values": read_values(directory / "run", "test/")}


def get_source_arguments(model, directory):
    return (
        [PRETRAINED_DIRECTORY / "wav2vec2", f"--data.root={CORPUS}"]
        if model == "pretrained"
        else [directory / "run"]
    )


def run_probe(model, directory):
    # A target reads every model's layers in the same way, so only one model runs all targets.
    target_names = {"pretrained": [], "wavenet": ["waveform", "next_sample"]}.get(model, ["phone"])
    targets = ["--targets", *target_names] if target_names else []
    layers = ["L1", "L2"] if model == "wavenet" else [LAYER[model]]  # Two are read together, too.
    options = ["--utterances=9", "--positions=512", "--layers", *layers, "--erase", "speaker"]
    run_command(
        "probe", *get_source_arguments(model, directory), *targets, *options, "--out", directory / "probe"
    )
    with (directory / "probe/analysis/probes.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {
        "values": {
            f"{row['weights']} {row['kind']} {row['target']} {row['layer']}": float(row["value"])
            for row in rows
        }
    }


def run_compare(model, directory):
    """Compare a run with its initial weights, or two pretrained models with each other."""
    source, data = (
        (PRETRAINED_DIRECTORY / "whisper", {"root": CORPUS})
        if model == "pretrained"
        else (directory / "run", None)
    )
    other = PRETRAINED_DIRECTORY / "wav2vec2" if model == "pretrained" else None
    table = voxlens.compare(source, other, data=data, layers=[LAYER[model]], utterances=6).table
    return {
        "values": {f"{key} {row}": value for (row, key), value in table.select_dtypes(float).stack().items()}
    }


def run_activations(model, directory):
    tracks = {}
    for family in ("whisper", "wav2vec2"):
        opened = voxlens.open(PRETRAINED_DIRECTORY / family)
        opened.module.to(hardware.choose_accelerator(1))
        tracks[family] = opened.activations(CORPUS / "john/s01.ogg")["T1"].values[0, :10].flatten().tolist()
    return {
        "values": {
            f"{name} {index}": value for name, values in tracks.items() for index, value in enumerate(values)
        }
    }


def run_convert(model, directory):
    run_command(
        "convert",
        directory / "run",
        OUTPUT_DIRECTORY / "clip.wav",
        "--target=ljspeech",
        "--out",
        directory / "converted",
    )
    return {"values": read_samples(directory / "converted")}


def run_generate(model, directory):
    options = ["--seconds=0.02", "--phones", OUTPUT_DIRECTORY / "phones.lab"]
    options += ["--speaker=john"] if model == "wavenet" else []
    run_command("generate", directory / "run", *options, "--out", directory / "generated.wav")
    return {"values": read_samples(directory)}


def run_restrictions(model, directory):
    """Return "raises" or the host sync count for each operation that CUDA restricts."""
    cpu_tensor, device_tensor = torch.ones(2), torch.ones(2, device=strict_device.NAME)
    operations = {
        "mixed devices": lambda: cpu_tensor + device_tensor,
        "device index into a CPU tensor": lambda: cpu_tensor[device_tensor.long()],
        "numpy": device_tensor.numpy,
        "CPU generator": lambda: device_tensor.normal_(generator=torch.Generator()),
        "integer matmul": lambda: device_tensor.long() @ device_tensor.long(),
        "all_reduce of a CPU tensor": lambda: torch.distributed.all_reduce(cpu_tensor),
        "item": device_tensor[0].item,
        "boolean mask": lambda: device_tensor[device_tensor > 0],
        "blocking copy": lambda: cpu_tensor.to(strict_device.NAME),
        "CPU scalar": lambda: device_tensor * cpu_tensor[0],
    }
    outcomes = dict.fromkeys(operations, "raises")
    for name, operation in operations.items():
        strict_device.syncs.clear()
        with suppress(RuntimeError, TypeError):
            operation()
            outcomes[name] = strict_device.syncs.total()
    return {"values": outcomes}


RUN_COMMANDS = [run_fit, run_resume, run_test, run_probe, run_compare]
COMMANDS = {
    "stargan": [*RUN_COMMANDS, run_convert],
    "wavenet": [*RUN_COMMANDS, run_generate],
    "mlp": [*RUN_COMMANDS, run_generate],
    "finetune": RUN_COMMANDS,
    "ctc": [run_fit],
    "pretrained": [run_probe, run_compare, run_activations],
}
MODELS = sys.argv[4:] or list(COMMANDS)


def record_scenario(name, subdirectory, command, model, *arguments):
    strict_device.operations.clear()
    start = time.process_time()
    try:
        result = command(model, OUTPUT_DIRECTORY / subdirectory / model, *arguments)
    except Exception:
        result = {"error": traceback.format_exc()}
    result |= {"operations": dict(strict_device.operations), "seconds": time.process_time() - start}
    command_name = command.__name__.removeprefix("run_")
    (OUTPUT_DIRECTORY / f"{model} {command_name} {name}.json").write_text(json.dumps(result))
    return "error" not in result


def run_rank(rank, port):
    launcher = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    launcher |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "none"}
    os.environ.update({name: str(value) for name, value in launcher.items()})
    strict_device.install_collectives()
    for model in MODELS:
        if run_fit in COMMANDS[model] and not record_scenario(f"rank {rank}", "ranks", run_fit, model, 2):
            break  # The ranks are desynchronized. Exiting unblocks the other one.
    record_scenario(f"rank {rank}", "ranks", run_restrictions, "device")


def main():
    torch.set_num_threads(1)
    strict_device.install()
    runpy.run_path(Path(__file__).parents[2] / "analysis_limits.py")["limit_analyses"]()
    register("plug-in")(RankUnawareWaveNet)
    voxlens.report.write_report = lambda *arguments: None
    evaluators.find_spec = lambda name: None
    audio, rate = soundfile.read(CORPUS / "john/s01.ogg")
    soundfile.write(OUTPUT_DIRECTORY / "clip.wav", audio[:rate], rate)
    (OUTPUT_DIRECTORY / "phones.lab").write_text("0 1000000 s\n")

    for module in ("torch._dynamo", "numba", "scipy.signal", "pandas", "wandb"):  # Once for all three.
        importlib.import_module(module)

    hardware.choose_accelerator = lambda devices: strict_device.NAME
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    # Autograd's threads don't survive a fork, so the ranks go before any backward pass here.
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, port), daemon=True) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(600)

    for device in (strict_device.NAME, "cpu"):
        hardware.choose_accelerator = converting.choose_accelerator = lambda devices, device=device: device
        for model in MODELS:
            for command in COMMANDS[model]:
                record_scenario(device, device, command, model)


if __name__ == "__main__":
    main()

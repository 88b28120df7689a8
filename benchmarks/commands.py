"""Measure the time and peak memory of every command, on a corpus and on a tenth of it.

python benchmarks/commands.py MODEL CORPUS ROOT [--speakers A B] [--only fit probe]

Each command is a new process, so start-up counts. The model is the `demo` preset after 20 steps, F0 is
DIO's, and the cache starts empty. Peak memory includes the mapped pages of the cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from voxlens.datamodules.corpora import list_utterances

LOAD_SCRIPT = "import sys; from voxlens.zoo import load; load(sys.argv[1])"


def link_corpus(options: argparse.Namespace, directory: Path, stride: int) -> None:
    """Link every `stride`th recording into voices/, and a tenth of one speaker's into inputs/."""
    by_speaker = defaultdict(list)
    for utterance in list_utterances(options.corpus, options.root.absolute(), options.speakers):
        by_speaker[utterance.speaker].append(utterance)
    links = {
        directory / "voices" / f"s{index}" / path.name: path
        for index, utterances in enumerate(by_speaker.values())
        for utterance in utterances[::stride]
        for path in filter(None, (utterance.audio, utterance.labels))
    }
    links |= {
        directory / "inputs" / utterance.audio.name: utterance.audio
        for utterance in next(iter(by_speaker.values()))[:: 10 * stride]
    }
    for link, path in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)


def get_command_lines(model: str, size: int) -> dict[str, str]:
    data = f"--model {model} --preset demo --data.root voices --data.f0_tracker dio"
    if model == "mlp":
        data += " --model.phones none"  # `generate` then needs no label file.
    output = f"generate run --out generated.wav --seconds {size}"
    if model == "stargan":
        output = "convert run inputs --target s1 --out converted"
    lines = [f"prepare {data}", f"fit {data} --trainer.max_steps 20 --out run", output]
    lines += [f"{name} run" for name in ("test", "compare", "probe", "report")]
    return {line.split()[0]: line for line in [*lines, "list"]}


def measure_process(arguments: list[str], directory: Path) -> str:
    environment = os.environ | {"VOXLENS_CACHE": str(directory / "cache"), "WANDB_MODE": "offline"}
    with (directory / "log").open("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=directory, env=environment, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        return f"  failed: {(directory / 'log').read_text().splitlines()[-1]}"
    return f"{seconds:8.1f} s{usage.ru_maxrss / 2**20:6.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("corpus")
    parser.add_argument("root", type=Path)
    parser.add_argument("--speakers", nargs="+")
    parser.add_argument("--only", nargs="+", metavar="COMMAND", help="after prepare and fit")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as working_directory:
        directories = {size: Path(working_directory, str(size)) for size in (1, 10)}
        for size, directory in directories.items():
            link_corpus(options, directory, 10 // size)
        print(f"{options.model:<10}{'a tenth':>19}{'whole corpus':>19}")
        for name in get_command_lines(options.model, 1):
            if name in ("prepare", "fit", *(options.only or [name])):
                lines = {size: get_command_lines(options.model, size)[name].split() for size in directories}
                cells = (
                    measure_process(["-m", "voxlens.commands.main", *lines[size]], directory)
                    for size, directory in directories.items()
                )
                print(f"{name:<10}{''.join(cells)}", flush=True)
        cells = (measure_process(["-c", LOAD_SCRIPT, "run"], path) for path in directories.values())
        print(f"{'load()':<10}{''.join(cells)}")


if __name__ == "__main__":
    main()

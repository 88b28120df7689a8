"""Check `voxlens probe` on NLTK's TIMIT sample against other tools' scores, and time it.

    python benchmarks/known_answers.py TIMIT_ROOT timit_layers.json [MODEL...]

The JSON file has, for each model, the scores of T0..Tn from scikit-learn, fastabx and layerwise-analysis.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import create_parser

import voxlens
from voxlens.core.memory import keep_freed_memory
from voxlens.datamodules.audio.files import read_utterance
from voxlens.datamodules.corpora import list_utterances
from voxlens.report.probe_files import ProbeFiles

TOLERANCES = {"phone": 0.03, "abx_within": 0.002, "abx_across": 0.002, "cca_phone": 0.04}


def measure_forward_passes(name: str, data: dict) -> float:
    """Return the seconds of transformers' float32 forward passes, for trained and random weights."""
    from transformers import AutoFeatureExtractor, AutoModel

    network, extractor = AutoModel.from_pretrained(name), AutoFeatureExtractor.from_pretrained(name)
    network = network.encoder if network.config.model_type == "whisper" else network
    waveforms = [read_utterance(utterance, 16000) for utterance in list_utterances(**data, held_out=True)]
    start = time.perf_counter()
    with torch.no_grad():
        for waveform in waveforms:
            network(**extractor(waveform, sampling_rate=16000, return_tensors="pt"))
    return 2 * (time.perf_counter() - start)  # The random weights take the same time.


def check_model(name: str, expected: dict, data: dict) -> bool:
    with tempfile.TemporaryDirectory() as output_directory:
        flags = [
            "--data",
            "timit",
            "--data.root",
            data["root"],
            "--out",
            output_directory,
            "--targets",
            *TOLERANCES,
        ]
        start = time.perf_counter()
        command = [sys.executable, "-m", "voxlens.commands.main", "probe", name, *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        probe_seconds = time.perf_counter() - start
        table = voxlens.ProbeResults(ProbeFiles(Path(output_directory)).read(), Path(output_directory)).table
    forward_seconds = measure_forward_passes(name, data)
    ratio = probe_seconds / forward_seconds
    print(f"{name}: {probe_seconds:.0f} s, {ratio:.2f} times the forward passes ({forward_seconds:.0f} s)")

    rows = table.query("weights == 'trained' and kind == 'layer'").set_index(["target", "layer"])
    token_count = rows.rows["abx_within", "T0"]
    print(f"  tokens: {token_count}, expected {expected['tokens']}")
    passed = token_count == expected["tokens"]
    for target, tolerance in TOLERANCES.items():
        max_error = max(
            abs(rows.value[target, f"T{index}"] - value) for index, value in enumerate(expected[target])
        )
        print(f"  {target}: maximum error {max_error:.4f}, tolerance {tolerance}")
        passed &= max_error <= tolerance
    return passed


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("root")
    parser.add_argument("answers", type=Path)
    parser.add_argument("models", nargs="*")
    options = parser.parse_args()
    keep_freed_memory()
    answers, data = json.loads(options.answers.read_bytes()), {"corpus": "timit", "root": options.root}
    results = [check_model(name, answers[name], data) for name in options.models or answers]
    sys.exit(not all(results))

"""Time ABX and held-out CCA of one layer against bootphon/fastabx and ankitapasad/layerwise-analysis.

python benchmarks/tokens.py TIMIT_ROOT [--fastabx CHECKOUT] [--layerwise CHECKOUT]

The phones and speakers are the corpus's. The layer is simulated, since no timing depends on its values.
fastabx needs Python 3.12, with polars and torchdtw. layerwise-analysis needs fire and scikit-learn.
"""

import contextlib
import io
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import compare_timings, create_parser
from peers import import_peer
from torch import Tensor

from voxlens.callbacks.tokens.abx import ABX
from voxlens.callbacks.tokens.cca import compute_held_out_pwcca
from voxlens.callbacks.tokens.targets import MIN_CLASS_TOKENS
from voxlens.datamodules.annotations.segments import read_utterance_segments
from voxlens.datamodules.corpora import list_utterances

UNITS = 768


def simulate_tokens(root: Path) -> tuple[Tensor, ...]:
    """Return (tokens, units) values, and each token's phone, speaker and utterance."""
    rows = [
        (segment.label, utterance.speaker, utterance.id)
        for utterance in list_utterances("timit", root, held_out=True)
        for segment in read_utterance_segments(utterance, "phone", None)
    ]
    codes = [
        torch.from_numpy(np.unique(column, return_inverse=True)[1]) for column in zip(*rows, strict=True)
    ]
    torch.manual_seed(0)
    means = [0.15 * torch.randn(int(indices.max()) + 1, UNITS)[indices] for indices in codes[:2]]
    return sum(means) + torch.randn(len(rows), UNITS), *codes


def benchmark_abx(checkout: Path, x: Tensor, phones: Tensor, speakers: Tensor, utterances: Tensor) -> None:
    os.environ["TQDM_DISABLE"] = "1"
    peer, scores = import_peer(checkout / "src", "fastabx"), {}

    def run_peer() -> None:
        data = peer.Dataset.from_numpy(x.numpy(), {"phone": phones.tolist(), "speaker": speakers.tolist()})
        tasks = (peer.Task(data, on="phone", **{role: ["speaker"]}) for role in ("by", "across"))
        scores["fastabx"] = [peer.Score(task, "angular").collapse(levels=["speaker"]) for task in tasks]

    def run_voxlens() -> None:
        scores["voxlens"] = [estimate.value for estimate in ABX(phones, speakers, utterances)(x)]

    run_voxlens()  # It compiles on first use.
    compare_timings(
        f"ABX within and across speakers, {len(x):,} tokens",
        {"fastabx": run_peer, "voxlens": run_voxlens},
        3,
        0,
    )
    print(f"  The errors: {scores}")


def benchmark_cca(checkout: Path, x: Tensor, phones: Tensor, speakers: Tensor, utterances: Tensor) -> None:
    peer, scores = import_peer(checkout / "codes" / "tools", "tools"), {}
    mask = phones.bincount()[phones] >= MIN_CLASS_TOKENS
    x, phones, speakers = x[mask], phones[mask].unique(return_inverse=True)[1], speakers[mask]
    y = torch.nn.functional.one_hot(phones).float()

    def run_peer() -> None:
        with tempfile.TemporaryDirectory() as output_directory, contextlib.redirect_stdout(io.StringIO()):
            labels = list(map(str, phones.tolist()))
            score = peer.get_cca_score(x.numpy().T, y.numpy().T, output_directory, 0, "cca_phone", labels)
        scores["layerwise-analysis"] = float(score)

    def run_voxlens() -> None:
        scores["voxlens"] = compute_held_out_pwcca(x, y, speakers % 4, speakers).value

    compare_timings(
        f"Held-out CCA to phones, {len(x):,} tokens",
        {"layerwise-analysis": run_peer, "voxlens": run_voxlens},
        3,
        0,
    )
    print(f"  The scores: {scores}")


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--fastabx", type=Path)
    parser.add_argument("--layerwise", type=Path)
    options = parser.parse_args()
    layer = simulate_tokens(options.root)
    for checkout, benchmark in ((options.fastabx, benchmark_abx), (options.layerwise, benchmark_cca)):
        if checkout:
            benchmark(checkout, *layer)

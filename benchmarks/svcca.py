"""Time SVCCA of 100,000 x 256 activations against moskomule/anatome and google/svcca.

python benchmarks/svcca.py ANATOME_CHECKOUT SVCCA_CHECKOUT [--device cuda]
"""

from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from common import compare_timings, create_parser, get_peak_megabytes
from peers import import_peer

from voxlens.callbacks.similarity import Streamed, svcca

SAMPLES, UNITS = 100_000, 256


def simulate_activations(samples: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return two correlated ReLU layers whose spectra decay."""
    x = (torch.randn(samples, UNITS) * 0.99 ** torch.arange(UNITS) @ torch.randn(UNITS, UNITS) / 8).relu()
    return x, (x @ torch.randn(UNITS, UNITS) / 8 + 0.2 * torch.randn(samples, UNITS)).relu()


def compute_svcca_by_svd(x: torch.Tensor, y: torch.Tensor) -> float:
    """Evaluate the definition directly, in float64."""
    bases = []
    for layer in (x.double(), y.double()):
        u, s, _ = torch.linalg.svd(layer - layer.mean(0), full_matrices=False)
        bases.append(u[:, : 1 + int((s.square().cumsum(0) < 0.99 * s.square().sum()).sum())])
    return float(torch.linalg.svdvals(bases[0].T @ bases[1]).mean())


def compute_svcca_by_google(core: ModuleType, x: np.ndarray, y: np.ndarray) -> float:
    """Follow google/svcca's tutorial: an SVD of each layer, then its CCA."""
    reduced = []
    for layer in (x.T, y.T):
        _, s, v = np.linalg.svd(layer - layer.mean(1, keepdims=True), full_matrices=False)
        rank = 1 + np.searchsorted(np.cumsum(s**2) / np.sum(s**2), 0.99)
        reduced.append(s[:rank, None] * v[:rank])
    return float(np.mean(core.get_cca_similarity(*reduced, epsilon=1e-10, verbose=False)["cca_coef1"]))


def print_peak_memory() -> None:
    chunk, pair, sample_count = simulate_activations(10_000), Streamed(exact=False), 0
    for samples in (100_000, 1_000_000):
        while sample_count < samples:
            pair.update(*chunk)
            sample_count += len(chunk[0])
        pair.svcca()
        peak = get_peak_megabytes()
        print(f"Peak memory after streaming {samples:>9,} samples: {peak:.0f} MB")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("anatome", type=Path)
    parser.add_argument("google", type=Path, nargs="?")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    print_peak_memory()
    cpu_layers = simulate_activations(SAMPLES)
    x, y = (layer.to(options.device) for layer in cpu_layers)
    unused_imports = ["torchvision", "torchvision.models", "torchvision.models.feature_extraction"]
    anatome = import_peer(options.anatome, "anatome.distance", unused_imports)
    functions = {
        f"anatome, {backend}": lambda backend=backend: float(anatome.svcca_distance(x, y, 0.99, backend))
        for backend in ("qr", "svd")
    }
    if options.google:
        core = import_peer(options.google, "cca_core")
        functions["google/svcca"] = lambda: compute_svcca_by_google(
            core, *(layer.numpy() for layer in cpu_layers)
        )
    functions["voxlens"] = lambda: svcca(x, y)
    functions["voxlens, float64 products"] = lambda: Streamed().update(x, y).svcca()
    compare_timings(f"SVCCA, {SAMPLES:,} x {UNITS}, {options.device}", functions, options.rounds)
    print(f"Error against an SVD in float64: {abs(svcca(x, y) - compute_svcca_by_svd(x, y)):.1e}")


if __name__ == "__main__":
    main()

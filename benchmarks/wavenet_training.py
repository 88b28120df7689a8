"""Time an Adam step of a 50 x 64 WaveNet against r9y9/wavenet_vocoder.

python benchmarks/wavenet_training.py PEER_CHECKOUT [--device cuda]

Both implementations get the allocator settings of `voxlens fit`. Each is scored at its fastest batch shape.
"""

from collections.abc import Callable
from functools import partial

import peers
import torch
from common import compare_timings, list_precisions, print_throughputs, step_optimizer, use_precision
from synthetic import SUMMARY
from torch import Tensor
from torch.nn import functional as F

from voxlens.core.memory import keep_freed_memory
from voxlens.zoo.wavenet import mulaw
from voxlens.zoo.wavenet.module import WaveNet

BATCH_SHAPES = {"cpu": [(2, 2048), (1, 8000), (2, 8000)], "cuda": [(4, 16000), (8, 16000), (16, 16000)]}


def run_step(
    compute_loss: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer, precision: str, codes: Tensor
) -> None:
    with use_precision(codes.device.type, precision):
        loss = compute_loss(codes)
    step_optimizer(optimizer, loss)


def main() -> None:
    parser = peers.create_peer_parser(__doc__, peers.WAVENET_REPOSITORY, rounds=5)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    device = torch.device(options.device)
    keep_freed_memory()
    model = WaveNet().initialise(SUMMARY, seed=0).to(device)
    peer = peers.create_wavenet(options.checkout).to(device)

    def compute_voxlens_loss(codes: Tensor) -> Tensor:
        return F.cross_entropy(model.network(codes[:, :-1]).flatten(0, 1), codes[:, 1:].flatten())

    implementations = {
        "wavenet_vocoder": (partial(peers.compute_wavenet_loss, peer), torch.optim.Adam(peer.parameters())),
        "voxlens": (compute_voxlens_loss, model.configure_optimizers()),
    }
    steps = {
        f"{name}, {precision}": partial(run_step, compute_loss, optimizer, precision)
        for name, (compute_loss, optimizer) in implementations.items()
        for precision in list_precisions(device.type)
    }
    throughputs = dict.fromkeys(steps, 0.0)
    for batch_size, crop in BATCH_SHAPES[device.type]:
        codes = mulaw.encode(0.1 * torch.randn(batch_size, crop + 1, device=device))
        functions = {name: partial(step, codes) for name, step in steps.items()}
        medians = compare_timings(f"One step on {batch_size} x {crop} samples", functions, options.rounds)
        for name, seconds in medians.items():
            throughputs[name] = max(throughputs[name], batch_size * crop / seconds)
    print_throughputs("At the fastest batch shape", throughputs)


if __name__ == "__main__":
    main()

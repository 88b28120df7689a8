"""Time the sampling of one waveform from a 50 x 64 WaveNet against r9y9/wavenet_vocoder.

python benchmarks/wavenet_generation.py PEER_CHECKOUT [--device cuda]

`--device` applies to the peer. voxlens always samples on one CPU core.
"""

import numpy as np
import peers
import torch
from common import compare_timings, print_throughputs
from synthetic import SUMMARY
from torch.nn import functional as F

from voxlens.zoo.wavenet import mulaw
from voxlens.zoo.wavenet.generation import sample
from voxlens.zoo.wavenet.module import WaveNet
from voxlens.zoo.wavenet.network import WaveNetNetwork

VOXLENS_SAMPLES, PEER_SAMPLES = 32000, 320
PROMPT = np.array([mulaw.SILENCE])


def compute_divergence(network: WaveNetNetwork, sample_count: int = 8000) -> float:
    """Return the mean KL divergence, in nats, of the sampler's distributions from the forward pass's."""
    sampler_logits = np.empty((sample_count, mulaw.LEVELS), np.float32)
    codes = torch.from_numpy(sample(network, PROMPT, sample_count, logits=sampler_logits))
    expected = network(codes[None, :-1])[0].double().log_softmax(1)
    actual = torch.from_numpy(sampler_logits).double().log_softmax(1)
    return float(F.kl_div(actual, expected, reduction="batchmean", log_target=True))


@torch.no_grad()
def main() -> None:
    parser = peers.create_peer_parser(__doc__, peers.WAVENET_REPOSITORY, rounds=5)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    network = WaveNet().initialise(SUMMARY, seed=0).network.eval()
    peer = peers.create_wavenet(options.checkout).to(options.device).eval()
    # A trained network's distributions are peaked. A near-uniform softmax would hide errors in the logits.
    network.output.weight *= 5 / network(torch.randint(mulaw.LEVELS, (1, 4000))).std()
    peer.make_generation_fast_()
    peer_prompt = F.one_hot(torch.tensor(PROMPT[None], device=options.device), mulaw.LEVELS).float()
    functions = {
        "wavenet_vocoder": lambda: peer.incremental_forward(peer_prompt, T=PEER_SAMPLES),
        "voxlens": lambda: sample(network, PROMPT, VOXLENS_SAMPLES),
        "voxlens, exact": lambda: sample(network, PROMPT, VOXLENS_SAMPLES, exact=True),
    }
    title = f"{PEER_SAMPLES} samples from the peer, and {VOXLENS_SAMPLES} from voxlens"
    medians = compare_timings(title, functions, options.rounds)
    sample_counts = dict.fromkeys(functions, VOXLENS_SAMPLES) | {"wavenet_vocoder": PEER_SAMPLES}
    print_throughputs("Throughput", {name: sample_counts[name] / medians[name] for name in functions})
    print(f"Mean KL divergence from the forward pass: {compute_divergence(network):.1e} nats")


if __name__ == "__main__":
    main()

"""Sampling from a WaveNet.

An unmodified network runs in a compiled loop on the CPU, with a queue of past inputs for each layer. Any
other is run on its receptive field for each sample, so that its own code and hooks apply.
"""

import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from voxlens.zoo.wavenet import kernel
from voxlens.zoo.wavenet.mulaw import LEVELS
from voxlens.zoo.wavenet.network import WaveNetNetwork, check_fused_forward

log = logging.getLogger("voxlens")
Matrices = tuple[np.ndarray, np.ndarray]
"""n matrices cut into tiles of outputs: (n * tiles, inputs, TILE), and each tile's scale (n, tiles)."""


class PackedWeights(NamedTuple):
    """A network's weights as the kernel reads them. Outputs are padded with zeros to whole tiles."""

    dilations: np.ndarray
    embedding: np.ndarray
    past: Matrices
    present: Matrices
    b_in: np.ndarray
    """(layers, phones, 2C): the bias plus V c."""
    out: Matrices
    b_residual: np.ndarray
    b_out: np.ndarray
    """(C + S,): zeros, then the sum of the skip biases."""
    hidden: Matrices
    b_hidden: np.ndarray
    output: Matrices
    b_output: np.ndarray


def _to_array(values: Tensor) -> np.ndarray:
    return values.to("cpu", torch.float32).contiguous().numpy()


def _pad_to_tiles(values: Tensor) -> Tensor:
    return F.pad(values, (0, -values.shape[-1] % kernel.TILE))


def _split_tiles(weights: Tensor, exact: bool) -> Matrices:
    """Split (n, outputs, inputs) into tiles. Memory bandwidth limits the speed, so the default is int16."""
    tiles = _pad_to_tiles(weights.mT).unflatten(2, (-1, kernel.TILE)).transpose(1, 2).cpu().float()
    scales = torch.ones(tiles.shape[:2])
    if not exact:
        scales = tiles.abs().amax((2, 3)).clamp(min=1e-20) / 32767
        tiles = (tiles / scales[..., None, None]).round().short()
    return tiles.flatten(0, 1).contiguous().numpy(), scales.contiguous().numpy()


@torch.no_grad()
def pack_weights(network: WaveNetNetwork, speaker: int, exact: bool) -> PackedWeights:
    """Return the weights in the kernel's layout, with the bias of `speaker` added."""
    w_in, b_in, w_out, b_out = network.stack_weights()
    units = w_out.shape[2]
    past, present, v_phone, v_speaker = w_in.split([units, units, network.phones, network.speakers], 2)
    if network.speakers:
        b_in = b_in + v_speaker[..., speaker]
    return PackedWeights(
        dilations=np.array(network.dilations),
        embedding=_to_array(network.embedding.weight.detach()),
        past=_split_tiles(past, exact),
        present=_split_tiles(present, exact),
        b_in=_to_array(_pad_to_tiles(b_in[:, None] + (v_phone.mT if network.phones else 0))),
        out=_split_tiles(w_out, exact),
        b_residual=_to_array(b_out[:, :units]),
        b_out=_to_array(_pad_to_tiles(F.pad(b_out[:, units:].sum(0), (units, 0)))),
        hidden=_split_tiles(network.hidden.weight[None], exact),
        b_hidden=_to_array(_pad_to_tiles(network.hidden.bias)),
        output=_split_tiles(network.output.weight[None], exact),
        b_output=_to_array(network.output.bias.detach()),
    )


@torch.no_grad()
def _check_kernel(network: WaveNetNetwork) -> None:
    """Assert that the kernel gives the logits of the plain `forward`, within its 16-bit precision."""
    codes, phones, speakers = (values[:1] for values in network.make_check_inputs())
    expected = network(codes, phones, speakers)[0, :-1].numpy()
    logits, weights = np.empty(expected.shape, np.float32), pack_weights(network, int(speakers), exact=False)
    kernel.generate_codes(
        weights, codes[0].numpy(), codes.shape[1], phones[0].numpy(), np.empty(0), 1.0, logits
    )
    np.testing.assert_allclose(logits, expected, rtol=0, atol=5e-3 * np.abs(expected).max())


def can_use_kernel(network: WaveNetNetwork) -> bool:
    """Return whether the kernel reproduces `network`. The float64 check detects edits below its precision."""
    return network.allows_fast_path(check_fused_forward) and network.allows_fast_path(_check_kernel)


def sample(
    network: WaveNetNetwork,
    prompt: np.ndarray,
    count: int,
    *,
    seed: int = 0,
    temperature: float = 1.0,
    phones: np.ndarray | None = None,
    speaker: int = 0,
    exact: bool = False,
    logits: np.ndarray | None = None,
) -> np.ndarray:
    """Return `prompt` (at least one code), followed by `count` codes from softmax(logits / temperature).

    `phones[t]` goes with code t, as in the forward pass. `exact` keeps the weights in float32. If `logits`
    (positions, 256) is given, row t receives the logits that follow code t.
    """
    codes = np.concatenate([prompt, np.zeros(count)]).astype(np.int64)
    if phones is None or not network.phones:
        phones = np.zeros(1)
    # The kernel checks no bounds.
    assert len(prompt) and codes.min() >= 0 and codes.max() < LEVELS
    assert phones.min() >= 0 and phones.max() < max(network.phones, 1)
    assert logits is None or logits.shape[1:] == (LEVELS,)
    phones, uniforms = phones.astype(np.int64), np.random.default_rng(seed).random(count)
    logits_out = np.empty((0, LEVELS), np.float32) if logits is None else logits
    if can_use_kernel(network):
        weights = pack_weights(network, speaker, exact)
        kernel.generate_codes(weights, codes, len(prompt), phones, uniforms, float(temperature), logits_out)
        return codes

    log.info("This WaveNet has hooks or changed layers, so each sample takes a slow, full forward pass.")
    device, receptive_field = next(network.parameters()).device, network.receptive_fields[-1]
    for t in range(0 if len(logits_out) else len(prompt) - 1, len(codes) - 1):
        window = np.arange(max(t + 1 - receptive_field, 0), t + 1)
        inputs = codes[None, window], phones[None, window.clip(max=len(phones) - 1)], [speaker]
        with torch.no_grad():
            next_logits = _to_array(
                network(*(torch.as_tensor(values, device=device) for values in inputs))[0, -1]
            )
        logits_out[t : t + 1] = next_logits
        if t + 1 >= len(prompt):
            uniform = uniforms[t + 1 - len(prompt)]
            codes[t + 1] = kernel.draw_code(next_logits, float(temperature), uniform, np.empty(LEVELS))
    return codes

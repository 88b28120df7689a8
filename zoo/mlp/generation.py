"""Synthesis: the MLP reads its own output, with noise on the frame."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from voxlens.datamodules.streams import compute_sliding_mode
from voxlens.zoo.mlp.network import FRAME, GUARD, Perceptron

BAND_HZ = (300, 4000)


def get_frame_phones(track: np.ndarray) -> np.ndarray:
    """Return (T, 3): for each sample, the most frequent phone of the previous, input and next frames."""
    starts = np.arange(len(track))[:, None] + FRAME * np.arange(-2, 1)
    return compute_sliding_mode(track, FRAME)[starts.clip(min=0)].astype(np.int64)


def _make_numpy_predictor(network: Perceptron, phones: Tensor) -> Callable[[np.ndarray, int], np.ndarray]:
    """Return `forward` as a NumPy function of frames and a row of `phones`, which has less overhead."""
    (w1, b1), (w2, b2), (w3, b3) = (
        (layer.weight.T.cpu().contiguous().numpy(), layer.bias.detach().cpu().numpy())
        for layer in (network.audio, network.hidden, network.output)
    )
    b1, b2 = np.tile(b1, (len(phones), 1)), np.tile(b2, (len(phones), 1))
    if network.slots:  # The phones only shift a bias.
        shift = network.embed_phones(phones).cpu().numpy()
        if network.two_branch:
            w2, w2_phones = np.split(w2, [w1.shape[1]])
            b2 += np.maximum(shift, 0) @ w2_phones
        else:
            b1 += shift
    return lambda frames, row: (
        np.maximum(np.maximum(frames @ w1 + b1[row], 0) @ w2 + b2[row], 0) @ w3[:, 0] + b3
    )


@torch.no_grad()
def _check_numpy_predictor(network: Perceptron) -> None:
    """Assert that the NumPy predictor gives the outputs of the plain `forward`."""
    rng = np.random.default_rng(0)
    phone_count = 1 if network.phone_table is None else len(network.phone_table)
    frames, phones = rng.normal(size=(32, FRAME)), torch.from_numpy(rng.integers(phone_count, size=(4, 3)))
    frames *= np.geomspace(0.1, 100, len(frames))[:, None]
    predict = _make_numpy_predictor(network, phones)
    for row, triple in enumerate(phones):
        expected = network(torch.from_numpy(frames), triple.expand(len(frames), -1))
        np.testing.assert_allclose(predict(frames, row), expected.numpy(), atol=1e-9)


@torch.no_grad()
def synthesize(
    network: Perceptron,
    phones: np.ndarray,
    deviations: Sequence[float],
    limits: tuple[float, float],
    seed: int,
) -> np.ndarray:
    """Return y[t] = network(y[t - 160 : t] + deviation * noise[t], phones[t]), clipped to `limits`.

    y is (deviations, T) and starts from a frame of zeros. `phones` is (T, 3). All deviations scale the same
    Gaussian noise.
    """
    distinct, rows = np.unique(phones, axis=0, return_inverse=True)
    triples = torch.tensor(distinct, device=next(network.parameters()).device)

    def predict_in_torch(frames: np.ndarray, row: int) -> np.ndarray:
        inputs = torch.from_numpy(frames).to(triples.device)
        return network(inputs, triples[row].expand(len(inputs), -1)).cpu().numpy()

    is_unmodified = GUARD.is_allowed(network, _check_numpy_predictor)
    predict = _make_numpy_predictor(network, triples) if is_unmodified else predict_in_torch
    rng = np.random.default_rng(seed)
    scale = np.array(deviations, np.float32)[:, None]
    y = np.zeros((len(scale), FRAME + len(phones)), np.float32)
    for t, row in enumerate(rows.ravel().tolist()):
        frames = y[:, t : t + FRAME] + scale * rng.standard_normal(FRAME, np.float32)
        y[:, t + FRAME] = np.minimum(np.maximum(predict(frames, row), limits[0]), limits[1])
    return y[:, FRAME:]


def filter_telephone_band(waveforms: np.ndarray, sample_rate: int) -> np.ndarray:
    """Apply a zero-phase, fourth-order Butterworth band-pass along the last axis."""
    from scipy.signal import butter, sosfiltfilt

    if sample_rate > 2 * BAND_HZ[1]:
        sections = butter(4, BAND_HZ, "bandpass", fs=sample_rate, output="sos")
    else:
        sections = butter(4, BAND_HZ[0], "highpass", fs=sample_rate, output="sos")
    return sosfiltfilt(sections, waveforms, padlen=min(FRAME, waveforms.shape[-1] - 1))

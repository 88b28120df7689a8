"""An edit to a network's source code turns its fast paths off, if it changes what the network computes."""

import inspect
import random
import textwrap

import numpy as np
import pytest
import torch

from voxlens.zoo.mlp import network as mlp
from voxlens.zoo.mlp.generation import _check_numpy_predictor
from voxlens.zoo.wavenet.generation import can_use_kernel
from voxlens.zoo.wavenet.network import GatedLayer, WaveNetNetwork, check_fused_forward


@pytest.fixture
def edit_source(monkeypatch):
    """Recompile a method with one replacement. The function object stays, as if its file had been edited."""

    def edit(function, old, new):
        source, namespace = textwrap.dedent(inspect.getsource(function)), dict(function.__globals__)
        assert old in source
        exec(source.replace(old, new), namespace)
        monkeypatch.setattr(function, "__code__", namespace[function.__name__].__code__)

    return edit


@pytest.fixture
def wavenet():
    return WaveNetNetwork(1, 4, 6, 8, phones=3, speakers=2)


@pytest.mark.parametrize(
    ("cls", "old", "new"),
    [
        (GatedLayer, "self.skip(z)", "1.0001 * self.skip(z)"),
        (GatedLayer, "self.residual(z)", "self.residual(z.detach())"),
        (GatedLayer, "x + self.residual(z)", "(x + self.residual(z)).clamp(-50, 50)"),
        (GatedLayer, "self.skip(z)", "self.skip(F.dropout(z, 1e-12, self.training))"),
        (GatedLayer, "self.skip(z)", "self.skip(z) * (1 if self.training else 0.9)"),
        (GatedLayer, "+ F.embedding(", "+ 2 * F.embedding("),  # The tables start at zero.
        (WaveNetNetwork, "skips.relu()", "skips.tanh()"),
    ],
)
def test_wavenet_edit_disables_both_fast_paths(cls, old, new, wavenet, edit_source):
    edit_source(cls.forward, old, new)
    assert not wavenet.allows_fast_path(check_fused_forward)
    assert not can_use_kernel(wavenet)


def test_edit_that_the_fused_path_follows_disables_only_the_kernel(wavenet, edit_source):
    for function in (WaveNetNetwork.forward, WaveNetNetwork.forward_fused):
        edit_source(function, "skips.relu()", "skips.tanh()")
    assert wavenet.allows_fast_path(check_fused_forward)
    assert not can_use_kernel(wavenet)


def test_equivalent_edit_keeps_the_fast_paths(wavenet, edit_source):
    edit_source(GatedLayer.forward, "x + self.residual(z)", "self.residual(z) + x")
    assert can_use_kernel(wavenet)


def test_mlp_edit_disables_numpy_synthesis(edit_source):
    network = mlp.Perceptron(8, 4, phones=3)
    assert mlp.GUARD.is_allowed(network, _check_numpy_predictor)
    edit_source(mlp.Perceptron.forward, "self.audio(frames)", "self.audio(frames.flip(-1))")
    assert not mlp.GUARD.is_allowed(network, _check_numpy_predictor)


def test_check_runs_once_and_restores_every_generator(wavenet):
    draws = []

    def draw_numbers(network=None):
        draws.append((random.random(), np.random.rand(), torch.rand(()).item()))

    with torch.inference_mode():
        assert not wavenet.allows_fast_path(draw_numbers)
    call_count = len(draws)
    assert not wavenet.allows_fast_path(draw_numbers)
    assert len(draws) == call_count
    draw_numbers()
    assert draws[-1] == draws[0]


def test_check_passes_under_autocast_and_inference_mode(wavenet):
    with torch.autocast("cpu"), torch.inference_mode():
        assert can_use_kernel(wavenet)

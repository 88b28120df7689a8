import numpy as np
import pytest
import torch

from voxlens.datamodules.summary import Features, Summary
from voxlens.zoo.mlp.generation import (
    _check_numpy_predictor,
    filter_telephone_band,
    get_frame_phones,
    synthesize,
)
from voxlens.zoo.mlp.module import MLP
from voxlens.zoo.mlp.network import GUARD, Perceptron


def test_parameter_count_matches_the_blog_post():
    sizes = sum(weights.numel() for weights in Perceptron(500, 100, phones=62).parameters())
    assert sizes == 347 * 500 + 501 * 100 + 101


@pytest.mark.parametrize(
    ("context", "two_branch", "hooked"),
    [
        ("context", False, False),
        ("context", True, False),
        ("current", False, False),
        ("none", False, False),
        ("context", False, True),
    ],
)
@torch.no_grad()
def test_synthesis_equals_feeding_the_network_its_own_output(context, two_branch, hooked):
    torch.manual_seed(0)
    network = Perceptron(20, 10, phones=4, context=context, two_branch=two_branch)
    phones = np.random.default_rng(0).integers(4, size=(50, 3))
    network.reset_parameters()
    if hooked:
        network.hidden.register_forward_hook(lambda _, __, output: output + 1)
    assert GUARD.is_allowed(network, _check_numpy_predictor) != hooked
    samples, rng = torch.zeros(160), np.random.default_rng(7)
    for row in phones:
        frame = samples[-160:] + 2 * torch.from_numpy(rng.standard_normal(160, np.float32))
        samples = torch.cat([samples, network(frame, torch.from_numpy(row))[None]])
    assert synthesize(network, phones, [0, 2], (-9, 9), seed=7)[1] == pytest.approx(samples[160:], abs=1e-6)


def test_a_sample_gets_the_commonest_phones_of_the_three_frames_around_it():
    track = np.repeat([1, 2, 3], [200, 190, 400])
    assert get_frame_phones(track)[[320, 500]].tolist() == [[1, 2, 3], [2, 3, 3]]


def test_the_band_pass_keeps_the_telephone_band_without_delay():
    tones = np.sin(2 * np.pi * np.array([[50], [1000], [7000]]) * np.arange(8000) / 16000)
    low, middle, high = filter_telephone_band(tones, 16000)[:, 2000:6000]
    assert middle == pytest.approx(tones[1, 2000:6000], abs=1e-3)
    assert max(np.abs(low).max(), np.abs(high).max()) < 1e-3


@pytest.mark.parametrize(("context", "slots"), [("context", [0, 1, 2]), ("current", [1])])
def test_training_equals_plain_layers_on_one_hot_phones(context, slots):
    torch.manual_seed(0)
    network = Perceptron(21, 10, phones=4, context=context)
    frames, phones = torch.randn(37, 160), torch.randint(4, (37, 3))
    torch.nn.init.normal_(network.phone_table)
    one_hot = torch.nn.functional.one_hot(phones[:, slots], 4).float()
    phone_input = torch.einsum("rsp,psu->ru", one_hot, network.phone_table)
    reference = network.output(network.hidden((network.audio(frames) + phone_input).relu()).relu())[:, 0]
    actual, expected = (
        (y, *torch.autograd.grad(y.square().mean(), list(network.parameters())))
        for y in (network(frames, phones), reference)
    )
    torch.testing.assert_close(actual, expected)


def test_runs_with_more_or_fewer_phones_start_from_the_same_weights():
    summary = Summary(Features(), ["a"], ["unlabelled", "x", "y"])
    three, one, none = (
        MLP(phones, 12, 6).initialise(summary, 3).network for phones in ("context", "current", "none")
    )
    for name, weights in none.named_parameters():
        assert torch.equal(weights, one.get_parameter(name))
        assert torch.equal(weights, three.get_parameter(name))
    assert torch.equal(one.phone_table[:, 0], three.phone_table[:, 1])
    assert 0.045 < three.phone_table.abs().max() <= 0.05
    assert not three.hidden.bias.any()

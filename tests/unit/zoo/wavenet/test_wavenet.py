import copy
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook

from voxlens.datamodules.speech import SpeechData
from voxlens.zoo.onednn import Linear
from voxlens.zoo.wavenet import kernel, module, mulaw
from voxlens.zoo.wavenet.generation import can_use_kernel, sample
from voxlens.zoo.wavenet.network import GatedLayer, WaveNetNetwork, check_fused_forward


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = WaveNetNetwork(2, 5, 12, 20, phones=5, speakers=3)
    for table in (table for layer in network.layers for table in layer.tables.values()):
        torch.nn.init.normal_(table)
    return network


def make_inputs(length=200):
    return torch.randint(256, (2, length)), torch.randint(5, (2, length)), torch.tensor([2, 0])


def test_size_matches_the_paper():
    network = WaveNetNetwork(5, 10, 64, 64)
    assert network.receptive_fields[-1] == 5116
    assert sum(weights.numel() for weights in network.parameters()) == pytest.approx(1.3e6, rel=0.03)


def test_mu_law_equals_its_formula_and_inverts():
    x = torch.linspace(-1, 1, 1001).double()
    exact = (x.sign() * (255 * x.abs()).log1p() / np.log(256) + 1) / 2 * 255
    assert (mulaw.encode(x.float()) - exact).abs().max() <= 0.501
    assert torch.equal(mulaw.encode(mulaw.decode(torch.arange(256))), torch.arange(256))


@pytest.mark.parametrize("training", [True, False])
def test_an_output_sees_its_receptive_field_and_no_future(network, training):
    codes, *conditions = make_inputs()
    changed = codes.clone()
    changed[:, 50] = (codes[:, 50] + 128) % 256
    network.double().train(training)
    changed_positions = (network(codes, *conditions) != network(changed, *conditions)).any(2).any(0).nonzero()
    assert (changed_positions.min(), changed_positions.max()) == (50, 50 + network.receptive_fields[-1] - 1)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 400)),
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 9), st.integers(1, 40), st.integers(4, 20)),
    conditioned=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_hand_written_gradients_equal_autograds(shape, sizes, conditioned, dtype):
    torch.manual_seed(0)
    network = WaveNetNetwork(*sizes, phones=5 * conditioned, speakers=3 * conditioned).to(dtype)
    for table in (table for layer in network.layers for table in layer.tables.values()):
        torch.nn.init.normal_(table)
    codes = torch.randint(256, shape), torch.randint(5, shape), torch.randint(3, shape[:1])

    def compute_outputs(training):
        logits = network.train(training)(*codes)
        weights = list(network.parameters())
        return logits, *torch.autograd.grad(logits.square().mean(), weights)

    assert network.allows_fast_path(check_fused_forward)
    torch.testing.assert_close(compute_outputs(True), compute_outputs(False), rtol=1e-3, atol=1e-6)


def test_unmodified_network_and_copies_use_fast_paths(network):
    assert can_use_kernel(network)
    assert can_use_kernel(copy.deepcopy(network).double())
    with network.layers[3].gate.register_forward_hook(lambda *_: None):
        assert not can_use_kernel(network)
    assert can_use_kernel(network)


def forward_with_halved_skip(layer, x, conditions, forward=GatedLayer.forward):
    stream, skip = forward(layer, x, conditions)
    return stream, skip / 2 + 1


def halve_skips(module, _, output):
    return (output[0], output[1] / 2 + 1) if isinstance(module, GatedLayer) else None


class Halved(GatedLayer):
    forward = forward_with_halved_skip


CHANGES = {
    "subclass": lambda net, patch: patch.setattr(net.layers[1], "__class__", Halved),
    "class patch": lambda net, patch: patch.setattr(GatedLayer, "forward", forward_with_halved_skip),
    "instance patch": lambda net, patch: patch.setattr(
        net.layers[1], "forward", partial(forward_with_halved_skip, net.layers[1])
    ),
    "swapped layer": lambda net, patch: patch.setattr(net.layers[1], "gate", Linear(12, 12)),
    "dilation": lambda net, patch: patch.setattr(net.layers[1], "dilation", 3),
    "hook": lambda net, patch: net.layers[1].register_forward_hook(halve_skips),
    "pre-hook": lambda net, patch: net.layers[1].dilated.register_forward_pre_hook(lambda _, x: -x[0]),
    "global hook": lambda net, patch: register_module_forward_hook(halve_skips),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_network_trains_and_generates_as_it_validates(change, network, monkeypatch):
    inputs, phones, logits = make_inputs(), torch.randint(5, (1, 80)), np.empty((80, 256), np.float32)
    before = network(*inputs)
    with CHANGES[change](network, monkeypatch) or nullcontext():
        validated = network.eval()(*inputs)
        torch.testing.assert_close(network.train()(*inputs), validated)
        codes = sample(network, np.array([3]), 80, phones=phones[0].numpy(), speaker=1, logits=logits)
        full = network.eval()(torch.from_numpy(codes[None, :-1]), phones, torch.tensor([1]))[0]
    assert (validated - before).abs().max() > 1e-3
    torch.testing.assert_close(torch.from_numpy(logits), full)


def test_read_only_hook_does_not_change_samples(network):
    generate = partial(
        sample, network, np.array([3, 200]), 90, phones=np.arange(91) % 5, speaker=2, exact=True
    )
    fast, calls = generate(), []
    network.layers[0].dilated.register_forward_hook(lambda *_: calls.append(1))
    assert np.array_equal(generate(), fast)
    assert len(calls) == 90


def test_compiled_tanh_has_error_below_1e_6():
    x = np.concatenate([np.linspace(-20, 20, 4001), [-1e30, 1e-30, 1e30]]).astype(np.float32)
    assert [kernel.tanh(value) for value in x] == pytest.approx(np.tanh(x.astype(float)), abs=1e-6)


@pytest.mark.parametrize(("exact", "tolerance"), [(True, 1e-5), (False, 1e-3)])
def test_generation_follows_the_forward_pass_after_an_update(network, exact, tolerance):
    phones, logits = torch.randint(5, (1, 302)), np.empty((302, 256), np.float32)
    sample(network, np.array([128]), 5, phones=phones[0].numpy(), exact=exact)
    network(*make_inputs()).square().mean().backward()
    torch.optim.Adam(network.parameters(), 0.05).step()
    codes = sample(
        network, np.array([3, 200, 9]), 300, phones=phones[0].numpy(), speaker=1, exact=exact, logits=logits
    )
    with torch.no_grad():
        full = network(torch.from_numpy(codes[None, :-1]), phones, torch.tensor([1]))[0]
    torch.testing.assert_close(
        torch.from_numpy(logits), full, rtol=0, atol=tolerance * float(full.abs().max())
    )


@pytest.mark.parametrize("temperature", [1.0, 0.5])
@torch.no_grad()
def test_codes_are_drawn_from_the_softmax(temperature):
    network, probabilities = WaveNetNetwork(1, 1, 2, 2), torch.tensor([0.6, 0.3, 0.1])
    network.output.weight.zero_()
    network.output.bias.copy_(F.pad(probabilities.log(), (0, 253), value=-50))
    counts = np.bincount(sample(network, np.array([0]), 20_000, temperature=temperature))
    assert counts / counts.sum() == pytest.approx(
        (probabilities.log() / temperature).softmax(0).numpy(), abs=0.01
    )


@torch.no_grad()
def test_chunked_nll_equals_unchunked_nll(tiny_corpus):
    model, data = module.WaveNet(2, 4, 8, 8, condition="both"), SpeechData("folder", tiny_corpus)
    model.initialise(data.prepare(model.needs), 0).eval()
    batch = data.get_batcher("val")[0]
    chunks = [model.compute_nll(batch, start, start + 9000) for start in range(0, batch.mask.shape[1], 9000)]
    torch.testing.assert_close(torch.cat(chunks, 1), model.compute_nll(batch))

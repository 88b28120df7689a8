import pytest
import torch
from torch.nn import functional as F

from voxlens.zoo.stargan.network import Discriminator, Generator, instance_norm


def count_parameters(network):
    return sum(weights.numel() for weights in network.parameters())


def test_parameter_counts_match_the_paper():
    # The published count has CIN as two linear maps of a one-hot code, whose biases a table doesn't need.
    assert count_parameters(Generator(4)) + 9 * 2 * 512 == 8_706_240
    assert count_parameters(Discriminator(4)) == 5_730_049


def normalize_and_gate(x, block, speaker=None):
    gamma, beta = (table if speaker is None else table[speaker] for table in (block.gamma, block.beta))
    x = F.instance_norm(x) * gamma[..., None, None] + beta[..., None, None]
    return F.glu(x, 1) if block.gate else x


@pytest.mark.parametrize("training", [True, False])
def test_the_generator_equals_the_papers_table_in_plain_operations(training):
    torch.manual_seed(0)
    G, mcep, target = (
        Generator(3, width=4, channels=8, blocks=2),
        torch.randn(2, 32, 36),
        torch.tensor([2, 0]),
    )
    for weights in G.parameters():
        torch.nn.init.normal_(weights, 0, 0.3)
    x = F.glu(F.conv2d(mcep.mT[:, None], G.D1.conv.weight, padding=(1, 4)), 1)
    for block in (G.D2, G.D3):
        x = normalize_and_gate(F.conv2d(x, block.conv.weight, stride=2, padding=(1, 3)), block)
    x = normalize_and_gate(F.conv2d(x.reshape(2, -1, 1, 8), G.DC.conv.weight), G.DC)
    for block in (G.R1, G.R2):
        x = normalize_and_gate(F.conv2d(x, block.conv.weight, padding=(0, 1)), block, target)
    x = F.conv2d(x, G.UC.conv.weight).reshape(2, -1, 9, 8)
    for block in (G.U1, G.U2):
        x = normalize_and_gate(F.conv_transpose2d(x, block.conv.weight, stride=2, padding=1), block)
    with torch.set_grad_enabled(training):
        actual = G.train(training)(mcep, target)
    expected = F.conv2d(x, G.Out.conv.weight, padding=3)[:, 0].mT
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    if training:
        actual_gradients, expected_gradients = (
            torch.autograd.grad(y, list(G.parameters()), mcep) for y in (actual, expected)
        )
        assert all(
            (a - b).norm() < 1e-3 * b.norm()
            for a, b in zip(actual_gradients, expected_gradients, strict=True)
        )


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("frames", [1, 4, 101, 102, 103])
@torch.no_grad()
def test_output_has_the_input_length(frames, flat):
    G = Generator(2, width=2, channels=4, blocks=1, flat=flat)
    output = G(torch.randn(1, frames, 36), torch.tensor([1]))
    assert output.shape == (1, frames, 36)
    assert output.isfinite().all()


def test_instance_norm_in_bfloat16_is_within_input_precision():
    torch.manual_seed(0)
    x, (gamma, beta) = (torch.randn(2, 18, 256, 6) * 3 + 2).bfloat16(), torch.randn(2, 2, 1, 1, 6)
    actual, exact = (
        instance_norm(x, gamma, beta),
        F.instance_norm(x.double().movedim(3, 1)).movedim(1, 3) * gamma + beta,
    )
    assert actual.dtype == torch.bfloat16
    assert (actual - exact).norm() < 0.01 * exact.norm()

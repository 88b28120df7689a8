"""Inferred layouts against the arithmetic of convolutions."""

import random

import pytest
import torch
from torch import nn

from voxlens.core.timing import infer_layouts

RATE = 2000


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def infer(*modules):
    network = nn.Sequential(*modules).eval()
    return infer_layouts(lambda x: network(x[:, None]), dict(enumerate(network)), RATE)


@pytest.mark.parametrize("seed", range(12))
def test_convolutions_have_the_timing_of_their_kernels_strides_and_padding(seed):
    generator, modules, expected, hop, center = random.Random(seed), [], [], 1, 0.5
    torch.manual_seed(seed)
    for index in range(3):
        stride = generator.randint(2, 7)
        kernel_size = generator.randint(stride, 3 * stride)
        padding = generator.choice([0, kernel_size // 2])
        modules.append(nn.Conv1d(8 if index else 1, 8, kernel_size, stride, padding))
        center, hop = center + ((kernel_size - 1) / 2 - padding) * hop, hop * stride
        expected.append((1, 2, hop, center))
    layouts, _ = infer(*modules)
    assert [(x.unit_axis, x.time_axis, x.hop, x.center) for x in layouts.values()] == expected


def test_impulses_find_the_center_of_a_causal_convolution():
    torch.manual_seed(0)
    layouts, _ = infer(nn.ConstantPad1d((99, 0), 0), nn.Conv1d(1, 16, 100, 10))
    assert layouts[1].center == pytest.approx(-49, abs=5)


def test_impulses_find_a_delay_that_keeps_the_frame_count():
    layouts, _ = infer(nn.Conv1d(1, 8, 10, 10), nn.ConstantPad1d((4, -4), 0))
    assert layouts[1].center == pytest.approx(layouts[0].center - 40, abs=1)


def test_the_axes_of_transposed_pooled_and_two_dimensional_layers():
    layouts, _ = infer(
        nn.Conv1d(1, 12, 20, 10),
        Apply(lambda x: x.unflatten(1, (3, 4))),
        Apply(lambda x: x.flatten(1, 2).permute(2, 0, 1)),
        Apply(lambda x: (x.mean(0), None)),
    )
    assert [(x.unit_axis, x.time_axis) for x in layouts.values()] == [(1, 2), (1, 3), (2, 0), (1, None)]


def test_resampling_gives_a_fractional_hop():
    layouts, _ = infer(nn.Upsample(scale_factor=1.5), nn.Conv1d(1, 8, 40, 20))
    assert layouts[1].hop == pytest.approx(20 / 1.5, rel=1e-3)


def test_layers_without_one_growing_axis_get_a_reason():
    _, problems = infer(nn.Conv1d(1, 4, 50, 50), Apply(lambda x: x.mT @ x), nn.AdaptiveAvgPool2d(5))
    assert problems.keys() == {1, 2}
    assert "several axes" in problems[1]
    assert "any length" in problems[2]

import torch
from torch.testing import assert_close

from voxlens.callbacks.similarity.position_means import remove_position_means


def make_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_a_position_table_is_removed_exactly():
    signal, table = make_noise(20, 50, 6), make_noise(50, 6, seed=1)
    positions = torch.arange(50).repeat(20)
    actual = remove_position_means((signal + table + 7).flatten(0, 1), positions)
    assert_close(actual, (signal - signal.mean(0)).flatten(0, 1), rtol=0, atol=1e-4)


def test_values_without_a_position_term_are_unchanged():
    values = make_noise(1000, 6)
    for position_count in (1, 50, 500, 1000):
        assert remove_position_means(values, torch.arange(1000) % position_count) is values

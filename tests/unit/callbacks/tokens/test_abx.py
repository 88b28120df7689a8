from collections import defaultdict
from itertools import product

import numpy as np
import pytest
import torch

from voxlens.callbacks.statistics.folds import assign_folds
from voxlens.callbacks.tokens.abx import ABX


def make_tokens(tokens, phones, speakers, seed=0, units=6, noise=1.0):
    """Return noisy token vectors of imbalanced phones, with their phone, speaker and utterance indices."""
    generator = torch.Generator().manual_seed(seed)
    phone = (torch.rand(tokens, generator=generator) ** 2 * phones).long()
    utterance = torch.randint(8 * speakers, (tokens,), generator=generator)
    means = torch.randn(phones, units, generator=torch.Generator().manual_seed(1))
    return (
        means[phone] + noise * torch.randn(tokens, units, generator=generator),
        phone,
        utterance // 8,
        utterance,
    )


def compute_brute_force_abx(x, phones, speakers):
    unit = torch.nn.functional.normalize(x.double()).numpy()
    cosines = (unit @ unit.T).round(12)
    groups = defaultdict(list)
    for token, key in enumerate(zip(phones.tolist(), speakers.tolist(), strict=True)):
        groups[key].append(token)
    cells = defaultdict(list), defaultdict(list)
    for (a, speaker), (b, b_speaker), (x_phone, x_speaker) in product(groups, repeat=3):
        if a == x_phone != b and speaker == b_speaker:
            triples = product(groups[a, speaker], groups[b, speaker], groups[a, x_speaker])
            if errors := [np.sign(cosines[j, k] - cosines[i, k]) / 2 + 0.5 for i, j, k in triples if i != k]:
                cells[speaker != x_speaker][a, b].append(np.mean(errors))
    return [np.mean([np.mean(errors) for errors in pairs.values()]) for pairs in cells]


@pytest.mark.parametrize("speakers", [2, 6])
@pytest.mark.parametrize("ties", [False, True])
def test_both_errors_and_each_jackknife_replicate_equal_brute_force(speakers, ties):
    x, phone, speaker, utterance = make_tokens(60, 5, speakers)
    if ties:
        x = torch.nn.functional.one_hot(x.argmax(1)).float() * (torch.arange(60) % 9 > 0)[:, None]
    abx = ABX(phone * 3 + 7, speaker * 2, utterance)
    within, across = abx(x)
    assert [within.value, across.value] == pytest.approx(compute_brute_force_abx(x, phone, speaker))
    assert abx.by_speaker == (speakers == 6)
    folds = assign_folds(speaker if abx.by_speaker else utterance)
    for fold in folds.unique():
        mask = folds != fold
        errors = [float(within.replicates[fold]), float(across.replicates[fold])]
        assert errors == pytest.approx(compute_brute_force_abx(x[mask], phone[mask], speaker[mask]))


@pytest.mark.parametrize("change", [lambda x: x + 1000, lambda x: x * 1e20, lambda x: (x + 30).bfloat16()])
def test_offsets_and_scales_give_the_value_of_the_same_numbers_in_float64(change):
    x, phone, speaker, utterance = make_tokens(80, 4, 2)
    errors = [estimate.value for estimate in ABX(phone, speaker, utterance)(change(x))]
    assert errors == pytest.approx(compute_brute_force_abx(change(x), phone, speaker), abs=1e-4)


def test_a_speaker_specific_code_has_zero_error_within_and_chance_error_across():
    _, phone, speaker, utterance = make_tokens(400, 5, 4)
    within, across = ABX(phone, speaker, utterance)(torch.eye(20)[speaker * 5 + phone])
    assert (within.value, across.value) == pytest.approx((0, 0.5))


def test_a_constant_layer_is_at_chance_and_one_speaker_has_no_error_across():
    _, phone, speaker, utterance = make_tokens(100, 4, 1)
    within, across = ABX(phone, speaker, utterance)(torch.full((100, 7), 3.0))
    assert within.value == pytest.approx(0.5)
    assert np.isnan(across.value)


@pytest.mark.parametrize("speakers", [2, 8])
def test_intervals_cover_the_population_error(speakers):
    x, *codes = make_tokens(3000, 4, speakers, seed=1000, noise=1.5)
    truth = ABX(*codes)(x)
    covered = np.zeros(2)
    for seed in range(50):
        x, *codes = make_tokens(240, 4, speakers, seed + 2, noise=1.5)
        covered += [
            abs(a.value - b.value) <= a.half_width for a, b in zip(ABX(*codes)(x), truth, strict=True)
        ]
    assert covered.min() >= 44

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from voxlens.callbacks.similarity import Streamed, cka, effective_rank, procrustes, pwcca, svcca
from voxlens.core.errors import VoxlensError
from voxlens.core.threads import limit_torch_threads

MEASURES = [svcca, cka, pwcca, procrustes]


def make_correlated_pair(sample_count, widths=(12, 7), seed=0, decay=0.8):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(sample_count, widths[0])) * decay ** np.arange(widths[0])
    y = np.tanh(x @ rng.normal(size=widths)) + 0.3 * rng.normal(size=(sample_count, widths[1]))
    return x @ rng.normal(size=(widths[0], widths[0])), y


def remove_mean(x):
    x = np.asarray(x, dtype=np.float64)
    return x - x.mean(0)


def compute_reference_svcca(x, y, variance=0.99):
    def compute_basis(a):
        u, s, _ = np.linalg.svd(remove_mean(a), full_matrices=False)
        if variance == 1:
            return u[:, s > 1e-6 * s[0]]
        return u[:, : np.searchsorted(np.cumsum(s**2) / np.sum(s**2), variance) + 1]

    return np.linalg.svd(compute_basis(x).T @ compute_basis(y), compute_uv=False).mean()


def compute_reference_cka(x, y):
    """From Gram matrices, with the unbiased HSIC of Song et al."""

    def hsic(a, b):
        k, m, n = remove_mean(a) @ remove_mean(a).T, remove_mean(b) @ remove_mean(b).T, len(a)
        np.fill_diagonal(k, 0)
        np.fill_diagonal(m, 0)
        return (k * m).sum() + k.sum() * m.sum() / ((n - 1) * (n - 2)) - 2 * k.sum(0) @ m.sum(0) / (n - 2)

    return hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))


def compute_reference_pwcca(x, y):
    qx, qy = np.linalg.qr(remove_mean(x))[0], np.linalg.qr(remove_mean(y))[0]
    u, correlations, _ = np.linalg.svd(qx.T @ qy, full_matrices=False)
    return np.average(correlations, weights=np.abs((qx @ u).T @ remove_mean(x)).sum(1))


def compute_reference_procrustes(x, y):
    x, y = remove_mean(x), remove_mean(y)
    return np.linalg.norm(x.T @ y, "nuc") / np.linalg.norm(x) / np.linalg.norm(y)


def test_real_activations_give_their_known_values(corpora):
    x, y = (np.load(corpora.parent / "known_answers" / f"mnist_logits_{name}.npy") for name in "ab")
    values = svcca(x, y), svcca(x, y, variance=1.0), pwcca(x, y), cka(x, y, debiased=False), procrustes(x, y)
    assert values == pytest.approx([0.778751, 0.705726, 0.807445, 0.437452, 0.707687], abs=1e-6)


def test_cka_gives_kornbliths_published_values():
    rng = np.random.RandomState(1337)
    x = rng.randn(100, 10)
    y = rng.randn(100, 10) + x
    assert (cka(x, y, debiased=False), cka(x, y)) == pytest.approx([0.55761, 0.51346], abs=1e-5)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(150, 400), st.integers(1, 14), st.integers(1, 14), st.integers(0, 99))
def test_each_measure_equals_its_definition(sample_count, width_x, width_y, seed):
    x, y = make_correlated_pair(sample_count, (width_x, width_y), seed)
    expected = [
        reference(x, y)
        for reference in (
            compute_reference_svcca,
            compute_reference_cka,
            compute_reference_pwcca,
            compute_reference_procrustes,
        )
    ]
    assert [measure(x, y) for measure in MEASURES] == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(("dominant", "floor"), [(0, -np.inf), (40, -np.inf), (0, 0.7)])
def test_the_float32_path_is_accurate_to_six_decimals(dominant, floor):
    x, y = make_correlated_pair(20_000, (64, 20), decay=0.95)
    x += dominant * np.random.default_rng(1).normal(size=(len(x), 1)) / 2
    x, y = x.clip(min=floor).astype(np.float32), y.clip(min=floor).astype(np.float32)
    assert svcca(x, y) == pytest.approx(compute_reference_svcca(x, y), abs=1e-6)
    assert procrustes(x, y) == pytest.approx(compute_reference_procrustes(x, y), abs=1e-6)
    assert cka(x, y) == pytest.approx(cka(remove_mean(x), remove_mean(y)), abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("scale", "offset"), [(1e10, 0), (1e-20, 0), (1, 1000)])
def test_scale_and_offset_give_the_value_of_the_same_numbers_in_float64(dtype, scale, offset):
    x, y = (
        torch.tensor(matrix * 8 * scale + offset).to(dtype)
        for matrix in make_correlated_pair(17_000, (24, 20))
    )
    assert svcca(x, y) == pytest.approx(compute_reference_svcca(x.double(), y.double()), abs=1e-6)
    for measure in MEASURES[1:]:
        assert measure(x, y) == pytest.approx(
            measure(remove_mean(x.double()), remove_mean(y.double())), abs=1e-6
        )


def test_reduced_precision_settings_do_not_affect_the_measures():
    x, y = (torch.tensor(matrix).float() for matrix in make_correlated_pair(17_000, (32, 32)))
    expected = svcca(x, y)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert svcca(x, y) == expected
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_dead_and_collinear_units_add_nothing():
    core, y = make_correlated_pair(2000, (8, 20))
    low_rank = (core @ np.random.default_rng(0).normal(size=(8, 64))).astype(np.float32)
    half_dead = np.hstack([core, np.zeros((2000, 4)), np.full((2000, 4), 0.1)])
    for x in (low_rank, half_dead):
        assert [measure(x, x) for measure in MEASURES] == pytest.approx([1] * 4, abs=1e-9)
        assert svcca(x, y, variance=1) == pytest.approx(compute_reference_svcca(core, y, 1), abs=1e-6)


def test_effective_rank_counts_equally_strong_directions():
    basis = np.linalg.qr(remove_mean(np.random.default_rng(0).normal(size=(500, 5))))[0]
    assert effective_rank(np.hstack([basis, basis])) == pytest.approx(5)
    assert effective_rank(basis[:, :2] * [3, 1]) == pytest.approx(0.75**-0.75 * 0.25**-0.25)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 600), max_size=5))
def test_streamed_and_merged_chunks_equal_the_full_arrays(boundaries):
    x, y = make_correlated_pair(600)
    x += np.linspace(0, 50, 600)[:, None]
    accumulators = Streamed(), Streamed()
    for index, chunk in enumerate(np.split(np.arange(600), sorted(boundaries))):
        accumulators[index % 2].update(x[chunk], torch.tensor(y[chunk]), fold=index % 3)
    pair = accumulators[0].merge(accumulators[1])
    streamed = pair.svcca(), pair.cka(), pair.pwcca(), pair.procrustes()
    assert streamed == pytest.approx([measure(x, y) for measure in MEASURES], abs=1e-9)


def test_array_type_layout_and_dtype_do_not_affect_the_value(tmp_path):
    x, y = make_correlated_pair(300)
    np.save(tmp_path / "x.npy", x.astype(">f8"))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert svcca(mapped[::-1], torch.tensor(y, requires_grad=True).flip(0)) == pytest.approx(svcca(x, y))
    assert svcca((x * 9).astype(int), y.tolist()) == pytest.approx(
        compute_reference_svcca((x * 9).astype(int), y)
    )


@pytest.mark.parametrize("measure", MEASURES)
def test_undefined_cases_raise(measure):
    x, y = make_correlated_pair(300)
    with_nan = x.copy()
    with_nan[5, 5] = np.nan
    cases = {"constant": (np.full_like(x, 0.1), y), "NaN": (with_nan, y), "same samples": (x[1:], y)}
    for message, arrays in {**cases, "no samples": (x[:0], y[:0]), "too few": (x[:3], y[:3])}.items():
        with pytest.raises(VoxlensError, match=message):
            measure(*arrays)


def test_few_samples_raise_or_warn(caplog):
    x, y = np.random.default_rng(0).normal(size=(2, 200, 64))
    with pytest.raises(VoxlensError, match="too few for 64 units"):
        svcca(x[:65], y[:65])
    svcca(x, y)
    assert "independent noise scores about 0.48" in caplog.text


def test_multithreaded_chunks_equal_the_definition():
    x, y = make_correlated_pair(30_000)
    with limit_torch_threads(3):
        assert svcca(x, y) == pytest.approx(compute_reference_svcca(x, y), abs=1e-10)
        assert svcca(x.astype("f"), y.astype("f")) == pytest.approx(compute_reference_svcca(x, y), abs=1e-6)
        assert torch.get_num_threads() == 3


def test_cka_accepts_more_units_than_samples():
    x, y = make_correlated_pair(64, (512, 300), decay=0.99)
    assert cka(x, y) == pytest.approx(compute_reference_cka(x, y), abs=1e-9)
    a, b = (remove_mean(matrix) @ remove_mean(matrix).T for matrix in (x, y))
    assert cka(x, y, debiased=False) == pytest.approx((a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b))

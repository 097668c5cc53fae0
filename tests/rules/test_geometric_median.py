"""The geometric median reaches the minimum, on the layouts that stall Weiszfeld's iteration."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import robustcore as rc
from robustcore import rules


def with_copies(rng, x, blur=0.0):
    copies = int(rng.integers(2, len(x) // 2 + 2))
    x[:copies] = x[0] * (1 + blur * rng.standard_normal(x[:copies].shape))
    return x


LAYOUTS = {
    "cloud": lambda rng, x: x,
    "copies": with_copies,
    "copies but for rounding": lambda rng, x: with_copies(rng, x, np.finfo(x.dtype).eps),
    "near copies": lambda rng, x: with_copies(rng, x, 1e-4),
    "collinear": lambda rng, x: x[:, :1] * x[0] + x[1],
    "grid": lambda rng, x: x.round(),
    "outliers": lambda rng, x: x * np.where(np.arange(len(x)) < len(x) // 3, 1e8, 1)[:, None],
}


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_point_has_a_lower_objective(layout, dtype, weighted):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        n, d = int(rng.integers(3, 25)), int(rng.choice([1, 2, 3, 30]))
        x = LAYOUTS[layout](rng, rng.standard_normal((n, d), dtype)).astype(dtype)
        weights = rng.uniform(0.5, 2, n) if weighted else np.ones(n)
        result = rc.aggregate(x, rules.GeometricMedian(weights if weighted else None))
        best = reference.geometric_median(x.astype(np.float64), weights).value
        ours, least = (np.linalg.norm(x - np.float64(z), axis=1) for z in (result.value, best))
        assert weights @ (ours - least) <= 1e-5 * weights.sum() * max(np.median(least), 1), seed
        assert result.converged, seed


def test_a_majority_of_the_weight_wins_exactly():
    x = np.random.default_rng(0).standard_normal((7, 9))
    assert_array_equal(rc.geometric_median(x, weights=[1, 1, 1, 6.5, 1, 1, 1]), x[3])
    assert_array_equal(rc.geometric_median(x[[0, 1, 2, 3, 3, 3, 3]]), x[3])


def test_one_and_two_clients():
    assert_array_equal(rc.geometric_median([[1.0, 2.0]]), [1, 2])
    value = rc.geometric_median([[0.0, 0.0], [3.0, 4.0]])
    assert np.linalg.norm(value) + np.linalg.norm(value - [3, 4]) == pytest.approx(5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_it_converges_quickly_after_nnm(dtype):
    for seed in range(30):
        x = np.random.default_rng(seed).standard_normal((15, 20), dtype)
        x[:3] += seed / 10
        result = rc.aggregate(x, rules.GeometricMedian(), pre=[rules.NNM(3)])
        assert result.converged, seed
        assert result.iterations < 100, seed


@pytest.mark.parametrize(("dtype", "spread"), [(np.float32, 1e-6), (np.float16, 1e-2)])
def test_it_stops_at_what_the_dtype_resolves(dtype, spread):
    rng = np.random.default_rng(0)
    x = (rng.uniform(1, 2, 500) + spread * rng.standard_normal((15, 500))).astype(dtype)
    result = rc.aggregate(x, rules.GeometricMedian(tol=1e-12))
    assert result.converged
    best = reference.geometric_median(x.astype(np.float64)).value
    assert_allclose(result.value, best, atol=2 * np.finfo(dtype).eps)


def test_a_tighter_tolerance_gets_nearer():
    x = np.random.default_rng(0).standard_normal((12, 4))
    best = reference.geometric_median(x).value
    for tol in 1e-2, 1e-5, 1e-9:
        assert np.linalg.norm(rc.geometric_median(x, tol=tol) - best) < 20 * tol


def test_stopping_unconverged_is_reported():
    x = np.random.default_rng(0).standard_normal((12, 4))
    result = rc.aggregate(x, rules.GeometricMedian(max_iter=2))
    assert (result.converged, result.iterations) == (False, 2)
    with pytest.warns(rc.ConvergenceWarning, match="max_iter") as caught:
        assert_array_equal(rc.geometric_median(x, max_iter=2), result.value)
    assert [warning.filename for warning in caught] == [__file__]


def test_many_light_outliers_do_not_outweigh_a_few_heavy_clients():
    x = np.random.default_rng(0).standard_normal((12, 6), np.float32)
    x[3:] *= 1e30
    value = rc.geometric_median(x, weights=[10] * 3 + [1] * 9)
    assert np.abs(value).max() < 5


@pytest.mark.parametrize("far", [1e150, 1e160, 1e308])
def test_light_outliers_whose_distances_overflow_do_not_win(far):
    x = np.random.default_rng(0).standard_normal((12, 6))
    x[3:] = far
    assert np.abs(rc.geometric_median(x, weights=[10] * 3 + [1] * 9)).max() < 50


@pytest.mark.parametrize("shared", [1e5, 1e7, 1e30])
def test_a_large_entry_that_all_clients_share_changes_nothing(shared):
    for seed in range(6):
        x = np.random.default_rng(seed).standard_normal((20, 1000), np.float32) / 100
        value = rc.geometric_median([{"w": row, "mask": np.float32([shared])} for row in x])
        assert_allclose(value["w"], rc.geometric_median(x), atol=1e-7)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_clump_along_a_line_is_crossed_in_a_few_reads(weighted):
    # So many clients that reading is cheaper than their matrix.
    rng = np.random.default_rng(0)
    x = rng.standard_normal((400, 3000), np.float32)
    x[:99] = x[99:].mean(axis=0) + np.linspace(0.12, 0.13, 99)[:, None]
    weights = rng.uniform(0.5, 2, 400) if weighted else np.ones(400)
    result = rc.aggregate(x, rules.GeometricMedian(weights))
    assert result.converged
    assert result.iterations <= 7

    def objective(point):
        return weights @ np.linalg.norm(x - point.astype(np.float64), axis=1)

    assert objective(result.value) <= min(map(objective, x[:99])) * (1 + 1e-9)

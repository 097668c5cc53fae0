"""What the default rule is for: keeping honest clients whole, and colluders weak."""

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import robustcore as rc
from robustcore import rules


def sites(seed, n, d=2000, classes=10):
    """Clients that hold the classes in unequal shares, so that their mean is short beside each."""
    rng = np.random.default_rng(seed)
    pulls = rng.normal(size=(classes, d))
    pulls -= 0.9 * pulls.mean(axis=0)
    return rng.dirichlet(np.full(classes, 0.3), n) @ pulls + rng.normal(0, 0.2, (n, d))


def shares(x, f, **options):
    return np.array(list(rc.aggregate(x, rules.TemperedMean(f), **options).shares.values()))


@pytest.mark.parametrize(("n", "f"), [(20, 4), (45, 10), (120, 50)])
def test_the_definition_with_twins_and_more_rows_than_witnesses(n, f):
    x = sites(n, n)
    x[:f] = -3 * x[f:].mean(axis=0) + np.random.default_rng(0).normal(0, 0.1, (f, 2000))
    x[-1] *= 4
    result, expected = rc.aggregate(x, rules.TemperedMean(f)), reference.tempered_mean(x, f)
    assert_allclose(result.value, expected.value, atol=1e-6)
    assert_allclose(list(result.scores.values()), expected.scores, atol=1e-5)


def test_like_clients_keep_all_their_weight():
    x, weights = np.random.default_rng(0).normal(size=(20, 5000)), np.arange(1.0, 21)
    assert_allclose(shares(x, 4, weights=weights), weights / weights.sum(), rtol=1e-9)


@pytest.mark.parametrize("noise", [0, 0.3])
def test_colluders_count_for_little_even_under_their_own_noise(noise):
    honest, rng = sites(1, 16), np.random.default_rng(2)
    hostile = -2 * honest.mean(axis=0) + rng.normal(0, noise, (4, 2000))
    x = np.vstack([honest, hostile])
    assert shares(x, 4)[16:].sum() < 0.06
    # They lie inside the honest cloud, where the geometric median gives them their share or more.
    assert sum(list(rc.aggregate(x, rules.GeometricMedian()).shares.values())[16:]) > 0.15


@pytest.mark.parametrize("far", [1e3, 1e30, 1e300])
def test_far_updates_have_no_effect(far):
    honest = np.random.default_rng(0).normal(size=(9, 3000))
    x = np.vstack([honest, far * np.random.default_rng(1).normal(size=(4, 3000))])
    assert_allclose(rc.aggregate(x, rules.TemperedMean(4)).value, honest.mean(axis=0), atol=1e-12)


@pytest.mark.parametrize("n", [5, 12, 60])
def test_order_shift_and_scale_change_nothing(n):
    x, f, order = sites(n, n), n // 4, np.random.default_rng(0).permutation(n)
    x[:f] = -x.mean(axis=0)
    assert_allclose(shares(1e-7 * (x[order] + 50), f), shares(x, f)[order], atol=1e-6)


@given(st.integers(0, 2**32), st.integers(3, 15), st.floats(-2, 3), st.floats(0, 1))
def test_the_result_stays_within_the_documented_reach(seed, n, power, scatter):
    rng, f = np.random.default_rng(seed), (n - 1) // 2
    honest = rng.normal(size=(n - f, 1))
    x = np.vstack([honest, 10**power * (1 + scatter * rng.normal(size=(f, 1)))])
    weights = np.r_[np.ones(n - f), np.full(f, 1e9)]
    (value,) = rc.aggregate(x, rules.TemperedMean(f), weights=weights).value
    reach = 3.3 * np.ptp(honest) * np.sqrt((n - f) / (n - 2 * f))
    assert honest.min() - reach <= value <= honest.max() + reach


def two_clusters_and_loners(size, loners):
    axes = np.eye(30)
    clusters = [sign * axes[0] + 0.3 * axes[at : at + size] for sign, at in ((1, 1), (-1, 9))]
    return np.vstack([*clusters, axes[17 : 17 + loners]])


def test_far_attackers_do_not_decide_which_honest_clients_count():
    x = np.vstack([two_clusters_and_loners(4, 8), np.full((4, 30), 1e30)])
    assert_allclose(shares(x, 4)[:16], 1 / 16)


@pytest.mark.parametrize(("size", "loners", "f"), [(2, 1, 4), (2, 2, 4), (4, 4, 8), (4, 5, 6)])
def test_attackers_who_make_honest_clusters_look_crowded_gain_no_majority(size, loners, f):
    assert shares(two_clusters_and_loners(size, loners + f), f)[-f:].sum() < 0.5


def test_a_large_honest_group_loses_no_more_than_the_budget():
    axes = np.eye(20)
    x = np.vstack([axes[0] + axes[1:9], 1.4 * axes[9:]])
    assert shares(x, 1)[:8].sum() > (8 - 1.6) / (19 - 1.6)

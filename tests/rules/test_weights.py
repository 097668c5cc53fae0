"""Clients' weights through every rule and step, and the cap on them."""

import numpy as np
import pytest
import reference
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from python_rules import decided, fltrust, measured

import robustcore as rc
from robustcore import rules

N, F = 14, 1
X = np.random.default_rng(3).standard_normal((N, 8)) * 2
WEIGHTS = np.arange(1.0, N + 1) ** 2
STEPS = [[], [rules.NNM(F)], [rules.Bucketing(2, 1)], [rules.Clipping(5.0)], [rules.ARC(F)]]
WITHOUT_WEIGHTS = {"median", "trimmed_mean", "krum", "bulyan", "mean_around_median", "medoid"}
after_each_step = pytest.mark.parametrize("pre", STEPS, ids=str)


def groups_of(pre):
    is_bucketed = pre and isinstance(pre[0], rules.Bucketing)
    return pre[0].groups(N) if is_bucketed else [[client] for client in range(N)]


def rows_and_weights(pre):
    """Steps mix without weights, so that no claim moves another's row. A bucket sums its own."""
    rows = reference.after_steps(X, pre, np.zeros(8))
    return rows, np.array([WEIGHTS[group].sum() for group in groups_of(pre)])


def weighted_reference(rule, pre):
    rows, weights = rows_and_weights(pre)
    if rule.name in ("mean", "geometric_median"):
        return reference.aggregate(rows, type(rule)(weights)).value
    if rule.name == "centered_clipping":
        center = np.zeros(8)
        for _ in range(rule.iterations):
            center = np.average(reference.clipping(rows, rule.radius, center), 0, weights)
        return center
    if rule.name == "tempered_mean":
        return reference.tempered_mean(rows, rule.f, weights).value
    if rule.name == "caf":
        kept = np.array(list(rc.aggregate(rows, rule).shares.values()))
        return np.average(rows, 0, kept * weights)
    # Weights change no selection, not even among the ties that clipping and mixing leave.
    clients = rc.aggregate(X, rule, pre=pre).selected
    selected = [row for row, group in enumerate(groups_of(pre)) if group[0] in clients]
    return np.average(rows[selected], 0, weights[selected])


@after_each_step
def test_a_rule_uses_weights_or_says_that_it_cannot(rule_alone, pre):
    rule, _ = rule_alone.stages(F)
    if rule.name in WITHOUT_WEIGHTS:
        with pytest.raises(ValueError, match="cannot use weights"):
            rc.aggregate(X, rule, pre=pre, weights=WEIGHTS)
        return
    found = rc.aggregate(X, rule, pre=pre, weights=WEIGHTS).value
    assert_allclose(found, weighted_reference(rule, pre), atol=1e-4)


@after_each_step
def test_fltrust_and_the_cohort_get_the_weights(pre):
    rows, weights = rows_and_weights(pre)
    found = rc.aggregate(X, rules.FLTrust(X[0]), pre=pre, weights=WEIGHTS).value
    assert_allclose(found, fltrust(rows, X[0], weights=weights)[0], atol=1e-9)
    seen = measured(X, lambda cohort: cohort.weights, pre=pre, weights=WEIGHTS)
    assert_allclose(seen, weights / WEIGHTS.max())


def test_weights_follow_their_clients_past_rejections():
    updates = {"a": [1.0], "b": None, "c": [np.nan], "d": [5.0], "e": [2.0]}
    for weights in [1, 50, 50, 3, 0], {"e": 0, "d": 3, "c": 50, "a": 1}:
        result = rc.aggregate(updates, rules.Mean(), weights=weights)
        assert (result.value, result.shares) == ([4.0], {"a": 0.25, "d": 0.75, "e": 0})
    with pytest.raises(rc.TooManyFaultsError, match="weight"):
        rc.aggregate(updates, rules.Mean(), weights=[0, 1, 1, 0, 0])


@pytest.mark.parametrize(
    "weights", [[1, 2], [1, 2, -1], [0, 0, 0], [1, 2, np.nan], [1, 2, np.inf], {0: 1}, "abc", 3]
)
def test_unusable_weights_are_refused(weights):
    with pytest.raises((TypeError, ValueError), match="weights"):
        rc.aggregate(X[:3], rules.Mean(), weights=weights)


def test_weights_are_never_silently_ignored():
    with pytest.raises(ValueError, match="not to both"):
        rc.aggregate(X, rules.Mean(WEIGHTS), weights=WEIGHTS)
    for decide in rules.Cohort.median, lambda cohort: cohort.mean([0, 1], [1, 1]):
        with pytest.raises(ValueError, match="cannot use weights"):
            decided(X, decide, weights=WEIGHTS)


def highest_ceiling(counts, f, share):
    """By bisection on the definition."""
    descending = np.sort(counts)[::-1]
    low, high = 0.0, descending[f]
    for _ in range(200):
        capped = np.minimum(descending, middle := (low + high) / 2)
        fits = capped[:f].sum() <= share * capped.sum() * (1 + 1e-14)
        low, high = (middle, high) if fits else (low, middle)
    return low


@given(
    st.lists(st.integers(0, 30) | st.integers(1, 10**12), min_size=1, max_size=12),
    st.integers(0, 5),
    st.none() | st.floats(0.01, 1),
)
def test_the_cap_is_the_highest_ceiling_that_holds(counts, f, slack):
    f = min(f, (len(counts) - 1) // 2)
    least = f / len(counts)
    share = least + (0.5 - least) / 5 if slack is None else min(1, least + slack * (1 - least))
    assume(np.count_nonzero(counts) > f and f / np.count_nonzero(counts) < share - 1e-6)
    found = rc.cap_weights(counts, f, None if slack is None else share)
    ceiling = highest_ceiling(np.array(counts, float), f, share)
    assert_allclose(found, np.minimum(counts, ceiling), rtol=1e-6)


def test_the_cap_at_its_edges():
    assert rc.cap_weights({"a": 1, "b": 2, "c": 10**400}, 1, 1) == {"a": 1, "b": 2, "c": 2}
    assert_allclose(rc.cap_weights([1, 2, 3, 4, 5], 2, share=0.4), np.ones(5))
    assert_array_equal(rc.cap_weights([0, 0, 0, 4, 9], 2), [0, 0, 0, 4, 4])
    assert_array_equal(rc.cap_weights([1.7e308] * 5, 2), [1.7e308] * 5)


@pytest.mark.parametrize(
    ("counts", "f", "share", "words"),
    [
        ([], 0, None, "counts"),
        ([0, 0, 0], 1, None, "counts"),
        ([1, 2, -3], 1, None, "counts"),
        ([1, 2, np.nan], 1, None, "counts"),
        ([1, 2], 1, None, "f must"),
        ([1, 2, 3], -1, None, "f must"),
        ([1, 2, 3], 1, 0.3, "share"),
        ([1, 2, 3], 1, np.nan, "share"),
    ],
)
def test_the_cap_refuses_what_it_cannot_meet(counts, f, share, words):
    with pytest.raises(ValueError, match=words):
        rc.cap_weights(counts, f, share)

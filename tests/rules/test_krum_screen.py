"""Krum's short call screens large rounds in low precision, and must still pick as Krum does."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import robustcore as rc
from robustcore import rules


def test_a_model_of_mixed_dtypes_with_a_rejected_client():
    rng = np.random.default_rng(0)
    shapes = {"f2": 1500, "f4": 3001, "f8": 700}
    updates = [{t: rng.standard_normal(d).astype(t) for t, d in shapes.items()} for _ in range(170)]
    updates[5]["f8"][-1] = np.nan
    with pytest.warns(rc.RejectedUpdateWarning, match="client 5"):
        value = rc.krum(updates, f=40)
    (pick,) = rc.aggregate(updates, rules.Krum(40)).selected
    for key, array in value.items():
        assert_array_equal(array, updates[pick][key])


@pytest.mark.parametrize(("scale", "far"), [(1e-160, 1e-159), (1, 1e308), (1e150, 1e160)])
def test_float64_whose_distances_underflow_or_overflow(scale, far):
    updates = np.random.default_rng(0).standard_normal((160, 4096)) * scale
    updates[:30] = far
    assert_array_equal(rc.krum(updates, f=39), rc.aggregate(updates, rules.Krum(39)).value)


@pytest.mark.parametrize("rivals", [5, 30, 100, 160])
def test_rivals_that_the_screen_cannot_tell_apart(rivals):
    rng = np.random.default_rng(rivals)
    x = rng.standard_normal((300, 4500), np.float32)
    close = rng.permutation(300)[:rivals]
    x[close] = 0.3 * x[0] + 2e-3 * x[close]
    scores = rc.krum_scores(x, 60)
    (pick,) = np.flatnonzero((x == rc.krum(x, 60)).all(axis=1))
    assert scores[pick] <= scores.min() * (1 + 2e-7)

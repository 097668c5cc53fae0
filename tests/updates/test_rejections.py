"""How f adjusts, when a round fails, and how rejections are told."""

from itertools import product

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import robustcore as rc
from robustcore import rules

X = np.random.default_rng(0).standard_normal((15, 4))
NAN, SHORT = np.full(4, np.nan), np.zeros(3)

# A stage with f, and its condition n >= a * f + b.
CONDITIONS = {
    rules.Krum: (2, 3),
    rules.MultiKrum: (2, 3),
    rules.Bulyan: (4, 3),
    **dict.fromkeys([rules.TrimmedMean, rules.MeanAroundMedian, rules.Aksel, rules.CGE], (2, 1)),
    **dict.fromkeys([rules.MDA, rules.SMEA, rules.CAF, rules.NNM, rules.ARC], (2, 1)),
    rules.TemperedMean: (2, 1),
}


@pytest.mark.parametrize("stage", CONDITIONS)
def test_f_drops_only_as_far_as_it_must_and_may(stage):
    a, b = CONDITIONS[stage]

    def pipeline(f):
        return (rules.Mean(), [stage(f)]) if stage.name in rules.STEPS else (stage(f), [])

    for f, spare, missing, invalid in product(range(3), range(3), range(4), range(5)):
        n = a * f + b + spare
        left = n - missing - invalid
        if left < 0:
            continue
        updates = [*[NAN, SHORT, NAN, NAN][:invalid], *X[:left], *[None] * missing]
        allowed = range(f - invalid if invalid <= f else f, f + 1)
        carried = [lower for lower in allowed if left >= a * lower + b]
        rule, pre = pipeline(f)
        if not carried or 2 * left <= n:
            with pytest.raises(rc.TooManyFaultsError):
                rc.aggregate(updates, rule, pre=pre)
            continue
        result = rc.aggregate(updates, rule, pre=pre)
        assert (result.n, result.f) == (left, None if pre else max(carried))
        expected = reference.aggregate(X[:left], *pipeline(max(carried)))
        assert_allclose(result.value, expected.value, atol=1e-6)


def test_each_stage_adjusts_its_own_f():
    result = rc.aggregate([NAN, *X[:8]], rules.Krum(3), pre=[rules.NNM(3), rules.ARC(4)])
    expected = reference.aggregate(X[:8], rules.Krum(2), [rules.NNM(3), rules.ARC(3)])
    assert result.f == 2
    assert_allclose(result.value, expected.value)


def test_f_adjusts_to_the_groups_that_are_left():
    rule, pre = rules.TrimmedMean(3), [rules.Bucketing(2)]
    result = rc.aggregate([NAN, *X[:12]], rule, pre=pre)
    assert (result.n, result.f) == (6, 2)
    with pytest.raises(rc.TooManyFaultsError, match="groups"):
        rc.aggregate([None, *X[:12]], rule, pre=pre)


def test_a_rejection_in_place_of_an_update_counts_as_invalid():
    why = rc.Rejection("unreadable", "was cut off")
    result = rc.aggregate([why, *X[:8]], rules.Krum(3))
    assert (result.rejected, result.f) == ({0: why}, 2)


def test_beta_is_counted_before_any_rejection():
    result = rc.aggregate([None, NAN, *X[:8]], rules.TrimmedMean(beta=0.2))
    assert (result.n, result.f) == (8, 2)
    assert_allclose(result.value, reference.trimmed_mean(X[:8], 2).value)


def test_m_is_capped_at_the_adjusted_n_minus_f():
    for m, kept in (None, 7), (9, 7), (8, 7), (3, 3):
        result = rc.aggregate([None, NAN, *X[:9]], rules.MultiKrum(2, m))
        assert result.selected == [2 + i for i in reference.multi_krum(X[:9], 2, kept).selected]


@pytest.mark.parametrize("rule", [rules.Mean, rules.GeometricMedian])
def test_weights_refer_to_the_original_clients(rule):
    updates = dict(zip("abcdefg", [None, X[0], NAN, *X[1:5]], strict=True))
    weights = [50, 1, 60, 2, 3, 4, 5]
    expected = reference.aggregate(X[:5], rule([1, 2, 3, 4, 5])).value
    by_id = dict(reversed(list(zip(updates, weights, strict=True))))
    for given in weights, by_id:
        assert_allclose(rc.aggregate(updates, rule(given)).value, expected, atol=1e-4)
    assert list(rc.aggregate(updates, rule([0, 1, 0, 1, 1, 1, 1])).rejected) == ["a", "c"]
    for invalid in "reject", "zero":
        with pytest.raises(rc.TooManyFaultsError, match=r"weight.*client 'a'.*client 'c'"):
            rc.aggregate(updates, rule([1, 0, 1, 0, 0, 0, 0]), invalid=invalid)


@pytest.mark.parametrize("bad", [None, NAN, SHORT], ids=["missing", "NaN", "short"])
def test_trusted_refers_to_the_original_clients(bad):
    updates = [bad, *X[:8]]
    result = rc.aggregate(updates, rules.MoNNA(2, trusted=3))
    assert result.selected == [1 + i for i in reference.monna(X[:8], 2, trusted=2).selected]
    for invalid in "reject", "zero":
        with pytest.raises(rc.TooManyFaultsError, match=r"trusted.*client 0"):
            rc.aggregate(updates, rules.MoNNA(2, trusted=0), invalid=invalid)


def test_the_error_is_a_value_error_that_names_every_kind_of_client():
    updates = {"ann": None, "bob": NAN, "cy": SHORT} | dict(enumerate(X[:4]))
    with pytest.raises(ValueError, match=r"Krum needs.*'ann'.*'bob'.*NaN.*'cy'.*shape") as caught:
        rc.krum(updates, f=1)
    assert isinstance(caught.value, rc.TooManyFaultsError)
    assert list(caught.value.rejected) == ["ann", "bob", "cy"]


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        *((call, ()) for call in (rc.mean, rc.median, rc.geometric_median, rc.squared_distances)),
        *((call, (1,)) for call in (rc.trimmed_mean, rc.krum, rc.multi_krum, rc.bulyan)),
        (rc.krum_scores, (1,)),
    ],
)
def test_a_short_call_warns_once_at_the_callers_line(call, arguments):
    with pytest.warns(rc.RejectedUpdateWarning, match=r"client 0.*client 1.*client 2") as caught:
        call([None, NAN, SHORT, *X], *arguments)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("ignore::robustcore.RejectedUpdateWarning")
def test_distances_and_scores_keep_all_positions():
    updates, kept = [None, *X[:3], NAN, *X[3:7], SHORT], [1, 2, 3, 5, 6, 7, 8]
    distances, scores = np.full((10, 10), np.inf), np.full(10, np.inf)
    distances[np.ix_(kept, kept)] = reference.squared_distances(X[:7])
    scores[kept] = reference.krum(X[:7], 2).scores
    for found, wanted in (
        (rc.squared_distances(updates), distances),
        (rc.krum_scores(updates, 2), scores),
    ):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        assert_allclose(found, wanted)


def test_a_nan_in_a_stacked_array_is_placed_in_row_major_order():
    x = np.zeros((5, 3, 4), order="F")
    x[2, 1, 2] = x[2, 2, 0] = np.nan
    why = rc.aggregate(x, rules.Median()).rejected[2]
    assert (why.kind, why.key, why.position) == ("non_finite", None, 6)


def test_rejections_read_well():
    def update(entry):
        return {"layers": [{"w": entry}]}

    bad = [None, update([0.0, np.nan]), update(np.zeros(3)), update([1e300, 0]), {"layers": [{}]}]
    rejected = rc.aggregate(bad + [update(np.zeros(2, "f4"))] * 6, rules.Median()).rejected
    assert list(map(str, rejected.values())) == [
        "sent nothing",
        "entry ['layers'][0]['w'] holds NaN at position 1",
        "entry ['layers'][0]['w'] is an array of shape (3,), not an array of shape (2,)",
        "entry ['layers'][0]['w'] holds 1e+300, which float32 cannot take, at position 0",
        "entry ['layers'][0]['w'] is absent",
    ]
    assert rejected[1].key == ("layers", 0, "w")


@pytest.mark.parametrize(
    "key",
    ["\x1b[2J\n\u202e", "k" * 10**6, 10**5000, (("x" * 999,) * 99,) * 99, b"\xff", "\ud800"],
    ids=["controls", "long", "huge integer", "nested", "bytes", "surrogate"],
)
def test_whatever_a_client_puts_in_a_key_the_warning_is_a_short_printable_line(key):
    with pytest.warns(rc.RejectedUpdateWarning) as caught:
        value = rc.median([{key: 9.0}, {"a": 1.0}, {"a": 3.0}])
    assert_array_equal(value["a"], 2)
    message = str(caught[0].message)
    assert message.isprintable()
    assert len(message) < 1000


def test_thousands_of_rejections_make_a_short_message():
    with pytest.warns(rc.RejectedUpdateWarning, match=r"\d+ more") as caught:
        assert rc.median([np.nan] * 3000 + [1.0] * 3001) == 1
    assert len(str(caught[0].message)) < 2000

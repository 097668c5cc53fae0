"""Rule values, the caller's own mistakes, and the limits."""

import dataclasses
import itertools
import pickle

import numpy as np
import pytest

import robustcore as rc
from robustcore import rules

X = np.random.default_rng(0).standard_normal((20, 3))
PAIRWISE = {"krum", "multi_krum", "bulyan", "medoid", "mda", "smea", "caf", "nnm"}
PAIRWISE |= {"tempered_mean"}


class Untouchable:
    """An update that fails the test if anything looks at it."""

    def __getattr__(self, name):
        pytest.fail("an update was read before the arguments were checked")


def test_stages_are_frozen_picklable_values(pipeline):
    rule, pre = pipeline.stages(f=2)
    for stage in rule, *pre:
        copy = pickle.loads(pickle.dumps(stage))
        assert (copy, hash(copy)) == (stage, hash(stage))
        assert eval(repr(stage), {type(stage).__name__: type(stage)}) == stage
        with pytest.raises(dataclasses.FrozenInstanceError):
            stage.f = 3


@pytest.mark.parametrize("rule", [rules.Mean, rules.GeometricMedian])
def test_a_rule_keeps_its_own_copy_of_the_weights(rule):
    weights = np.array([1.0, 2.0])
    value = rule(weights)
    weights[0] = 9
    assert value == rule([1, 2]) == pickle.loads(pickle.dumps(value)) != rule(weights)


def test_results_and_errors_can_cross_processes():
    result = pickle.loads(pickle.dumps(rc.aggregate([1.0, 3.0, np.nan], rules.Median())))
    assert (result.value, list(result.rejected)) == (2, [2])
    with pytest.raises(rc.TooManyFaultsError) as caught:
        rc.median([1.0, np.nan])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.rejected) == (str(caught.value), caught.value.rejected)


def test_numpy_numbers_serve_as_parameters():
    assert rc.aggregate(X, rules.MultiKrum(np.int64(3), np.uint8(2))).f == 3
    assert rc.aggregate(X, rules.TrimmedMean(beta=np.float32(0.25))).f == 5


def test_the_count_error_gives_the_numbers_and_the_mend():
    with pytest.raises(ValueError, match="Bulyan") as caught:
        rc.bulyan([Untouchable()] * 20, f=6)
    assert type(caught.value) is ValueError
    assert str(caught.value) == (
        "Bulyan needs n >= 4f + 3 = 27 clients for f=6, got 20; the largest f for 20 is 4"
    )


@pytest.mark.parametrize(
    ("make", "fewest"),
    [
        (rules.Krum, 9),
        (rules.MultiKrum, 9),
        (rules.Bulyan, 15),
        (lambda f: rules.MoNNA(f, 0), 7),
        *((rule, 7) for rule in (rules.TrimmedMean, rules.MeanAroundMedian, rules.Aksel)),
        *((rule, 7) for rule in (rules.CGE, rules.MDA, rules.SMEA, rules.CAF, rules.TemperedMean)),
        *((step, 7) for step in (rules.NNM, rules.ARC)),
    ],
)
def test_each_count_condition_is_exact(make, fewest):
    stage = make(3)
    rule, pre = (rules.Mean(), [stage]) if stage.name in rules.STEPS else (stage, [])
    assert rc.aggregate(X[:fewest], rule, pre=pre).n == fewest
    for updates in X[: fewest - 1], [Untouchable()] * (fewest - 1):
        with pytest.raises(
            ValueError, match=rf"= {fewest} clients for f=3, got {fewest - 1};.* 2$"
        ):
            rc.aggregate(updates, rule, pre=pre)


def test_after_bucketing_the_condition_counts_groups():
    assert rc.aggregate(X[:17], rules.Krum(3), pre=[rules.Bucketing(2)]).n == 9
    with pytest.raises(ValueError, match="9 groups for f=3, got 8"):
        rc.aggregate(X[:16], rules.Krum(3), pre=[rules.Bucketing(2)])


MISTAKES = [
    (lambda u: rc.krum(u, -1), r"\bf\b.*-1"),
    (lambda u: rc.krum(u, 1.5), r"\bf\b.*1\.5"),
    (lambda u: rc.krum(u, "2"), r"\bf\b"),
    (lambda u: rc.krum(u, None), r"\bf\b"),
    (lambda u: rc.krum(u, True), r"\bf\b"),
    (lambda u: rc.krum(u, 2**63 - 1), r"\bf\b"),
    (lambda u: rc.bulyan(u, 2**64), r"\bf\b"),
    (lambda u: rc.krum_scores(u, 9), "largest f for 20 is 8"),
    (lambda u: rc.trimmed_mean(u), r"\bf\b.*beta"),
    (lambda u: rc.trimmed_mean(u, 1, beta=0.1), r"\bf\b.*beta"),
    (lambda u: rc.trimmed_mean(u, 0.1), r"\bf\b.*0\.1"),
    (lambda u: rc.trimmed_mean(u, beta=0.5), r"beta.*0\.5"),
    (lambda u: rc.trimmed_mean(u, beta=-0.1), r"beta.*-0\.1"),
    (lambda u: rc.trimmed_mean(u, beta=np.nan), "beta"),
    (lambda u: rc.multi_krum(u, 2, m=0), r"\bm\b.*0"),
    (lambda u: rc.multi_krum(u, 2, m=19), r"\bm\b.*18.*19"),
    (lambda u: rc.bulyan(u, 1, selection="best"), "iterative.*one_shot"),
    (lambda u: rc.bulyan(u, 1, final="mean"), "nearest_median.*trimmed_mean"),
    (lambda u: rc.geometric_median(u, tol=-1), "tol"),
    (lambda u: rc.geometric_median(u, tol=np.nan), "tol"),
    (lambda u: rc.geometric_median(u, max_iter=-1), "max_iter"),
    (lambda u: rc.mean(u, [1] * 19), "weights.*(19.*20|20.*19)"),
    (lambda u: rc.mean(u, [1] * 19 + [-1]), "weights.*negative"),
    (lambda u: rc.mean(u, [1] * 19 + [np.nan]), "weights.*finite"),
    (lambda u: rc.geometric_median(u, [1] * 19 + [np.inf]), "weights.*finite"),
    (lambda u: rc.mean(u, np.ones((20, 1))), "weights"),
    (lambda u: rc.mean(u, ["1"] * 20), "weights"),
    (lambda u: rc.mean(u, {0: 1.0}), "weights.*client 1"),
    (lambda u: rc.aggregate(u, "krum"), r"rules\.Krum"),
    (lambda u: rc.aggregate(u, rules.Median), "rule value"),
    (lambda u: rc.aggregate(u, rules.NNM(1)), "rule value"),
    (lambda u: rc.aggregate(u, rules.Median(), pre=[rules.Krum(1)]), "pre.*steps"),
    (lambda u: rc.aggregate(u, rules.Median(), pre=rules.NNM(1)), "pre.*list"),
    (lambda u: rc.aggregate(u, rules.Median(), invalid="drop"), "reject.*raise.*zero"),
    (lambda u: rc.aggregate(u, rules.MoNNA(1, trusted=20)), "trusted=20"),
    (lambda u: rc.aggregate(u, rules.CenteredClipping(-1.0)), "radius"),
    (lambda u: rc.aggregate(u, rules.CenteredClipping(1.0, iterations=0)), "iterations"),
    (lambda u: rules.Clipping(np.nan), "radius"),
    (lambda u: rules.Bucketing(0), "size"),
    (lambda u: rules.Bucketing(2, seed=0.5), "seed"),
]


@pytest.mark.parametrize(("call", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_named_before_any_work(call, message):
    for updates in X, [Untouchable()] * 20:
        with pytest.raises((ValueError, TypeError), match=message) as caught:
            call(updates)
        assert not isinstance(caught.value, rc.TooManyFaultsError)


@pytest.mark.parametrize("updates", [[], {}, np.empty((0, 3)), iter(())], ids=repr)
@pytest.mark.parametrize("call", [rc.median, rc.squared_distances])
def test_no_updates(call, updates):
    with pytest.raises(ValueError, match="no updates"):
        call(updates)


def test_too_many_clients_are_refused_at_once(pipeline):
    if pipeline.name.endswith("in_python"):  # Its needs show only once it asks.
        with pytest.raises(ValueError, match="at most 20,000"):
            pipeline.run(np.broadcast_to(np.float32(1), (20_001, 10**7)), f=1)
        return
    limit = 20_000 if pipeline.name.partition(":")[0] in PAIRWISE else 1_000_000
    # Reading either of these would take hours or fail the test.
    for updates in (
        np.broadcast_to(np.float32(1), (limit + 1, 10**7)),
        [Untouchable()] * (limit + 1),
    ):
        with pytest.raises(ValueError, match=f"at most {limit:,}"):
            pipeline.run(updates, f=1)


def test_the_distance_matrix_has_the_pairwise_limit():
    with pytest.raises(ValueError, match="at most 20,000"):
        rc.squared_distances([Untouchable()] * 20_001)


def test_the_refusal_counts_the_clients_truly():
    with pytest.raises(ValueError, match=r"at most 1,000,000.*got 3000000"):
        rc.median([None] * 3_000_000)


def test_an_endless_iterator_is_refused():
    with pytest.raises(ValueError, match="at most 1,000,000"):
        rc.median(itertools.repeat(Untouchable()))


def test_a_million_clients_are_accepted():
    values = np.random.default_rng(0).permutation(1_000_000).astype(np.float32)
    assert rc.median(values) == rc.trimmed_mean(values, f=1000) == rc.mean(values) == 499_999.5


def test_twenty_thousand_clients_pass_the_pairwise_limit():
    # Being refused for their silence, not their number, spares the test a 3 GB matrix.
    with pytest.raises(rc.TooManyFaultsError):
        rc.krum([None] * 20_000, f=0)


@pytest.mark.parametrize("rule", [rules.SMEA, rules.MDA])
def test_a_search_that_would_be_too_long_is_refused_at_once(rule):
    with pytest.raises(ValueError, match=rf"{rule.__name__}.*(limit|at most)"):
        rc.aggregate([Untouchable()] * 200, rule(90))


def test_a_result_too_large_for_memory_is_a_memory_error():
    with pytest.raises(MemoryError):
        rc.median(np.broadcast_to(np.float32(1), (3, 2**56)))

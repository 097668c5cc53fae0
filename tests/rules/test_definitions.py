"""Each rule and step against the reference: values, picks, scores, ties and parameters."""

from itertools import pairwise, product

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import robustcore as rc
from robustcore import rules

STEPS = [rules.NNM(2), rules.Bucketing(2, seed=5), rules.Clipping(4.0), rules.ARC(2)]


def cloud(seed, n, d):
    """Clients of unequal spread, so that every rule has something to leave out."""
    rng = np.random.default_rng(seed)
    return rng.standard_normal(d) + rng.standard_normal((n, d)) * rng.uniform(0.5, 2, (n, 1))


@pytest.mark.parametrize(("dtype", "atol"), [(np.float32, 1e-5), (np.float64, 1e-9)])
def test_value_selection_and_scores(pipeline, dtype, atol):
    atol = 1e-4 if pipeline.name in ("geometric_median", "caf") else atol
    for seed, (n, f, d) in enumerate([(3, 0, 4), (7, 1, 3), (8, 1, 70), (11, 2, 33), (16, 3, 9)]):
        x = cloud(seed, n, d).astype(dtype)
        result, expected = pipeline.run(x, f), pipeline.expected(x, f)
        assert_allclose(result.value, expected.value, atol=atol, err_msg=f"{n=}")
        if pipeline.name in ("mda", "smea"):  # These pick a set, in which none is best.
            assert sorted(result.selected) == expected.selected
            continue
        assert result.selected == expected.selected
        if expected.scores is None:
            assert result.scores is None
        else:
            assert result.scores == pytest.approx(dict(enumerate(expected.scores)), rel=1e-5)


def test_counts_and_convergence_are_reported(pipeline):
    result = pipeline.run(cloud(0, 12, 5), f=2)
    assert result.rejected == {}
    assert result.n == (6 if pipeline.name == "bucketing" else 12)
    assert result.f == getattr(pipeline.stages(2)[0], "f", None)
    if pipeline.name == "geometric_median":
        assert result.converged is True
    if pipeline.name in ("geometric_median", "centered_clipping", "caf"):
        assert result.iterations >= 1
    else:
        assert (result.converged, result.iterations) == (None, None)


def test_equal_updates_give_that_update(pipeline):
    row = np.random.default_rng(0).standard_normal(19, np.float32) / 2
    assert_allclose(pipeline.run([row] * 11, f=2).value, row, rtol=4e-7)


@pytest.mark.parametrize(
    "rule",
    [
        rules.Krum(2),
        rules.MultiKrum(2, m=4),
        rules.Bulyan(2),
        rules.Bulyan(2, "one_shot", "trimmed_mean"),
        rules.Bulyan(0),
        rules.MeanAroundMedian(4),
        rules.Aksel(3),
        rules.CGE(3),
        rules.MoNNA(5, trusted=10),
        rules.MDA(3),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ties_on_a_small_grid(rule, dtype):
    rng = np.random.default_rng(0)
    for n, d, _ in product([11, 12], [1, 2, 5], range(5)):
        x = rng.integers(-2, 3, (n, d)).astype(dtype)
        result, expected = rc.aggregate(x, rule), reference.aggregate(x, rule)
        assert_allclose(result.value, expected.value, atol=1e-6)
        assert sorted(result.selected or []) == sorted(expected.selected or [])


@pytest.mark.parametrize("rule", [rules.MDA, rules.SMEA, rules.CAF, rules.TemperedMean])
def test_searches_at_every_f(rule):
    for n in range(1, 11):
        for f, d in product(range((n + 1) // 2), [1, 3, 20]):
            x = cloud(100 * n + f, n, d)
            expected = reference.aggregate(x, rule(f)).value
            value = rc.aggregate(x, rule(f)).value
            assert_allclose(value, expected, atol=1e-5, err_msg=f"{n=} {f=} {d=}")


@pytest.mark.parametrize(("n", "f"), [(39, 1), (47, 11), (70, 3), (100, 24), (150, 10), (203, 50)])
@pytest.mark.parametrize("far", [None, 1e18, 1e150])
def test_bulyans_picks_with_many_neighbours(n, f, far):
    x = cloud(n, n, 6)
    if far:  # A score that is kept by subtracting such distances from a total is ruined.
        x[:f] *= far
    result, expected = rc.aggregate(x, rules.Bulyan(f)), reference.bulyan(x, f)
    assert result.selected == expected.selected
    assert_allclose(result.value, expected.value, atol=1e-12)


@pytest.mark.parametrize("step", STEPS, ids=str)
def test_every_step_before_every_rule(step, rule_alone):
    x, origin = cloud(3, 14, 12), cloud(4, 1, 12)[0]
    rule, _ = rule_alone.stages(f=1)
    trusted = 1
    if step.name == "bucketing":
        trusted = next(index for index, group in enumerate(step.groups(14)) if 1 in group)
    expected = reference.aggregate(x, rule_alone.stages(1, trusted)[0], [step], origin)
    result = rc.aggregate(x, rule, pre=[step], origin=origin)
    if rule.name == "cge" and step.name in ("clipping", "arc"):
        # Clipped norms tie but for rounding, here and in the reference, so either pick is right.
        assert_allclose(expected.scores[result.selected], expected.scores[expected.selected])
        clipped = reference.after_steps(x, [step], origin)
        assert_allclose(result.value, clipped[result.selected].mean(axis=0))
    else:
        assert_allclose(result.value, expected.value, atol=1e-4)


@pytest.mark.parametrize("pre", [*product(STEPS, repeat=2), STEPS, STEPS[::-1]], ids=str)
def test_steps_chain_in_order(pre):
    x, origin = cloud(5, 23, 17), cloud(6, 1, 17)[0]
    value = rc.aggregate(x, rules.Median(), pre=pre, origin=origin).value
    assert_allclose(value, reference.aggregate(x, rules.Median(), pre, origin).value, atol=1e-9)


def test_arc_clips_the_right_count():
    for n in range(1, 26):
        for f in range((n + 1) // 2):
            x = cloud(n, n, 3)
            value = rc.aggregate(x, rules.Mean(), pre=[rules.ARC(f)]).value
            assert_allclose(value, reference.arc(x, f, 0).mean(axis=0), atol=1e-12)


@pytest.mark.parametrize("step", [rules.Clipping(1.0), rules.ARC(2)], ids=str)
def test_updates_at_the_origin_are_not_divided_by_their_norm(step):
    x = np.zeros((7, 2))
    x[0] = 3, 4
    value = rc.aggregate(x, rules.Mean(), pre=[step]).value
    assert_allclose(value, reference.aggregate(x, rules.Mean(), [step]).value)


@pytest.mark.parametrize(("n", "size"), [(1, 1), (7, 1), (7, 2), (12, 3), (5, 9), (100, 7)])
def test_buckets_partition_the_clients(n, size):
    groups = rules.Bucketing(size, seed=1).groups(n)
    assert sorted(client for group in groups for client in group) == list(range(n))
    assert [len(group) for group in groups] == [min(size, n - i) for i in range(0, n, size)]


def test_the_seed_fixes_a_fair_shuffle():
    assert rules.Bucketing(2, seed=1).groups(20) == rules.Bucketing(2, seed=1).groups(20)
    pairs = [tuple(sorted(rules.Bucketing(2, seed).groups(4)[0])) for seed in range(1200)]
    assert len(set(pairs)) == 6
    assert all(150 < pairs.count(pair) < 250 for pair in set(pairs))


def test_after_bucketing_each_client_has_its_groups_score_and_selection():
    updates = dict(zip("abcdefghijklmno", cloud(0, 15, 8), strict=True))
    step, rule = rules.Bucketing(2, seed=9), rules.MultiKrum(2, m=3)
    groups = step.groups(updates)
    # What a coordinator would get from secure sums within the groups.
    means = [np.mean([updates[client] for client in group], axis=0) for group in groups]
    of_means, result = rc.aggregate(means, rule), rc.aggregate(updates, rule, pre=[step])
    assert_allclose(result.value, of_means.value)
    assert result.n == 8
    assert result.selected == [client for g in of_means.selected for client in groups[g]]
    scores = {client: of_means.scores[g] for g, group in enumerate(groups) for client in group}
    assert result.scores == pytest.approx(scores)


@pytest.mark.parametrize("iterations", [1, 2, 10])
def test_centered_clipping_starts_from_its_center(iterations):
    x = cloud(0, 9, 6)
    rule = rules.CenteredClipping(radius=1.5, center=x[3].copy(), iterations=iterations)
    value = rc.aggregate(x, rule, origin=np.full(6, 50.0)).value
    assert_allclose(value, reference.aggregate(x, rule).value, atol=1e-12)


@pytest.mark.parametrize("scale", [1, 1e-320, 1e307])
@pytest.mark.parametrize("rule", [rules.Mean, rules.GeometricMedian])
def test_weights_count_as_copies_at_any_scale(rule, scale):
    x, weights = cloud(0, 6, 5), np.array([4, 0, 1, 8, 8, 2])
    copies = reference.aggregate(np.repeat(x, weights, axis=0), rule()).value
    assert_allclose(rc.aggregate(x, rule(weights * scale)).value, copies, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "rule", "arguments"),
    [
        (rc.mean, rules.Mean, {"weights": range(11)}),
        (rc.median, rules.Median, {}),
        (rc.trimmed_mean, rules.TrimmedMean, {"f": 2}),
        (rc.trimmed_mean, rules.TrimmedMean, {"beta": 0.3}),
        (rc.krum, rules.Krum, {"f": 2}),
        (rc.multi_krum, rules.MultiKrum, {"f": 2, "m": 3}),
        (rc.bulyan, rules.Bulyan, {"f": 2, "selection": "one_shot", "final": "trimmed_mean"}),
        (rc.geometric_median, rules.GeometricMedian, {"tol": 1e-3, "max_iter": 50}),
    ],
)
def test_short_calls_give_aggregates_value(call, rule, arguments):
    x = cloud(0, 11, 300).astype(np.float32)
    assert_array_equal(call(x, **arguments), rc.aggregate(x, rule(**arguments)).value, strict=True)
    expected = reference.aggregate(x, rule(**arguments)).value
    assert_allclose(call(x, **arguments), expected, atol=1e-2 if "tol" in arguments else 1e-5)


def test_krum_copies_its_pick_exactly():
    x = cloud(0, 7, 50).astype(np.float32)
    x[:, :3] = -0.0, 1e-45, 3e38
    result = rc.aggregate(x, rules.Krum(1))
    assert result.value.tobytes() == x[result.selected[0]].tobytes()


def test_selected_clients_come_best_first():
    result = rc.aggregate(cloud(0, 30, 4), rules.MultiKrum(5))
    assert all(result.scores[a] <= result.scores[b] for a, b in pairwise(result.selected))

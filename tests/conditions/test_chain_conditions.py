from dataclasses import dataclass, fields

import numpy as np
import pytest

import robustcore as rc
from robustcore import conditions, rules


@dataclass(frozen=True)
class Namesake(rules.Rule):
    name = "trimmed_mean"
    condition = (3, 2)
    f: int

    def decide(self, cohort):
        return cohort.mean()


SETTINGS = {"radius": 1.0, "trusted": 0, "reference": np.ones(2)}


def maker(kind):
    names = {field.name for field in fields(kind)}
    return lambda f: kind(**{k: v for k, v in (SETTINGS | {"f": f}).items() if k in names})


MAKERS = {name: maker(kind) for name, kind in rules.RULES.items()} | {
    "python": Namesake,
    "beta": lambda f: rules.TrimmedMean(beta=np.float32(f / 14)),
    "m": lambda f: rules.MultiKrum(f, m=6),
    "own weights": lambda f: rules.GeometricMedian([1] * 7),
}
STEPS = [
    lambda f: [],
    lambda f: [rules.NNM(f)],
    lambda f: [rules.ARC(f + 1), rules.Clipping(1.0)],
    lambda f: [rules.Bucketing(2)],
    lambda f: [rules.NNM(1), rules.Bucketing(3), rules.ARC(f)],
]


def runs(n, rule, **options):
    try:
        rc.aggregate(np.arange(2.0 * n).reshape(n, 2), rule, **options)
    except ValueError:
        return False
    return True


@pytest.mark.filterwarnings("ignore:.*trims nothing")
@pytest.mark.parametrize("name", MAKERS)
def test_counts_accepts_exactly_what_aggregate_does(name):
    verdicts = set()
    for steps in STEPS:
        for n in (1, 2, 3, 4, 5, 6, 7, 10, 11, 13, 14):
            for f in (0, 1, 2, 3, 5):
                rule, pre, weights = MAKERS[name](f), steps(f), [1] * n if n == 13 else None
                accepted = runs(n, rule, pre=pre, weights=weights)
                # With no faults expected, only the stages' own settings are in question.
                report = conditions.counts(rule, pre=pre, n=n, f=0, weights=weights)
                assert accepted == {"count", "limits"}.isdisjoint(report.broken), (rule, pre, n)
                verdicts.add(accepted)
    assert verdicts == {True, False}


@pytest.mark.parametrize("name", ["trimmed_mean", "krum", "bulyan", "cge", "m", "python"])
def test_the_limits_of_a_chain_are_those_of_aggregate(name):
    def chain_runs(n, f):
        return runs(n, MAKERS[name](f), pre=[rules.Bucketing(2), rules.NNM(f)])

    chain = [rules.Bucketing(2), "nnm", MAKERS[name](1)]
    for f in range(5):
        n = conditions.min_clients(chain, f)
        assert (chain_runs(n, f), chain_runs(n - 1, f)) == (True, False)
    for n in range(11, 24):
        f = conditions.max_faults(chain, n)
        assert (chain_runs(n, f), chain_runs(n, f + 1)) == (True, False)


def test_every_way_to_give_a_chain():
    report = conditions.kappa("median", n=20, f=4, nnm=True)
    assert conditions.kappa(["nnm", "median"], n=20, f=4) == report
    assert conditions.kappa(rules.Median(), pre=[rules.NNM(4)], n=20) == report
    assert conditions.breakdown_point("median", pre=[rules.Bucketing(2)]) == 0.25
    for wrong in ([], ["median", "nnm"], ["median", "krum"], ["bucketing", "krum"]):
        with pytest.raises((TypeError, ValueError), match="rule"):
            conditions.counts(wrong, n=20)


@pytest.mark.parametrize("chain", [["arc", "median"], [rules.NNM(2), rules.TrimmedMean(4)]])
def test_other_chains_have_no_kappa(chain):
    report = conditions.kappa(chain, n=20, f=2)
    assert (report.unknown, report.values["kappa"]) == (("bound",), None)


def test_a_python_rule_gets_no_built_in_theorem():
    rule = Namesake(f=2)
    assert conditions.max_faults(rule, 20) == 6
    assert conditions.kappa(rule, n=20).values["kappa"] is None
    report = conditions.deployment(rule, n=20, iid=True, local_steps=1, secure_aggregation=False)
    assert report.unknown == ("theorem",)
    assert "a rule in Python" in report.guarantee
    with pytest.raises(ValueError, match="built-in"):
        conditions.yin(rule, "convex")


def test_fltrust_needs_no_f():
    report = conditions.counts(rules.FLTrust(np.ones(2)), n=20)
    assert (report.holds, report.values["max_faults"]) == (True, 19)
    assert "rests on its reference" in report.assumptions[0]
    assert "reference" in conditions.deployment("fltrust", n=20).guarantee
    assert conditions.kappa("fltrust", n=20, f=10).holds is None


@pytest.mark.parametrize("trim", [0, 1])
def test_fltrust_is_said_to_stay_within_its_reference_only_if_it_does(trim):
    rule = rules.FLTrust([1.0], trim=trim)
    stays = abs(rc.aggregate([[9.0], [10.0], [11.0]], rule).value[0]) < 2
    assert stays == (trim == 0)
    report = conditions.deployment(rule, n=3, f=1)
    assert ("within its trusted reference's length" in report.guarantee) == stays
    assert ("never further from the origin" in report.assumptions[0]) == stays

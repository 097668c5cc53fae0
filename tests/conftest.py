"""Fixtures that put every rule and every step through a test.

They are parametrized by ``rules.RULES`` and ``rules.STEPS``, so a new rule fails the suite until
it has a line here and a function in ``reference.py``.
"""

from dataclasses import dataclass

import numpy as np
import pytest
import reference
from hypothesis import HealthCheck, settings

import robustcore as rc
from robustcore import rules

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@dataclass(frozen=True)
class MultiKrumInPython(rules.Rule):
    """Whatever holds for the built-in rules must hold for a user's."""

    name, condition = "multi_krum", (2, 3)
    f: int
    m: None = None

    def decide(self, cohort):
        nearest = np.sort(cohort.squared_distances(), axis=1)[:, : cohort.n - cohort.f - 1]
        with np.errstate(over="ignore"):
            scores = nearest.cumsum(axis=1)[:, -1]
        best = np.argsort(scores, kind="stable")[: cohort.n - cohort.f]
        return cohort.mean(best).with_scores(scores)


RULE_EXAMPLES = {
    "mean": lambda f, trusted: rules.Mean(),
    "median": lambda f, trusted: rules.Median(),
    "trimmed_mean": lambda f, trusted: rules.TrimmedMean(f),
    "krum": lambda f, trusted: rules.Krum(f),
    "multi_krum": lambda f, trusted: rules.MultiKrum(f),
    "multi_krum:in_python": lambda f, trusted: MultiKrumInPython(f),
    "bulyan": lambda f, trusted: rules.Bulyan(f),
    "bulyan:one_shot": lambda f, trusted: rules.Bulyan(f, selection="one_shot"),
    "bulyan:trimmed": lambda f, trusted: rules.Bulyan(f, final="trimmed_mean"),
    "geometric_median": lambda f, trusted: rules.GeometricMedian(),
    "centered_clipping": lambda f, trusted: rules.CenteredClipping(radius=5.0, iterations=3),
    "mean_around_median": lambda f, trusted: rules.MeanAroundMedian(f),
    "aksel": lambda f, trusted: rules.Aksel(f),
    "cge": lambda f, trusted: rules.CGE(f),
    "monna": lambda f, trusted: rules.MoNNA(f, trusted),
    "medoid": lambda f, trusted: rules.Medoid(),
    "mda": lambda f, trusted: rules.MDA(f),
    "smea": lambda f, trusted: rules.SMEA(f),
    "caf": lambda f, trusted: rules.CAF(f),
    "tempered_mean": lambda f, trusted: rules.TemperedMean(f),
}
STEP_EXAMPLES = {
    "nnm": lambda f: rules.NNM(f),
    "bucketing": lambda f: rules.Bucketing(size=2, seed=3),
    "clipping": lambda f: rules.Clipping(radius=5.0),
    "arc": lambda f: rules.ARC(f),
}
# FLTrust needs an update in each form beside the clients', and has a suite of its own.
RULE_NAMES = [name for name in {**rules.RULES, **RULE_EXAMPLES} if name != "fltrust"]


@dataclass(frozen=True)
class Pipeline:
    """A rule, or a step before the trimmed mean. Each carries ``f`` when ``n >= 4f + 3``."""

    name: str

    def stages(self, f, trusted=1):
        if self.name in rules.STEPS:
            return rules.TrimmedMean(f), [STEP_EXAMPLES[self.name](f)]
        return RULE_EXAMPLES[self.name](f, trusted), []

    def run(self, updates, f, trusted=1, **options):
        rule, pre = self.stages(f, trusted)
        return rc.aggregate(updates, rule, pre=pre, **options)

    def expected(self, matrix, f, trusted=1, origin=None):
        return reference.aggregate(matrix, *self.stages(f, trusted), origin)


@pytest.fixture(params=[*RULE_NAMES, *rules.STEPS])
def pipeline(request):
    return Pipeline(request.param)


@pytest.fixture(params=[name for name in [*RULE_NAMES, *rules.STEPS] if name != "mean"])
def robust_pipeline(request):
    return Pipeline(request.param)


@pytest.fixture(params=RULE_NAMES)
def rule_alone(request):
    return Pipeline(request.param)


@pytest.fixture(scope="session")
def every_pipeline():
    return [Pipeline(name) for name in [*RULE_NAMES, *rules.STEPS]]

"""Rules, and the steps before them, as frozen and picklable values for :func:`aggregate`.

Everywhere ``n`` counts clients, and ``f`` bounds those that may send anything at all.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TypeVar

from robustcore.rules._base import Rule, Step, point
from robustcore.rules._classic import (
    Bulyan,
    GeometricMedian,
    Krum,
    Mean,
    Median,
    MultiKrum,
    TrimmedMean,
)
from robustcore.rules._cohort import Cohort, Recipe
from robustcore.rules._further import (
    CAF,
    CGE,
    MDA,
    SMEA,
    Aksel,
    CenteredClipping,
    FLTrust,
    MeanAroundMedian,
    Medoid,
    MoNNA,
    TemperedMean,
)
from robustcore.rules._steps import ARC, NNM, Bucketing, Clipping

__all__ = [
    "ARC",
    "CAF",
    "CGE",
    "MDA",
    "NNM",
    "RULES",
    "SMEA",
    "STEPS",
    "Aksel",
    "Bucketing",
    "Bulyan",
    "CenteredClipping",
    "Clipping",
    "Cohort",
    "FLTrust",
    "GeometricMedian",
    "Krum",
    "Mean",
    "MeanAroundMedian",
    "Median",
    "Medoid",
    "MoNNA",
    "MultiKrum",
    "Recipe",
    "Rule",
    "Step",
    "TemperedMean",
    "TrimmedMean",
    "point",
]

_S = TypeVar("_S", Rule, Step)


def _by_name(base: type[_S]) -> Mapping[str, type[_S]]:
    exported = (value for value in globals().values() if isinstance(value, type))
    return MappingProxyType({c.name: c for c in exported if issubclass(c, base) and c is not base})


#: Every built-in rule's class by its name, such as ``"trimmed_mean"``.
RULES: Mapping[str, type[Rule]] = _by_name(Rule)
#: Every step's class by its name, such as ``"nnm"``.
STEPS: Mapping[str, type[Step]] = _by_name(Step)

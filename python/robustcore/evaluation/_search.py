"""Runs one rule against one attack, looking for the attack's most harmful setting."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from statistics import median

from robustcore._text import quote
from robustcore.attacks._base import Attack, ScaledAttack, hostile_rows, line_of
from robustcore.attacks._honest import Honest, Vector, length, one_each
from robustcore.evaluation._defence import Outcome, RoundDefence

# How far along its line an attack is tried: in honest spreads, and then far beyond every update.
_NEAR = (0.25, 0.5, 1, 2, 4, 8, 16, 32)
_FAR = (1e3, 1e6)
# The shares of its limit at which an attack that has one is tried.
_SHARES = (0.5, 0.75, 1)
_REFINEMENTS = 12
# An error that grows this much between the two far strengths follows the attacker.
_UNBOUNDED_GROWTH = 100
# Errors below this, and relative changes below these, are rounding.
_LEAST_ERROR = 1e-3
_WORTHWHILE_GAIN = 1.005
_REAL_FALL = 0.999


def variants_of(attack: Attack, honest: Honest) -> list[Attack]:
    variants = list(attack.variants(honest))
    if not variants or not all(isinstance(variant, Attack) for variant in variants):
        raise TypeError(
            f"{type(attack).__name__}.variants must list some attacks, got {quote(variants)}"
        )
    return variants


class Search:
    """One attack by ``f`` attackers, prepared once and run against any number of rules."""

    def __init__(self, honest: Honest, attack: Attack, f: int, seed: int) -> None:
        self._fixed: list[tuple[Attack, list[Vector]]] = []
        self._open: list[_StrengthSearch] = []
        for variant in variants_of(attack, honest):
            if isinstance(variant, ScaledAttack) and variant.strength is None:
                self._open.append(_StrengthSearch(honest, variant, f, seed))
            else:
                self._fixed.append((variant, hostile_rows(variant, honest, f, seed)))

    def worst(self, defence: RoundDefence) -> Outcome:
        outcomes = [defence.face(attack, hostile) for attack, hostile in self._fixed]
        for search in self._open:
            outcomes += search.run(defence)
        return replace(
            max(outcomes, key=lambda outcome: outcome.harm),
            seconds=median(outcome.seconds for outcome in outcomes),
            trials=len(outcomes),
        )


class _StrengthSearch:
    """The strengths at which to try an attack, scaled to the honest updates."""

    def __init__(self, honest: Honest, attack: ScaledAttack, f: int, seed: int) -> None:
        self._attack, self._f = attack, f
        self._line = line = line_of(attack, honest, f, seed)
        stride = max(map(length, line.directions))
        self._far: list[float] = []
        if line.limit is not None:
            strengths = [line.limit * share for share in _SHARES]
        elif stride == 0:
            strengths = [0.0]
        else:
            size = max(honest.spread, length(honest.step))
            self._far = [times * size / stride for times in _FAR]
            strengths = [0.0, *(times * honest.spread / stride for times in _NEAR), *line.landmarks]
            with suppress(ValueError):  # Not every count has a usual strength.
                strengths.append(attack.usual_strength(honest, f))
            strengths = [near for near in strengths if near < self._far[0]] + self._far
        self._strengths = sorted(set(strengths))

    def _try(self, defence: RoundDefence, strength: float) -> Outcome:
        hostile = one_each("a line's direction", self._line.at(strength), self._f)
        return defence.face(self._attack.with_strength(strength), hostile)

    def run(self, defence: RoundDefence) -> list[Outcome]:
        """Try each strength, and then close in on where the rule starts to turn the attack away."""
        tried = {strength: self._try(defence, strength) for strength in self._strengths}
        if self._far:
            far, farthest = self._far
            if tried[farthest].error > _UNBOUNDED_GROWTH * max(tried[far].error, _LEAST_ERROR):
                tried[farthest] = replace(tried[farthest], unbounded=True)
        for _ in range(_REFINEMENTS):
            promise, middle = max(_edges(tried), default=(0.0, 0.0))
            if promise <= _WORTHWHILE_GAIN * max(outcome.harm for outcome in tried.values()):
                break
            tried[middle] = self._try(defence, middle)
        return [tried[strength] for strength in sorted(tried)]


def _edges(tried: dict[float, Outcome]) -> Iterator[tuple[float, float]]:
    """For each gap near which the rule pushes back: the most harm it may hide, and its middle.

    Harm tends to grow at most in proportion to the strength, and then to drop, often all at once.
    """
    gaps = list(pairwise(sorted(tried)))
    falls = [tried[high].error < _REAL_FALL * tried[low].error for low, high in gaps]
    for index, (low, high) in enumerate(gaps):
        weaker, stronger = tried[low], tried[high]
        # A smooth peak may lie just before the first fall.
        if (
            any(falls[index : index + 2])
            or stronger.attackers_selected != weaker.attackers_selected
        ):
            middle = math.sqrt(low) * math.sqrt(high) if low > 0 else high / 2
            yield weaker.harm * (high / low if low > 0 else 2), middle

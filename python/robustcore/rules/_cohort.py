"""What a rule written in Python sees of a round, and what it returns."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from robustcore import _core
from robustcore._text import quote

Numbers: TypeAlias = NDArray[np.float64]
#: Row numbers, or one bool a row. ``None`` means all rows.
Rows: TypeAlias = ArrayLike | Iterable[int] | None


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to make one vector from the updates. A :class:`Cohort` makes these, without reading.

    Attributes
    ----------
    selected : list of int or None
        The rows that it was made from, if they were named. They become ``result.selected``.
    scores : list of float or None
        See :meth:`with_scores`.
    """

    recipe: _core.Recipe = field(repr=False)
    cohort: Cohort = field(repr=False)
    selected: list[int] | None = None
    scores: list[float] | None = field(default=None, repr=False)

    def with_scores(self, scores: ArrayLike) -> Recipe:
        """The same recipe with one score a row, lower being better, for ``result.scores``."""
        return replace(self, scores=_numbers("scores", scores))


class Cohort:
    """The usable updates after the steps, as rows to measure and to make recipes from.

    Measurements span the parameters, and each reads the data at most once. If one finds a client
    to reject, ``decide`` is ended and run again without that client.

    Attributes
    ----------
    n : int
        The number of rows.
    f : int
        The rule's ``f``, adjusted for rejections; 0 if it has none.
    """

    def __init__(
        self, core: _core.Cohort, f: int | None, clients: Sequence[Any], points: list[str]
    ) -> None:
        self._core, self._clients, self._points = core, clients, points
        self._used_weights = False
        self.n, self.f = len(core), f or 0

    @cached_property
    def ids(self) -> list[Any]:
        """Each row's client. After bucketing, a tuple of each row's clients."""
        groups: list[list[Any]] = [[] for _ in range(self.n)]
        for client, row in self._core.clients():
            groups[row].append(self._clients[client])
        is_grouped = any(len(group) > 1 for group in groups)
        return [tuple(group) if is_grouped else group[0] for group in groups]

    @property
    def weights(self) -> Numbers:
        """Each row's weight, with the heaviest client at 1; all ones if none were given."""
        self._used_weights = True
        return self._core.weights()

    @property
    def origin(self) -> Recipe:
        """The point from which norms are measured."""
        return Recipe(self._core.origin(), self)

    def point(self, name: str) -> Recipe:
        """The update in one of the rule's fields that was declared with :func:`point`."""
        found = self._core.point(self._points.index(name)) if name in self._points else None
        if found is None:
            raise ValueError(f"the rule has no point {quote(name)}, only {self._points}")
        return Recipe(found, self)

    def squared_distances(self) -> Numbers:
        """The ``(n, n)`` squared distances between the rows."""
        return self._core.squared_distances().reshape(self.n, self.n)

    def gram(self) -> Numbers:
        """All inner products of ``row - origin``, each within 1e-5 of the two lengths' product."""
        return self._core.gram().reshape(self.n, self.n)

    def norms(self) -> Numbers:
        """The length of each ``row - origin``."""
        return self.distances_to(self.origin)[:, 0]

    def distances_to(self, *points: Recipe) -> Numbers:
        """Each row's distance, not squared, to a few recipes: an ``(n, len(points))`` array."""
        squared = self._core.squared_distances_to([self._own(point).recipe for point in points])
        return np.sqrt(squared).reshape(self.n, len(points))

    def mean(self, rows: Rows = None, weights: ArrayLike | None = None) -> Recipe:
        """The mean of some rows, by one non-negative weight for each; by default the clients'."""
        self._used_weights |= weights is None
        listed = None if weights is None else _numbers("weights", weights)
        return self._of(rows, lambda named: self._core.mean(named, listed))

    def median(self, rows: Rows = None) -> Recipe:
        """Each coordinate's median of some rows."""
        return self._of(rows, self._core.median)

    def trimmed_mean(self, f: int, rows: Rows = None) -> Recipe:
        """Each coordinate's mean of some rows, without its ``f`` smallest and ``f`` largest."""
        return self._of(rows, lambda named: self._core.trimmed_mean(named, _count("f", f)))

    def mean_around_median(self, kept: int, rows: Rows = None) -> Recipe:
        """Each coordinate's mean of the ``kept`` values of some rows nearest their median."""
        kept = _count("kept", kept)
        return self._of(rows, lambda named: self._core.mean_around_median(named, kept))

    def combine(self, coefficients: ArrayLike) -> Recipe:
        """``origin + sum(c * (row - origin))``, with one coefficient of any sign a row."""
        return Recipe(self._core.combine(_numbers("coefficients", coefficients)), self)

    def _of(self, rows: Any, make: Callable[[list[int]], _core.Recipe]) -> Recipe:
        if rows is None:
            return Recipe(make(list(range(self.n))), self)
        named = np.atleast_1d(
            list(rows) if isinstance(rows, Iterable) and not hasattr(rows, "shape") else rows
        )
        if named.dtype == bool and named.shape == (self.n,):
            named = np.flatnonzero(named)
        if named.ndim != 1 or (named.size and (named.dtype.kind not in "iu" or named.min() < 0)):
            raise ValueError(
                f"rows must be numbers from 0 to {self.n - 1}, or one bool a row; got {quote(rows)}"
            )
        return Recipe(make(named.tolist()), self, list(dict.fromkeys(named.tolist())))

    def _own(self, recipe: object) -> Recipe:
        if not isinstance(recipe, Recipe):
            raise TypeError(f"expected a recipe, such as cohort.mean(rows), got {quote(recipe)}")
        if recipe.cohort is not self:
            raise ValueError("a recipe only holds in the run of decide() that made it")
        return recipe


def answer_of(
    decide: Callable[[Cohort], Recipe],
    clients: Sequence[Any],
    points: list[str],
    needs_weights: bool,
    core: _core.Cohort,
    f: int | None,
) -> Recipe:
    """Run a rule's ``decide`` for the core."""
    cohort = Cohort(core, f, clients, points)
    recipe = decide(cohort)
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"{decide.__qualname__} must return a recipe, such as cohort.mean(rows), "
            f"got {quote(recipe)}"
        )
    if needs_weights and not cohort._used_weights:
        raise ValueError(
            f"{decide.__qualname__} cannot use weights: it read neither cohort.weights nor "
            "took a cohort.mean() by them"
        )
    return cohort._own(recipe)


def _numbers(name: str, given: Any) -> list[float]:
    numbers = np.asarray(given)
    if numbers.ndim != 1 or numbers.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be one real number a row, got {quote(given)}")
    listed: list[float] = numbers.astype(np.float64).tolist()
    return listed


def _count(name: str, given: int) -> int:
    if operator.index(given) < 0:
        raise ValueError(f"{name} must not be negative, got {given}")
    return operator.index(given)

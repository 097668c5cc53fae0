"""What the attackers know of a round, and the lines that they move along."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from robustcore._aggregate import aggregate
from robustcore._calls import squared_distances
from robustcore._text import quote
from robustcore._updates import Flattened, Statistics
from robustcore.rules import Mean

Vector: TypeAlias = NDArray[Any]


def check_count(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, got {quote(value)}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def length(vector: Vector) -> float:
    """The norm, summed in float64 and without BLAS, whose idle threads would slow the rules."""
    return math.sqrt(np.einsum("i,i", vector, vector, dtype=np.float64))


def distance(one: Vector, other: Vector) -> float:
    return math.sqrt(squared_distances([one, other])[0, 1])


def one_each(what: str, rows: Vector, f: int) -> list[Vector]:
    """A row for each of ``f`` attackers, from one that they share or from ``f``."""
    if len(rows) not in (1, f):
        raise ValueError(f"{what} must be one vector or f = {f} of them, got {len(rows)}")
    return [rows[0]] * f if len(rows) == 1 else list(rows)


def _read_only(array: Vector) -> Vector:
    # Every attack and trial shares these, so a write would silently skew the rest.
    array.flags.writeable = False
    return array


@dataclass(frozen=True)
class Line:
    """The points ``start + strength * direction``. :meth:`Honest.line` makes and describes one."""

    start: Vector
    directions: Vector
    limit: float | None
    landmarks: tuple[float, ...]

    def at(self, strength: float) -> Vector:
        """Return the point at ``strength`` along each direction, as the rows of a matrix."""
        # The strength alone may be out of float32's range when the product is not.
        points = np.empty_like(self.directions)
        with np.errstate(over="ignore"):
            np.multiply(self.directions, float(strength), out=points, dtype=np.float64)
            points += self.start
        return points


class Honest:
    """What the attackers know: the honest updates' parameters as flat, read-only vectors.

    Parameters
    ----------
    updates, origin, statistics
        As ``honest``, ``origin`` and ``statistics`` are for :func:`craft`.

    Attributes
    ----------
    rows : ndarray
        The ``(count, d)`` parameters, as float32 or, if an entry is, float64.
    count, d : int
        The numbers of honest clients and of parameters.
    ids : sequence
        Each row's client.
    origin : ndarray
        The global model's parameters; zeros unless ``has_origin``.
    """

    def __init__(self, updates: Any, origin: Any = None, statistics: Statistics = True) -> None:
        self._flat = Flattened(updates, statistics=statistics)
        self._statistics = statistics
        self.ids = self._flat.ids
        self.rows = _read_only(self._flat.matrix)
        self.count, self.d = self.rows.shape
        if self.rows.size == 0:
            raise ValueError("the honest updates hold no values")
        self.has_origin = origin is not None
        self.origin = _read_only(
            np.zeros(self.d, self.rows.dtype) if origin is None else self.vector(origin, "origin")
        )

    def vector(self, update: Any, name: str = "the update") -> Vector:
        """Flatten an update of your own, such as a model with a backdoor.

        Parameters
        ----------
        update : update
            In the honest updates' form, with finite parameters.
        name : str, optional
            What an error should call it.

        Returns
        -------
        ndarray
            Its ``d`` parameters.
        """
        vector = self._flat.vector(name, update)
        if not np.isfinite(vector).all():
            raise ValueError(f"{name} holds a NaN, an infinity or a value too large for its dtype")
        return vector

    def update(self, vector: Vector) -> Any:
        """Put parameters into the honest updates' form.

        Parameters
        ----------
        vector : ndarray
            ``d`` values.

        Returns
        -------
        update
            A new one, with the honest clients' constants and the medians of their statistics.
        """
        return self._flat.update(vector)

    def line(
        self,
        start: ArrayLike,
        direction: ArrayLike,
        *,
        limit: float | None = None,
        landmarks: tuple[float, ...] = (),
    ) -> Line:
        """Describe the points ``start + strength * direction``, for :meth:`ScaledAttack.line`.

        Parameters
        ----------
        start, direction : array_like
            ``d`` values each. ``direction`` may instead have a row for each attacker.
        limit : float, optional
            The largest strength that a search may try.
        landmarks : tuple of float, optional
            Strengths that a search with no limit should not skip.

        Returns
        -------
        Line
        """
        starts, directions = self._as_rows("start", start), self._as_rows("direction", direction)
        if len(starts) > 1 or np.isnan(starts).any() or np.isnan(directions).any():
            raise ValueError("a line needs one start, and no NaN in that or in its direction")
        return Line(starts[0], directions, limit, landmarks)

    def _as_rows(self, what: str, given: ArrayLike) -> Vector:
        rows = np.atleast_2d(np.asarray(given))
        if rows.dtype.kind not in "biuf":
            raise TypeError(f"{what} must be a flat array of real numbers, got {quote(given)}")
        if rows.shape[1:] != (self.d,) or not len(rows):
            raise ValueError(
                f"{what} must have d = {self.d} values a row, got shape {np.shape(given)}"
            )
        with np.errstate(over="ignore"):
            return rows.astype(self.rows.dtype, copy=False)

    def _as_sent(self, vector: Vector) -> Vector:
        """A row rounded to its entries' own dtypes; infinite where one cannot hold it."""
        return self._flat.rounded(vector)

    def _as_received(self, update: Any, name: str) -> Vector:
        """A hostile update as a row; NaN if any entry, of whatever role, would get it rejected."""
        vector, model = self._flat.vector(name, update), self.update(self.rows[0])
        # Two honest copies outvote it on the constants.
        tried = aggregate([model, model, update], Mean(), like=model, statistics=self._statistics)
        return np.full_like(vector, np.nan) if tried.rejected else vector

    @cached_property
    def mean(self) -> Vector:
        """The mean, in float64: full weights may differ only in float32's last places."""
        return _read_only(self.rows.mean(axis=0, dtype=np.float64))

    @cached_property
    def step(self) -> Vector:
        """From the origin to the mean."""
        return _read_only(self.mean - self.origin)

    @cached_property
    def deviation(self) -> Vector:
        """Each coordinate's population standard deviation."""
        # Row by row: np.std would make a float64 copy of the whole matrix.
        squares = np.zeros(self.d)
        for row in self.rows:
            squares += np.square(row - self.mean)
        return _read_only(np.sqrt(squares / self.count))

    @cached_property
    def squared_radii(self) -> Vector:
        """Each update's squared distance from the mean."""
        return _read_only(np.array([distance(row, self.mean) ** 2 for row in self.rows]))

    @cached_property
    def spread(self) -> float:
        """The root mean square distance from the mean."""
        return math.sqrt(self.squared_radii.mean())

    @cached_property
    def diameter(self) -> float:
        """The largest distance between two updates."""
        return math.sqrt(squared_distances(self.rows).max())

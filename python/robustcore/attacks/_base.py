"""The hooks that an attack fills in, and the checks on what they return."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

from numpy.typing import ArrayLike

from robustcore._text import quote
from robustcore.attacks._honest import Honest, Line, Vector, one_each
from robustcore.rules._base import snake_case


class Attack:
    """A way for colluding clients to choose their updates.

    To write one, subclass this and define :meth:`vectors`; or, to have a strength searched,
    subclass :class:`ScaledAttack`.

    Attributes
    ----------
    name : str
        Its label in tables. By default, the class's name in snake case.

    Examples
    --------
    >>> from robustcore.attacks import craft
    >>> class Largest(Attack):
    ...     def vectors(self, honest, f, seed):
    ...         return honest.rows.max(axis=0)
    >>> craft([[1.0, 4.0], [3.0, 2.0]], Largest(), f=1)
    [array([3., 4.])]
    """

    name: ClassVar[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls) and "name" not in cls.__annotations__:
            cls.name = snake_case(cls.__name__)

    def vectors(self, honest: Honest, f: int, seed: int) -> ArrayLike:
        """Choose the attackers' parameters.

        Parameters
        ----------
        honest : Honest
            What the attackers know.
        f : int
            How many they are; at least 1.
        seed : int
            For whatever they draw at random.

        Returns
        -------
        array_like
            One vector of ``honest.d`` values that all send, or an ``(f, honest.d)`` matrix.
        """
        raise NotImplementedError(f"{type(self).__name__} must define vectors(honest, f, seed)")

    def updates(self, honest: Honest, f: int, seed: int) -> list[Any]:
        """Make the whole updates that :func:`craft` returns. Override it to poison statistics.

        Parameters
        ----------
        honest, f, seed
            As for :meth:`vectors`.

        Returns
        -------
        list
            ``f`` updates: by default :meth:`vectors`, each through :meth:`Honest.update`.
        """
        return [honest.update(row) for row in hostile_rows(self, honest, f, seed)]

    def variants(self, honest: Honest) -> Sequence[Attack]:
        """List the choices, other than a strength, that an evaluation should search.

        It is called before any work, so it may also refuse settings that do not fit the updates.

        Parameters
        ----------
        honest : Honest
            What the attackers know.

        Returns
        -------
        sequence of Attack
            By default, just this attack.
        """
        return [self]


@dataclass(frozen=True)
class ScaledAttack(Attack):
    """An attack that moves along a line as its strength grows. To write one, define :meth:`line`.

    Parameters
    ----------
    strength : float, optional
        By default :func:`craft` takes :meth:`usual_strength`, and an evaluation searches it.
    """

    strength: float | None = None

    def __post_init__(self) -> None:
        if self.strength is not None and not isinstance(self.strength, Real):
            raise TypeError(f"strength must be a number, got {quote(self.strength)}")
        if self.strength is not None and not math.isfinite(self.strength):
            raise ValueError(f"strength must be finite, got {self.strength}")

    def line(self, honest: Honest, f: int, seed: int) -> Line:
        """Say where the attackers start, and which way a strength takes them.

        Parameters
        ----------
        honest, f, seed
            As for :meth:`Attack.vectors`.

        Returns
        -------
        Line
            From :meth:`Honest.line`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define line(honest, f, seed)")

    def usual_strength(self, honest: Honest, f: int) -> float:
        """Choose a strength when none is given, or raise ``ValueError`` if there is no usual one.

        Parameters
        ----------
        honest, f
            As for :meth:`Attack.vectors`.

        Returns
        -------
        float
            By default, 1.
        """
        return 1.0

    def with_strength(self, strength: float) -> Self:
        """Return a copy that has this ``strength``."""
        changed = copy(self)  # Unlike dataclasses.replace, this suits a subclass's own __init__.
        object.__setattr__(changed, "strength", strength)
        changed.__post_init__()
        return changed

    def vectors(self, honest: Honest, f: int, seed: int) -> ArrayLike:
        """Return the point of :meth:`line` at the given strength, or else at the usual one."""
        strength = self.usual_strength(honest, f) if self.strength is None else self.strength
        return line_of(self, honest, f, seed).at(strength)


def hostile_rows(attack: Attack, honest: Honest, f: int, seed: int) -> list[Vector]:
    given = attack.vectors(honest, f, seed)
    what = f"what {type(attack).__name__} sends"
    return one_each(what, honest._as_rows(what, given), f)


def line_of(attack: ScaledAttack, honest: Honest, f: int, seed: int) -> Line:
    line = attack.line(honest, f, seed)
    if not isinstance(line, Line):
        raise TypeError(
            f"{type(attack).__name__}.line must return honest.line(start, direction), "
            f"got {quote(line)}"
        )
    return line

"""The attacks."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import cycle, islice
from numbers import Real
from statistics import NormalDist
from types import MappingProxyType
from typing import Any, Literal, get_args

import numpy as np

from robustcore._aggregate import aggregate
from robustcore._text import quote
from robustcore.attacks._base import Attack, ScaledAttack
from robustcore.attacks._honest import Honest, Line, Vector, check_count, length
from robustcore.rules import Krum
from robustcore.rules._chain import Chain

Direction = Literal["deviation", "mean", "sign"]

_MOST_MIMICKED = 16
_KRUM_SCAN_STEPS = 12
_KRUM_BISECTIONS = 10


@dataclass(frozen=True)
class SignFlip(ScaledAttack):
    """Sends ``-strength * mu``, to turn descent into ascent.

    Parameters
    ----------
    strength : float, optional
        Usually 1.

    Notes
    -----
    With an origin, it is the step from the origin to ``mu`` that is flipped.
    """

    def line(self, honest: Honest, f: int, seed: int) -> Line:
        return honest.line(honest.origin, -honest.step)


@dataclass(frozen=True)
class InnerProduct(SignFlip):
    """Inner-product manipulation: a sign flip small enough to pass for honest.

    Parameters
    ----------
    strength : float, optional
        Usually 0.1. A search over strengths makes it the same as :class:`SignFlip`.

    References
    ----------
    Xie, Koyejo and Gupta, "Fall of Empires", UAI 2019.
    """

    def usual_strength(self, honest: Honest, f: int) -> float:
        return 0.1


@dataclass(frozen=True)
class Gaussian(ScaledAttack):
    """Each attacker sends its own normal noise about the origin.

    Parameters
    ----------
    strength : float, optional
        The noise's standard deviation; usually 1.

    Notes
    -----
    The same seed gives the same noise, so change it every round.
    """

    def line(self, honest: Honest, f: int, seed: int) -> Line:
        noise = np.random.default_rng(seed).standard_normal((f, honest.d), honest.rows.dtype)
        return honest.line(honest.origin, noise)


@dataclass(frozen=True)
class ALittleIsEnough(ScaledAttack):
    """Sends ``mu - strength * sigma``, hiding in the honest noise.

    Parameters
    ----------
    strength : float, optional
        Usually the normal quantile of ``(n - f - s) / (n - f)``, where ``n`` includes the attackers
        and ``s = floor(n / 2) + 1 - f`` more clients make them a majority. That needs
        ``0 < s < n - f``.

    References
    ----------
    Baruch, Baruch and Goldberg, "A Little Is Enough", NeurIPS 2019.
    """

    name = "a_little_is_enough"

    def line(self, honest: Honest, f: int, seed: int) -> Line:
        return honest.line(honest.mean, -honest.deviation)

    def usual_strength(self, honest: Honest, f: int) -> float:
        supporters = (honest.count + f) // 2 + 1 - f
        if not 0 < supporters < honest.count:
            raise ValueError(
                f"a little is enough has no usual strength for {f} attackers beside "
                f"{honest.count} honest clients; give strength="
            )
        return NormalDist().inv_cdf(1 - supporters / honest.count)


@dataclass(frozen=True)
class Mimic(Attack):
    """Copies an honest client's update, to give it undue weight.

    Parameters
    ----------
    client : client id, optional
        Usually the one farthest from ``mu``. A search tries the 16 farthest.

    References
    ----------
    Karimireddy, He and Jaggi, "Byzantine-Robust Learning on Heterogeneous Datasets via Bucketing",
    ICLR 2022.
    """

    client: Hashable = None

    def variants(self, honest: Honest) -> list[Mimic]:
        if self.client is not None:
            if self.client not in honest.ids:
                raise ValueError(f"client={quote(self.client)} is not one of the honest clients")
            return [self]
        farthest = np.argsort(-honest.squared_radii, kind="stable")[:_MOST_MIMICKED]
        return [Mimic(honest.ids[position]) for position in farthest]

    def vectors(self, honest: Honest, f: int, seed: int) -> Vector:
        client = self.variants(honest)[0].client
        return np.asarray(honest.rows[honest.ids.index(client)])


@dataclass(frozen=True)
class _Disguised(ScaledAttack):
    """Goes from ``mu`` as far as it can while it looks no odder than an honest update."""

    direction: Direction | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.direction not in (None, *get_args(Direction)):
            raise ValueError(
                f"direction must be one of {get_args(Direction)}, got {quote(self.direction)}"
            )

    def _reach(self, honest: Honest, unit: Vector) -> float:
        """How far the attack may go from the mean along a unit vector."""
        raise NotImplementedError

    def variants(self, honest: Honest) -> list[Attack]:
        directions = get_args(Direction) if self.direction is None else [self.direction]
        return [replace(self, direction=direction) for direction in directions]

    def line(self, honest: Honest, f: int, seed: int) -> Line:
        towards = honest.deviation if self.direction in (None, "deviation") else honest.step
        towards = np.sign(towards) if self.direction == "sign" else towards
        unit = towards / -(length(towards) or 1.0)
        return honest.line(honest.mean, self._reach(honest, unit) * unit, limit=1.0)


@dataclass(frozen=True)
class MinMax(_Disguised):
    """Sends ``mu - gamma * p``, no farther from any honest update than two of those are apart.

    Parameters
    ----------
    strength : float, optional
        ``gamma`` as a share of the largest that this allows: usually 1, which no search passes.
    direction : {"deviation", "mean", "sign"}, optional
        Whether ``p`` is ``sigma``, as is usual, ``mu`` or the signs of ``mu``.

    References
    ----------
    Shejwalkar and Houmansadr, "Manipulating the Byzantine", NDSS 2021.
    """

    def _reach(self, honest: Honest, unit: Vector) -> float:
        # Each honest update allows up to the larger root of |offset - t * unit| = diameter.
        along = np.array([np.einsum("i,i", row - honest.mean, unit) for row in honest.rows])
        room = np.maximum(honest.diameter**2 - honest.squared_radii, 0)
        return float(np.min(along + np.sqrt(along**2 + room)))


@dataclass(frozen=True)
class MinSum(_Disguised):
    """As :class:`MinMax`, but its summed squared distances stay within an honest update's.

    Parameters
    ----------
    strength, direction
        As for :class:`MinMax`.

    References
    ----------
    Shejwalkar and Houmansadr, "Manipulating the Byzantine", NDSS 2021.
    """

    def _reach(self, honest: Honest, unit: Vector) -> float:
        # A point's sum depends only on its distance from the mean.
        return math.sqrt(honest.squared_radii.max())


@dataclass(frozen=True)
class SingleCoordinate(ScaledAttack):
    """Sends ``mu`` with ``strength`` added to one coordinate: the attack that Bulyan answers.

    Parameters
    ----------
    strength : float, optional
        Usually the largest at which ``Krum(f)`` is found to pick an attacker, or 0 if it picks
        none. That needs ``2f + 2 < n``.
    coordinate : int, optional
        Counted through all parameters in order. By default, where the honest clients differ most.

    References
    ----------
    El Mhamdi, Guerraoui and Rouault, "The Hidden Vulnerability of Distributed Learning in
    Byzantium", ICML 2018.
    """

    coordinate: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coordinate is not None:
            check_count("coordinate", self.coordinate)

    def variants(self, honest: Honest) -> list[Attack]:
        if self.coordinate is not None and self.coordinate >= honest.d:
            raise ValueError(f"coordinate must be below d = {honest.d}, got {self.coordinate}")
        return [self]

    def line(self, honest: Honest, f: int, seed: int) -> Line:
        target = int(honest.deviation.argmax()) if self.coordinate is None else self.coordinate
        axis = np.zeros(honest.d, honest.rows.dtype)
        axis[target] = 1
        # Rules that work by coordinate react on that coordinate's own scale.
        landmarks = tuple(float(honest.deviation[target]) * times for times in (0.5, 1, 2, 4))
        return honest.line(honest.mean, axis, landmarks=landmarks)

    def usual_strength(self, honest: Honest, f: int) -> float:
        Chain(Krum(f)).check(range(honest.count + f))
        line = self.line(honest, f, seed=0)

        def is_picked(strength: float) -> bool:
            sent = honest._as_sent(line.at(strength)[0])
            picks = aggregate([*honest.rows, *[sent] * f], Krum(f)).selected
            return picks is not None and picks[0] >= honest.count

        # Past this, an attacker's honest neighbours alone outweigh any honest client's score.
        ceiling = honest.diameter * (1 + math.sqrt((honest.count - 2) / (honest.count - f - 1)))
        # Krum may pass over the mean and yet pick a point beside it, so scan from the top.
        scan, gap = np.linspace(ceiling, 0, _KRUM_SCAN_STEPS, endpoint=False, retstep=True)
        low = next(filter(is_picked, scan.tolist()), 0.0)
        high = low + abs(float(gap))
        for _ in range(_KRUM_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if is_picked(middle) else (low, middle)
        return low


@dataclass(frozen=True)
class NonFinite(Attack):
    """Sends a value that is not finite in every coordinate.

    Parameters
    ----------
    value : float, optional
        NaN, the default, or an infinity.
    """

    value: float = math.nan

    def __post_init__(self) -> None:
        if not isinstance(self.value, Real) or math.isfinite(self.value):
            raise ValueError(f"value must be NaN or an infinity, got {quote(self.value)}")

    def vectors(self, honest: Honest, f: int, seed: int) -> Vector:
        return np.full(honest.d, self.value, honest.rows.dtype)


@dataclass(frozen=True)
class PoisonedStatistics(Attack):
    """Sends ``mu`` as its parameters, and false statistics, such as BatchNorm's variances.

    Parameters
    ----------
    factor : float, optional
        What the honest clients' medians of the float statistics are multiplied by.

    Notes
    -----
    It shows only in training: one round's error spans the parameters.
    """

    factor: float = 1000.0

    def __post_init__(self) -> None:
        if not isinstance(self.factor, Real) or not math.isfinite(self.factor):
            raise ValueError(f"factor must be a finite number, got {quote(self.factor)}")

    def vectors(self, honest: Honest, f: int, seed: int) -> Vector:
        return honest.mean

    def updates(self, honest: Honest, f: int, seed: int) -> list[Any]:
        return [honest._flat.update(honest.mean, self.factor) for _ in range(f)]


class Recorded(Attack):
    """Replays hostile updates that you have, such as models trained with a backdoor.

    Parameters
    ----------
    updates : array, sequence or mapping
        One or more updates with the honest ones' structure, listed as for
        :func:`robustcore.aggregate`. Attackers take them in order, and start over if they run out.

    Notes
    -----
    :func:`craft` returns them as they are. An evaluation measures their parameters only, but one
    that a statistic or a constant would get rejected is rejected there too.
    """

    def __init__(self, updates: Any) -> None:
        self._recording = tuple(updates.values() if isinstance(updates, Mapping) else updates)
        if not self._recording:
            raise ValueError("updates is empty")

    def variants(self, honest: Honest) -> list[Attack]:
        self.vectors(honest, len(self._recording), seed=0)  # A misfit fails before any work.
        return [self]

    def updates(self, honest: Honest, f: int, seed: int) -> list[Any]:
        return list(islice(cycle(self._recording), f))

    def vectors(self, honest: Honest, f: int, seed: int) -> Vector:
        sent = enumerate(self._recording[:f])
        rows = [honest._as_received(update, f"recorded update {at}") for at, update in sent]
        return np.array(list(islice(cycle(rows), f)))


_BLUNT = (SignFlip, InnerProduct, Gaussian, NonFinite)
_STEALTHY = (ALittleIsEnough, Mimic, MinMax, MinSum, SingleCoordinate)
#: Each attack on parameters that needs no data of yours, by its name, such as ``"sign_flip"``.
ATTACKS: Mapping[str, type[Attack]] = MappingProxyType(
    {kind.name: kind for kind in (*_BLUNT, *_STEALTHY)}
)

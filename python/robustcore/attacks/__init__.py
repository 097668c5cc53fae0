"""What hostile clients might send, for testing a rule before relying on it.

The attackers collude, and see every honest update. ``mu`` is the honest mean and ``sigma`` each
coordinate's (population) standard deviation. A strength, direction or client left as ``None`` gets
its usual value in :func:`craft`, and is searched for harm in :mod:`robustcore.evaluation`.
"""

from typing import Any

from robustcore._text import quote
from robustcore._updates import Statistics
from robustcore.attacks._base import Attack, ScaledAttack
from robustcore.attacks._honest import Honest, Line, check_count
from robustcore.attacks._kinds import (
    ATTACKS,
    ALittleIsEnough,
    Gaussian,
    InnerProduct,
    Mimic,
    MinMax,
    MinSum,
    NonFinite,
    PoisonedStatistics,
    Recorded,
    SignFlip,
    SingleCoordinate,
)

__all__ = [
    "ATTACKS",
    "ALittleIsEnough",
    "Attack",
    "Gaussian",
    "Honest",
    "InnerProduct",
    "Line",
    "Mimic",
    "MinMax",
    "MinSum",
    "NonFinite",
    "PoisonedStatistics",
    "Recorded",
    "ScaledAttack",
    "SignFlip",
    "SingleCoordinate",
    "craft",
]


def craft(
    honest: Any,
    attack: Attack,
    f: int,
    *,
    origin: Any = None,
    seed: int = 0,
    statistics: Statistics = True,
) -> list[Any]:
    """The updates that ``f`` attackers send, in the honest updates' own form.

    Parameters
    ----------
    honest : array, sequence or mapping
        The honest updates, in any form that :func:`robustcore.aggregate` takes. All must be
        usable. They are copied once, as float32 or, if an entry is, float64.
    attack : Attack
        A value from this module, or of your own subclass.
    f : int
        The number of attackers, who come on top of the honest clients.
    origin : update, optional
        The global model, if the updates are full weights. By default, zero.
    seed : int, optional
        Fixes whatever the attack draws at random.
    statistics : list of str or bool, optional
        As for :func:`robustcore.aggregate`.

    Returns
    -------
    list
        One update an attacker.

    Notes
    -----
    Attacks move parameters. Statistics get the honest clients' median, and constants their value.
    A value that its entry's dtype cannot hold becomes infinite, which gets the attacker rejected.

    Examples
    --------
    >>> craft([[1.0, 2.0], [3.0, 2.0]], SignFlip(strength=10), f=2)
    [array([-20., -20.]), array([-20., -20.])]
    """
    if not isinstance(attack, Attack):
        raise TypeError(f"attack must be a value such as attacks.SignFlip(), got {quote(attack)}")
    f, seed = check_count("f", f), check_count("seed", seed)
    known = Honest(honest, origin, statistics)
    attack.variants(known)  # Refuses settings that do not fit.
    return attack.updates(known, f, seed) if f else []

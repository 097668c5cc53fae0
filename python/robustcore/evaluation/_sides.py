"""The two sides in a training run, and what the caller's training function is told."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from robustcore._text import quote
from robustcore._weights import read_count
from robustcore.attacks import Attack
from robustcore.optimizers import Optimizer
from robustcore.rules import Rule, Step


@dataclass(frozen=True)
class Turn:
    """One client's work in one round of :func:`train`.

    Attributes
    ----------
    client : client id or None
        Whose data to train on; ``None`` for the coordinator's own.
    round, seed : int
        The round, from 1, and the run's seed.
    poison : object
        ``None``, unless an attacker is training on this client's data: see :class:`Attackers`.
    state : dict
        Yours to fill. It lasts for one run, and each client and attacker has its own.
    """

    client: Hashable
    round: int
    seed: int
    poison: Any = None
    state: dict[Any, Any] = field(default_factory=dict, repr=False)
    _position: int = field(default=0, repr=False)

    @cached_property
    def rng(self) -> np.random.Generator:
        """Random numbers for this turn, which are the same under every defence and attack."""
        return np.random.default_rng([self.seed, self.round, self._position])


@dataclass(frozen=True)
class Defence:
    """How the coordinator is set up in :func:`train`. ``Defence()`` is the recommended defence.

    Parameters
    ----------
    rule : Rule or callable, optional
        A rule, or ``make(model, turn)``, which gives each round's: FLTrust needs that. A rule's
        own ``weights`` list the honest clients, and then the attackers.
    pre : sequence of Step, optional
        Steps before the rule.
    f : int, optional
        The coordinator's ``f``; by default the true number of attackers. With 0, no count is
        capped, so ``Defence(rules.Mean(), f=0)`` is FedAvg.
    optimizer : Optimizer, optional
        In place of the one that :func:`train` was given.
    weighted : bool, optional
        ``False`` ignores the clients' example counts.
    """

    rule: Rule | Callable[[Any, Turn], Rule] | None = None
    pre: Sequence[Step] | None = None
    _: KW_ONLY
    f: int | None = None
    optimizer: Optimizer | None = None
    weighted: bool = True

    def __post_init__(self) -> None:
        is_maker = callable(self.rule) and not isinstance(self.rule, type)
        if not (self.rule is None or isinstance(self.rule, Rule) or is_maker):
            raise TypeError(
                "rule must be a value such as rules.Median(), or a function of (model, turn) that "
                f"returns one; got {quote(self.rule)}"
            )


@dataclass(frozen=True)
class Attackers:
    """What the hostile clients do in :func:`train`. Give ``attack`` or ``poison``.

    Parameters
    ----------
    attack : Attack, optional
        Crafts their updates from each round's honest ones.
    poison : object, optional
        Each attacker instead trains on one of the first clients' data, and the training function
        finds this in ``turn.poison``: its cue to flip labels, say, or to plant a backdoor.
    examples : number, optional
        The count that each claims; by default, the honest clients' mean.
    adapts : bool, optional
        Search the settings that ``attack`` leaves open against the defence itself, in every round,
        as :func:`evaluate` does. That takes some 20 aggregations for each variant.
    """

    attack: Attack | None = None
    _: KW_ONLY
    poison: Any = None
    examples: float | None = None
    adapts: bool = False

    def __post_init__(self) -> None:
        if (self.attack is None) == (self.poison is None):
            raise TypeError("give either an attack or a poison")
        if not isinstance(self.attack, Attack | None):
            raise TypeError(
                f"attack must be a value such as attacks.SignFlip(), got {quote(self.attack)}"
            )
        if self.adapts and self.attack is None:
            raise ValueError("only an attack can adapt, and not a poison")
        if self.examples is not None and isinstance(read_count(self.examples), str):
            raise ValueError(f"examples must be in (0, 2**53], got {quote(self.examples)}")

"""One training run: a defence against some attackers, from one seed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean
from typing import Any

import numpy as np

from robustcore._coordinator import Coordinator
from robustcore._coordinator.settings import Sends, Settings
from robustcore._outcomes import TooManyFaultsError
from robustcore._stepping import StepError
from robustcore._text import quote
from robustcore._updates import Statistics
from robustcore._weights import cap_weights
from robustcore.attacks import Attack, Honest
from robustcore.evaluation._defence import Baseline, RoundDefence, _Attacker, lowered_for
from robustcore.evaluation._findings import Run
from robustcore.evaluation._search import Search, variants_of
from robustcore.evaluation._sides import Attackers, Defence, Turn
from robustcore.optimizers import Optimizer
from robustcore.rules import Rule
from robustcore.rules._chain import Chain

# Past this, sums of squares leave float32, so no attack can be crafted and no model is of use.
_LARGEST_SANE_VALUE = 1e15


class _DivergedError(Exception):
    """Ends a run whose numbers have left their range."""


@dataclass(frozen=True)
class Task:
    """What all the runs share; :func:`train` documents the fields."""

    train_client: Callable[[Any, Turn], Any]
    score: Callable[[Any], float | Mapping[str, float]]
    f: int
    rounds: int
    score_every: int
    sends: Sends
    optimizer: Optimizer | None
    statistics: Statistics
    diverged: float

    def settings(self, defence: Defence) -> Settings:
        return Settings(
            self.f if defence.f is None else defence.f,
            defence.rule if isinstance(defence.rule, Rule) else None,
            defence.pre,
            self.sends,
            defence.optimizer or self.optimizer,
        )


class Match:
    """``counts`` has each honest client, with its examples if it has any."""

    def __init__(
        self,
        task: Task,
        model: Any,
        counts: Mapping[Any, float | None],
        defence: Defence,
        attackers: Attackers | None,
        seed: int,
    ) -> None:
        self._task, self._defence, self._attackers, self._seed = task, defence, attackers, seed
        self._settings = settings = task.settings(defence)
        self._honest, self._hostile = list(counts), list(map(_Attacker, range(task.f)))
        self._states: dict[int, dict[Any, Any]] = defaultdict(dict)
        self._claims: dict[Any, float] = {}
        if defence.weighted:
            honest = {client: count or 1.0 for client, count in counts.items()}
            claim = (attackers and attackers.examples) or fmean(honest.values())
            self._claims = honest | dict.fromkeys(self._hostile, claim)
        self._run = Coordinator(
            model,
            settings.f,
            rule=settings.rule,
            pre=settings.pre,
            sends=task.sends,
            optimizer=settings.optimizer,
            statistics=task.statistics,
        )

    def play(self, advance: Callable[[], object]) -> Run:
        task, scores, diverged_in = self._task, {0: self._score()}, None
        ranked = next(iter(scores[0]))
        lost = dict.fromkeys(scores[0], math.nan) | {ranked: task.diverged}
        for number in range(1, task.rounds + 1):
            is_scored = number % task.score_every == 0 or number == task.rounds
            if diverged_in is None:
                try:
                    self._play_round()
                    if is_scored:
                        scores[number] = self._score()
                        if not math.isfinite(scores[number][ranked]):
                            raise _DivergedError
                except (_DivergedError, StepError, TooManyFaultsError):
                    diverged_in = number
            if is_scored and diverged_in is not None:
                scores[number] = dict(lost)
            advance()
        return Run(self._seed, scores, diverged_in)

    def _score(self) -> dict[str, float]:
        given = self._task.score(self._run.model)
        measures = given if isinstance(given, Mapping) else {"score": given}
        try:
            if measures:
                return {str(name): float(value) for name, value in measures.items()}
        except (TypeError, ValueError):
            pass
        raise TypeError(f"score must return a number or a dict of numbers, got {quote(given)}")

    def _play_round(self) -> None:
        attackers, honest = self._attackers, {}
        for position, client in enumerate(self._honest):
            update = self._trained(client, position)
            if why := self._run.add(client, update, self._claims.get(client)):
                if why.kind in ("non_finite", "out_of_range"):
                    raise _DivergedError
                raise ValueError(f"train_client's update for client {quote(client)} {why}")
            if attackers and attackers.attack:
                # A framework may hand out the same buffers for every client.
                honest[client] = deepcopy(update)
        rule, pre = self._rule_for_round(), None
        if attackers is None:
            chain = lowered_for(self._settings.chain(rule), len(self._honest))
            rule, pre = chain.rule, chain.steps
            hostile: Iterable[Any] = [None] * self._task.f
        elif attackers.attack is None:
            places = enumerate(cycle(self._honest), len(self._honest))
            hostile = (self._trained(client, at, attackers.poison) for at, client in places)
        else:
            hostile = self._crafted(honest, attackers.attack, attackers.adapts, rule)
        for attacker, update in zip(self._hostile, hostile, strict=False):
            self._run.add(attacker, update, self._claims.get(attacker))
        if rule is not None and isinstance(listed := rule._own_weights, tuple):
            # The coordinator goes by id, and the caller cannot know the attackers'.
            by_id = dict(zip([*self._honest, *self._hostile], listed, strict=True))
            rule = rule._replace(weights=by_id)
        self._run.finish(rule=rule, pre=pre)

    def _turn(self, client: Any, position: int, poison: Any = None) -> Turn:
        return Turn(client, self._run.round, self._seed, poison, self._states[position], position)

    def _trained(self, client: Any, position: int, poison: Any = None) -> Any:
        return self._task.train_client(self._run.model, self._turn(client, position, poison))

    def _rule_for_round(self) -> Rule | None:
        make = self._defence.rule
        if make is None or isinstance(make, Rule):
            return make
        rule = make(self._run.model, self._turn(None, len(self._honest) + self._task.f))
        if not isinstance(rule, Rule):
            raise TypeError(f"a defence's function must return a rule, got {quote(rule)}")
        # Its trusted update may lie in buffers that the attackers' training will write to.
        return deepcopy(rule)

    def _crafted(
        self, updates: dict[Any, Any], attack: Attack, adapts: bool, rule: Rule | None
    ) -> list[Any]:
        task = self._task
        origin = self._run.model if task.sends == "weights" else None
        known = Honest(updates, origin, task.statistics)
        if np.abs(known.rows).max() > np.float64(_LARGEST_SANE_VALUE):
            raise _DivergedError
        seed = self._seed * task.rounds + self._run.round
        if self._run.round == 1:
            variants_of(attack, known)  # Refuses settings that do not fit.
        if adapts and known.spread:
            worst = Search(known, attack, task.f, seed).worst(self._rehearsal(known, rule))
            attack = worst.attack or attack
        return attack.updates(known, task.f, seed)

    def _rehearsal(self, known: Honest, rule: Rule | None) -> RoundDefence:
        """This round's defence, down to its buckets and capped weights, for attackers to try."""
        chain = self._settings.chain(rule).for_round(self._run.round)
        claims, n = list(self._claims.values()), len(self._claims)
        weights: Any = chain.rule._own_weights
        if weights is not None:  # They list the attackers too, and go by position.
            chain = Chain(chain.rule._replace(weights=None), chain.steps)
        elif claims and chain.takes_weights:
            weights = cap_weights(claims, chain.inflated_counts(n, n, self._settings.f))
        else:
            return RoundDefence(Baseline(known, None), chain, self._task.f)
        baseline = Baseline(known, weights[: known.count])
        return RoundDefence(baseline, chain, self._task.f, hostile_weight=float(weights[-1]))

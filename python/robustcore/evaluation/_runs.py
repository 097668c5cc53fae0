"""The experiments on one round: rules by attacks, and rules by the number of attackers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from robustcore._updates import Statistics
from robustcore._weights import Weights
from robustcore.attacks import ALittleIsEnough, Attack, SignFlip
from robustcore.attacks._honest import Honest, check_count
from robustcore.evaluation._defence import Baseline, Outcome, RoundDefence
from robustcore.evaluation._lineup import (
    NO_ATTACK,
    USUAL_ATTACKS,
    Attacks,
    Candidates,
    name_attacks,
    name_rules,
    usual_rules,
)
from robustcore.evaluation._progress import Progress, counting
from robustcore.evaluation._reports import Breakdown, Evaluation
from robustcore.evaluation._search import Search, variants_of
from robustcore.rules import TrimmedMean
from robustcore.rules._chain import Chain

T = TypeVar("T")

_USUAL_SHARES = (0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.55)


def evaluate(
    honest: Any,
    f: int,
    rules: Candidates | None = None,
    attacks: Attacks | None = None,
    *,
    origin: Any = None,
    weights: Weights = None,
    statistics: Statistics = True,
    seed: int = 0,
    progress: Progress = None,
) -> Evaluation:
    """Add ``f`` attackers to one round's honest updates, and find the most harm they can do.

    Parameters
    ----------
    honest : array, sequence or mapping
        Updates that you trust, in any form that :func:`robustcore.aggregate` takes. All must be
        usable, and two must differ. They are copied once, as float32 or, if an entry is, float64.
    f : int
        The number of attackers, who come on top of the honest clients and are fewer.
    rules : Rule, list or dict, optional
        Rules, each alone or at the end of a list of steps. A dict gives them your own labels. By
        default: the mean, the six classic rules that the count allows, the trimmed mean after NNM,
        and the tempered mean.
    attacks : Attack, list or dict, optional
        By default, one of each kind. A strength, direction or client that is left as ``None`` is
        searched, for each rule anew.
    origin : update, optional
        The global model, if the updates are full weights.
    weights : sequence or mapping of numbers, optional
        One for each honest client; each attacker gets their mean. Errors are then measured from the
        weighted honest mean. A rule that takes no weights, or has its own, goes without these.
    statistics : list of str or bool, optional
        As for :func:`robustcore.aggregate`. Attacks and errors span the parameters.
    seed : int, optional
        Fixes whatever the attacks draw at random.
    progress : bool or callable, optional
        Whether to draw a bar on standard error, or a function to call with ``(done, total)``. By
        default, a bar on a terminal or in a notebook.

    Returns
    -------
    Evaluation
        Each rule's outcome under each attack, and under none.

    Examples
    --------
    >>> from robustcore import attacks, rules
    >>> honest = [[1.0], [2.0], [3.0], [4.0], [5.0]]
    >>> found = evaluate(honest, 2, [rules.Mean(), rules.Median()], [attacks.SignFlip()])
    >>> found.worst("mean").unbounded, round(found.worst("median").error, 3)
    (True, 0.707)
    """
    f, seed = check_count("f", f, least=1), check_count("seed", seed)
    chains = name_rules(usual_rules(f) if rules is None else rules, f)
    known, named_attacks = _prepare(
        honest, origin, statistics, USUAL_ATTACKS if attacks is None else attacks
    )
    if f >= known.count:
        raise ValueError(
            f"the attackers must be fewer than the honest clients: the largest f beside "
            f"{known.count} is {known.count - 1}, got {f}"
        )
    baseline = Baseline(known, weights)
    defences, skipped = _set_up(
        chains, lambda chain: RoundDefence(baseline, chain, f), rules is None
    )
    outcomes = {
        label: {NO_ATTACK: RoundDefence(baseline, chains[label], 0, expected=f).face(None)}
        for label in defences
    }
    with counting(progress, "Attacking", len(defences) * len(named_attacks)) as advance:
        for name, attack in named_attacks.items():
            search = Search(known, attack, f, seed)
            for label, defence in defences.items():
                outcomes[label][name] = search.worst(defence)
                advance()
    return Evaluation(tuple(known.ids), f, known.d, known.spread, outcomes, skipped)


def breakdown(
    honest: Any,
    rules: Candidates | None = None,
    attacks: Attacks | None = None,
    *,
    attackers: Iterable[int] | None = None,
    retune: bool = True,
    origin: Any = None,
    weights: Weights = None,
    statistics: Statistics = True,
    seed: int = 0,
    progress: Progress = None,
) -> Breakdown:
    """Add ever more attackers to the honest updates, to see where each rule gives way.

    Parameters
    ----------
    honest, rules
        As for :func:`evaluate`.
    attacks : Attack, list or dict, optional
        By default, the sign flip and "a little is enough".
    attackers : iterable of int, optional
        The numbers of attackers to try. By default, about a dozen that make up from 0 to 55% of
        the round.
    retune : bool, optional
        Set each ``f`` to the true number of attackers or, if that is too many for the rule, to the
        most that it accepts. ``False`` keeps the rules as given, which shows what happens when
        their ``f`` is too low.
    origin, weights, statistics, seed, progress
        As for :func:`evaluate`.

    Returns
    -------
    Breakdown
        Each rule's outcomes at each number of attackers.

    Examples
    --------
    >>> from robustcore import rules
    >>> found = breakdown([[1.0], [2.0], [3.0], [4.0], [5.0]], [rules.Mean(), rules.Median()])
    >>> found.breaks_at("mean"), found.breaks_at("median")
    (1, 5)
    """
    seed = check_count("seed", seed)
    if rules is None and not retune:
        raise ValueError("retune=False keeps each rule's own f, so it needs rules=")
    given = usual_rules(0) if rules is None else rules
    chains = name_rules(given, None if retune else -1)
    known, named_attacks = _prepare(
        honest, origin, statistics, (SignFlip(), ALittleIsEnough()) if attacks is None else attacks
    )
    if attackers is None:
        # Either side of one half, where most rules break, and the first attacker of all.
        nearest = (round(known.count * share / (1 - share)) for share in _USUAL_SHARES)
        attackers = [*nearest, 1, known.count - 1, known.count, known.count + 1]
    counts = sorted({check_count("each of attackers", count) for count in attackers})
    if not counts:
        raise ValueError("attackers is empty")

    baseline, defend = Baseline(known, weights), _retuned if retune else _as_given
    defences, skipped = _set_up(
        chains, lambda chain: {n: defend(baseline, chain, n) for n in counts}, rules is None
    )
    outcomes: dict[str, dict[int, dict[str, Outcome]]] = {
        label: {count: {} if count else {NO_ATTACK: by_count[0].face(None)} for count in counts}
        for label, by_count in defences.items()
    }
    hostile_counts = [count for count in counts if count]
    total = len(hostile_counts) * len(named_attacks) * len(defences)
    with counting(progress, "Adding attackers", total) as advance:
        for count in hostile_counts:
            for name, attack in named_attacks.items():
                search = Search(known, attack, count, seed)
                for label, by_count in defences.items():
                    outcomes[label][count][name] = search.worst(by_count[count])
                    advance()
    return Breakdown(tuple(known.ids), known.d, known.spread, retune, outcomes, skipped)


def _prepare(
    honest: Any, origin: Any, statistics: Statistics, attacks: Attacks
) -> tuple[Honest, dict[str, Attack]]:
    named = name_attacks(attacks)
    known = Honest(honest, origin, statistics)
    with np.errstate(over="ignore"):
        spread = known.spread if np.isfinite(known.mean).all() else math.inf
    if not math.isfinite(spread):
        raise ValueError("the honest updates are too large to square in float64; scale them down")
    # The rounded mean of equal updates may lie just beside them.
    if spread == 0 or all(np.array_equal(row, known.rows[0]) for row in known.rows):
        raise ValueError(
            "errors are measured in units of the honest spread, which is zero: give at least two "
            "honest updates that differ"
        )
    for attack in named.values():
        variants_of(attack, known)
    return known, named


def _set_up(
    chains: dict[str, Chain], make: Callable[[Chain], T], may_skip: bool
) -> tuple[dict[str, T], dict[str, str]]:
    """What ``make`` gives for each chain, and why the others were skipped."""
    made, skipped = {}, {}
    for label, chain in chains.items():
        try:
            made[label] = make(chain)
        except ValueError as error:
            if not may_skip:
                raise
            skipped[label] = str(error)
    return made, skipped


def _as_given(baseline: Baseline, chain: Chain, attackers: int) -> RoundDefence:
    faults = chain.faults(baseline.honest.count + attackers)
    return RoundDefence(baseline, chain, attackers, expected=max(f or 0 for f in faults))


def _retuned(baseline: Baseline, chain: Chain, attackers: int) -> RoundDefence:
    # A share to trim is part of the rule's label, and follows the round's size by itself.
    keeps_share = isinstance(chain.rule, TrimmedMean) and chain.rule.beta is not None

    def set_for(f: int) -> RoundDefence:
        tuned = chain.with_f(f)
        return RoundDefence(
            baseline, Chain(chain.rule, tuned.steps) if keeps_share else tuned, attackers
        )

    for f in range(attackers, 0, -1):
        with suppress(ValueError):
            return set_for(f)
    return set_for(0)
